"""What a long run costs: the pause for a save, memory over 10,000 steps, and the time to resume."""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import psutil

import optimist
from optimist.checkpoint.logs import read_records
from optimist.config.parse import parse
from optimist.storage.layout import METRICS_FILE
from optimist.utils import console

QUIET = "--data.built_in true --eval.final_validation false --eval.max_new_tokens 0 --compile false"
TINY = (
    f"{QUIET} --model_config.n_layer 1 --model_config.n_embd 32 --model_config.intermediate_size 64 "
    "--train.max_seq_length 32 --train.global_batch_size 2 --train.max_steps 20000 --train.save_interval 10 "
    "--eval.interval 500 --eval.max_iters 2 --optim.name oftrl --guard.enabled --resume auto"
)


def train(flags: str, folder: Path, callback: optimist.Callback) -> None:
    with console.muted():
        optimist.pretrain(parse([*flags.split(), "--out_dir", str(folder)]), callbacks=[callback])


class Watch(optimist.Callback):
    def __init__(self) -> None:
        self.resident_mb, self.step_ended = {}, 0.0

    def on_step_end(self, trainer: optimist.TrainerView, metrics: dict) -> None:
        self.step_ended = time.perf_counter()
        if metrics["step"] in (1000, 2000, 5000, 10000):
            self.resident_mb[metrics["step"]] = round(psutil.Process().memory_info().rss / 1e6)


def ten_thousand_steps(root: Path) -> dict:
    watch = Watch()

    def to_the_first_step(name: str) -> float:
        started = time.perf_counter()
        train(f"{TINY} --train.max_time 1e-9", root / name, watch)
        return watch.step_ended - started

    train(f"{TINY} --train.max_steps 10000 --train.save_interval 100", root / "long", watch)
    train(f"{TINY} --train.max_steps 10", root / "short", watch)
    turns = [[to_the_first_step(name) for name in ("short", "long")] for _ in range(7)]
    short, long = (round(statistics.median(seconds), 2) for seconds in zip(*turns, strict=True))
    resume_seconds = {"from step 10": short, "from step 10,000": long}
    return {"resident_mb_at_step": watch.resident_mb, "seconds_to_resume": resume_seconds}


class TimeSaves(optimist.Callback):
    """Saves take turns at blocking and at running in the background. A save falls between a step and its log line."""

    def __init__(self) -> None:
        self.seconds = {False: [], True: []}

    def on_step_end(self, trainer: optimist.TrainerView, metrics: dict) -> None:
        if metrics["step"] % 4 == 0:
            trainer.args.train.save_in_background = not trainer.args.train.save_in_background
        self.step_ended = time.perf_counter()

    def on_log(self, trainer: optimist.TrainerView, metrics: dict) -> None:
        if metrics["step"] % 4 == 0:
            self.seconds[trainer.args.train.save_in_background].append(time.perf_counter() - self.step_ended)


def pauses(root: Path) -> dict:
    timer = TimeSaves()
    flags = "--model_name pythia-70m --optim.name adamw --train.max_seq_length 256 --train.global_batch_size 2"
    flags += " --train.save_interval 4 --train.max_steps 33 --train.keep_checkpoints 1"
    train(f"{QUIET} {flags}", root / "run", timer)
    blocking, background = (statistics.median(timer.seconds[mode]) for mode in (False, True))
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
    optimist.keep_freed_memory()  # as the command does
    for measure in (ten_thousand_steps, pauses):
        with tempfile.TemporaryDirectory() as folder:
            print(json.dumps(measure(Path(folder))), flush=True)
