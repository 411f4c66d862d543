"""Which runs derive their unset optimizer settings. `optimist.planning.defaults` has the rule."""

from typing import Any

from args import LENGTH_LIMITS
from optimist.config.sources import Setting

OPTIMIZERS_WITH_A_RULE = ("auto", "osoap", "omuon", "muon", "adamw", "adam", "oftrl")
FIXED_DEFAULTS: dict[str, Any] = {
    "optim.name": "omuon",
    "optim.learning_rate": 6e-4,
    "optim.weight_decay": 0.1,
    "optim.schedule": "cosine",
}
"""Those of a pretraining run that derives nothing."""
LEFT_TO_THE_RULE: dict[str, Any] = {
    **dict.fromkeys([*FIXED_DEFAULTS, "train.lr_warmup_steps"]),
    "optim.name": "auto",
    "derive_defaults": True,
}
DERIVED_OPTIONS = (
    *("optim.learning_rate", "optim.embedding_lr_ratio", "optim.head_lr_ratio", "optim.weight_decay", "optim.beta1"),
    *("optim.schedule", "optim.decay_fraction", "optim.min_lr", "train.lr_warmup_fraction"),
)
_DEFAULT_RUN = (
    *("model_config", "train.global_batch_size", "train.max_seq_length", "train.batch_ramp"),
    *(f"train.{limit}" for limit in LENGTH_LIMITS),
)


def config_version(source: list[Setting]) -> int | None:
    return next((setting.value for setting in source if setting.key == "format_version"), None)


def is_complete_recipe(version: int | None, source: list[Setting]) -> bool:
    """Whether what a source leaves unset means a fixed default, as it does in version 1.

    That holds for a file without a version that has a learning rate, as presets and litgpt's configs do, and for
    another tool's name for an optimizer, which implies one.
    """
    if version is not None:
        return version == 1
    rates = (setting for setting in source if setting.key == "optim.learning_rate" and setting.value is not None)
    return any(not setting.is_flag or setting.is_implied for setting in rates)


def changes_default_run(values: dict[str, Any]) -> bool:
    """Whether the default preset's optimizer settings were tuned for another run than this."""
    is_changed = any(values.get(option) is not None for option in _DEFAULT_RUN)
    return is_changed or values.get("optim.name", "omuon") != "omuon"
