"""Merges defaults, presets, files and flags into a run's arguments. Later sources win; mappings merge key by key."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from args import (
    BUILT_IN_REWARDS,
    CONFIG_FORMAT_VERSION,
    DECAY_UNITS,
    FINETUNING_BATCH,
    LENGTH_LIMITS,
    WARMUP_UNITS,
    UsageError,
    split_names,
)
from optim.catalog import users_code
from optimist.config.defaults import LONGEST_WARMUP_STEPS, PRETRAINING
from optimist.config.saved_paths import with_original_paths, with_run_of_config, without_saved_mirror
from optimist.config.schema import FINETUNE, PRETRAIN, Schema
from optimist.config.sources import Setting, from_mapping, presets, read_file
from optimist.config.translate import Translator
from optimist.config.validate import unused_options, warn_unused
from optimist.migrations import config as migration
from optimist.storage import layout
from optimist.utils import files

FINETUNING_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZE_DEFAULTS = {"train.global_batch_size": None, "train.micro_batch_size": "auto"}
# A study derives only on request, since its arms must start alike, also those that the rule does not cover.
STUDY_DEFAULTS = {**PRETRAINING, "train.lr_warmup_steps": LONGEST_WARMUP_STEPS, "derive_defaults": False}
STUDY_DEFAULTS_FOR_THE_EXAMPLE = {
    "optim.learning_rate": 0.012,
    "optim.min_lr": 0.0,
    "optim.schedule": "linear",
    "optim.embedding_lr_ratio": 4.0,
    "train.lr_warmup_steps": None,
    "train.lr_warmup_fraction": 0.05,
}
_BETAS_AND_EPS = {"optim.beta1", "optim.beta2", "optim.beta3", "optim.eps", "optim.eps_root"}
_TUNED_FOR_AN_OPTIMIZER = _BETAS_AND_EPS | {
    f"optim.{name}" for name in ("learning_rate", "weight_decay", "embedding_lr_ratio", "head_lr_ratio")
}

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
    *("tensor_parallel", "pipeline_parallel", "pipeline_schedule", "context_parallel"),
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
            option = self.schema.find_option(setting)
            value = self.schema.convert(setting)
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
    return _resolve(sources, schema, shared_sources=None)[0]


def merge(source: Source, schema: Schema) -> dict[str, Any]:
    """The value of each option that it sets, without any defaults."""
    return _MergedSettings.from_sources(schema, [source]).values


def resolve_arm(shared: list[Source], own: list[Source]) -> tuple[Any, dict[str, Setting]]:
    """Like `resolve`, for a study's arm. It also returns the setting that each value came from.

    The arm may leave shared options unused, and does not take the betas of a preset for another optimizer.
    """
    return _resolve([*shared, *own], PRETRAIN, len(shared))


def _resolve(sources: list[Source], schema: Schema, shared_sources: int | None) -> tuple[Any, dict[str, Setting]]:
    """`shared_sources` is None outside a study."""
    translator = Translator(schema.recipe)
    earlier_defaults = [_earlier_defaults(source, schema) for source in sources]
    sources = [translator.translate(_upgraded(source, schema)) for source in sources]
    requested = _MergedSettings.from_sources(schema, sources)
    if shared_sources is not None:
        sources = [_without_others_betas(source, requested.values.get("optim.name")) for source in sources]
        requested = _MergedSettings.from_sources(schema, sources)

    # From the lowest to the highest: defaults, the example or the resumed run, and what the user has named.
    named = sources
    saved = _find_saved_config(requested.values)
    if saved:  # a preset may have changed since the run took its values
        named = [[setting for setting in source if not setting.from_preset] for source in sources]
        presets_ = [[setting for setting in source if setting.from_preset] for source in sources]
        beneath = [*presets_, _read_saved_config(saved, requested, _MergedSettings.from_sources(schema, named).values)]
    else:
        beneath = [_model_defaults(requested)]
    defaults = _batch_defaults(requested)
    if shared_sources is not None:
        defaults |= _study_defaults(sources, requested.values)

    merged = _MergedSettings(schema)
    # A length limit that the user sets replaces all those beneath it.
    sets_a_limit = any(each.key in _LIMITS and each.value is not None for source in named for each in source)
    for source in (from_mapping(defaults, "the defaults"), *earlier_defaults, *beneath):
        merged.add([setting for setting in source if not (sets_a_limit and setting.key in _LIMITS)])
    for source in named:
        merged.add(source)

    if "mirror" in requested.origins and _turns_off(requested.origins["mirror"]):
        merged.values["mirror"] = False
    length, limit = (merged.origins.get(option) for option in ("train.max_seq_length", "data.max_truncated"))
    if length and limit and limit.from_preset and not length.from_preset:  # the user has chosen where to cut
        merged.values["data.max_truncated"] = None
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
    optional = {id(setting) for source in sources[: shared_sources or 0] for setting in source}
    unused = [(setting, reason) for setting, reason in unused if id(setting) not in optional]
    for setting, reason in unused:
        if setting.is_flag:
            raise UsageError(f"--{setting.key} cannot apply: {reason}.")
    warn_unused([f"{setting.key} ({setting.origin}: {reason})" for setting, reason in unused])
    return args, merged.origins


def _turns_off(setting: Setting) -> bool:
    """In a file, null is only what --print_config writes for an option that is not set."""
    return (setting.value is None and setting.is_flag) or str(setting.text).lower() == "none"


def _version(source: Source) -> int:
    """A file that states none means today's."""
    setting = next((setting for setting in source if setting.key == "format_version"), None)
    if setting is None:
        return CONFIG_FORMAT_VERSION
    if setting.value not in range(1, CONFIG_FORMAT_VERSION + 1):
        raise setting.error(
            f"format_version is {setting.value}, and this Optimist reads up to {CONFIG_FORMAT_VERSION}. Upgrade it."
        )
    return setting.value


