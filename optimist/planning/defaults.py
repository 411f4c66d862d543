"""Optimizer settings from a model's width, the batch size and the run's length. docs/results.md has the evidence."""

import math
from dataclasses import dataclass

from args import VALIDATION_BATCHES, RunArgs, ceil_div, parse_size
from optimist.causal_lm import CausalLM
from optimist.config.access import get_option
from optimist.config.defaults import Derived, has_warmup
from optimist.planning.schedule import TrainingSchedule


@dataclass(frozen=True)
class Reference:
    """An optimizer's tuned settings for width 96 and 300 steps of 2,048 tokens."""

    learning_rate: float
    embedding_lr_ratio: float
    head_lr_ratio: float
    beta1: float
    largest_beta1: float
    warmup_fraction: float
    decay_fraction: float
    orthogonalizes: bool = True


REFERENCE_WIDTH = 96
REFERENCE_STEPS = 300
REFERENCE_TOKENS = 2048
REFERENCES = {
    "osoap": Reference(0.026, 3, 1.2, 0.72, 0.95, 0.03, 0.75),
    "omuon": Reference(0.026, 3, 1.0, 0.72, 0.95, 0.03, 0.75),
    "muon": Reference(0.022, 4, 1.2, 0.66, 0.95, 0.03, 0.75),
    "adamw": Reference(0.005, 14, 3.2, 0.70, 0.90, 0.05, 0.6, orthogonalizes=False),
    "oftrl": Reference(0.005, 14, 3.2, 0.82, 0.95, 0.05, 0.6, orthogonalizes=False),
}
FEWEST_STEPS = 75  # the shortest runs that were tuned
SATURATING_TOKENS = 1024  # far above this, a larger batch allows no larger learning rate
LARGEST_WEIGHT_DECAY = 0.1
# Where osoap has been measured to reach a loss sooner than omuon. Its extra cost grows with width / tokens per step.
WIDEST_FOR_OSOAP, WIDEST_FOR_OSOAP_IN_SHORT_RUNS = 64, 256
SHORT_RUN = 2  # tokens per parameter
TOKENS_PER_WIDTH_FOR_OSOAP = 8
FITTED_WIDTHS, FITTED_STEPS = (32, 192), (FEWEST_STEPS, 1000)
LONGEST_WARMUP = 2000  # as in OLMo 2 and Llama 2

# From this size, published recipes take over where the rule has no evidence.
LARGE_MODEL = 1e8
Z_LOSS = 1e-4  # PaLM's
VALIDATION_TOKENS = 10**7
LARGEST_SCALED_DECAY = 0.3


def optimizer_rule(name: str, width: int, tokens: int, steps: int) -> dict[str, Derived]:
    """Every value of the rule, for `steps` steps of `tokens` tokens."""
    reference = _reference(name)
    shortness = REFERENCE_STEPS / max(steps, FEWEST_STEPS)
    by_width = math.sqrt(REFERENCE_WIDTH / width)
    by_length = shortness ** (1 / 3)
    for_tables = by_width * by_length  # the embedding and the head
    if not reference.orthogonalizes:  # Adam's steps on the blocks' matrices become unstable first
        by_width = (REFERENCE_WIDTH / width) ** 0.75
        by_length = 1.0
    for_tables /= by_width * by_length
    by_batch = math.sqrt((1 + SATURATING_TOKENS / REFERENCE_TOKENS) / (1 + SATURATING_TOKENS / tokens))
    beta1 = 1 - (1 - reference.beta1) * min(1.25, math.sqrt(shortness))
    tuned = f"fitted for {name} on small models"
    return {
        "optim.learning_rate": Derived(
            _rounded(reference.learning_rate * by_width * by_length * by_batch),
            f"{reference.learning_rate:g} for {name}, x {by_width:.2f} for width {width:,}, "
            f"x {by_length:.2f} for {steps:,} steps, x {by_batch:.2f} for {tokens:,} tokens per step",
        ),
        "optim.embedding_lr_ratio": Derived(_rounded(reference.embedding_lr_ratio * for_tables), tuned),
        "optim.head_lr_ratio": Derived(_rounded(reference.head_lr_ratio * for_tables), tuned),
        "optim.weight_decay": Derived(
            _rounded(min(LARGEST_WEIGHT_DECAY, 0.003 * math.sqrt(width))),
            f"0.003 x sqrt(width), up to {LARGEST_WEIGHT_DECAY}",
        ),
        "optim.beta1": Derived(
            round(min(reference.largest_beta1, beta1), 3),
            f"the momentum's horizon grows with the square root of the run's {steps:,} steps",
        ),
        "optim.schedule": Derived("wsd", tuned),
        "optim.decay_fraction": Derived(reference.decay_fraction, tuned),
        "optim.min_lr": Derived(0.0, tuned),
        "train.lr_warmup_fraction": Derived(reference.warmup_fraction, tuned),
        "model_config.init_std": Derived(_rounded(0.3 / math.sqrt(width)), "0.3 / sqrt(width)"),
    }


