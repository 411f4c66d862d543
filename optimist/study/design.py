"""What a study is, and the arguments of each of its runs."""

import dataclasses
import functools
from dataclasses import dataclass, field
from typing import Any, Literal

from args import DECAY_UNITS, LENGTH_LIMITS, WARMUP_UNITS, PretrainArgs


@dataclass(frozen=True)
class Arm:
    name: str
    args: PretrainArgs
    """Its rate is where the search starts."""
    tuned_fields: dict[str, list[Any]] = field(default_factory=dict)
    """Options besides the rate, and the values to try."""


@dataclass(frozen=True)
class Study:
    title: str
    arms: dict[str, Arm]
    baseline: str
    primary: list[tuple[str, str]] | None = None
    """Pairs of an arm and what it is compared with. By default, each confirmed arm and the baseline."""
    seeds: int = 5
    min_trials: int = 3
    max_trials: int = 12
    rate_factor: float = 2.0
    confirm_best: int | None = None
    """Only this many arms go on to fresh seeds, besides the baseline and those in `primary`."""
    match_baseline: bool | Literal["primary"] = False
    hint_quality: bool = True
    test_path: str | None = None


def changed(args: PretrainArgs, changes: dict[str, Any]) -> PretrainArgs:
    """A copy with some options set, named as on the command line."""
    for units in (WARMUP_UNITS, DECAY_UNITS):
        if any(changes.get(f"train.{unit}") is not None for unit in units):
            changes = {f"train.{unit}": None for unit in units} | changes
    return _replaced(args, [(key.split("."), value) for key, value in changes.items()])


def value_of(args: PretrainArgs, option: str) -> Any:
    def child(holder: Any, name: str) -> Any:
        return getattr(holder, name) if dataclasses.is_dataclass(holder) else (holder or {}).get(name)

    return functools.reduce(child, option.split("."), args)


def with_rate(args: PretrainArgs, rate: float) -> PretrainArgs:
    """The floor keeps its ratio to the peak."""
    floor = args.optim.min_lr and min(rate, args.optim.min_lr * rate / args.optim.learning_rate)
    return changed(args, {"optim.learning_rate": rate, "optim.min_lr": floor})


def with_steps(args: PretrainArgs, steps: int) -> PretrainArgs:
    return changed(args, {f"train.{limit}": None for limit in LENGTH_LIMITS} | {"train.max_steps": steps})


def rescaled(args: PretrainArgs, steps: int) -> PretrainArgs:
    """The same schedule, whole, in another number of steps. `args` must be limited by `max_steps`."""
    train = args.train
    ratio = steps / (train.max_steps or steps)

    def scaled(amount: int | None) -> int | None:
        return amount and max(1, round(amount * ratio))

    stages = ("lr_warmup_steps", "lr_warmup_samples", "lr_decay_steps", "lr_decay_samples")
    changes: dict[str, Any] = {f"train.{name}": scaled(getattr(train, name)) for name in stages}
    changes["train.batch_ramp"] = train.batch_ramp and [*train.batch_ramp[:2], scaled(train.batch_ramp[2])]
    changes["eval.interval"] = scaled(args.eval.interval)
    return with_steps(changed(args, changes), steps)


def _replaced(holder: Any, changes: list[tuple[list[str], Any]]) -> Any:
    fields = vars(holder) if dataclasses.is_dataclass(holder) else holder or {}
    new = {path[0]: value for path, value in changes if len(path) == 1}
    for name in {path[0] for path, _ in changes if len(path) > 1}:
        new[name] = _replaced(fields.get(name), [(path[1:], value) for path, value in changes if path[0] == name])
    return fields | new if isinstance(holder, dict | None) else dataclasses.replace(holder, **new)
