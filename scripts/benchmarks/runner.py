"""Lets two trainers take turns, each in its own process and its own loop, so that both meet the same machine."""

import argparse
import contextlib
import functools
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest import mock


class Turns:
    """Called for each micro-batch that a trainer fetches. It holds the trainer while the other has its turn."""

    def __init__(self, pipe: Connection, options: argparse.Namespace) -> None:
        self.pipe, self.fetched, self.started = pipe, 0, 0.0
        self.per_turn = options.steps * options.global_batch // options.micro_batch

    def __call__(self) -> None:
        import torch

        from optimist.callbacks.throughput import peak_memory

        if self.fetched % self.per_turn == 0:
            device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
            if device.type == "cuda":
                torch.cuda.synchronize()
            seconds = time.perf_counter() - self.started
            torch.cuda.empty_cache()  # or two large models would not fit
            self.pipe.send((seconds, peak_memory(device)))
            try:
                self.pipe.recv()
            except EOFError:
                raise SystemExit(0) from None
            self.started = time.perf_counter()
        self.fetched += 1

    def as_callback(self) -> Any:
        import optimist

        turns = self

        class TakeTurns(optimist.Callback):
            def on_step_start(self, trainer: optimist.TrainerView) -> None:
                for _ in range(trainer.args.train.gradient_accumulation_iters(devices=1)):
                    turns()

        return TakeTurns()


Trainer = Callable[[Turns, argparse.Namespace, Path], None]
Timings = dict[str, list[tuple[float, int]]]
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "20000000000"}


def parse(parser: argparse.ArgumentParser) -> argparse.Namespace:
    parser.add_argument("--precision", default="32-true", help="for both trainers")
    parser.add_argument("--global-batch", type=int, default=16, help="samples a step")
    parser.add_argument("--micro-batch", type=int, default=8, help="must divide the global batch")
    parser.add_argument("--peer-micro-batch", type=int, default=parser.get_default("peer_micro_batch"), help="if other")
    parser.add_argument("--steps", type=int, default=parser.get_default("steps") or 2, help="steps a turn")
    parser.add_argument("--turns", type=int, default=5, help="counted turns of each trainer, after one that is not")
    options = parser.parse_args()
    options.peer_micro_batch = options.peer_micro_batch or options.micro_batch
    if options.global_batch % options.micro_batch or options.global_batch % options.peer_micro_batch:
        parser.error("litgpt needs a micro-batch that divides the global batch")
    return options


def compare(
    peer: Trainer,
    optimist: Trainer,
    options: argparse.Namespace,
    unit: str,
    per_sample: int = 1,
    after_a_round: Callable[[], object] = lambda: None,
    peer_name: str = "litgpt",
) -> float:
    """Prints each trainer's median speed and peak memory, and the ratios. Returns Optimist's speed."""
    trainers = {peer_name: functools.partial(_at_peers_micro_batch, peer), "optimist": optimist}
    speeds = []
    for _ in each_allocator_setting():
        speeds.append(_report(take_turns(trainers, options, after_a_round), options, unit, per_sample, peer_name))
    return speeds[0]


def each_allocator_setting() -> Iterator[None]:
    """Optimist has glibc keep freed memory, which anyone can ask of a peer too. So a comparison is made both ways."""
    print("As installed:", flush=True)
    yield
    print("With", *(f"{name}={value}" for name, value in KEEP_FREED_MEMORY.items()), "for every side:", flush=True)
    with mock.patch.dict(os.environ, KEEP_FREED_MEMORY):
        yield


def _at_peers_micro_batch(peer: Trainer, turns: Turns, options: argparse.Namespace, folder: Path) -> None:
    options.micro_batch = options.peer_micro_batch
    peer(Turns(turns.pipe, options), options, folder)


def _report(turns: Timings, options: argparse.Namespace, unit: str, per_sample: int, peer_name: str) -> float:
    work = options.steps * options.global_batch * per_sample
    speeds = {name: [work / seconds for seconds, _ in results[1:]] for name, results in turns.items()}
    ratios = [ours / theirs for ours, theirs in zip(speeds["optimist"], speeds[peer_name], strict=True)]
    report = {
        name: {unit: float(f"{statistics.median(speeds[name]):.4g}"), "peak_mb": round(results[-1][1] / 1e6)}
        for name, results in turns.items()
    }
    report["ratio"] = {
        unit: round(statistics.median(ratios), 3),
        "slowest_turn": round(min(ratios), 2),
        "fastest_turn": round(max(ratios), 2),
        "peak_mb": round(report["optimist"]["peak_mb"] / report[peer_name]["peak_mb"], 2),
    }
    for name, figures in report.items():
        print(f"{name:<9}{json.dumps(figures)}")
    return report["optimist"][unit]


def _work(trainer: Trainer, pipe: Connection, options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder, open(os.devnull, "w") as null, contextlib.redirect_stdout(null):
        trainer(Turns(pipe, options), options, Path(folder))


def take_turns(
    trainers: dict[str, Trainer], options: argparse.Namespace, after_a_round: Callable[[], object]
) -> Timings:
    """Each trainer's seconds and peak bytes, turn by turn."""
    context, pipes = multiprocessing.get_context("spawn"), {}
    turns: Timings = {name: [] for name in trainers}
    with contextlib.ExitStack() as stack:
        for name, trainer in trainers.items():
            pipes[name], theirs = context.Pipe()
            process = context.Process(target=_work, args=(trainer, theirs, options))
            process.start()
            stack.callback(process.kill)
            stack.callback(process.join, 10)
            stack.callback(pipes[name].close)
            theirs.close()
        for pipe in pipes.values():
            pipe.recv()
        for _ in range(options.turns + 1):
            for name, pipe in pipes.items():
                pipe.send(True)
                turns[name].append(pipe.recv())
            after_a_round()
    return turns