def large_model_rule(name: str, parameters: int, rate: float, tokens: int, steps: int) -> dict[str, Derived]:
    """What replaces the rule's values from `LARGE_MODEL` on, for a peak learning rate of `rate`."""
    timescale = 1.084 * (tokens * steps / parameters) ** -0.527  # as a share of the run (Bergsma et al., 2025)
    decay = min(LARGEST_SCALED_DECAY, 1 / (max(rate, 1e-12) * timescale * steps))
    batches = min(VALIDATION_BATCHES, ceil_div(VALIDATION_TOKENS, tokens))
    values = {
        "optim.weight_decay": Derived(
            _rounded(decay), f"Power Lines' timescale of {timescale:.2f} of the run, up to {LARGEST_SCALED_DECAY}"
        ),
        "optim.embedding_weight_decay": Derived(0.0, "as in OLMo 2, where decay made the embeddings too small"),
        "train.z_loss": Derived(Z_LOSS, "as in PaLM, it keeps the logits from drifting"),
        "eval.max_iters": Derived(batches, "about 10M tokens in a validation"),
    }
    if not _reference(name).orthogonalizes:
        values |= dict.fromkeys(
            ("optim.embedding_lr_ratio", "optim.head_lr_ratio"), Derived(1.0, "one rate, as in published recipes")
        )
    return values


def describe_extrapolation(width: int, steps: int) -> str:
    """Empty within the range that the rule was fitted on."""
    ranges = {f"a width of {width:,}": (width, FITTED_WIDTHS), f"{steps:,} steps": (steps, FITTED_STEPS)}
    beyond = [words for words, (value, (low, high)) in ranges.items() if not low <= value <= high]
    fitted = "the rule was fitted on widths of {} to {}, and {} to {} steps".format(*FITTED_WIDTHS, *FITTED_STEPS)
    advice = "Before an expensive run, try half and twice its learning rate"
    return f"{fitted}. At {' and '.join(beyond)} it is extrapolating. {advice}" if beyond else ""


def default_optimizer(width: int, tokens: int, tokens_per_parameter: float) -> Derived:
    if width > WIDEST_FOR_OSOAP_IN_SHORT_RUNS:
        return Derived("omuon", f"osoap has not been compared with it above width {WIDEST_FOR_OSOAP_IN_SHORT_RUNS}")
    if tokens < TOKENS_PER_WIDTH_FOR_OSOAP * width:
        return Derived("omuon", f"osoap's step would cost too much at {tokens:,} tokens per step")
    if width > WIDEST_FOR_OSOAP and tokens_per_parameter >= SHORT_RUN:
        return Derived("omuon", "osoap's costlier step pays only in narrower models and shorter runs")
    return Derived("osoap", "ahead of omuon in narrow models and short runs")


def rule_defaults(args: RunArgs, model: CausalLM, schedule: TrainingSchedule) -> dict[str, Derived]:
    """The values of the options that a new run leaves unset. None for a model that does not state its width."""
    optim = args.optim
    footprint = model.footprint("cpu")
    width, steps = footprint.width, schedule.decay_steps
    # With lr_scaling, the learning rate is that of the reference batch size.
    tokens = ((optim.lr_scaling and optim.reference_batch_size) or args.train.global_batch_size) * schedule.length
    if not width:
        return {}
    derived = {}
    if optim.name == "auto":
        run_tokens = schedule.samples_after(steps) * schedule.length
        derived["optim.name"] = default_optimizer(width, tokens, run_tokens / footprint.parameters)
    name = derived["optim.name"].value if derived else optim.name
    # The usual rates for Adam are meant for every parameter.
    is_one_rate = optim.learning_rate is not None and not _reference(name).orthogonalizes
    does_not_apply = {
        # The schedule's values were tuned together.
        "optim.decay_fraction": optim.schedule is not None,
        "optim.min_lr": optim.schedule is not None,
        "optim.beta1": "betas" in (optim.init_args or ()),
        "optim.embedding_lr_ratio": is_one_rate or "embeddings" not in model.parameter_roles().values(),
        "optim.head_lr_ratio": is_one_rate,
        "train.lr_warmup_fraction": has_warmup(args),
        "train.lr_warmup_steps": has_warmup(args),
        "model_config.init_std": not model.takes_init_std(),
        "train.z_loss": args.objective.name != "cross_entropy",
        "eval.max_iters": args.eval.max_samples is not None,
    }
    rule = optimizer_rule(name, width, tokens, steps)
    if (parse_size(getattr(args, "size", None) or "") or footprint.parameters) >= LARGE_MODEL:
        rate = rule["optim.learning_rate"].value if optim.learning_rate is None else optim.learning_rate
        rule |= large_model_rule(name, footprint.parameters, rate, tokens, steps)
    if (fraction := rule["train.lr_warmup_fraction"].value) * schedule.total_steps > LONGEST_WARMUP:
        del rule["train.lr_warmup_fraction"]
        rule["train.lr_warmup_steps"] = Derived(
            LONGEST_WARMUP, f"{fraction:.0%} of the run, up to {LONGEST_WARMUP:,} steps"
        )
    for option, value in rule.items():
        if not does_not_apply.get(option) and get_option(args, option) is None:
            derived[option] = value
    return derived


def _reference(name: str) -> Reference:
    return REFERENCES["adamw" if name == "adam" else name]


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")
