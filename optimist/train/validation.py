"""Validation: on a fixed subset of the samples, the same for every seed and topology."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sized

import numpy as np

from args import UsageError
from optimist.data.finetune.samples import MultipleChoiceSet
from optimist.data.sampler import select_subset
from optimist.data.training_data import TrainingData
from optimist.distributed.strategy import Strategy
from optimist.interfaces import Objective
from optimist.objectives.cross_entropy import loss_per_target, validate_cross_entropy
from optimist.utils import files
from optimist.utils.ranges import micro_batches


def validate(strategy: Strategy, data: TrainingData, objective: Objective, max_samples: int) -> dict[str, float]:
    """The objective's metrics and the accuracy on questions, over all sets and for each named one."""
    sums = []
    for name, dataset in data.validation.items():
        sampler, positions = select_subset(dataset, max_samples, strategy.args.eval.shuffle)
        metrics = objective.validate(strategy, sampler.batch, positions)
        if metrics is None:
            metrics = validate_cross_entropy(strategy, sampler.batch, positions, data.token_bytes)
        sums += [(metric, name, total, count) for metric, (total, count) in metrics.items()]
    for name, questions in data.multiple_choice.items():
        counts = confusion_matrix(strategy, questions, max_samples)
        sums.append(("val_accuracy", name, counts.trace(), counts.sum()))

    totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
    for metric, name, total, count in (row for rows in strategy.gather_datasets(sums) for row in rows):
        for key in _metric_names(metric, name):
            totals[key] += total, count
    empty = [key for key, (_, count) in totals.items() if not (count or key.startswith("val_bpb"))]
    if empty:
        raise UsageError(f"{empty[0]} cannot be computed: the validation samples have no targets.")
    means = {key: float(total / count) for key, (total, count) in totals.items() if count}

    # A mixture's loss estimates its training loss, in which a corpus counts by its weight and not by its size.
    weights = (
        {}
        if strategy.args.eval.weight_by == "tokens" or strategy.args.has_data_per_rank()
        else data.validation_weights()
    )
    for metric in {key for key in means if "/" not in key} - {"val_accuracy"}:
        names = [name for name in weights if f"{metric}/{name}" in means]
        if names:
            means[metric] = float(
                np.average([means[f"{metric}/{name}"] for name in names], weights=[weights[name] for name in names])
            )
    return means


def validation_sizes(strategy: Strategy, data: TrainingData, objective: Objective) -> dict[str, int]:
    """For each name of the main metric and of `val_accuracy`, the number of samples, pairs or questions behind it."""
    with_accuracy: Mapping[str, Sized] = data.validation if objective.validates_accuracy else data.multiple_choice
    sizes: Counter[str] = Counter()
    for metric, sets in {strategy.args.objective.main_metric(): data.validation, "val_accuracy": with_accuracy}.items():
        for name, samples in sets.items():
            sizes.update(
                dict.fromkeys(_metric_names(metric, name), min(len(samples), strategy.args.validation_samples()))
            )
    return dict(sum(strategy.gather_datasets(sizes), Counter()))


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
