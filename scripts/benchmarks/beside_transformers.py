"""Tokens per second and peak memory of finetuning on Optimist's two backends, beside transformers' Trainer and peft.

All three train in fp32 with fused AdamW, clipping and no activation checkpointing, on the same steps, with the loss on
the replies. The file is sorted by length and cut into steps, so the Trainer pads less than group_by_length would make
it. The timed steps are spread evenly over the lengths. Padding is not counted. The sides take turns, a step at a time,
each at the micro-batch that a search on a step of median length finds fastest.
"""

import argparse
import contextlib
import functools
import itertools
import json
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from runner import Turns, each_allocator_setting, take_turns

PEER = "trainer"
SIDES = ("native", "transformers", PEER)
RANK, ALPHA, LEARNING_RATE, WEIGHT_DECAY = 8, 16, 1e-5, 0.02
Step = list[dict[str, Any]]


def read_steps(options: argparse.Namespace) -> list[Step]:
    """All global batches of the file, from the shortest to the longest."""
    import transformers

    tokenizer, examples = transformers.AutoTokenizer.from_pretrained(options.model), []
    for row in map(json.loads, options.data.read_text(encoding="utf-8").splitlines()):
        prompt = f"{row['instruction']}\n{row.get('input') or ''}".strip() + "\nAnswer:"
        completion = " " + row["output"].strip()
        ids = [*tokenizer.encode(prompt + completion), tokenizer.eos_token_id]
        start = len(tokenizer.encode(prompt))
        if len(ids) <= options.length:
            labels = [-100] * start + ids[start:]
            examples.append({"prompt": prompt, "completion": completion, "input_ids": ids, "labels": labels})
    examples.sort(key=lambda example: len(example["input_ids"]))
    size = options.global_batch
    return [examples[start : start + size] for start in range(0, len(examples) - size + 1, size)]


def train(side: str, steps: list[Step], micro_batch: int, before_step: Callable, options: argparse.Namespace) -> None:
    """Calls `before_step(losses so far)` before each step and after the last, until that raises SystemExit."""
    examples = [example for step in (*steps, steps[0]) for example in step]
    with tempfile.TemporaryDirectory() as folder, open(os.devnull, "w") as null, contextlib.redirect_stdout(null):
        run = run_trainer if side == PEER else functools.partial(run_optimist, side)
        run(examples, micro_batch, before_step, options, Path(folder))


def run_trainer(
    examples: Step, micro_batch: int, before_step: Callable, options: argparse.Namespace, folder: Path
) -> None:
    import torch
    import transformers

    class BeforeStep(transformers.TrainerCallback):
        def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            before_step([line["loss"] for line in state.log_history])

    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(
        options.model, dtype=torch.float32, attn_implementation="sdpa", use_cache=False
    )
    if options.mode == "lora":
        import peft

        adapter = peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
        model = peft.get_peft_model(model, adapter)
    args = transformers.TrainingArguments(
        output_dir=folder,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=options.global_batch // micro_batch,
        train_sampling_strategy="sequential",  # the examples are grouped already
        optim="adamw_torch_fused",
        learning_rate=LEARNING_RATE,
        weight_decay=WEIGHT_DECAY,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        dataloader_pin_memory=torch.cuda.is_available(),
    )
    rows = [{name: example[name] for name in ("input_ids", "labels")} for example in examples]
    pad = transformers.DataCollatorForSeq2Seq(tokenizer)
    transformers.Trainer(model, args, pad, rows, callbacks=[BeforeStep()]).train()


def run_optimist(
    backend: str, examples: Step, micro_batch: int, before_step: Callable, options: argparse.Namespace, folder: Path
) -> None:
    import optimist

    losses: list[float] = []

    class BeforeStep(optimist.Callback):
        def on_step_start(self, trainer: optimist.TrainerView) -> None:
            before_step(losses)

        def on_step_end(self, trainer: optimist.TrainerView, metrics: optimist.Metrics) -> None:
            losses.append(float(metrics["loss"]))

    optimist.keep_freed_memory()  # as the command does
    overrides = {
        "checkpoint_dir": options.model,
        "model_backend": backend,
        "devices": 1,
        "precision": "32-true",
        "compile": False,
        "logger_name": "none",
        "out_dir": folder / "run",
        "data.split": "1,0",
        "data.shuffle": False,
        "train.global_batch_size": options.global_batch,
        "train.micro_batch_size": micro_batch,
        "train.max_seq_length": options.length,
        "optim.learning_rate": LEARNING_RATE,
        "optim.weight_decay": WEIGHT_DECAY,
        **({"lora.r": RANK, "lora.alpha": ALPHA} if options.mode == "lora" else {}),
    }
    rows = [{name: example[name] for name in ("prompt", "completion")} for example in examples]
    optimist.finetune(optimist.load_config("finetune", overrides=overrides), dataset=rows, callbacks=[BeforeStep()])


