"""The values of unset options that follow from the method and the length. `planning/defaults.py` has the model's."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

from args import LORA_ALPHA, WARMUP_UNITS, FinetuneArgs, RunArgs, ceil_div
from optimist.config.access import get_option, with_options

Args = TypeVar("Args", bound=RunArgs)

OPTIMIZERS_WITH_A_RULE = ("auto", "osoap", "omuon", "muon", "adamw", "adam", "oftrl")
PRETRAINING: dict[str, Any] = {
    "optim.name": "omuon",
    "optim.learning_rate": 6e-4,
    "optim.weight_decay": 0.1,
    "optim.schedule": "cosine",
}
"""For a run that the rule does not cover."""
FINETUNING: dict[str, Any] = {"optim.name": "adamw", "optim.weight_decay": 0.02, "optim.schedule": "cosine"}
LONGEST_WARMUP_STEPS = 100
FINETUNING_WARMUP_FRACTION = 0.05
VALIDATIONS = 10


class Derived(NamedTuple):
    """A value without a reason is not worth a mention in the run's summary."""

    value: Any
    reason: str


def with_derived(args: Args, derived: Mapping[str, Derived]) -> Args:
    return with_options(args, {option: each.value for option, each in derived.items()})


def is_unset(args: RunArgs, option: str) -> bool:
    """An interval of null is given: it means never."""
    value = get_option(args, option)
    return value == "auto" or (value is None and not option.endswith("interval"))


def has_warmup(args: RunArgs) -> bool:
    return any(getattr(args.train, unit) is not None for unit in WARMUP_UNITS)


def follows_the_rule(args: RunArgs) -> bool:
    """It is for pretraining from scratch, with the optimizers that it was fitted for."""
    if isinstance(args, FinetuneArgs) or args.starting_weights():
        return False
    return getattr(args, "derive_defaults", False) and args.optim.name in OPTIMIZERS_WITH_A_RULE


def starts_trained(args: RunArgs) -> bool:
    """Whether it takes the defaults of finetuning. Continued pretraining does, unless it asks for fixed ones."""
    return isinstance(args, FinetuneArgs) or bool(args.starting_weights() and getattr(args, "derive_defaults", False))


def interval_defaults(args: RunArgs, steps: int | None = None, validation_batches: int = 1) -> dict[str, Derived]:
    """Without the run's `steps`, the validation interval of a run from trained weights stays unset."""
    longest = 200 if isinstance(args, FinetuneArgs) else 1000
    values = {"train.save_interval": longest, "eval.initial_validation": starts_trained(args)}
    if not starts_trained(args):
        values["eval.interval"] = longest
    elif steps is not None:  # a batch costs a third as much to validate on as to train on
        values["eval.interval"] = min(longest, max(ceil_div(steps, VALIDATIONS), validation_batches))
    return {option: Derived(value, "") for option, value in values.items() if is_unset(args, option)}


def tokenizer_defaults(args: RunArgs) -> dict[str, Derived]:
    """A new student has none of its own."""
    is_open = args.objective.teacher and not (args.tokenizer_dir or args.starting_weights())
    return {"tokenizer_dir": Derived(args.objective.teacher, "the teacher's")} if is_open else {}


def adapter_defaults(args: RunArgs) -> dict[str, Derived]:
    if not args.lora.r:
        return {}
    derived = {f"lora.{name}": Derived(is_on, "") for name, is_on in args.lora.block_targets().items()}
    derived["lora.alpha"] = Derived(LORA_ALPHA, "at which the best learning rate hardly depends on the rank")
    return {option: each for option, each in derived.items() if is_unset(args, option)}


def optimizer_defaults(args: RunArgs, steps: int | None) -> dict[str, Derived]:
    """Without the run's `steps`, a new model's warmup stays unset. A trained model's learning rate always does."""
    if starts_trained(args):
        derived = {option: Derived(value, "the default for trained weights") for option, value in FINETUNING.items()}
        warmup = {"train.lr_warmup_fraction": Derived(FINETUNING_WARMUP_FRACTION, "the default for trained weights")}
    else:
        derived = {option: Derived(value, "the fixed default") for option, value in PRETRAINING.items()}
        warmup = {}
        if steps is not None:
            reason = f"a tenth of the run, up to {LONGEST_WARMUP_STEPS} steps"
            warmup["train.lr_warmup_steps"] = Derived(min(LONGEST_WARMUP_STEPS, ceil_div(steps, 10)), reason)
    unset = {option: each for option, each in derived.items() if is_unset(args, option)}
    return unset if has_warmup(args) else unset | warmup


def with_fixed_defaults(args: Args) -> Args:
    """With all that needs neither the model nor the data."""
    derived = interval_defaults(args) | adapter_defaults(args)
    if not follows_the_rule(args):
        derived |= optimizer_defaults(args, steps=None)
    return with_derived(args, derived)
