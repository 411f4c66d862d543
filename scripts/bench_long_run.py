"""What a long run costs: the pause for a save, memory over 10,000 steps, and the time to resume."""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import psutil
from optimist.engine.step import Stepper

from optimist import console
from optimist.checkpoint.logs import METRICS_FILE, read_records
from optimist.checkpoint.manager import Saver
from optimist.config.parse import parse
from pretrain import pretrain

QUIET = "--eval.final_validation false --eval.max_new_tokens 0 --compile false"
TINY = (
    f"{QUIET} --model_config.n_layer 1 --model_config.n_embd 32 --model_config.intermediate_size 64 "
    "--train.max_seq_length 32 --train.global_batch_size 2 --train.max_steps 20000 --train.save_interval 10 "
    "--eval.interval 500 --eval.max_iters 2 --optim.name oftrl --guard.enabled --resume auto"
)


def train(flags: str, folder: Path) -> None:
    with console.muted():
        pretrain(parse([*flags.split(), "--out_dir", str(folder)]))


def ten_thousand_steps(root: Path) -> dict:
    step, resident, ends = Stepper.step, {}, []

    def watched_step(stepper: Stepper) -> dict:
        metrics = step(stepper)
        ends[:] = [time.perf_counter()]
        if metrics["step"] in (1000, 2000, 5000, 10000):
            resident[metrics["step"]] = round(psutil.Process().memory_info().rss / 1e6)
        return metrics

    def to_the_first_step(name: str) -> float:
        started = time.perf_counter()
        train(f"{TINY} --train.max_time 1e-9", root / name)
        return ends[0] - started

    Stepper.step = watched_step
    train(f"{TINY} --train.max_steps 10000 --train.save_interval 100", root / "long")
    train(f"{TINY} --train.max_steps 10", root / "short")
    turns = [[to_the_first_step(name) for name in ("short", "long")] for _ in range(7)]
    Stepper.step = step
    short, long = (round(statistics.median(seconds), 2) for seconds in zip(*turns, strict=True))
    return {"resident_mb_at_step": resident, "seconds_to_resume": {"from step 10": short, "from step 10,000": long}}


def pauses(root: Path) -> dict:
    """Saves take turns at blocking and at going on in the background, in one run of pythia-70m."""
    save, seconds = Saver.save, {False: [], True: []}

    def timed_save(saver: Saver, *given: object) -> None:
        args, started = saver.stepper.args.train, time.perf_counter()
        args.save_in_background = not args.save_in_background
        save(saver, *given)
        seconds[args.save_in_background].append(time.perf_counter() - started)

    Saver.save = timed_save
    flags = "--model_name pythia-70m --optim.name adamw --train.max_seq_length 256 --train.global_batch_size 2"
    train(f"{QUIET} {flags} --train.save_interval 4 --train.max_steps 32 --train.keep_checkpoints 1", root / "run")
    Saver.save = save
    blocking, background = (statistics.median(seconds[mode]) for mode in (False, True))
    steps = [row["step_time_s"] for row in read_records(root / "run" / METRICS_FILE)]
    after_blocking, after_background = (sum(steps[first : first + 4]) for first in (12, 16))
    return {
        "blocking_s": round(blocking, 2),
        "background_s": round(background, 2),
        "ratio": round(background / blocking, 2),
        "four_steps_after_each_s": [round(after_blocking, 1), round(after_background, 1)],
    }


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    for measure in (ten_thousand_steps, pauses):
        with tempfile.TemporaryDirectory() as folder:
            print(json.dumps(measure(Path(folder))), flush=True)