def search(side: str, steps: list[Step], options: argparse.Namespace) -> dict[int, float]:
    """Seconds for the second step, by micro-batch. From the middle size, it goes each way while that is faster."""
    import torch

    def seconds_at(micro_batch: int) -> float:
        times = []

        def before_step(losses: list[float]) -> None:
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            times.append(time.perf_counter())
            if len(losses) == 2:
                raise SystemExit

        with contextlib.suppress(SystemExit):
            train(side, steps, micro_batch, before_step, options)
        return times[2] - times[1]

    sizes = [size for size in range(1, options.global_batch + 1) if options.global_batch % size == 0]
    middle, seconds = len(sizes) // 2, {}
    for direction in (sizes[middle:], sizes[middle::-1]):
        for size in direction:
            seconds[size] = seconds.get(size) or seconds_at(size)
            if seconds[size] > min(seconds.values()):
                break
    return seconds


def take_part(
    side: str, steps: list[Step], micro_batch: int, turns: Turns, options: argparse.Namespace, folder: Path
) -> None:
    """Hands over before each step. Calling `turns` would import Optimist, and add to the Trainer's memory."""
    import torch

    def before_step(losses: list[float]) -> None:
        if len(losses) == 1:
            (options.scratch / side).write_text(str(losses[0]))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        if torch.cuda.is_available():
            torch.cuda.synchronize()
            peak = torch.cuda.max_memory_allocated()
        turns.pipe.send((time.perf_counter() - turns.started, peak))
        try:
            turns.pipe.recv()
        except EOFError:
            raise SystemExit(0) from None
        turns.started = time.perf_counter()

    train(side, steps, micro_batch, before_step, options)


def in_own_process(function: Callable, *arguments: Any) -> Any:
    """Keeps this process small, since a child's peak memory may start from its parent's."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def measure(all_steps: list[Step], given: list[int] | None, options: argparse.Namespace) -> None:
    micro_batches = dict(zip(SIDES, given or (), strict=False))
    for side in () if given else SIDES:
        seconds = in_own_process(search, side, [all_steps[0], all_steps[len(all_steps) // 2]], options)
        micro_batches[side] = min(seconds, key=seconds.__getitem__)
        found = ", ".join(f"{seconds[size]:.2f} s at {size}" for size in sorted(seconds))
        print(f"{options.mode:<5}{side:<13}a step takes {found}", flush=True)

    timed = [all_steps[(2 * turn + 1) * len(all_steps) // (2 * options.turns)] for turn in range(options.turns)]
    steps = [timed[0], *timed]  # the first turn is not counted
    sides: Any = {side: functools.partial(take_part, side, steps, micro_batches[side]) for side in SIDES}
    with tempfile.TemporaryDirectory() as scratch:
        options.scratch = Path(scratch)
        turns = take_turns(sides, options, lambda: None)
        losses = {side: float((options.scratch / side).read_text()) for side in SIDES}
    if max(losses.values()) - min(losses.values()) > 1e-3:
        raise SystemExit(f"The sides do not train on the same tokens. Their first losses are {losses}.")

    tokens = sum(len(example["input_ids"]) for example in itertools.chain(*timed))
    times = {side: [seconds for seconds, _ in turns[side][1:]] for side in SIDES}
    peaks = {side: turns[side][-1][1] for side in SIDES}
    for side in SIDES:
        figures = {"micro_batch": micro_batches[side], "tokens_per_s": round(tokens / sum(times[side]), 1)}
        figures |= {"peak_mb": round(peaks[side] / 1e6), "first_loss": round(losses[side], 4)}
        if side != PEER:
            ratios = [theirs / ours for ours, theirs in zip(times[side], times[PEER], strict=True)]
            figures["speed_ratio"] = round(sum(times[PEER]) / sum(times[side]), 3)
            figures |= {"slowest_turn": round(min(ratios), 2), "fastest_turn": round(max(ratios), 2)}
            figures["memory_ratio"] = round(peaks[side] / peaks[PEER], 2)
        print(f"{options.mode:<5}{side:<13}{json.dumps(figures)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    option = parser.add_argument
    option("--data", type=Path, required=True, help="JSONL with instruction, input and output")
    option("--model", default="HuggingFaceTB/SmolLM2-135M", help="one that both backends run, with q_proj and v_proj")
    option("--modes", nargs="+", choices=("lora", "full"), default=["lora", "full"], help="what to measure")
    option("--length", type=int, default=256, help="longer examples are left out")
    option("--global-batch", type=int, default=16, help="examples a step")
    option("--turns", type=int, default=4, help="counted steps of each side, after one that is not")
    for mode in ("lora", "full"):
        sides = tuple(side.upper() for side in SIDES)
        option(f"--{mode}-micro-batches", type=int, nargs=3, metavar=sides, help="in place of the search")
    options = parser.parse_args()
    given = {"lora": options.lora_micro_batches, "full": options.full_micro_batches}
    if any(sizes and (sizes[-1] < 1 or options.global_batch % sizes[-1]) for sizes in given.values()):
        parser.error("the Trainer needs a micro-batch that divides the global batch")
    options.steps, options.micro_batch = 1, options.global_batch  # `Turns` reads them

    if not (all_steps := in_own_process(read_steps, options)):
        parser.error(f"{options.data} has fewer than {options.global_batch} examples within --length")
    for _ in each_allocator_setting():
        for mode in options.modes:
            measure(all_steps, given[mode], argparse.Namespace(**vars(options), mode=mode))


if __name__ == "__main__":
    main()
