"""Whether `--size auto` ends in time, and whether a smaller or a larger model would have done better in that time.

    python scripts/benchmarks/size_auto.py corpora/kernel-manual.jsonl --seconds 60

Each other size gets the recipe of `--size`, and as many tokens as fit in auto's training time. The sizes have different
tokenizers, so they are compared in bits per byte, on the whole validation split. Keep the machine idle.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import optimist
from args import PretrainArgs
from optimist.checkpoint.logs import read_records
from optimist.planning.size import count_parameters, nearest_size
from optimist.storage.layout import METRICS_FILE

FACTORS = (1 / 3, 3)
TIMED_STEPS = 60


class Run(NamedTuple):
    parameters: int
    tokens: int
    tokens_per_s: float
    training_seconds: float
    seconds: float
    bits_per_byte: float | None
    """None if the run was stopped before its end."""

    def __str__(self) -> str:
        result = "unfinished" if self.bits_per_byte is None else f"{self.bits_per_byte:.4f} bits per byte"
        return (
            f"{self.parameters:>11,} parameters {self.tokens:>12,} tokens {self.training_seconds:6.1f} s of training, "
            f"{self.seconds:6.1f} s in all, {result}"
        )


def train(*flags: object) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        command = [sys.executable, "-m", "optimist", "pretrain", "--out_dir", folder, *map(str, flags)]
        process = subprocess.run(command, capture_output=True, text=True)
        seconds = time.perf_counter() - started
        if not Path(folder, METRICS_FILE).exists():
            raise SystemExit(process.stderr)
        rows = list(read_records(Path(folder, METRICS_FILE)))
        fields = optimist.load_config("pretrain", Path(folder, "config.yaml")).model_config
        is_finished = Path(folder, "final").exists()
    return Run(
        count_parameters(fields, is_tied=False),
        rows[-1]["tokens"],
        statistics.median(row["tokens_per_s"] for row in rows),
        sum(row["step_time_s"] for row in rows),
        seconds,
        rows[-1]["val_bpb"] if is_finished else None,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus")
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--runs", type=int, default=5, help="of auto, each with its own seed")
    parser.add_argument("--other-runs", type=int, default=2, help="of each other size")
    parser.add_argument("--split", default="99.5,0.5", help="small enough that one validation covers its whole part")
    options = parser.parse_args()
    shared = ("--data.path", options.corpus, "--data.split", options.split)

    runs = []
    for seed in range(options.runs):
        runs.append(train(*shared, "--size", "auto", "--train.max_time", options.seconds, "--seed", seed))
        print(f"auto   {runs[-1]}, {runs[-1].seconds / options.seconds:.2f} of the time", flush=True)

    auto = sorted(runs, key=lambda run: run.training_seconds)[len(runs) // 2]
    for factor in FACTORS:
        size = nearest_size(PretrainArgs(), factor * auto.parameters)
        flags = (*shared, "--size", size, "--compile", "false", "--train.max_tokens")
        timed = train(*flags, round(auto.tokens / factor), "--train.max_steps", TIMED_STEPS)
        tokens = round(timed.tokens_per_s * auto.training_seconds)
        for seed in range(options.other_runs):
            print(f"x {factor:.2f} {train(*flags, tokens, '--seed', seed)}", flush=True)


if __name__ == "__main__":
    main()
