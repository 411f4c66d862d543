"""Time and memory to the first step of finetuning on many chats, with an empty cache and again with a full one.

Each run is the real command, on a tiny model with SmolLM2's tokenizer. Memory is the peak of the summed proportional
set sizes of its processes, so pages that they share count once. It needs Linux.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

WORDS = "the a river stone cat dog bird sees likes finds small green morning harbor under over quickly and then".split()  # noqa: SIM905
MODEL = "--model_config.n_layer 1 --model_config.n_head 2 --model_config.n_embd 16 --model_config.vocab_size 49152"
QUIET = "--train.max_steps 1 --eval.max_new_tokens 0 --eval.final_validation false --logger_name none"


def write_chats(path: Path, count: int) -> None:
    """Of two exchanges each."""
    rng = random.Random(0)
    with path.open("w", encoding="utf-8") as file:
        for _ in range(count):
            texts = (" ".join(rng.choices(WORDS, k=rng.randint(5, 40))) + "." for _ in range(4))
            turns = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
            file.write(json.dumps({"messages": turns}) + "\n")


def run(command: str, folder: Path) -> tuple[float, float]:
    """Seconds until the first step is logged, and the peak megabytes."""
    started, seconds, peak = time.perf_counter(), None, 0
    words = [sys.executable, "-m", "optimist", *command.split()]
    metrics = folder / words[-1] / "metrics.jsonl"
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen(words, cwd=folder, stdout=log, stderr=subprocess.STDOUT)
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, sum(each.memory_full_info().pss for each in (process, *process.children(True))))
            if seconds is None and metrics.exists() and metrics.stat().st_size:
                seconds = time.perf_counter() - started
            time.sleep(0.25)
        if process.returncode:
            log.seek(0)
            raise SystemExit(log.read())
    return seconds or time.perf_counter() - started, peak / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--chats", type=int, nargs="+", default=[1000, 100_000, 1_000_000], help="the sizes to try")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="with a chat template")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, common = Path(name), f"{QUIET} --data.cache_dir cache --train.global_batch_size 2"
        (folder / "text.txt").write_text(" ".join(WORDS * 500))
        pretrain = f"pretrain {MODEL} {common} --tokenizer_dir {options.tokenizer} --data.path text.txt"
        run(f"{pretrain} --train.max_seq_length 16 --out_dir base", folder)
        for count in options.chats:
            write_chats(folder / f"{count}.jsonl", count)
            command = f"finetune base {common} --data.path {count}.jsonl --eval.initial_validation false"
            first, second = (run(f"{command} --out_dir run-{count}-{attempt}", folder) for attempt in range(2))
            size = (folder / f"{count}.jsonl").stat().st_size / 1e6
            print(
                f"{count:>10,} chats, {size:,.0f} MB: first run {first[0]:.1f} s and {first[1]:,.0f} MB, "
                f"second run {second[0]:.1f} s and {second[1]:,.0f} MB",
                flush=True,
            )


if __name__ == "__main__":
    main()
