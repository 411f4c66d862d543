"""Reads and validates a study file, as docs/comparing-optimizers.md describes it. It does not import torch."""

import dataclasses
import difflib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from args import DECAY_UNITS, WARMUP_UNITS, PretrainArgs, UsageError, parse_size
from optimist.config.access import get_option, with_options
from optimist.config.resolve import resolve_arm
from optimist.config.schema import PRETRAIN
from optimist.config.sources import Setting, find_config, from_mapping, read_config, read_file
from optimist.config.translate import Translator
from optimist.config.validate import unused_options
from optimist.study.design import Arm, Study
from optimist.utils import console

FORMAT_VERSION = 1
MAX_EXTENDS = 16


def _integer_from(low: int) -> tuple[Callable[[Any], bool], str]:
    return lambda value: type(value) is int and value >= low, f"a whole number from {low}"


def _is_names(value: Any) -> bool:
    return all(isinstance(name, str) for name in (value if isinstance(value, list) else [value]))


def _is_lengths(value: Any) -> bool:
    are_numbers = isinstance(value, list) and all(type(each) in (int, float) and 0 < each < 1e6 for each in value)
    return are_numbers and len(set(value)) == len(value)


_TEXT = (lambda value: isinstance(value, str), "text")
_BOOL = (lambda value: isinstance(value, bool), "true or false")
_FIELDS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "format_version": (
        lambda value: value == FORMAT_VERSION,
        f"{FORMAT_VERSION}: a later version needs a newer Optimist",
    ),
    "extends": _TEXT,
    "title": _TEXT,
    "config": (_is_names, "a preset, a file or a list of them"),
    "baseline": _TEXT,
    "primary": (lambda value: isinstance(value, list), "a list of arms, or of [arm, other arm] pairs"),
    "pairs": (lambda value: isinstance(value, list), "a list of [arm, other arm] pairs"),
    "seeds": _integer_from(2),
    "confirm_best": _integer_from(1),
    "match_baseline": (
        lambda value: isinstance(value, bool | list) or value == "primary",
        "true, false, primary or a list of arms",
    ),
    "hint_quality": _BOOL,
    "test_path": _TEXT,
    "confirm_path": _TEXT,
    "tokens_per_parameter": (_is_lengths, "a list of different numbers above 0"),
    "tune.min_trials": _integer_from(1),
    "tune.max_trials": _integer_from(1),
    "tune.rate_factor": (lambda value: type(value) in (int, float) and 1 < value <= 100, "above 1 and at most 100"),
}
# Arms that differed in anything else would not be scored on the same tokens after the same steps.
_MAY_DIFFER: tuple[str, ...] = ("optim.", "guard.", "loss_scale.", "log.", "precision", "compile", "model_config")
_MAY_DIFFER += tuple(f"train.{name}" for name in (*WARMUP_UNITS, *DECAY_UNITS, "batch_ramp", "tie_embeddings"))
_MAY_DIFFER += ("train.global_batch_size", "train.micro_batch_size", "train.max_skipped_steps", "derive_defaults")
_SHARED_MODEL_FIELDS = ("vocab_size", "padded_vocab_size", "block_size")
_SET_BY_THE_STUDY: tuple[str, ...] = ("out_dir", "resume", "num_nodes", "train.max_time")
_SET_BY_THE_STUDY += ("tensor_parallel", "pipeline_parallel", "context_parallel")
_SET_BY_THE_STUDY += ("eval.part", "strategy", "eval.keep_best", "eval.patience", "mirror")


