"""Shows what GRPO teaches SmolLM2-135M-Instruct on a generated task, with each optimizer.

The task is to name the largest of four numbers. A short supervised warmup teaches only the reply's form: each of its
answers is one of the four at random. A run that is in `--out_dir` already is not repeated.
"""

import argparse
import contextlib
import io
import json
import random
import statistics
from pathlib import Path

import optimist

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WARMUP_ROWS, HELD_OUT, PROMPTS_PER_STEP = 48, 100, 4


def questions(count: int, seed: str, choose=max) -> list[dict]:
    generator, rows = random.Random(seed), []
    for _ in range(count):
        numbers = generator.sample(range(10, 100), 4)
        question = f"Which is largest: {', '.join(map(str, numbers))}?"
        turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]
        rows.append({"prompt": turns, "answer": str(choose(numbers))})
    return rows


def finetune(folder: Path, options: dict, **data: list[dict]) -> list[dict]:
    """The lines of its metrics."""
    if not (folder / "final").exists():
        common = {"out_dir": folder, "resume": "auto", "lora.r": 8, "logger_name": "none", "eval.max_new_tokens": 0}
        with contextlib.redirect_stdout(io.StringIO()):
            optimist.finetune(optimist.load_config("finetune", overrides=common | options), **data)
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out_dir", type=Path, default=Path("out/grpo"))
    parser.add_argument("--optimizers", nargs="+", default=["adamw", "muon", "omuon", "osoap"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--rate", type=float, help="by default the derived one")
    options = parser.parse_args()
    optimist.keep_freed_memory()

    warmup = options.out_dir / "warmup"
    rows = questions(WARMUP_ROWS, "warmup", random.Random(0).choice)
    chats = [{"messages": [*row["prompt"], {"role": "assistant", "content": row["answer"]}]} for row in rows]
    finetune(warmup, {"checkpoint_dir": MODEL, "train.global_batch_size": 4, "data.split": "1,0"}, dataset=chats)

    data = {"dataset": questions(options.steps * PROMPTS_PER_STEP, "train"), "val_dataset": questions(HELD_OUT, "test")}
    settings = {"checkpoint_dir": warmup, "objective": {"name": "grpo", "rewards": "exact_answer", "max_new_tokens": 6}}
    settings |= {"train.global_batch_size": PROMPTS_PER_STEP, "eval.interval": options.steps}
    settings |= {"optim.learning_rate": options.rate} if options.rate else {}
    for name in options.optimizers:
        finals = []
        for seed in options.seeds:
            folder = options.out_dir / f"{name}-{options.rate or 'derived'}-{options.steps}-{seed}"
            first, *steps = finetune(folder, settings | {"optim.name": name, "seed": seed}, **data)
            finals.append(steps[-1]["val_reward"])
            rate, seconds = max(step["lr"] for step in steps), sum(step["step_time_s"] for step in steps)
            accuracy = f"from {first['val_reward']:.0%} to {finals[-1]:.0%}"
            print(f"{name} at {rate:.2g}, seed {seed}: {accuracy} in {seconds:.0f} s of steps", flush=True)
        print(f"{name}: {statistics.mean(finals):.1%} on average", flush=True)


if __name__ == "__main__":
    main()
