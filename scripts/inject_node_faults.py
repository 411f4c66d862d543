"""Kills ranks and whole nodes under two real torchrun agents, and checks that the job finishes the same run by itself.

Each layout is broken in two ways. In one, every killed node is replaced, and the run must end bit for bit as an
undisturbed one. In the other, a rank is killed and then a node is lost for good, and the losses must agree to 1e-4.
Every other kill falls in a save. It needs Linux, and writes only in a temporary folder.
"""

import argparse
import contextlib
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil
import torch
from inject_faults import PRETRAIN, TIMINGS, write_corpora

from optimist.checkpoint.logs import read_records

# Without dropout, whose masks depend on the layout, and with a learning rate at which rounding errors do not grow.
RUN = f"{PRETRAIN} --model_config.dropout 0 --optim.learning_rate 3e-4 --train.max_steps 80 --train.tie_embeddings"
PATIENCE_SECONDS = 90
LAYOUTS = {"ddp": "--strategy ddp", "fsdp": "--strategy fsdp", "pipeline": "--pipeline_parallel 2"}


class Cluster:
    """Two nodes of one rank each. The first hosts the rendezvous, so only the second is ever lost."""

    def __init__(self, folder: Path, layout: str, nodes: str) -> None:
        folder.mkdir()
        with socket.create_server(("127.0.0.1", 0)) as server:
            self.port = server.getsockname()[1]
        self.folder, self.layout, self.nodes = folder, layout, nodes
        self.agents = [self.start_agent(is_host=True), self.start_agent(is_host=False)]

    def start_agent(self, is_host: bool) -> psutil.Popen:
        rendezvous = f"is_host={int(is_host)},last_call_timeout=8,keep_alive_interval=1,keep_alive_max_attempt=5"
        command = [sys.executable, "-m", "torch.distributed.run", f"--nnodes={self.nodes}", "--max-restarts=50"]
        command += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{self.port}", f"--rdzv-conf={rendezvous}"]
        command += ["--local-addr=127.0.0.1", "-m", "optimist", *f"{RUN} {LAYOUTS[self.layout]}".split()]
        # With torchrun's shared store, a replacement node waits for an address that only the first round announces.
        variables = os.environ | ({"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"} if self.nodes == "2" else {})
        with (self.folder / "output").open("ab") as output:
            return psutil.Popen(
                [*command, "--out_dir=run"], cwd=self.folder, env=variables, stdout=output, stderr=subprocess.STDOUT
            )

    def wait(self, until: Callable[[], object]) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not until():
            if time.monotonic() > deadline or (self.agents[0].poll() is not None and not until()):
                raise AssertionError(f"the job hung or ended:\n{(self.folder / 'output').read_text()[-6000:]}")
            time.sleep(0.002)

    def kill(self, whole_node: bool, in_a_save: bool, rng: random.Random) -> None:
        """Once the job has trained for some steps since it last started."""
        launches, steps = self.launches(), rng.randint(2, 9)
        self.wait(lambda: self.launches() > launches)
        victims = [self.agents[1], *self.agents[1].children()] if whole_node else rng.choice(self.agents).children()
        start = [event for event in self.records("events") if event["event"] in ("start", "resume")][-1]["step"]
        self.wait(lambda: any(e["event"] == "checkpoint" and e["step"] > start + steps for e in self.records("events")))
        if in_a_save:
            self.wait(lambda: any(self.folder.glob("run/.step-*.[ps][ah]*")))
        time.sleep(rng.uniform(0, 0.005 if in_a_save else 0.1))
        for process in victims:
            process.kill()

    def finish(self) -> tuple[list[dict], dict[str, torch.Tensor]]:
        self.wait(lambda: self.agents[0].poll() is not None)
        assert self.agents[0].returncode == 0, (self.folder / "output").read_text()[-6000:]
        metrics = [
            {name: value for name, value in row.items() if name not in TIMINGS} for row in self.records("metrics")
        ]
        return metrics, torch.load(self.folder / "run/final/lit_model.pth", weights_only=True)

    def launches(self) -> int:
        return sum(event["event"] in ("start", "resume") for event in self.records("events"))

    def records(self, name: str) -> list[dict]:
        return list(read_records(self.folder / f"run/{name}.jsonl"))

    def close(self) -> None:
        for agent in self.agents:
            with contextlib.suppress(psutil.Error):
                for process in (*agent.children(), agent):
                    process.kill()


def check(root: Path, layout: str, kills: int, rng: random.Random) -> None:
    with contextlib.closing(Cluster(root / f"{layout}-undisturbed", layout, "2")) as cluster:
        metrics, weights = cluster.finish()

    if kills:
        with contextlib.closing(Cluster(root / f"{layout}-replaced", layout, "2")) as cluster:
            for index in range(kills):
                cluster.kill(whole_node := index % 4 in (1, 2), index % 2 == 0, rng)
                if whole_node:
                    cluster.agents[1] = cluster.start_agent(is_host=False)
            found, found_weights = cluster.finish()
        assert found == metrics, f"{layout}: the metrics differ"
        torch.testing.assert_close(found_weights, weights, rtol=0, atol=0)
        print(f"{layout}: bit for bit after {kills} kills of ranks and nodes", flush=True)

    with contextlib.closing(Cluster(root / f"{layout}-shrunk", layout, "1:2")) as cluster:
        in_a_save = rng.random() < 0.5
        cluster.kill(False, in_a_save, rng)
        cluster.kill(True, not in_a_save, rng)
        found, _ = cluster.finish()
    pairs = list(zip(found, metrics, strict=True))
    gap = max(abs(one[name] - other[name]) for one, other in pairs for name in ("loss", "val_loss") if name in one)
    assert gap < 1e-4 and all(one["samples"] == other["samples"] for one, other in pairs), f"{layout}: a gap of {gap}"
    print(f"{layout}: losses within {gap:.1g} after a killed rank and a lost node", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layouts", nargs="+", choices=list(LAYOUTS), default=list(LAYOUTS))
    parser.add_argument("--kills", type=int, default=4, help="on each layout, while lost nodes are replaced")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        write_corpora(root := Path(temporary))
        for layout in options.layouts:
            check(root, layout, options.kills, random.Random(f"{options.seed} {layout}"))


if __name__ == "__main__":
    main()
