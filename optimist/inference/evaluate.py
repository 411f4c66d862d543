"""`optimist evaluate`: a run's validation metrics, for any checkpoint and file."""

import math
from typing import Any

from lightning.fabric import Fabric
from lightning.fabric.plugins.environments import LightningEnvironment

from args import PretrainArgs, UsageError, ceil_div, split_evenly
from optimist.causal_lm import CausalLM
from optimist.data.finetune.cache import SampleSet
from optimist.data.finetune.loader import ExampleLoader
from optimist.data.finetune.multiple_choice import LETTERS
from optimist.data.finetune.samples import Examples, MultipleChoiceSet
from optimist.data.finetune.splitting import split_examples
from optimist.data.run_files import held_out_files
from optimist.data.sampler import select_subset
from optimist.data.splits import check_has_part, find_splits
from optimist.distributed.data_parallel import DataParallel
from optimist.distributed.strategy import Strategy
from optimist.objectives.cross_entropy import validate_cross_entropy
from optimist.train.validation import confusion_matrix
from optimist.utils import console
from optimist.utils.intervals import wilson_interval


def load_samples(loader: ExampleLoader, part: str | None) -> SampleSet:
    """With `data.split`, the part that a run with that split validates on."""
    path = loader.data.path or ""
    if loader.data.split is None:
        check_has_part(loader.data, part)
        samples = loader.load(held_out_files(loader.data, path, "data.path", part or "val"))
    else:
        splits = find_splits(path, loader.data, "data.path")
        parts = split_examples(loader.load(splits.train or splits.val).cache, loader.data, 1)
        samples = parts[2 if part == "test" else 1]
    loader.report.print_warnings()
    if not samples:
        raise UsageError(f"the {part or 'val'} part of data.split has no examples.")
    console.say(f"{'Data':<11} {loader.report.description()}")
    return samples


def measure(
    model: CausalLM, samples: SampleSet, questions: MultipleChoiceSet, max_samples: int | None, micro_batch_size: int
) -> dict[str, Any]:
    accelerator = next(model.parameters()).device.type
    fabric = Fabric(accelerator=accelerator, devices=1, plugins=[LightningEnvironment()])  # also in a SLURM job
    strategy = DataParallel(fabric, PretrainArgs())
    strategy.micro_batch_size = micro_batch_size
    strategy.setup(model, initialize=False)

    sampler, positions = select_subset(Examples(samples), max_samples or len(samples))
    total = targets = 0.0
    with console.ProgressBar("Scoring", len(positions), as_percentage=True) as bar:
        for part in split_evenly(positions, ceil_div(len(positions), micro_batch_size)):
            loss, count = validate_cross_entropy(strategy, sampler.batch, part)["val_loss"]
            total, targets = total + loss, targets + count
            bar.show(part.stop)
    loss = total / targets
    if not math.isfinite(loss):
        raise FloatingPointError("the loss is not finite: this model's training has diverged.")
    metrics = {
        "loss": loss,
        "perplexity": math.exp(min(loss, 700)),
        "examples": len(positions),
        "targets": int(targets),
    }
    return metrics | (_accuracy(strategy, questions, max_samples or len(questions)) if questions else {})


def _accuracy(strategy: Strategy, questions: MultipleChoiceSet, max_samples: int) -> dict[str, Any]:
    console.say(f"Scoring the options of {console.plural(min(max_samples, len(questions)), 'question')}")
    counts = confusion_matrix(strategy, questions, max_samples).astype(int)
    correct, asked = int(counts.trace()), int(counts.sum())
    low, high = wilson_interval(correct / asked, asked)
    return {
        "accuracy": correct / asked,
        "accuracy_interval": [float(low), float(high)],
        "chance": questions.chance(),
        "questions": asked,
        "confusion": counts.tolist(),
    }


def format_metrics(metrics: dict[str, Any]) -> str:
    examples = console.plural(metrics["examples"], "example")
    lines = [
        f"{'Loss':<11} {metrics['loss']:.4f} over {metrics['targets']:,} targets in {examples}",
        f"{'Perplexity':<11} {metrics['perplexity']:,.4g}",
    ]
    if "accuracy" not in metrics:
        return "\n".join(lines)
    low, high = metrics["accuracy_interval"]
    verdict = ", which is within the interval" if low <= metrics["chance"] <= high else ""
    lines += [
        f"{'Accuracy':<11} {metrics['accuracy']:.1%} of {metrics['questions']:,} (95%: {low:.1%} to {high:.1%})",
        f"{'Chance':<11} {metrics['chance']:.1%}{verdict}",
        "",
        "right \\ chosen" + "".join(f"{letter:>7}" for letter in LETTERS[: len(metrics["confusion"])]),
    ]
    for letter, row in zip(LETTERS, metrics["confusion"], strict=False):
        lines.append(f"{letter:<14}" + "".join(f"{count:>7,}" for count in row))
    return "\n".join(lines)
