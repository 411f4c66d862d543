"""`optimist evaluate`: the figures of a run's validation, for any checkpoint and file."""

import math
from typing import Any

from lightning.fabric import Fabric
from lightning.fabric.plugins.environments import LightningEnvironment
from scipy.stats import binomtest

from args import ExampleArgs, UsageError, ceil_div, split_evenly
from optimist import console
from optimist.data.examples import Examples, MultipleChoiceSet
from optimist.data.examples.dataset import ExampleLoader, largest_id, longest, multiple_choice_of, samples_of
from optimist.data.examples.multiple_choice import LETTERS
from optimist.data.examples.templates import saved_styles
from optimist.data.sources import find_files
from optimist.distributed.data_parallel import Parallel
from optimist.distributed.launch import keep_freed_memory
from optimist.distributed.strategy import Passes
from optimist.inference.model import TrainedModel
from optimist.model.native.config import sequence_length
from optimist.train.validation import chosen, confusion


def measure(
    trained: TrainedModel, data: ExampleArgs, part: str, length: int | None, most: int | None, micro_batch_size: int
) -> dict[str, Any]:
    loader = ExampleLoader(
        data, trained.tokenizer, sequence_length(trained.config, length), saved_styles(trained.folder)
    )
    records = loader.load(find_files(data.path or "", data, "data.path"))
    if data.split is not None:
        records = loader.split(records)[2 if part == "test" else 1]
    loader.fitter.report()
    samples, quiz = samples_of(records), multiple_choice_of(records)
    if not samples:
        raise UsageError(f"the {part} part of data.split has no examples.")
    trained.tokenizer.check_fits(largest_id(samples), trained.config.padded_vocab_size)
    console.say(f"{'Data':<11} {'; '.join(loader.shapes)}")

    keep_freed_memory()
    model = trained.load(longest(samples, quiz))
    fabric = Fabric(
        accelerator=model.cos.device.type, devices=1, plugins=[LightningEnvironment()]
    )  # also in a SLURM job
    passes = Passes(Parallel(fabric, model, model, is_alone=True), [], micro_batch_size, None)
    stream, positions = chosen(Examples(samples), most or len(samples))
    total = targets = 0.0
    with console.ProgressBar("Scoring", len(positions), as_percentage=True) as bar:
        for some in split_evenly(positions, ceil_div(len(positions), micro_batch_size)):
            loss, count = passes.loss(stream, some)
            total, targets = total + loss, targets + count
            bar.show(some.stop)
    if not math.isfinite(loss := total / targets):
        raise FloatingPointError("the loss is not finite: this model's training has diverged.")
    figures = {
        "loss": loss,
        "perplexity": math.exp(min(loss, 700)),
        "examples": len(positions),
        "targets": int(targets),
    }
    return figures | (_accuracy(passes, quiz, most or len(quiz)) if quiz else {})


def _accuracy(passes: Passes, quiz: MultipleChoiceSet, most: int) -> dict[str, Any]:
    console.say(f"Choosing among the options of {console.plural(min(most, len(quiz)), 'question')}")
    counts = confusion(passes, quiz, most).astype(int)
    right, asked = int(counts.trace()), int(counts.sum())
    low, high = binomtest(right, asked).proportion_ci(method="wilson")
    return {
        "accuracy": right / asked,
        "accuracy_interval": [float(low), float(high)],
        "chance": quiz.chance(),
        "questions": asked,
        "confusion": counts.tolist(),
    }


def as_text(figures: dict[str, Any]) -> str:
    examples = console.plural(figures["examples"], "example")
    lines = [
        f"{'Loss':<11} {figures['loss']:.4f} over {figures['targets']:,} targets in {examples}",
        f"{'Perplexity':<11} {figures['perplexity']:,.4g}",
    ]
    if "accuracy" not in figures:
        return "\n".join(lines)
    low, high = figures["accuracy_interval"]
    verdict = ", which is within the interval" if low <= figures["chance"] <= high else ""
    lines += [
        f"{'Accuracy':<11} {figures['accuracy']:.1%} of {figures['questions']:,} (95%: {low:.1%} to {high:.1%})",
        f"{'Chance':<11} {figures['chance']:.1%}{verdict}",
        "",
        "right \\ chosen" + "".join(f"{letter:>7}" for letter in LETTERS[: len(figures["confusion"])]),
    ]
    for letter, row in zip(LETTERS, figures["confusion"], strict=False):
        lines.append(f"{letter:<14}" + "".join(f"{count:>7,}" for count in row))
    return "\n".join(lines)
