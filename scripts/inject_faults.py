"""Breaks runs at random moments, resumes them, and checks that each ends exactly as an undisturbed run does.

    python scripts/inject_faults.py               # every fault on every layout, 20 SIGKILLs on each
    python scripts/inject_faults.py --cold        # through the command line, imports and all: far slower

By default each rank is forked from one process that has done the imports, and gets torchrun's variables. A full disk
is a limit on the size of files. It needs Linux, and writes only in a temporary folder.
inject_node_faults.py does the same under real torchrun agents.
"""

import argparse
import collections
import glob
import importlib
import itertools
import json
import os
import random
import resource
import signal
import socket
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")

import psutil
import torch

from optimist.checkpoint.logs import read_records
from optimist.cli.main import main as optimist

SHARED = (
    "--train.global_batch_size 7 --train.micro_batch_size 2 --train.max_steps 40 --train.save_interval 3 "
    "--train.keep_checkpoints 4 --eval.interval 4 --eval.max_iters 1 --eval.max_new_tokens 0 --logger_name none "
    "--optim.learning_rate 3e-3 --optim.random_scaling exponential --compile false --resume auto"
)
PRETRAIN = (
    f"pretrain {SHARED} --data.path ../0.jsonl --train.max_seq_length 16 --model_name optimist-tiny "
    "--model_config.n_layer 2 --model_config.n_embd 32 --model_config.intermediate_size 64 "
    "--model_config.vocab_size 300 --model_config.dropout 0.1 --optim.name oftrl"
)
FINETUNE = f"finetune {SHARED} --checkpoint_dir ../base/run --lora.r 2 --lora.dropout 0.1 --train.max_seq_length 64"
STAGES = '[{"path":"../0.jsonl","weight":{"0":3,"0.6":1}},{"path":"../1.jsonl","weight":{"0.3":2}}]'
EXTENDED = "--train.max_seq_length 320 --rope_scaling yarn"
GRPO = "--objective.name grpo --objective.rewards pattern --objective.pattern e --objective.max_new_tokens 3"
GRPO += " --objective.group_size 4 --objective.mask_truncated false --objective.beta 0.1"
GUARD = "--guard.enabled --guard.window 5 --guard.patience 2 --optim.learning_rate 0.02 --optim.random_scaling none"
LAYOUTS = {
    "one": (1, PRETRAIN),
    "ddp": (2, f"{PRETRAIN} --strategy ddp"),
    "fsdp": (2, f"{PRETRAIN} --strategy fsdp"),
    "tensor": (2, f"{PRETRAIN} --tensor_parallel 2"),
    "hsdp": (4, f"{PRETRAIN} --strategy hsdp --shard_size 2"),
    "pipeline": (2, f"{PRETRAIN} --pipeline_parallel 2 --train.tie_embeddings"),
    "interleaved": (2, f"{PRETRAIN} --pipeline_parallel 2 --pipeline_schedule interleaved --model_config.n_layer 4"),
    "context": (2, f"{PRETRAIN} --context_parallel 2 --strategy fsdp --data.mask_documents true"),
    "staged": (2, f"{PRETRAIN} --data.path {STAGES} --model_config.norm_qk true --train.z_loss 1e-4"),
    "experts": (1, f"{PRETRAIN} --model_config.n_expert 4"),
    "extended": (1, f"pretrain {SHARED} --initial_checkpoint_dir ../base/run --data.path ../0.jsonl {EXTENDED}"),
    "guarded": (
        1,
        f"{PRETRAIN} --data.path ../poisoned.jsonl --data.shuffle false --model_config.vocab_size 257 {GUARD}",
    ),
    "lora": (1, f"{FINETUNE} --data.path ../0.jsonl --eval.keep_best val_loss"),
    "federated": (2, f"{FINETUNE} --data.path ../{{rank}}.jsonl --strategy federated --train.round_steps 4"),
    "grpo": (2, f"{FINETUNE} --lora.dropout 0 --data.path ../prompts.jsonl {GRPO}"),
    "distill": (2, f"{PRETRAIN} --objective.name distill --objective.teacher ../base/run --strategy fsdp"),
}
MOMENTS = ("start-up", "tokenizing", "mid-step", "mid-save")
OTHER_FAULTS = ("full disk", "truncated checkpoint", "flipped bit", "killed rank")
TIMINGS = ("tokens_per_s", "step_time_s", "memory_gb")
PATIENCE_SECONDS = 200


