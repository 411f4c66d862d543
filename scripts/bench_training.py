"""Tokens per second and peak memory of Optimist's pretraining beside litgpt's, with AdamW on both.

Each trainer runs its own loop in its own process, on the same random tokens. They take turns, a few steps at a time,
so that both meet the same machine. The first turn is not counted: it holds litgpt's compilation.
"""

import argparse
import contextlib
import dataclasses
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np

SAMPLES = 4096


class Turns:
    """Called for each micro-batch that a trainer fetches. It holds the trainer while the other has its turn."""

    def __init__(self, pipe: Connection, options: argparse.Namespace) -> None:
        self.pipe, self.fetched, self.started = pipe, 0, 0.0
        self.per_turn = options.steps * options.global_batch // options.micro_batch

    def __call__(self) -> None:
        import torch

        from optimist.engine.speed import peak_memory

        if self.fetched % self.per_turn == 0:
            device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
            if device.type == "cuda":
                torch.cuda.synchronize()
            self.pipe.send((time.perf_counter() - self.started, peak_memory(device)))
            try:
                self.pipe.recv()
            except EOFError:
                raise SystemExit(0) from None
            self.started = time.perf_counter()
        self.fetched += 1


def random_tokens(length: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, 32000, SAMPLES * length + 1, dtype=np.uint16)


def run_litgpt(turns: Turns, options: argparse.Namespace, folder: Path) -> None:
    import lightning
    import torch
    from litgpt import Config, pretrain
    from litgpt.args import EvalArgs, TrainArgs
    from litgpt.data import DataModule
    from torch.utils.data import DataLoader

    length = options.length
    samples = torch.from_numpy(random_tokens(length).astype(np.int32)).unfold(0, length + 1, length)

    def collate(rows: list[torch.Tensor]) -> torch.Tensor:
        turns()
        return torch.stack(rows)

    class RandomTokens(DataModule):
        def connect(self, **_: object) -> None:
            pass

        def train_dataloader(self) -> DataLoader:
            return DataLoader(samples, options.micro_batch, collate_fn=collate, drop_last=True)

        def val_dataloader(self) -> DataLoader:
            return DataLoader(samples, options.micro_batch)

    logger = lightning.fabric.loggers.TensorBoardLogger(folder)
    fabric = lightning.Fabric(devices=1, precision=options.precision, loggers=[logger])
    train = TrainArgs(
        global_batch_size=options.global_batch,
        micro_batch_size=options.micro_batch,
        max_seq_length=length,
        max_tokens=10**12,
        max_norm=1.0,
        save_interval=None,
    )
    unused = dict.fromkeys(("initial_checkpoint_dir", "tokenizer_dir", "tokenizer"))
    config = Config.from_name(options.model)
    pretrain.main(
        fabric, devices=1, seed=42, resume=False, config=config, data=RandomTokens(), out_dir=folder, train=train,
        eval=EvalArgs(interval=10**9), optimizer="AdamW", **unused,
    )  # fmt: skip


def run_optimist(turns: Turns, options: argparse.Namespace, folder: Path) -> None:
    from optimist.cli.arguments import parse
    from optimist.data.stream import Batch, Windows
    from optimist.engine.claiming import claimed_folder
    from optimist.engine.launch import launched
    from optimist.engine.loop import Loop
    from pretrain import build_task

    class RandomTokens(Windows):
        def batch(self, indices: range) -> Batch:
            turns()
            return super().batch(indices)

    (folder / "text.txt").write_text("A stand-in corpus, which random tokens replace. " * options.length)
    flags = {
        "model_name": options.model,
        "devices": 1,
        "precision": options.precision,
        "compile": options.compile,
        "out_dir": folder / "run",
        "data.path": folder / "text.txt",
        "data.cache_dir": folder,
        "optim.name": options.optimizer,
        "train.global_batch_size": options.global_batch,
        "train.micro_batch_size": options.micro_batch,
        "train.max_seq_length": options.length,
        "train.max_steps": options.steps * (options.turns + 2),
        "train.lr_warmup_steps": 0,
    }
    args = parse([f"--{key}={value}" for key, value in flags.items()])
    with launched(args) as fabric, claimed_folder(fabric, args, "pretrain") as run_folder:
        _, _, task = build_task(args, run_folder)
        task = dataclasses.replace(task, train=RandomTokens(random_tokens(options.length), options.length))
        Loop(fabric, args, run_folder, task).run()


TRAINERS = {"litgpt": run_litgpt, "optimist": run_optimist}


def worker(name: str, pipe: Connection, options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder, open(os.devnull, "w") as null, contextlib.redirect_stdout(null):
        TRAINERS[name](Turns(pipe, options), options, Path(folder))


def take_turns(options: argparse.Namespace) -> dict[str, list[tuple[float, int]]]:
    """Each trainer's seconds and peak bytes, turn by turn."""
    context, pipes = multiprocessing.get_context("spawn"), {}
    turns: dict[str, list[tuple[float, int]]] = {name: [] for name in TRAINERS}
    with contextlib.ExitStack() as stack:
        for name in TRAINERS:
            pipes[name], theirs = context.Pipe()
            process = context.Process(target=worker, args=(name, theirs, options))
            process.start()
            stack.callback(process.kill)
            stack.callback(process.join, 10)
            stack.callback(pipes[name].close)
            theirs.close()
            pipes[name].recv()
        for _ in range(options.turns + 1):
            for name, pipe in pipes.items():
                pipe.send(True)
                turns[name].append(pipe.recv())
    return turns


def measure(options: argparse.Namespace) -> dict[str, dict[str, float]]:
    turns = take_turns(options)
    tokens = options.steps * options.global_batch * options.length
    speeds = {name: [tokens / seconds for seconds, _ in results[1:]] for name, results in turns.items()}
    ratios = [ours / theirs for ours, theirs in zip(speeds["optimist"], speeds["litgpt"], strict=True)]
    report = {
        name: {"tokens_per_s": round(statistics.median(speeds[name])), "peak_mb": round(results[-1][1] / 1e6)}
        for name, results in turns.items()
    }
    report["ratio"] = {
        "tokens_per_s": round(statistics.median(ratios), 2),
        "slowest_turn": round(min(ratios), 2),
        "fastest_turn": round(max(ratios), 2),
        "peak_mb": round(report["optimist"]["peak_mb"] / report["litgpt"]["peak_mb"], 2),
    }
    return report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--model", default="pythia-14m", help="a litgpt model")
    parser.add_argument("--precision", default="32-true", help="for both trainers")
    parser.add_argument("--compile", default="auto", help="Optimist's; litgpt always compiles")
    parser.add_argument("--optimizer", default="adamw", help="Optimist's; litgpt always takes AdamW")
    parser.add_argument("--global-batch", type=int, default=16, help="samples a step")
    parser.add_argument("--micro-batch", type=int, default=8, help="must divide the global batch")
    parser.add_argument("--length", type=int, default=256, help="tokens a sample")
    parser.add_argument("--steps", type=int, default=2, help="steps a turn")
    parser.add_argument("--turns", type=int, default=5, help="counted turns of each trainer")
    options = parser.parse_args()
    if options.global_batch % options.micro_batch:
        parser.error("litgpt needs a micro-batch that divides the global batch")
    for name, figures in measure(options).items():
        print(f"{name:<9}{json.dumps(figures)}")


if __name__ == "__main__":
    main()
