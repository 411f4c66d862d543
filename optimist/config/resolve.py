"""Merges defaults, presets, files and flags into a run's arguments. Later sources win; mappings merge key by key."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from args import CONFIG_FORMAT_VERSION, DECAY_UNITS, LENGTH_LIMITS, WARMUP_UNITS, UsageError
from optim.catalog import users_code
from optimist import console, files
from optimist.config import derivable
from optimist.config.saved_paths import with_original_paths, with_run_of_config, without_saved_mirror
from optimist.config.schema import FINETUNE, PRETRAIN, Schema
from optimist.config.sources import Setting, from_mapping, presets, read_file
from optimist.config.translate import Translator
from optimist.config.validate import unused_options, warn_unused

RECIPE_DEFAULTS: dict[str, dict[str, Any]] = {
    "pretrain": {**derivable.FIXED_DEFAULTS, "optim.max_norm": 1.0},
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
SIZE_DEFAULTS = {"train.global_batch_size": None, "train.micro_batch_size": "auto"}
LORA_LEARNING_RATE = 3e-4  # the option's own default suits full finetuning, and is too low for adapters
PREFERENCE_LEARNING_RATES = {False: 1e-6, True: 1e-5}  # TRL's, and ten times that for an adapter
UNTUNED_LEARNING_RATE = 3e-3  # for a preset that is tuned for omuon and run with another optimizer
_BETAS_AND_EPS = {"optim.beta1", "optim.beta2", "optim.beta3", "optim.eps", "optim.eps_root"}
_TUNED_OPTIONS = _BETAS_AND_EPS | {
    f"optim.{name}" for name in ("min_lr", "schedule", "decay_fraction", "embedding_lr_ratio", "head_lr_ratio")
}
_DERIVED_OPTIONS = {"optim.name", *derivable.DERIVED_OPTIONS}

# Groups of mutually exclusive options. Setting one clears the others.
_ALTERNATIVES = [
    [f"train.{name}" for name in WARMUP_UNITS],
    [f"train.{name}" for name in DECAY_UNITS],
    ["data.split", "data.val_path"],
]
_LIMITS = [f"train.{name}" for name in LENGTH_LIMITS]
# These belong to one launch of a run, so resuming does not take them from the saved config.
HARDWARE_OPTIONS = (
    *("accelerator", "devices", "num_nodes", "strategy", "shard_size"),
    *("tensor_parallel", "pipeline_parallel", "pipeline_schedule"),
)
_PER_LAUNCH = {*HARDWARE_OPTIONS, "out_dir", "resume", "fresh_optimizer", "reset_data_position", "train.max_time"}
_PER_LAUNCH |= {"trust_remote_code", "allow_code_change", "optim.cooldown_steps", "optim.cooldown_shape"}
_KEPT_IF_FEDERATED = {"strategy", "devices", "num_nodes"}

Source = list[Setting]


@dataclass
class _MergedSettings:
    schema: Schema
    values: dict[str, Any] = field(default_factory=dict)
    origins: dict[str, Setting] = field(default_factory=dict)
    """By option, and also by key within an option that is a mapping."""

    @classmethod
    def from_sources(cls, schema: Schema, sources: list[Source]) -> "_MergedSettings":
        merged = cls(schema)
        for source in sources:
            merged.add(source)
        return merged

    def add(self, source: Source) -> None:
        given: dict[str, Setting] = {}
        for setting in source:
            if setting.key in self.schema.groups and setting.value in (None, {}):
                continue
            option, value = self.schema.find_option(setting), self.schema.convert(setting)
            if value is not None:
                alternatives = next((group for group in _ALTERNATIVES if option in group), [])
                for other in (name for name in alternatives if name != option):
                    if other in given:
                        raise setting.error(f"{other} and {option} are mutually exclusive. Keep one.")
                    self.values[other] = None
                given[option] = setting
            self._assign(option, setting.path[option.count(".") + 1 :], value)
            self.origins[option] = self.origins[setting.key] = setting

    def _assign(self, option: str, keys: tuple[str, ...], value: Any) -> None:
        holder, key = self.values, option
        for next_key in keys:
            if not isinstance(holder.get(key), dict):
                holder[key] = {}
            holder, key = holder[key], next_key
        if value != {} or not isinstance(holder.get(key), dict):
            holder[key] = {} if value == {} else value


def resolve(sources: list[Source], schema: Schema = PRETRAIN) -> Any:
    """Merges the sources over the recipe's defaults, or over the arguments of the run that is resumed.

    An unused option is an error in a flag and a warning in a file.
    """
    sources = with_run_of_config([without_saved_mirror(source) for source in sources])
    return _resolve(sources, 0, schema, _without_tuning, derives_by_default=True)[0]


def merge(source: Source, schema: Schema) -> dict[str, Any]:
    """The value of each option that it sets, without any defaults."""
    return _MergedSettings.from_sources(schema, [source]).values


def resolve_arm(shared: list[Source], own: list[Source]) -> tuple[Any, dict[str, Setting]]:
    """Like `resolve`, but the arm keeps a preset's schedule and learning rate, and may leave shared options unused.

    It also returns the setting that each value came from. A study derives defaults only on request, so that its stored
    runs stay valid.
    """
    return _resolve([*shared, *own], len(shared), PRETRAIN, _without_betas_and_eps, derives_by_default=False)


def _resolve(
    sources: list[Source],
    optional_sources: int,
    schema: Schema,
    adapt: Callable[[Source, str], Source],
    derives_by_default: bool,
) -> tuple[Any, dict[str, Setting]]:
    """`adapt` is applied to each preset that names another optimizer than the run's, with that name.

    Unused options in the first `optional_sources` sources are ignored.
    """
    translator = Translator(schema.recipe)
    versions = [derivable.config_version(source) for source in sources]
    sources = [translator.translate(_without_version(source)) for source in sources]
    has_recipe = any(map(derivable.is_complete_recipe, versions, sources))
    optimizer = _MergedSettings.from_sources(schema, sources).values.get("optim.name")

    def for_optimizer(source: Source) -> Source:
        owner = next((s.value for s in source if s.from_preset and s.key == "optim.name"), None)
        is_own = None in (owner, optimizer) or {owner, optimizer} in ({owner}, {"adam", "adamw"})
        return source if is_own else adapt(source, str(owner))

    sources = [for_optimizer(source) for source in sources]
    requested = _MergedSettings.from_sources(schema, sources)

    merged = _MergedSettings(schema)
    sets_a_limit = any(requested.values.get(limit) is not None for limit in _LIMITS)
    # A length limit that the user sets replaces those of the default preset or the resumed run.
    derives = not has_recipe and (derives_by_default or bool(requested.values.get("size")))
    for source in map(for_optimizer, _fallbacks(requested, derives)):
        merged.add([setting for setting in source if not (sets_a_limit and setting.key in _LIMITS)])
    for source in sources:
        merged.add(source)

    if merged.values.get("objective.name", "cross_entropy") != "cross_entropy":
        merged.values.setdefault("optim.learning_rate", PREFERENCE_LEARNING_RATES[bool(merged.values.get("lora.r"))])
    if merged.values.get("lora.r"):
        merged.values.setdefault("optim.learning_rate", LORA_LEARNING_RATE)
    if "mirror" in requested.origins and _turns_off(requested.origins["mirror"]):
        merged.values["mirror"] = False
    merged.values |= translator.finish(merged.values)
    try:
        unused = [(setting, "Optimist has no such setting") for setting in translator.unsupported]
        for option, reason in unused_options(schema.build(merged.values)):
            default = schema.default(option)
            if merged.values.pop(option, default) != default and option in requested.origins:
                unused.append((requested.origins[option], reason))
        args = schema.build(merged.values)
    except UsageError as error:
        if error.option in merged.origins:
            raise merged.origins[error.option].error(str(error)) from error
        raise
    optional = {id(setting) for source in sources[:optional_sources] for setting in source}
    unused = [(setting, reason) for setting, reason in unused if id(setting) not in optional]
    for setting, reason in unused:
        if setting.is_flag:
            raise UsageError(f"--{setting.key} cannot apply: {reason}.")
    warn_unused([f"{setting.key} ({setting.origin}: {reason})" for setting, reason in unused])
    return args, merged.origins


def _turns_off(setting: Setting) -> bool:
    """In a file, null is only what --print_config writes for an option that is not set."""
    return (setting.value is None and setting.is_flag) or str(setting.text).lower() == "none"


def _without_version(source: Source) -> Source:
    for setting in source:
        if setting.key == "format_version" and setting.value not in range(1, CONFIG_FORMAT_VERSION + 1):
            raise setting.error(
                f"format_version is {setting.value}, and this Optimist reads up to {CONFIG_FORMAT_VERSION}. Upgrade it."
            )
    return [setting for setting in source if setting.key != "format_version"]


def _fallbacks(requested: _MergedSettings, derives: bool) -> list[Source]:
    """The sources beneath the user's: the recipe's defaults, then the resumed run's config or the default preset.

    `derives` is the default of `derive_defaults`.
    """
    recipe, values = requested.schema.recipe, requested.values
    defaults = from_mapping(RECIPE_DEFAULTS[recipe] | (SIZE_DEFAULTS if values.get("size") else {}), "the defaults")
    if saved := _find_saved_config(values):
        return [defaults, _read_saved_config(saved, requested)]
    has_rule = values.get("optim.name", "auto") in derivable.OPTIMIZERS_WITH_A_RULE
    may_derive = recipe == "pretrain" and has_rule and not values.get("initial_checkpoint_dir")
    to_derive = from_mapping(derivable.LEFT_TO_THE_RULE, "the defaults")
    if _names_a_model(requested):
        if may_derive and values.get("derive_defaults", derives):
            return [defaults, to_derive]
        return [defaults, _peft_adapters_settings(values.get("checkpoint_dir"))]
    name = f"{recipe}/default"  # by its path, since a file in the working directory may have that name
    preset = [dataclasses.replace(setting, from_preset=True) for setting in read_file(presets()[name], name)]
    if may_derive and values.get("derive_defaults", derives and derivable.changes_default_run(values)):
        return [defaults, to_derive, [setting for setting in preset if setting.key not in _DERIVED_OPTIONS]]
    return [defaults, preset]


def _peft_adapters_settings(checkpoint_dir: str | None) -> Source:
    """A run that starts from a PEFT adapter's folder trains that adapter further, unless it sets lora.r to 0."""
    path = Path(checkpoint_dir or "").expanduser() / "adapter_config.json"
    if not (checkpoint_dir and path.is_file()):
        return []
    stored, names = files.read_json(path), {"r": "lora.r", "lora_alpha": "lora.alpha", "lora_dropout": "lora.dropout"}
    return from_mapping({option: stored[key] for key, option in names.items() if key in stored}, str(path))


