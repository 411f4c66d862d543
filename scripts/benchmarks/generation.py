"""New tokens per second of `optimist generate --data.path`, beside transformers' batched `generate`.

Both run in fp32, each in its own process, and take turns. A first turn at each batch size finds each side's best.
transformers pads on the left, and gets its prompts sorted by length. Tokens after a row's stop token are not counted.
"""

import argparse
import json
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from runner import each_allocator_setting

SAMPLING = dict(temperature=0.8, top_k=50)


class Job(NamedTuple):
    """One sample is greedy."""

    model: str
    prompts: tuple[str, ...]
    samples: int
    new_tokens: int


@cache
def open_transformers(name: str) -> tuple[Any, Any]:
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    return tokenizer, transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()


def with_transformers(job: Job, batch_size: int) -> int:
    tokenizer, model = open_transformers(job.model)
    prompts = sorted(job.prompts, key=lambda text: len(tokenizer.encode(text)))
    chats = [[{"role": "user", "content": text}] for text in prompts for _ in range(job.samples)]
    options = dict(do_sample=True, **SAMPLING) if job.samples > 1 else dict(do_sample=False)
    count = 0
    for start in range(0, len(chats), batch_size):
        inputs = tokenizer.apply_chat_template(
            chats[start : start + batch_size], add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        rows = model.generate(**inputs, max_new_tokens=job.new_tokens, **options)[:, inputs["input_ids"].size(1) :]
        stop = tokenizer.eos_token_id
        count += sum(row.index(stop) + 1 if stop in row else len(row) for row in rows.tolist())
    return count


@cache
def open_optimist(name: str) -> Any:
    import optimist
    from optimist.utils.process import keep_freed_memory

    keep_freed_memory()  # as the command does
    return optimist.load(name)


def with_optimist(job: Job, batch_size: int) -> int:

    from optimist.utils import console

    options = dict(samples=job.samples, **SAMPLING) if job.samples > 1 else dict(temperature=0)
    with tempfile.TemporaryDirectory() as folder, console.muted():
        rows, out = Path(folder, "rows.jsonl"), Path(folder, "replies.jsonl")
        rows.write_text("".join(json.dumps({"instruction": text}) + "\n" for text in job.prompts))
        model = open_optimist(job.model)
        counts = model.generate_file(rows, out, max_new_tokens=job.new_tokens, batch_size=batch_size, **options)
    return counts["new_tokens"]


def timed(side: Callable[[Job, int], int], job: Job, batch_size: int) -> float:
    started = time.perf_counter()
    return side(job, batch_size) / (time.perf_counter() - started)


def make_jobs(model: str, data: Path) -> dict[str, Job]:
    import transformers

    rows = [json.loads(line) for line in data.read_text(encoding="utf-8").splitlines()]
    questions = tuple(row["instruction"] for row in rows[:: len(rows) // 64][:64])
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    empty = tokenizer.apply_chat_template([{"role": "user", "content": ""}], add_generation_prompt=True)["input_ids"]
    answers = (tokenizer.encode(row["output"]) for row in rows)
    long = [tokenizer.decode(ids[: 400 - len(empty)]) for ids in answers if len(ids) >= 400][:8]
    return {
        "64 questions, greedy replies of up to 128 tokens": Job(model, questions, 1, 128),
        "8 prompts of 400 tokens, 8 samples of 32 tokens each": Job(model, tuple(long), 8, 32),
    }


def compare(job: Job, options: argparse.Namespace, best: dict[Callable, int]) -> None:
    """It fills `best` if that is empty."""
    sides, context = (with_transformers, with_optimist), multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        pools = {side: stack.enter_context(ProcessPoolExecutor(1, context)) for side in sides}

        def speed(side: Callable, batch_size: int, job: Job = job) -> float:
            return pools[side].submit(timed, side, job, batch_size).result()

        for side in sides:
            speed(side, 8, job._replace(prompts=job.prompts[:1], new_tokens=2))  # it loads the model
            if side not in best:
                speeds = {size: round(speed(side, size), 1) for size in options.batch_sizes}
                best[side] = max(speeds, key=speeds.__getitem__)
                print(f"  {side.__name__}, by batch size: {speeds}", flush=True)
        turns = [[speed(side, best[side]) for side in sides] for _ in range(options.turns)]
    theirs, ours = map(statistics.median, zip(*turns, strict=True))
    ratios = sorted(ours / theirs for theirs, ours in turns)
    spread = f"{statistics.median(ratios):.2f} times ({ratios[0]:.2f} to {ratios[-1]:.2f})"
    print(f"  transformers {theirs:.0f} new tokens/s, Optimist {ours:.0f}: {spread}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="JSON lines with an instruction and an output, such as MedQuAD")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[16, 32, 64])
    parser.add_argument("--turns", type=int, default=3)
    options = parser.parse_args()
    for title, job in make_jobs(options.model, options.data).items():
        print(title, flush=True)
        best: dict[Callable, int] = {}
        for _ in each_allocator_setting():
            compare(job, options, best)


if __name__ == "__main__":
    main()
