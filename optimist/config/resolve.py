"""Merges a run's sources of settings into its arguments. Later sources win, and mappings merge key by key."""

import dataclasses
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from args import CONFIG_FORMAT_VERSION, DECAY_UNITS, LENGTH_LIMITS, WARMUP_UNITS, UsageError
from optim.catalog import users_code
from optimist import console
from optimist.config.schema import FINETUNE, PRETRAIN, Schema
from optimist.config.sources import Setting, from_mapping, presets, read_config, read_file
from optimist.config.translate import Translator
from optimist.config.validate import unused_options

RECIPE_DEFAULTS: dict[str, dict[str, Any]] = {
    "pretrain": {"optim.name": "omuon", "optim.learning_rate": 6e-4, "optim.weight_decay": 0.1, "optim.max_norm": 1.0},
    "finetune": {
        "optim.max_norm": 1.0,
        "train.global_batch_size": 16,
        "train.micro_batch_size": "auto",
        "train.lr_warmup_fraction": 0.05,
        "train.save_interval": 200,
        "eval.interval": 200,
        "eval.initial_validation": True,
    },
}
LORA_LEARNING_RATE = 3e-4  # an adapter starts at zero, and the field's own default is for whole models
UNTUNED_LEARNING_RATE = 3e-3  # for a preset that is tuned for omuon and run with another optimizer
_BETAS_AND_EPS = {"optim.beta1", "optim.beta2", "optim.beta3", "optim.eps", "optim.eps_root"}
_TUNED_OPTIONS = _BETAS_AND_EPS | {
    f"optim.{name}" for name in ("min_lr", "schedule", "decay_fraction", "embedding_lr_ratio", "head_lr_ratio")
}

# Each says one thing in several ways, so setting one clears the others.
_ALTERNATIVES = [
    [f"train.{name}" for name in WARMUP_UNITS],
    [f"train.{name}" for name in DECAY_UNITS],
    ["data.split", "data.val_path"],
]
_LIMITS = [f"train.{name}" for name in LENGTH_LIMITS]
# These belong to one launch of a run, so resuming does not take them from the saved config.
HARDWARE_OPTIONS = ("accelerator", "devices", "num_nodes", "strategy", "shard_size", "tensor_parallel")
_PER_LAUNCH = {*HARDWARE_OPTIONS, "out_dir", "resume", "fresh_optimizer", "reset_data_position", "train.max_time"}
_OF_A_FEDERATION = {"strategy", "devices", "num_nodes"}

Source = list[Setting]


@dataclass
class _Merged:
    schema: Schema
    values: dict[str, Any] = field(default_factory=dict)
    origins: dict[str, Setting] = field(default_factory=dict)

    @classmethod
    def of(cls, schema: Schema, sources: list[list[Setting]]) -> "_Merged":
        merged = cls(schema)
        for source in sources:
            merged.add(source)
        return merged

    def add(self, source: list[Setting]) -> None:
        given: dict[str, Setting] = {}
        for setting in source:
            if setting.key in self.schema.groups and setting.value in (None, {}):
                continue
            option, value = self.schema.option_of(setting), self.schema.typed_value(setting)
            if value is not None:
                for rival in (
                    other for group in _ALTERNATIVES if option in group for other in group if other != option
                ):
                    if rival in given:
                        raise setting.error(f"{rival} and {option} say the same thing in two ways. Keep one.")
                    self.values[rival] = None
                given[option] = setting
            self._assign(option, setting.path[option.count(".") + 1 :], value)
            self.origins[option] = setting

    def _assign(self, option: str, keys: tuple[str, ...], value: Any) -> None:
        holder, key = self.values, option
        for next_key in keys:
            if not isinstance(holder.get(key), dict):
                holder[key] = {}
            holder, key = holder[key], next_key
        if value != {} or not isinstance(holder.get(key), dict):
            holder[key] = {} if value == {} else value


def resolve(sources: list[Source], optional_sources: int = 0, schema: Schema = PRETRAIN) -> Any:
    """Merges the sources over the recipe's defaults, or over the arguments of the run that is resumed.

    An unused option is an error in a flag and a warning in a file. In the first `optional_sources` it is ignored.
    """
    return _resolve(sources, optional_sources, schema, _without_tuning)


def resolve_arm(shared: list[Source], own: list[Source]) -> Any:
    """Like `resolve`, but the arm keeps a preset's schedule and learning rate, and may leave shared options unused."""
    return _resolve([*shared, *own], len(shared), PRETRAIN, _without_betas_and_eps)


