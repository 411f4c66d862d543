"""From what the user gave to all of a run's options. A value that is given is used, and any other is derived here."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from args import OptimArgs, RunArgs, ceil_div
from optimist.causal_lm import CausalLM
from optimist.config.access import with_options
from optimist.config.defaults import (
    Derived,
    follows_the_rule,
    interval_defaults,
    is_unset,
    optimizer_defaults,
    starts_trained,
    with_derived,
)
from optimist.planning.defaults import rule_defaults
from optimist.planning.finetuning_rate import finetuning_rate
from optimist.planning.schedule import TrainingSchedule


@dataclass(frozen=True)
class RunPlan:
    """A run's arguments with every value filled in. `derived` has those that nobody gave, each with its reason."""

    args: Any
    derived: Mapping[str, Derived]


def resolve_run(
    args: RunArgs,
    model: CausalLM,
    schedule_of: Callable[[Any], TrainingSchedule],
    has_weights: bool = False,
    validation_samples: int = 0,
) -> RunPlan:
    """The trainer, `optimist plan` and a study all take their values from this.

    Args:
        model: On the meta device, it costs nothing.
        schedule_of: Gives the schedule of some arguments on the run's data.
        has_weights: Whether the run branches from a checkpoint with a new optimizer, and so initializes nothing.
        validation_samples: How many one validation scores.
    """
    schedule = schedule_of(without_optimizer(args))
    derived = interval_defaults(args, schedule.total_steps, ceil_div(validation_samples, args.train.global_batch_size))
    if starts_trained(args) and is_unset(args, "optim.learning_rate"):
        derived["optim.learning_rate"] = finetuning_rate(args, model, schedule.decay_steps)
    if follows_the_rule(args):
        derived |= rule_defaults(args, model, schedule)
    if has_weights:
        derived.pop("model_config.init_std", None)
    derived |= optimizer_defaults(with_derived(args, derived), schedule.total_steps)
    return RunPlan(with_derived(args, derived), derived)


def without_optimizer(args: RunArgs) -> Any:
    """Enough for a schedule's steps and batch sizes, before the learning rate is known."""
    return with_options(args, {"optim": OptimArgs(learning_rate=1.0, schedule="cosine")})
