"""`--size auto`: the model and the number of steps that make the best use of `train.max_time`."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from args import LENGTH_LIMITS, PretrainArgs, UsageError
from optimist.config.defaults import Derived, with_derived, with_fixed_defaults
from optimist.planning.report import MANY_EPOCHS
from optimist.planning.size import SHAPE, nearest_size, size_recipe
from optimist.utils import console

# Tokens per parameter. They are below a fixed size's 20, because a larger model also uses the hardware better.
SMALLEST_RATIO, LARGEST_RATIO = 5, 10
PLANNED_SHARE = 0.85  # of the time: the rest is a margin for a machine that slows down
FINISHING_SECONDS = 3  # to save, plot and generate a sample
VALIDATION_COST = 0.4  # of a sample, relative to training on it
FIRST_SIZE = 200_000
SEARCH_ROUNDS = 5
CLOSE_ENOUGH = 1.25
FEWEST_STEPS = 10
BYTES_PER_PARAMETER = 40  # weights, gradients, optimizer state, and room for activations


@dataclass(frozen=True)
class Budget:
    """What a run can spend. The functions are called again as the search uses up time."""

    seconds_used: Callable[[], float]
    step_seconds: Callable[[PretrainArgs], float]
    """For arguments that have a model and a batch size."""
    largest_size: float
    data_tokens: float = math.inf
    validation_tokens: float = math.inf
    ranks: int = 1


def is_chosen(args: PretrainArgs) -> bool:
    """Whether the arguments have auto's choices already, as a run's saved config does."""
    limits = [f"train.{name}" for name in LENGTH_LIMITS if getattr(args.train, name) is not None]
    shape = [f"model_config.{name}" for name in SHAPE if name in (args.model_config or ())]
    if limits and len(shape) == len(SHAPE):
        return True
    if limits:
        raise UsageError(f"{limits[0]} cannot apply: size auto chooses the run's length. Give a size such as 30M.")
    if args.train.max_time is None:
        raise UsageError("size auto needs --train.max_time, the seconds that the run may take.", "size")
    if args.strategy == "federated":
        raise UsageError("size auto cannot apply to a federated run. Give a size such as 30M.", "size")
    return False


def tokens_per_parameter(size: float) -> float:
    """The smallest ratio up to 1M parameters, and the largest from 100M."""
    return min(LARGEST_RATIO, SMALLEST_RATIO * max(1.0, size / 1e6) ** 0.15)


def choose_size(args: PretrainArgs, budget: Budget, size: int = FIRST_SIZE) -> int:
    """The size for which there are enough tokens per parameter. The tokens in a given time fall as 1 / size."""
    for rounds_left in reversed(range(SEARCH_ROUNDS)):
        size = nearest_size(args, min(size, budget.largest_size))
        trial = with_derived(args, _recipe(args, size, budget))
        in_time = max(1, _steps_in_time(trial, budget)) * step_tokens(trial)
        most = MANY_EPOCHS * budget.data_tokens
        ratio = tokens_per_parameter(size)
        best = min(math.sqrt(size * in_time / ratio), most / LARGEST_RATIO, budget.largest_size)
        if not rounds_left or 1 / CLOSE_ENOUGH < nearest_size(args, best) / size < CLOSE_ENOUGH:
            break
        size = round(min(best, 30 * size))  # a small model's speed says little about a far larger one's
    return size


def choose_run(args: PretrainArgs, budget: Budget, size: int = FIRST_SIZE) -> dict[str, Derived]:
    size = choose_size(args, budget, size)
    derived = _recipe(args, size, budget)
    args = with_derived(args, derived)
    steps = _steps_in_time(args, budget)
    seconds = budget.step_seconds(args)
    if steps < FEWEST_STEPS:
        raise UsageError(
            f"train.max_time is too short for size auto: starting took {budget.seconds_used():.0f} s, and a step of "
            f"the model of {console.count(size)} parameters takes {seconds:.2g} s. Raise it.",
            "train.max_time",
        )
    reason = f"at {seconds:.3g} s each, they end within train.max_time"
    in_data = MANY_EPOCHS * budget.data_tokens / step_tokens(args)
    if in_data < steps:
        steps = max(1, int(in_data))
        reason = f"more than {MANY_EPOCHS} epochs would overfit, so it ends early"
    return derived | {"train.max_steps": Derived(steps, reason)}


def _recipe(args: PretrainArgs, size: int, budget: Budget) -> dict[str, Derived]:
    derived = size_recipe(args, size, round(tokens_per_parameter(size) * size))
    batch = derived.get("train.global_batch_size")
    if batch and batch.value < budget.ranks:
        derived["train.global_batch_size"] = Derived(budget.ranks, "one sample for each rank")
    return derived


def _steps_in_time(args: PretrainArgs, budget: Budget) -> int:
    step_seconds = budget.step_seconds(args)
    seconds = PLANNED_SHARE * (args.train.max_time or 0) - FINISHING_SECONDS - budget.seconds_used()
    batches = min(
        args.validation_samples() / args.train.global_batch_size, budget.validation_tokens / step_tokens(args)
    )
    validation = VALIDATION_COST * batches  # in steps
    args = with_fixed_defaults(args)
    once = validation * (args.eval.initial_validation + args.eval.final_validation)
    return int((seconds / step_seconds - once) / (1 + validation / (args.eval.interval or math.inf)))


def step_tokens(args: PretrainArgs) -> int:
    return args.train.global_batch_size * (args.train.max_seq_length or (args.model_config or {})["block_size"])