def read_study(names: list[str], flags: list[Setting]) -> Study:
    """Later files override earlier ones. A flag sets a field of the study, or else an option of every arm."""
    files = [file for name in names for file in _read_with_parents(name, Path())]
    own_flags = [flag for flag in flags if flag.key in _FIELDS or flag.path[0] in ("tune", "arms", "sizes")]
    fields: dict[str, Any] = {"title": names[-1]}
    configs: list[list[Setting]] = []
    bases: list[list[Setting]] = []
    arms: dict[str, list[list[Setting]]] = {}
    tuned: dict[str | None, dict[str, Setting]] = {None: {}}
    sizes: dict[str, list[Setting]] = {}
    for directory, settings in [*files, (Path(), own_flags)]:
        _add_sizes(sizes, _under(settings, "sizes"))
        settings = [setting for setting in settings if setting.path[0] != "sizes"]
        bases.append([setting for setting in _under(settings, "base") if setting.path])
        for name in dict.fromkeys(setting.path[0] for setting in _under(settings, "arms") if setting.path):
            own = _under(settings, "arms", name)
            wrong = next((setting for setting in own if not setting.path and setting.value), None)
            if wrong:
                raise wrong.error(f"the arm {name} must be a mapping of options, such as {{optim.name: adamw}}.")
            arms.setdefault(name, []).append([setting for setting in own if setting.path[:1] not in ((), ("tune",))])
            tuned.setdefault(name, {}).update({setting.key: setting for setting in _under(own, "tune")})
        for setting in settings:
            if setting.path[:2] == ("tune", "fields") and setting.path[2:]:
                tuned[None] |= {field.key: field for field in _under([setting], "tune", "fields")}
            elif not (setting.path[0] in ("base", "arms") and (setting.path[1:] or not setting.value)):
                fields[setting.key.removeprefix("tune.")] = _validate_field(setting)
                if setting.key == "config":
                    listed = setting.value if isinstance(setting.value, list) else [setting.value]
                    configs = [read_config(name, directory) for name in listed]
    if not arms and "tokens_per_parameter" in fields:
        arms["default"], tuned["default"] = [], {}
    if not arms:
        raise UsageError(f"{names[-1]} is not a study: it needs `arms`, or for a ladder `tokens_per_parameter`.")

    run_flags = [flag for flag in flags if flag not in own_flags]

    def build(size: list[Setting]) -> Study:
        for setting in _under(size, "arms"):
            if not setting.path[1:] or setting.path[0] not in arms:
                raise setting.error(f"a size's `arms` maps arms to options. The arms are: {', '.join(arms)}.")
        for_all = [setting for setting in size if setting.path[0] != "arms"]
        shared = [*configs, from_mapping({"devices": 1}, "the study"), *bases, run_flags, for_all]
        built = {
            name: _build_arm(name, shared, [*sources, _under(size, "arms", name)], tuned[None], tuned[name])
            for name, sources in arms.items()
        }
        for key, setting in tuned[None].items():
            if not any(key in arm.tuned_fields for arm in built.values()):
                raise setting.error(f"{key} is listed for tuning, but no arm has such a setting.")
        _check_flags_apply(run_flags, built)
        return _build_study(fields, built)

    if not sizes:
        return build([])
    studies: dict[str, Study] = {}
    for name, settings in sizes.items():
        with console.muted(bool(studies)):  # each size would repeat the warnings
            study = build(settings)
        studies[name] = dataclasses.replace(
            study, title=f"{study.title}: {name}", match_baseline=study.match_baseline or True
        )
    return dataclasses.replace(study, sizes=studies)


def _add_sizes(sizes: dict[str, list[Setting]], settings: list[Setting]) -> None:
    """From a mapping of names to options, or a list of sizes or of models' names."""
    for setting in settings:
        if not setting.path and isinstance(setting.value, list) and _is_names(setting.value):
            sizes.clear()
            sizes |= {
                name: [setting.implies("size" if parse_size(name) else "model_name", name)] for name in setting.value
            }
        elif not setting.path and not setting.value:
            sizes.clear()
        elif len(setting.path) > 1 or (setting.path and not setting.value):
            sizes.setdefault(setting.path[0], []).extend(
                each for each in _under([setting], setting.path[0]) if each.path
            )
        else:
            raise setting.error("sizes must map each name to its options, as in small: {model_config.n_embd: 64}.")


def _check_flags_apply(flags: list[Setting], arms: dict[str, Arm]) -> None:
    for flag in {flag.key: flag for flag in Translator().translate(flags)}.values():
        without = [name for name, arm in arms.items() if get_option(arm.args, flag.key) != PRETRAIN.convert(flag)]
        if len(without) == len(arms):
            raise UsageError(f"--{flag.key} cannot apply: every arm overrides it or does not use it.")
        if without:
            console.warn(f"--{flag.key} does not reach {', '.join(without)}: overridden or unused there.")


def _read_with_parents(name: str, beside: Path, depth: int = 0) -> list[tuple[Path, list[Setting]]]:
    if depth > MAX_EXTENDS:
        raise UsageError(f"{name} extends itself, or more than {MAX_EXTENDS} other studies.")
    path = find_config(name, beside)
    settings = read_file(path, name)
    parents = [_validate_field(setting) for setting in settings if setting.key == "extends"]
    inherited = [file for parent in parents for file in _read_with_parents(parent, path.parent, depth + 1)]
    return [*inherited, (path.parent, settings)]


def _under(settings: list[Setting], *prefix: str) -> list[Setting]:
    """The settings whose path starts with `prefix`, with the prefix removed."""
    return [dataclasses.replace(s, path=s.path[len(prefix) :]) for s in settings if s.path[: len(prefix)] == prefix]


def _validate_field(setting: Setting) -> Any:
    if setting.key not in _FIELDS:
        near = difflib.get_close_matches(setting.key, [*_FIELDS, "arms", "sizes", "base", "tune.fields"], n=1)
        advice = f"Did you mean {near[0]}?" if near else "Options of the runs go under `base` or an arm."
        raise setting.error(f"{setting.key} is not a field of a study. {advice}")
    is_valid, requirement = _FIELDS[setting.key]
    value = setting.text if _FIELDS[setting.key] is _TEXT and setting.text else setting.value
    if not is_valid(value):
        raise setting.error(f"{setting.key} is {value!r}, but must be {requirement}.")
    return value


