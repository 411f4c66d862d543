"""Validation: on a fixed subset of the samples, the same for every seed and topology."""

from collections import defaultdict

import numpy as np

from args import UsageError, micro_batches
from optimist.data.examples import MultipleChoiceSet
from optimist.data.sampler import Sampler
from optimist.data.training_data import TrainingData
from optimist.distributed.strategy import Strategy
from optimist.objectives.cross_entropy import loss_per_target, summed_loss
from optimist.protocols import Dataset


def validate(strategy: Strategy, data: TrainingData, max_samples: int) -> dict[str, float]:
    """The cross-entropy per token and the accuracy, over all sets and for each named one."""
    sums = []
    for name, dataset in data.validation.items():
        sampler, positions = select_subset(dataset, max_samples)
        sums.append(("val_loss", name, *strategy.evaluate_sum(sampler.batch, positions, summed_loss)))
    for name, questions in data.multiple_choice.items():
        counts = confusion_matrix(strategy, questions, max_samples)
        sums.append(("val_accuracy", name, counts.trace(), counts.sum()))

    totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
    for metric, name, total, count in (row for rows in strategy.gather_datasets(sums) for row in rows):
        for key in _metric_names(metric, name):
            totals[key] += total, count
    if empty := [key for key, (_, count) in totals.items() if not count]:
        raise UsageError(f"{empty[0]} cannot be computed: the validation samples have no targets.")
    return {key: float(total / count) for key, (total, count) in totals.items()}


def validation_metrics(strategy: Strategy, data: TrainingData) -> set[str]:
    """The names of the metrics that `validate` will return."""
    sets = {"val_loss": data.validation, "val_accuracy": data.multiple_choice}
    own = {key for metric, names in sets.items() for name in names for key in _metric_names(metric, name)}
    return set().union(*strategy.gather_datasets(own))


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


def select_subset(dataset: Dataset, max_samples: int) -> tuple[Sampler, range]:
    return Sampler(dataset, seed=0, name="validation"), range(min(max_samples, len(dataset)))


def confusion_matrix(strategy: Strategy, questions: MultipleChoiceSet, max_samples: int) -> np.ndarray:
    """How often each option was chosen (columns) when each was correct (rows)."""
    sampler, positions = select_subset(questions, max_samples)
    counts = np.zeros((questions.max_options(),) * 2)
    parts = micro_batches(positions, strategy.data_rank, strategy.data_ranks, strategy.micro_batch_size)
    for part, (losses, _) in zip(parts, strategy.evaluate(sampler.batch, positions, loss_per_target), strict=False):
        indices = [sampler.index(position) for position in part]
        counts += questions.confusion(indices, losses.float().cpu().numpy(), len(counts))
    return np.reshape(strategy.sum(*counts.flat), counts.shape)


def _metric_names(metric: str, set_name: str) -> list[str]:
    return [metric, f"{metric}/{set_name}"] if set_name else [metric]