class Job:
    """One attempt at the run in `folder`."""

    def __init__(self, folder: Path, layout: str, cold: bool, largest_file: int = resource.RLIM_INFINITY) -> None:
        ranks, line = LAYOUTS[layout]
        self.folder, self.statuses = folder, {}
        words = [*line.split(), "--out_dir=run", "--data.cache_dir=cache", f"--devices={ranks}"]
        with socket.create_server(("127.0.0.1", 0)) as server:
            address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": server.getsockname()[1]}
        self.output = os.memfd_create("output")
        self.pids = []
        for rank in range(1 if cold else ranks):
            variables = dict(RANK=rank, LOCAL_RANK=rank, GROUP_RANK=0, WORLD_SIZE=ranks, LOCAL_WORLD_SIZE=ranks)
            variables |= {**address, "TORCHELASTIC_RUN_ID": "faults"}
            sys.stdout.flush()
            self.pids.append(
                os.fork() or self._become(words, variables if ranks > 1 and not cold else {}, cold, largest_file)
            )

    def _become(self, words: list[str], variables: dict, cold: bool, largest_file: int) -> None:
        status = 1
        try:
            os.setsid()
            os.chdir(self.folder)
            for stream in (1, 2):
                os.dup2(self.output, stream)
            os.environ.update({name: str(value) for name, value in variables.items()})
            sys.dont_write_bytecode = True  # the limit would cut it short, for every later run
            resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file))
            if cold:
                os.execv(sys.executable, [sys.executable, "-m", "optimist", *words])
            status = optimist(words)
        except SystemExit as exit:
            status = exit.code
        except BaseException:
            traceback.print_exc()
        finally:
            sys.stdout.flush()
            os._exit(status)

    def has_ended(self) -> bool:
        for pid in set(self.pids) - set(self.statuses):
            if (result := os.waitpid(pid, os.WNOHANG))[0]:
                self.statuses[pid] = os.waitstatus_to_exitcode(result[1])
        return len(self.statuses) == len(self.pids)

    def wait(self, until: Callable[[], object] = bool) -> bool:
        """Whether it came to that before the job ended."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not self.has_ended():
            if until():
                return True
            if time.monotonic() > deadline:
                self.kill()
                raise AssertionError(f"the job hung:\n{self.printed()}")
            time.sleep(0.001)
        return False

    def kill(self) -> None:
        for pid in set(self.pids) - set(self.statuses):
            os.kill(pid, signal.SIGKILL) if os.getpgid(pid) != pid else os.killpg(pid, signal.SIGKILL)
        self.wait()

    def kill_one_rank(self, rng: random.Random) -> None:
        started = [child.pid for child in psutil.Process(self.pids[0]).children() if "optimist" in child.cmdline()]
        os.kill(rng.choice(self.pids + started), signal.SIGKILL)
        self.wait()
        assert 0 not in self.statuses.values() or (self.folder / "run/final").exists(), "a rank claimed success"
        assert not psutil.wait_procs([psutil.Process(pid) for pid in started if psutil.pid_exists(pid)], 30)[1]

    @property
    def status(self) -> int:
        return max(self.statuses.values(), key=abs)

    def printed(self) -> str:
        return os.pread(self.output, 1 << 20, 0).decode(errors="replace")


@dataclass
class Trial:
    """A run that is broken again and again."""

    folder: Path
    layout: str
    cold: bool
    rng: random.Random

    def inject(self, fault: str) -> str | None:
        """What really happened: a kill may miss its moment. None if the run ended first."""
        if fault == "full disk":
            job = Job(self.folder, self.layout, self.cold, largest_file=self.rng.randrange(3000, 12000))
            job.wait()
            assert job.status == 0 or (job.status == 1 and "too large" in job.printed()), job.printed()
            return fault if job.status else None
        if fault in ("truncated checkpoint", "flipped bit"):
            if not (damaged := self._damage(fault)):
                return None
            discarded = set(self.folder.glob(f"run/discarded/{damaged}-*"))
            self.inject("mid-step")
            assert set(self.folder.glob(f"run/discarded/{damaged}-*")) > discarded, f"{damaged} passed as whole"
            return fault

        leftovers, steps = self._unfinished(), self._steps_begun() + self.rng.randint(1, 6)
        job, started = Job(self.folder, self.layout, self.cold), time.monotonic()
        delay = self.rng.uniform(0, 8 if self.cold else 0.1)
        moments = {
            "start-up": lambda: time.monotonic() > started + delay,
            "tokenizing": lambda: any("cache" in path.parts[-4:] for path, _ in self._unfinished() - leftovers),
            "mid-save": lambda: any("cache" not in path.parts[-4:] for path, _ in self._unfinished() - leftovers),
        }
        if not job.wait(lambda: moments.get(fault, bool)() or (fault != "mid-save" and self._steps_begun() > steps)):
            assert job.status == 0, job.printed()
            return None
        time.sleep(self.rng.uniform(0, 0.005))
        job.kill_one_rank(self.rng) if fault == "killed rank" else job.kill()
        assert job.status not in (1, 2) or fault == "killed rank" or "lost another rank" in job.printed(), job.printed()
        if job.status == 0:
            return None
        if fault == "killed rank":
            return fault
        if unfinished := self._unfinished() - leftovers:
            return "tokenizing" if any("cache" in path.parts[-4:] for path, _ in unfinished) else "mid-save"
        return "mid-step" if fault in ("mid-step", "mid-save") or self._steps_begun() > steps else "start-up"

    def finish(self) -> tuple[list[dict], dict[str, bytes]]:
        """The metrics, and the bits of the weights."""
        job, run = Job(self.folder, self.layout, self.cold), self.folder / "run"
        job.wait()
        assert job.status == 0, job.printed()
        metrics = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
        weights = {
            f"{path.relative_to(run)} {name}": tensor.numpy().tobytes()
            for pattern in ("final", "best", "participant-*/final")
            for path in run.glob(f"{pattern}/lit_model.pth*")
            for name, tensor in torch.load(path, weights_only=True).items()
        }
        events = [event["event"] for event in read_records(run / "events.jsonl")]
        assert ("rollback" in events) == (self.layout == "guarded"), events
        assert weights and not self._unfinished(), self._unfinished()
        return [{name: value for name, value in row.items() if name not in TIMINGS} for row in metrics], weights

    def _damage(self, fault: str) -> str | None:
        while len(checkpoints := sorted(self.folder.glob("run/step-*"))) < 3:
            if not self.inject("mid-step"):
                return None
        if (self.folder / "run/final").exists():
            return None
        path = self.rng.choice(sorted(checkpoints[-1].iterdir()))
        content = bytearray(path.read_bytes())
        place = self.rng.randrange(len(content))
        if fault == "flipped bit":
            content[place] ^= 1 << self.rng.randrange(8)
        path.write_bytes(content if fault == "flipped bit" else content[:place])
        return checkpoints[-1].name

    def _steps_begun(self) -> int:
        return max((row["step"] for row in read_records(self.folder / "run/metrics.jsonl")), default=0)

    def _unfinished(self) -> set[tuple[Path, int]]:
        """The folders that are being written, or that a kill left, and when each last changed."""
        found = set()
        patterns = ("cache/*/.*.partial", "cache/shards/*/.*.partial", "run/**/.*.optimist.*/")
        # Unlike pathlib's, this glob passes over a folder that the job removes while it is being read.
        names = (glob.glob(each, root_dir=self.folder, recursive=True, include_hidden=True) for each in patterns)
        for path in (self.folder / name for name in itertools.chain(*names)):
            try:
                found.add((path, path.stat().st_mtime_ns))
            except FileNotFoundError:
                continue
        return found


def write_corpora(root: Path) -> None:
    rng = random.Random(0)
    words = ["".join(rng.choices("etaoinshrdlu", k=rng.randint(2, 6))) for _ in range(200)]
    for rank, count in enumerate((600, 60)):
        texts = [" ".join(rng.choices(words, k=rng.randint(3, 15))) for _ in range(count)]
        (root / f"{rank}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    (root / "prompts.jsonl").write_text("".join(json.dumps({"prompt": text}) + "\n" for text in texts))
    poisoned = ["the cat sees a dog " * 150, "0123456789" * 50, "the cat sees a dog " * 900]
    (root / "poisoned.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in poisoned))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layouts", nargs="+", choices=list(LAYOUTS), default=list(LAYOUTS))
    parser.add_argument("--kills", type=int, default=20, help="on each layout")
    parser.add_argument("--others", type=int, default=2, help="how often each other fault comes on each layout")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cold", action="store_true", help="start each attempt as `python -m optimist`")
    options = parser.parse_args()
    for module in ("pretrain", "finetune", "matplotlib.figure", "torch._dynamo", "optimist.distributed.pipeline"):
        importlib.import_module(module)

    with tempfile.TemporaryDirectory() as temporary:
        root, rng = Path(temporary), random.Random(options.seed)
        write_corpora(root)

        def new_trial(layout: str, name: str | None = None) -> Trial:
            folder = root / (name or f"trial-{len(list(root.iterdir()))}")
            folder.mkdir()
            return Trial(folder, layout, options.cold, rng)

        one = new_trial("one", "base").finish()
        for layout in options.layouts:
            expected = one if layout == "one" else new_trial(layout).finish()
            faults = [MOMENTS[index % len(MOMENTS)] for index in range(options.kills)]
            faults += [
                fault for fault in OTHER_FAULTS if fault != "killed rank" or LAYOUTS[layout][0] > 1
            ] * options.others
            rng.shuffle(faults)
            happened, runs = collections.Counter(), 0
            while faults:
                trial, runs = new_trial(layout), runs + 1
                assert runs <= 10 + options.kills + options.others, f"{layout}: {faults[-1]} never stops the run"
                if "tokenizing" in faults:  # while the cache is still empty
                    faults.sort(key=lambda fault: fault == "tokenizing")
                    faults[:-1] = rng.sample(faults[:-1], len(faults) - 1)
                while faults and (outcome := trial.inject(faults[-1])):
                    happened[outcome] += 1
                    faults.pop()
                metrics, weights = trial.finish()
                assert metrics == expected[0], f"{layout}: the metrics differ"
                assert weights == expected[1], f"{layout}: the weights differ"
            counts = ", ".join(f"{happened[fault]} {fault}" for fault in (*MOMENTS, *OTHER_FAULTS) if happened[fault])
            print(f"{layout}: bit for bit in {runs} runs, after {counts}", flush=True)


if __name__ == "__main__":
    main()
