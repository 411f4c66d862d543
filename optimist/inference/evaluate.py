"""`optimist evaluate`: a run's validation metrics, for any checkpoint and data."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from args import ExampleArgs
from optimist.data.finetune.multiple_choice import LETTERS
from optimist.inference.loaded import LoadedModel
from optimist.inference.run_data import find_sets
from optimist.inference.scoring import EncodedSet, encode_set, score_set
from optimist.utils import console
from optimist.utils.intervals import wilson_interval

TIE = 1e-4  # in log-probability


@dataclass(frozen=True)
class Limits:
    part: str | None
    max_samples: int | None
    max_seq_length: int | None
    micro_batch_size: int


def evaluate_model(model: LoadedModel, data: ExampleArgs, limits: Limits) -> dict[str, Any]:
    length = model.saved.spec.sample_length(limits.max_seq_length)
    found = find_sets(model.folder, data, limits.part)
    sets = {name: encode_set(model, each, limits.part, length) for name, each in found.items()}
    say_data(sets)
    scores = {
        name: score_set(model, each, each.subset(limits.max_samples), limits.micro_batch_size)
        for name, each in sets.items()
    }
    by_set = {name: summarize(each) for name, each in scores.items() if name}
    return summarize(np.concatenate(list(scores.values()))) | ({"sets": by_set} if by_set else {})


def say_data(sets: Mapping[str, EncodedSet]) -> None:
    for name, each in sets.items():
        console.say(f"{'Data':<11} {console.printable(name and f'{name}: ')}{each.description}")


def summarize(scores: np.ndarray) -> dict[str, Any]:
    loss = float(scores["loss"].sum() / scores["targets"].sum())
    metrics: dict[str, Any] = {
        "loss": loss,
        "perplexity": math.exp(min(loss, 700)),
        "examples": len(scores),
        "targets": int(scores["targets"].sum()),
    }
    right = is_right(scores)
    if len(right):
        metrics |= {
            "accuracy": float(right.mean()),
            "accuracy_interval": list(wilson_interval(float(right.mean()), len(right))),
        }
    questions, margins = scores[scores["options"] > 0], margins_of(scores)
    if len(questions):
        confusion = np.zeros((questions["options"].max(),) * 2, int)
        np.add.at(confusion, (questions["answer"], questions["choice"]), 1)
        chance = float(np.mean(1 / questions["options"]))
        metrics |= {"chance": chance, "questions": len(questions), "confusion": confusion.tolist()}
    if len(margins):
        metrics |= {"margin": float(margins.mean()), "pairs": len(margins)}
    return metrics


def margins_of(scores: np.ndarray) -> np.ndarray:
    return scores["margin"][~np.isnan(scores["margin"])]


def is_right(scores: np.ndarray) -> np.ndarray:
    """For each question and each pair."""
    questions = scores[scores["options"] > 0]
    return np.concatenate([questions["answer"] == questions["choice"], is_positive(margins_of(scores))])


def is_positive(margins: np.ndarray) -> np.ndarray:
    """A tie counts as half right."""
    return np.where(np.abs(margins) > TIE, margins > 0, 0.5)


def format_metrics(metrics: dict[str, Any]) -> str:
    sets = metrics.get("sets", {})
    parts = [f"{console.printable(name)}\n{_format_set(each)}" for name, each in sets.items()]
    return "\n\n".join([*parts, *([] if len(sets) == 1 else [("All sets\n" if sets else "") + _format_set(metrics)])])


def _format_set(metrics: dict[str, Any]) -> str:
    examples = console.plural(metrics["examples"], "example")
    lines = [
        f"{'Loss':<11} {metrics['loss']:.4f} over {metrics['targets']:,} targets in {examples}",
        f"{'Perplexity':<11} {metrics['perplexity']:,.4g}",
    ]
    if "accuracy" in metrics:
        low, high = metrics["accuracy_interval"]
        count = metrics.get("questions", 0) + metrics.get("pairs", 0)
        lines.append(f"{'Accuracy':<11} {metrics['accuracy']:.1%} of {count:,} (95%: {low:.1%} to {high:.1%})")
    if "margin" in metrics:
        lines.append(f"{'Margin':<11} {metrics['margin']:+.4g}, the chosen reply's log-probability minus the other's")
    if "confusion" in metrics:
        verdict = ", which is within the interval" if low <= metrics["chance"] <= high else ""
        lines += [f"{'Chance':<11} {metrics['chance']:.1%}{verdict}", ""]
        lines.append("right \\ chosen" + "".join(f"{letter:>7}" for letter in LETTERS[: len(metrics["confusion"])]))
        for letter, row in zip(LETTERS, metrics["confusion"], strict=False):
            lines.append(f"{letter:<14}" + "".join(f"{count:>7,}" for count in row))
    return "\n".join(lines)
