"""`Study` and `Arm`, and functions that derive a run's arguments from an arm's."""

from dataclasses import dataclass, field
from typing import Any

from args import LENGTH_LIMITS, PretrainArgs
from optimist.config.access import with_options


@dataclass(frozen=True)
class Arm:
    name: str
    args: PretrainArgs  # the search starts at its learning rate
    tuned_fields: dict[str, list[Any]] = field(default_factory=dict)  # other options to tune, and their values
    skipped_fields: tuple[str, ...] = ()  # those that the study lists, and that this arm does not have
    origins: dict[str, str] = field(default_factory=dict)  # for each option that is set, the file and line or the flag
    own_keys: frozenset[str] = frozenset()  # the options that the arm itself sets, and its `tune.` fields


@dataclass(frozen=True)
class Study:
    """The fields of a study file, which docs/comparing-optimizers.md describes."""

    title: str
    arms: dict[str, Arm]
    baseline: str
    primary: list[tuple[str, str]] | None = None  # (arm, reference) pairs; by default each arm and the baseline
    seeds: int = 5
    min_trials: int = 3
    max_trials: int = 12
    rate_factor: float = 2.0
    confirm_best: int | None = None  # how many arms get fresh seeds, besides the baseline and those in `primary`
    match_baseline: bool | list[str] = False  # for all arms, or for those named
    hint_quality: bool = True
    test_path: str | None = None
    confirm_path: str | None = None  # a second corpus, on which the fresh seeds train
    pairs: list[tuple[str, str]] = field(default_factory=list)  # further comparisons, which are exploratory
    sizes: dict[str, "Study"] = field(default_factory=dict)  # the same study with each size's options
    tokens_per_parameter: list[float] = field(default_factory=list)  # the lengths of a ladder, for `optimist scaling`


def with_learning_rate(args: PretrainArgs, lr: float) -> PretrainArgs:
    """Sets the peak learning rate. The minimum learning rate, and each group's, keeps its ratio to the peak."""
    min_lr = args.optim.min_lr
    if min_lr:
        min_lr = min(lr, min_lr * lr / args.optim.learning_rate)
    changes = {"optim.learning_rate": lr, "optim.min_lr": min_lr}
    for name, group in (args.optim.groups or {}).items():
        if group.get("learning_rate"):
            changes[f"optim.groups.{name}.learning_rate"] = group["learning_rate"] * lr / args.optim.learning_rate
    return with_options(args, changes)


def with_steps(args: PretrainArgs, steps: int) -> PretrainArgs:
    return with_options(args, {f"train.{limit}": None for limit in LENGTH_LIMITS} | {"train.max_steps": steps})


def rescale_schedule(args: PretrainArgs, steps: int) -> PretrainArgs:
    """Stretches or shrinks the complete schedule to `steps` steps. `args` must be limited by `max_steps`."""
    train = args.train
    ratio = steps / (train.max_steps or steps)

    def scaled(amount: int | None) -> int | None:
        return amount and max(1, round(amount * ratio))

    stages = ("lr_warmup_steps", "lr_warmup_samples", "lr_decay_steps", "lr_decay_samples")
    changes: dict[str, Any] = {f"train.{name}": scaled(getattr(train, name)) for name in stages}
    changes["train.batch_ramp"] = train.batch_ramp and [*train.batch_ramp[:2], scaled(train.batch_ramp[2])]
    changes["eval.interval"] = scaled(args.eval.interval)
    return with_steps(with_options(args, changes), steps)