def _resolve(sources: list[Source], optional_sources: int, schema: Schema, adapt: Callable[[Source], Source]) -> Any:
    """`adapt` is applied to each preset that is tuned for omuon, if the run uses another optimizer."""
    translator = Translator(schema.recipe)
    sources = [translator.translate(_without_version(source)) for source in sources]
    optimizer = _Merged.of(schema, sources).values.get("optim.name")

    def for_optimizer(source: Source) -> Source:
        is_omuon_preset = any(s.in_a_preset and s.key == "optim.name" and s.value == "omuon" for s in source)
        return adapt(source) if is_omuon_preset and optimizer not in (None, "omuon") else source

    sources = [for_optimizer(source) for source in sources]
    asked = _Merged.of(schema, sources)

    merged = _Merged(schema)
    sets_a_limit = any(asked.values.get(limit) is not None for limit in _LIMITS)
    for source in map(for_optimizer, _fallbacks(asked)):
        merged.add([setting for setting in source if not (sets_a_limit and setting.key in _LIMITS)])
    for source in sources:
        merged.add(source)

    if merged.values.get("lora.r"):
        merged.values.setdefault("optim.learning_rate", LORA_LEARNING_RATE)
    merged.values |= translator.finish(merged.values)
    try:
        idle = [(setting, "Optimist has no such setting") for setting in translator.without_counterpart]
        for option, reason in unused_options(schema.build(merged.values)):
            default = schema.default_of(option)
            if merged.values.pop(option, default) != default and option in asked.origins:
                idle.append((asked.origins[option], reason))
        args = schema.build(merged.values)
    except UsageError as error:
        if error.option in merged.origins:
            raise merged.origins[error.option].error(str(error)) from error
        raise
    optional = {id(setting) for source in sources[:optional_sources] for setting in source}
    idle = [(setting, reason) for setting, reason in idle if id(setting) not in optional]
    for setting, reason in idle:
        if setting.is_flag:
            raise UsageError(f"--{setting.key} cannot apply: {reason}.")
    if idle and all(os.environ.get(name, "0") == "0" for name in ("RANK", "LOCAL_RANK", "SLURM_PROCID")):
        listed = "; ".join(f"{setting.key} ({setting.origin}: {reason})" for setting, reason in idle)
        console.warn(f"these settings have no effect: {listed}.")
    return args


def _without_version(source: list[Setting]) -> list[Setting]:
    for setting in source:
        if setting.key == "format_version" and setting.value not in range(1, CONFIG_FORMAT_VERSION + 1):
            raise setting.error(
                f"format_version is {setting.value}, and this Optimist reads up to {CONFIG_FORMAT_VERSION}. Upgrade it."
            )
    return [setting for setting in source if setting.key != "format_version"]


def _fallbacks(asked: _Merged) -> list[list[Setting]]:
    """What holds where the user says nothing. A limit of the user's replaces the limits here."""
    recipe = asked.schema.recipe
    defaults = from_mapping(RECIPE_DEFAULTS[recipe], "the defaults")
    if saved := _saved_config(asked.values):
        settings = _without_version(read_file(saved))
        values = {setting.key: setting.value for setting in settings}
        if (saved_recipe := "finetune" if "checkpoint_dir" in values else "pretrain") != recipe:
            raise UsageError(f"{saved.parent} is a run of `optimist {saved_recipe}`. Resume it with that command.")
        per_launch = _PER_LAUNCH - _OF_A_FEDERATION if values.get("strategy") == "federated" else _PER_LAUNCH
        inherited = [setting for setting in settings if setting.key not in per_launch]
        _refuse_unnamed_code(values, asked)
        if asked.values.get("fresh_optimizer"):
            inherited = [setting for setting in inherited if setting.path[:2] != ("optim", "init_args")]
            changes_optimizer = asked.values.get("optim.name") not in (None, values.get("optim.name"))
            if changes_optimizer and "optim.learning_rate" not in asked.values:
                console.warn(f"the new optimizer keeps the rate and the settings of {values.get('optim.name')}.")
        return [defaults, inherited]
    if _names_a_model(asked):
        return [defaults]
    return [defaults, read_config(str(presets()[f"{recipe}/default"]))]


def _without_tuning(preset: Source) -> Source:
    return [
        dataclasses.replace(setting, value=UNTUNED_LEARNING_RATE) if setting.key == "optim.learning_rate" else setting
        for setting in preset
        if setting.key not in _TUNED_OPTIONS
    ]


def _without_betas_and_eps(preset: Source) -> Source:
    return [setting for setting in preset if setting.key not in _BETAS_AND_EPS]


def _names_a_model(asked: _Merged) -> bool:
    """Flags that set only some of a model's sizes amend the default model."""
    if asked.schema is FINETUNE:
        return bool(asked.values.get("checkpoint_dir") or asked.values.get("model_name"))
    fields = asked.values.get("model_config")
    if fields and (not asked.origins["model_config"].is_flag or {"n_layer", "n_head", "n_embd"} <= set(fields)):
        return True
    return bool(asked.values.get("model_name") or asked.values.get("initial_checkpoint_dir"))


def _saved_config(values: dict[str, Any]) -> Path | None:
    resume = values.get("resume")
    name = values.get("out_dir") if resume in (True, "auto") else resume
    if not name:
        return None
    root = Path(name).expanduser()
    for folder in (root, *root.glob("participant-*")):  # on a participant's own machine there is only its own
        was_saved = any(any(folder.glob(f"{place}checkpoint.json")) for place in ("", "step-*/", "final/"))
        if was_saved and (folder / "config.yaml").exists():
            return folder / "config.yaml"
    return None


def _refuse_unnamed_code(saved: dict[str, Any], asked: _Merged) -> None:
    code = users_code(saved.get("optim.name"), saved.get("optim.hint_method"))
    if unnamed := {option: value for option, value in code.items() if option not in asked.values}:
        raise UsageError(
            f"this run uses the code {' and '.join(map(repr, unnamed.values()))}, which a checkpoint alone may not "
            f"import. If you trust it, name it again with --{' and --'.join(unnamed)}."
        )