def _read_saved_config(path: Path, requested: _MergedSettings) -> Source:
    settings = with_original_paths(_without_version(read_file(path)), path.parent)
    saved = {setting.key: setting.value for setting in settings}
    recipe = "finetune" if "checkpoint_dir" in saved else "pretrain"
    if recipe != requested.schema.recipe:
        raise UsageError(f"{path.parent} is a run of `optimist {recipe}`. Resume it with that command.")
    _check_code_is_trusted(saved, requested)
    per_launch = _PER_LAUNCH - _KEPT_IF_FEDERATED if saved.get("strategy") == "federated" else _PER_LAUNCH
    # A branch must not write to its parent's mirror, and a checkpoint from elsewhere must not choose where to upload.
    inherited = [setting for setting in settings if setting.key not in (*per_launch, "mirror")]
    if not requested.values.get("fresh_optimizer"):
        return inherited
    changes_optimizer = requested.values.get("optim.name") not in (None, saved.get("optim.name"))
    if changes_optimizer and "optim.learning_rate" not in requested.values:
        console.warn(f"the new optimizer keeps the learning rate and the settings of {saved.get('optim.name')}.")
    dropped = [("optim", "init_args")]
    if requested.values.get("optim.hint_method") not in (None, saved.get("optim.hint_method")):
        dropped.append(("optim", "hint_args"))
    return [setting for setting in inherited if setting.path[:2] not in dropped]


