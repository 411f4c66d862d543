"""Validation: on a fixed subset of the samples, the same for every seed and topology."""

import math
from collections import defaultdict
from functools import partial

import numpy as np
import torch
from torch import Tensor

from args import UsageError, micro_batches
from optimist import files
from optimist.causal_lm import to_device
from optimist.data.examples import MultipleChoiceSet
from optimist.data.sampler import Sampler
from optimist.data.training_data import TrainingData
from optimist.distributed.strategy import Strategy
from optimist.objectives.cross_entropy import loss_per_target, summed_loss
from optimist.protocols import Batch, Dataset, Head


def validate(strategy: Strategy, data: TrainingData, max_samples: int) -> dict[str, float]:
    """The cross-entropy per token and the accuracy, over all sets and for each named one."""
    sums = []
    for name, dataset in data.validation.items():
        sampler, positions = select_subset(dataset, max_samples, strategy.args.eval.shuffle)
        if data.measure:
            sums += [(metric, name, *each) for metric, each in data.measure(strategy, sampler, positions).items()]
            continue
        if data.token_bytes is None:
            sums.append(("val_loss", name, *strategy.evaluate_sum(sampler.batch, positions, summed_loss)))
            continue
        results = strategy.evaluate(sampler.batch, positions, partial(_loss_and_bytes, data.token_bytes))
        own = sum((values.cpu().double() for values, _ in results), torch.zeros(3, dtype=torch.float64))
        loss, text_loss, size, targets = strategy.sum(*own.tolist(), sum(count for _, count in results))
        sums.append(("val_loss", name, loss, targets))
        sums.append(("val_bpb", name, text_loss / math.log(2), size))
    for name, questions in data.multiple_choice.items():
        counts = confusion_matrix(strategy, questions, max_samples)
        sums.append(("val_accuracy", name, counts.trace(), counts.sum()))

    totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
    for metric, name, total, count in (row for rows in strategy.gather_datasets(sums) for row in rows):
        for key in _metric_names(metric, name):
            totals[key] += total, count
    if empty := [key for key, (_, count) in totals.items() if not (count or key.startswith("val_bpb"))]:
        raise UsageError(f"{empty[0]} cannot be computed: the validation samples have no targets.")
    return {key: float(total / count) for key, (total, count) in totals.items() if count}


def _loss_and_bytes(token_bytes: np.ndarray, hidden: Tensor, head: Head, batch: Batch) -> Tensor:
    """The summed loss, the part of it on tokens that stand for text, and their bytes."""
    losses, targets = loss_per_target(hidden, head, batch), batch.targets[batch.targets >= 0]
    sizes = to_device(token_bytes.take(targets, mode="clip") * (targets < len(token_bytes)), losses.device)
    return torch.stack([losses.sum(), losses[sizes > 0].sum(), sizes.sum()])


def validation_metrics(strategy: Strategy, data: TrainingData) -> set[str]:
    """The names of the metrics that `validate` will return."""
    sets = {"val_loss": data.validation, "val_accuracy": data.validation if data.measure else data.multiple_choice}
    own = {key for metric, names in sets.items() for name in names for key in _metric_names(metric, name)}
    return set().union(*strategy.gather_datasets(own))


def validation_fingerprint(strategy: Strategy, data: TrainingData) -> str:
    """Of the samples that `validate` scores. Two losses compare only if it is the same."""
    args = strategy.args
    subsets = [
        [min(len(dataset), args.validation_samples()), args.eval.shuffle or len(dataset) <= args.validation_samples()]
        for dataset in data.validation.values()
    ]
    return files.fingerprint(strategy.gather_datasets([data.validation_fingerprint, subsets]))


def select_metric(requested: str | None, available: set[str]) -> str | None:
    """The logged name of the metric that `eval.keep_best` asks for. A folder's trailing slash does not matter."""
    if requested is None or requested in available:
        return requested
    for name in sorted(available):
        if name.rstrip("/") == requested.rstrip("/"):
            return name
    if not available:
        raise UsageError(f"the best checkpoint goes by {requested}, which needs data.split or data.val_path.")
    raise UsageError(f"eval.keep_best is {requested}, but this run computes only {', '.join(sorted(available))}.")


def select_subset(dataset: Dataset, max_samples: int, shuffled: bool = True) -> tuple[Sampler, range]:
    return Sampler(dataset, seed=0, name="validation", shuffled=shuffled), range(min(max_samples, len(dataset)))


def confusion_matrix(strategy: Strategy, questions: MultipleChoiceSet, max_samples: int) -> np.ndarray:
    """How often each option was chosen (columns) when each was correct (rows)."""
    sampler, positions = select_subset(questions, max_samples, strategy.args.eval.shuffle)
    counts = np.zeros((questions.max_options(),) * 2)
    parts = micro_batches(positions, strategy.data_rank, strategy.data_ranks, strategy.micro_batch_size)
    for part, (losses, _) in zip(parts, strategy.evaluate(sampler.batch, positions, loss_per_target), strict=False):
        indices = [sampler.index(position) for position in part]
        counts += questions.confusion(indices, losses.float().cpu().numpy(), len(counts))
    return np.reshape(strategy.sum(*counts.flat), counts.shape)


def _metric_names(metric: str, set_name: str) -> list[str]:
    return [metric, f"{metric}/{set_name}"] if set_name else [metric]