def _earlier_defaults(source: Source, schema: Schema) -> Source:
    values = migration.earlier_defaults(_version(source), schema.recipe, {each.key: each.value for each in source})
    return from_mapping(values, "the defaults of its version")


def _upgraded(source: Source, schema: Schema) -> Source:
    values = migration.earlier_values(_version(source), schema.recipe, {each.key: each.value for each in source})
    return [
        dataclasses.replace(setting, value=values[setting.key], text=None) if setting.key in values else setting
        for setting in source
        if setting.key != "format_version"
    ]


def _batch_defaults(requested: _MergedSettings) -> dict[str, Any]:
    if requested.schema is FINETUNE:
        return {f"train.{name}": value for name, value in FINETUNING_BATCH.items()}
    return dict(SIZE_DEFAULTS) if requested.values.get("size") else {}


def _study_defaults(sources: list[Source], values: dict[str, Any]) -> dict[str, Any]:
    if values.get("derive_defaults", bool(values.get("size"))):
        return {}
    example = presets()["pretrain/default"]
    others = [[setting for setting in source if setting.file != example] for source in sources]
    if _names_a_model(_MergedSettings.from_sources(PRETRAIN, others)):
        return STUDY_DEFAULTS
    is_omuon = values.get("optim.name", "omuon") == "omuon"
    return STUDY_DEFAULTS | STUDY_DEFAULTS_FOR_THE_EXAMPLE | ({"optim.beta1": 0.8} if is_omuon else {})


def _model_defaults(requested: _MergedSettings) -> Source:
    """A command that names too little to be a run of its own modifies the recipe's example."""
    if _names_a_model(requested):
        return _peft_adapters_settings(requested.values.get("checkpoint_dir"))
    if requested.schema is FINETUNE and requested.values.get("data.path"):
        return from_mapping({"checkpoint_dir": FINETUNING_MODEL}, "the defaults")
    name = f"{requested.schema.recipe}/default"  # by its path, since a file in the working directory may have that name
    return read_file(presets()[name], name)


