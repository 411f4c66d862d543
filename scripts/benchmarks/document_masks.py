"""Pretraining's tokens per second with `data.mask_documents` and without, in turns, on a corpus of yours."""

import argparse
import functools
import statistics
from pathlib import Path

from runner import Turns, parse, take_turns


def train(is_masked: bool, turns: Turns, options: argparse.Namespace, folder: Path) -> None:
    import optimist

    optimist.keep_freed_memory()
    overrides = {
        **{"size": options.size, "out_dir": folder / "run", "precision": options.precision, "optim.name": "adamw"},
        "data": {"path": options.corpus, "mask_documents": is_masked},
        "train.max_seq_length": options.length,
        "train.global_batch_size": options.global_batch,
        "train.micro_batch_size": options.micro_batch,
        "train.max_steps": options.steps * (options.turns + 2),
    }
    optimist.pretrain(optimist.load_config("pretrain", overrides=overrides), callbacks=[turns.as_callback()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("--size", default="3M")
    parser.add_argument("--length", type=int, default=1024)
    options = parse(parser)
    sides = {"plain": functools.partial(train, False), "masked": functools.partial(train, True)}
    timings = take_turns(sides, options, lambda: None)
    ratios = [
        plain / masked for (plain, _), (masked, _) in zip(timings["plain"][1:], timings["masked"][1:], strict=True)
    ]
    print(f"With masks: {statistics.median(ratios):.2f} times the speed ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