def _build_arm(
    name: str,
    shared: list[list[Setting]],
    own: list[list[Setting]],
    for_all: dict[str, Setting],
    own_tuned: dict[str, Setting],
) -> Arm:
    args, origins = resolve_arm(shared, own)
    tuned = for_all | own_tuned
    for option in _SET_BY_THE_STUDY:
        if get_option(args, option) != PRETRAIN.default(option):
            raise UsageError(f"{option} cannot apply: a study sets it for each of its runs.")
    if args.size == "auto":
        raise UsageError("size auto cannot apply: a study's runs must not depend on the machine's speed.")
    if args.devices not in ("auto", 1):
        raise UsageError("devices cannot apply: each run of a study has one device. Set --workers instead.")
    if args.optim.learning_rate == 0:
        raise UsageError(f"the arm {name} needs a learning rate above 0 to start its search from.")

    unused = {option for option, _ in unused_options(args)}
    skipped = tuple(key for key, s in tuned.items() if _tunable_option(s) in unused or _lacks_group(s, args))
    fields = {key: _tuned_values(setting, args) for key, setting in tuned.items() if key not in skipped}
    own_keys = {setting.key for source in own for setting in source} | {f"tune.{key}" for key in own_tuned}
    return Arm(
        name, args, fields, skipped, {key: setting.origin for key, setting in origins.items()}, frozenset(own_keys)
    )


def _lacks_group(setting: Setting, args: PretrainArgs) -> bool:
    return setting.path[:2] == ("optim", "groups") and setting.path[2:3] not in [
        (name,) for name in args.optim.groups or ()
    ]


def _tunable_option(setting: Setting) -> str:
    key, values = setting.key, setting.value
    if not key or not isinstance(values, list) or not values:
        raise setting.error(f"to tune {key or 'a field'}, list its values, as in optim.beta2: [0.95, 0.999].")
    option = PRETRAIN.find_option(setting)
    if option.startswith(("optim.learning_rate", "optim.min_lr", "train.global_batch", "train.batch_ramp")):
        raise setting.error(f"{key} cannot be listed: learning rates are always tuned, and each batch size is an arm.")
    if not option.startswith(_MAY_DIFFER) or setting.path[-1] in _SHARED_MODEL_FIELDS or "cheating" in values:
        raise setting.error(f"{key} cannot be tuned over these values: the trials would differ in data or cost.")
    return option


def _tuned_values(setting: Setting, args: PretrainArgs) -> list[Any]:
    values = [PRETRAIN.convert(dataclasses.replace(setting, value=value)) for value in setting.value]
    try:
        for value in values:
            list(unused_options(with_options(args, {setting.key: value})))  # raises if the value is invalid
    except UsageError as error:
        raise setting.error(str(error)) from error
    return values


def _build_study(fields: dict[str, Any], arms: dict[str, Arm]) -> Study:
    def arm_named(name: Any, where: str) -> str:
        if str(name) not in arms:
            raise UsageError(
                f"{where} names {name!r}, but there is no arm of that name. The arms are: {', '.join(arms)}."
            )
        return str(name)

    fields = {key: value for key, value in fields.items() if key not in ("format_version", "extends", "config")}
    baseline = fields["baseline"] = arm_named(fields.get("baseline", next(iter(arms))), "baseline")
    for key in sorted(fields.keys() & {"primary", "pairs"}):
        pairs = [entry if isinstance(entry, list) else [entry, baseline] for entry in fields[key]]
        fields[key] = [tuple(arm_named(name, key) for name in pair) for pair in pairs]
        if any(len(set(pair)) != 2 or len(pair) != 2 for pair in fields[key]):
            raise UsageError(f"{key} lists arms to compare with the baseline, or pairs of two different arms.")
    if fields.get("match_baseline") == "primary":
        fields["match_baseline"] = [arm for arm, _ in fields.get("primary", ())] or True
    if isinstance(fields.get("match_baseline"), list):
        fields["match_baseline"] = [arm_named(name, "match_baseline") for name in fields["match_baseline"]]
    for arm in arms.values():
        option = _find_unfair_option(arm.args, arms[baseline].args)
        if option:
            raise UsageError(f"the arms {arm.name} and {baseline} differ in {option}. Set it for all, under `base`.")
    study = Study(arms=arms, **fields)
    if "max_trials" not in fields:
        listed = max(sum(map(len, arm.tuned_fields.values())) for arm in arms.values())
        study = dataclasses.replace(study, max_trials=max(study.min_trials, study.max_trials + 2 * listed))
    if "min_trials" not in fields:
        study = dataclasses.replace(study, min_trials=min(study.min_trials, study.max_trials))
    if study.min_trials > study.max_trials:
        raise UsageError(f"tune.min_trials ({study.min_trials}) is above tune.max_trials ({study.max_trials}).")
    if study.seeds < 5 and not study.tokens_per_parameter:
        console.warn(f"with {study.seeds} seeds the intervals are wide. Five or more are advisable.")
    return study


def _find_unfair_option(args: PretrainArgs, baseline: PretrainArgs) -> str | None:
    shared = [option for option in PRETRAIN.options if not option.startswith(_MAY_DIFFER)]
    shared += [f"model_config.{name}" for name in _SHARED_MODEL_FIELDS]
    return next((option for option in shared if get_option(args, option) != get_option(baseline, option)), None)