def _peft_adapters_settings(checkpoint_dir: str | None) -> Source:
    """A run that starts from a PEFT adapter's folder trains that adapter further, unless it sets lora.r to 0."""
    path = Path(checkpoint_dir or "").expanduser() / "adapter_config.json"
    if not (checkpoint_dir and path.is_file()):
        return []
    stored = files.read_json(path)
    names = {"r": "lora.r", "lora_alpha": "lora.alpha", "lora_dropout": "lora.dropout"}
    return from_mapping({option: stored[key] for key, option in names.items() if key in stored}, str(path))


def _read_saved_config(path: Path, requested: _MergedSettings, named: dict[str, Any]) -> Source:
    """`named` has the values that outrank it."""
    source = read_file(path)
    settings = with_original_paths(_upgraded(source, requested.schema), path.parent)
    settings = [*from_mapping(migration.added_options(_version(source)), "the defaults of its version"), *settings]
    saved = {setting.key: setting.value for setting in settings}
    recipe = "finetune" if "checkpoint_dir" in saved else "pretrain"
    if recipe != requested.schema.recipe:
        raise UsageError(f"{path.parent} is a run of `optimist {recipe}`. Resume it with that command.")
    _check_code_is_trusted(saved, requested)
    per_launch = _PER_LAUNCH - _KEPT_IF_FEDERATED if saved.get("strategy") == "federated" else _PER_LAUNCH
    # A branch must not write to its parent's mirror, and a checkpoint from elsewhere must not choose where to upload.
    inherited = [setting for setting in settings if setting.key not in (*per_launch, "mirror")]
    inherited += from_mapping(_at_equal_tokens(path.parent, saved, named), "the run's batch at another length")
    if not named.get("fresh_optimizer"):
        return inherited

    dropped = {"optim.init_args"}
    if named.get("optim.hint_method") not in (None, saved.get("optim.hint_method")):
        dropped.add("optim.hint_args")
    if named.get("optim.name") not in (None, saved.get("optim.name")):
        dropped |= _TUNED_FOR_AN_OPTIMIZER | ({"optim.min_lr"} if saved.get("optim.min_lr") else set())
    return [setting for setting in inherited if ".".join(setting.path[:2]) not in dropped]


def _at_equal_tokens(folder: Path, saved: dict[str, Any], named: dict[str, Any]) -> dict[str, Any]:
    """A branch with another sample length keeps the tokens of a step, for which its learning rate was chosen."""
    before = layout.manifest_of(layout.any_checkpoint(folder) or folder).get("identity", {}).get("train.max_seq_length")
    fields = named.get("model_config") or {}
    context = fields.get("block_size") or fields.get("max_position_embeddings")
    after = named.get("train.max_seq_length") or saved.get("train.max_seq_length") or context
    if not (before and isinstance(after, int) and after > 0) or after == before:
        return {}
    sizes = {option: saved.get(option) for option in ("train.global_batch_size", "train.micro_batch_size")}
    scaled = {option: max(1, round(size * before / after)) for option, size in sizes.items() if isinstance(size, int)}
    return scaled | {"train.batch_ramp": None}


def _without_others_betas(source: Source, optimizer: str | None) -> Source:
    owner = next((each.value for each in source if each.from_preset and each.key == "optim.name"), None)
    if None in (owner, optimizer) or {owner, optimizer} in ({owner}, {"adam", "adamw"}):
        return source
    return [setting for setting in source if setting.key not in _BETAS_AND_EPS]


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
    code |= {
        option: saved[option]
        for option in ("model_factory", "eval.include_path", "objective.tools")
        if saved.get(option)
    }
    rewards = split_names(saved.get("objective.rewards") or [])
    code |= {"objective.rewards": ",".join(rewards)} if set(rewards) - set(BUILT_IN_REWARDS) else {}
    unnamed = {option: value for option, value in code.items() if option not in requested.origins}
    if unnamed:
        raise UsageError(
            f"this run uses the code {' and '.join(map(repr, unnamed.values()))}, which is never imported just "
            f"because a checkpoint names it. If you trust it, name it again with --{' and --'.join(unnamed)}."
        )