def _without_tuning(preset: Source, optimizer: str) -> Source:
    if optimizer != "omuon":  # the others are published recipes
        return preset
    return [
        dataclasses.replace(setting, value=UNTUNED_LEARNING_RATE) if setting.key == "optim.learning_rate" else setting
        for setting in preset
        if setting.key not in _TUNED_OPTIONS
    ]


def _without_betas_and_eps(preset: Source, optimizer: str) -> Source:
    return [setting for setting in preset if setting.key not in _BETAS_AND_EPS]


def _names_a_model(requested: _MergedSettings) -> bool:
    """Flags that set only some of a model's sizes modify the default model instead of defining one."""
    if requested.values.get("model_factory") or requested.values.get("size"):
        return True
    if requested.schema is FINETUNE:
        return bool(requested.values.get("checkpoint_dir") or requested.values.get("model_name"))
    fields = requested.values.get("model_config")
    if fields and (not requested.origins["model_config"].is_flag or {"n_layer", "n_head", "n_embd"} <= set(fields)):
        return True
    return bool(requested.values.get("model_name") or requested.values.get("initial_checkpoint_dir"))


def _find_saved_config(values: dict[str, Any]) -> Path | None:
    resume = values.get("resume")
    name = values.get("out_dir") if resume in (True, "auto") else resume
    if not name:
        return None
    root = Path(name).expanduser()
    for run_dir in (root, *root.glob("participant-*")):  # a participant's machine has only its own directory
        was_saved = any(any(run_dir.glob(f"{place}checkpoint.json")) for place in ("", "step-*/", "final/"))
        if was_saved and (run_dir / "config.yaml").exists():
            return run_dir / "config.yaml"
    return None


def _check_code_is_trusted(saved: dict[str, Any], requested: _MergedSettings) -> None:
    groups: dict[str, dict[str, Any]] = {}
    for key, value in saved.items():
        if key.startswith("optim.groups.") and key.count(".") == 3:
            groups.setdefault(key.split(".")[2], {})[key.split(".")[3]] = str(value) if value else None
    code = users_code(saved.get("optim.name"), saved.get("optim.hint_method"), groups)
    code |= {option: saved[option] for option in ("model_factory", "eval.include_path") if saved.get(option)}
    if unnamed := {option: value for option, value in code.items() if option not in requested.origins}:
        raise UsageError(
            f"this run uses the code {' and '.join(map(repr, unnamed.values()))}, which is never imported just "
            f"because a checkpoint names it. If you trust it, name it again with --{' and --'.join(unnamed)}."
        )
