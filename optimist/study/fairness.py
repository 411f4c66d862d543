"""Checks each arm's optimizer before any run, and lists the settings in which arms differ, with their origins."""

import dataclasses
from typing import Any

import torch
from torch import nn

from args import OptimArgs, PretrainArgs, UsageError
from optim import Optimistic, plugins
from optim.catalog import MATRICES_ONLY
from optim.hints import find_hint
from optimist.config.access import get_option, with_options
from optimist.config.sources import public_options
from optimist.optimizers.factory import (
    OptimizerOptions,
    UnknownSettingError,
    argument_defaults,
    build_optimizer,
    public_path,
)
from optimist.study.design import Arm, Study
from optimist.study.runs import flatten_options
from optimist.utils import console

OPTIMIZERS_DEFAULT = "the optimizer's default"
OPTIONS_DEFAULT = "the default"
TUNED = "tuned"


def check_arms(study: Study) -> Study:
    """The study without the shared settings and tuned fields that an arm's optimizer turns out not to have."""
    arms = {}
    for name, arm in study.arms.items():
        try:
            arms[name] = _with_known_fields(_with_known_settings(arm))
        except UsageError as error:
            raise UsageError(f"the arm {name}: {error}") from error
    for key in dict.fromkeys(key for arm in arms.values() for key in arm.skipped_fields):
        without = [name for name, arm in arms.items() if key in arm.skipped_fields]
        if not any(key in arm.tuned_fields for arm in arms.values()):
            raise UsageError(f"{key} is listed for tuning, but no arm has such a setting.")
        console.warn(console.printable(f"{key} is not tuned for {', '.join(without)}: there is no such setting."))
    return dataclasses.replace(study, arms=arms)


def _with_known_settings(arm: Arm) -> Arm:
    try:
        _build_optimizers(arm.args.optim)
    except UnknownSettingError as error:
        key = str(error.option)
        if key in arm.own_keys or key not in arm.origins or get_option(arm.args, key) is None:
            raise
        console.warn(
            console.printable(f"{key} ({arm.origins[key]}) does not reach {arm.name}, which has no such setting.")
        )
        return _with_known_settings(dataclasses.replace(arm, args=_without(arm.args, key)))
    return arm


def _with_known_fields(arm: Arm) -> Arm:
    fields = {}
    skipped = list(arm.skipped_fields)
    for key, values in arm.tuned_fields.items():
        try:
            for value in values:
                _build_optimizers(with_options(arm.args, {key: value}).optim)
            fields[key] = values
        except UnknownSettingError:
            if f"tune.{key}" in arm.own_keys:
                raise
            skipped.append(key)
    return dataclasses.replace(arm, tuned_fields=fields, skipped_fields=tuple(skipped))


def _without(args: PretrainArgs, key: str) -> PretrainArgs:
    parent, _, name = key.rpartition(".")
    holder = get_option(args, parent)
    if not isinstance(holder, dict):
        return with_options(args, {key: None})
    return with_options(args, {parent: {other: value for other, value in holder.items() if other != name} or None})


def _build_optimizers(args: OptimArgs) -> dict[str, torch.optim.Optimizer]:
    """By the prefix of their options, each for one small matrix."""
    parts = {"optim": args} | {f"optim.groups.{name}": args.of_group(name) for name in args.groups or ()}
    return {
        prefix: build_optimizer(part, {"matrices": [nn.Parameter(torch.ones(4, 4))]}, OptimizerOptions(), prefix)[0]
        for prefix, part in parts.items()
    }


def has_hint(args: PretrainArgs) -> bool:
    return any(isinstance(part, Optimistic) for part in _build_optimizers(args.optim).values())


def optimizer_defaults(args: PretrainArgs, with_init_args: bool = False) -> dict[str, Any]:
    """The values that its optimizers take for the options that may be unset."""
    values: dict[str, Any] = {}
    for prefix, optimizer in _build_optimizers(args.optim).items():
        group = optimizer.param_groups[0]
        accepted = argument_defaults(type(optimizer))
        found = {name: group.get(name) for name in ("beta1", "beta2", "eps", "eps_root")}
        found |= dict(zip(("beta1", "beta2", "beta3"), group.get("betas", ()), strict=False))
        if public_path(type(optimizer)) in MATRICES_ONLY:
            found |= {"beta1": group["momentum"], "name for the other parameters": "adamw"}
        if isinstance(optimizer, Optimistic):
            found["hint_method"] = optimizer.hint.name
            if "beta3" in optimizer.hint.inputs:
                found["beta3"] = group.get("beta3")
            found |= {f"hint_args.{name}": value for name, value in optimizer.hint.arguments}
        if with_init_args:
            found |= {"beta3": group.get("beta3", found.get("beta3"))}
            found |= {f"init_args.{name}": default for name, default in accepted.items()}
        is_plain = (bool, int, float, str)
        values |= {f"{prefix}.{name}": value for name, value in found.items() if isinstance(value, is_plain)}
    return values


def starting_value(args: PretrainArgs, key: str) -> Any:
    value = get_option(args, key)
    return optimizer_defaults(args, with_init_args=True).get(key) if value is None else value


def is_same_value(key: str, one: Any, other: Any) -> bool:
    if (
        key.endswith(".hint_method")
        and None not in (one, other)
        and not any(plugins.names_a_file(str(each)) for each in (one, other))
    ):
        return find_hint(one) == find_hint(other)
    return one == other


def differences(arms: dict[str, tuple[Arm, PretrainArgs, set[str]]]) -> list[dict[str, Any]]:
    """For each arm, its arguments and the keys of those that were tuned. Arms that agree on a setting share a row."""
    settings = {name: _settings(*each) for name, each in arms.items()}
    rows: list[dict[str, Any]] = []
    for key in dict.fromkeys(key for found in settings.values() for key in found):
        entries = {name: found.get(key, (None, "")) for name, found in settings.items()}
        if all(value == next(iter(entries.values()))[0] for value, _ in entries.values()):
            continue
        by_entry: dict[str, dict[str, Any]] = {}
        for name, (value, origin) in entries.items():
            row = {"setting": key, "value": value, "origin": origin, "arms": []}
            by_entry.setdefault(repr((value, origin)), row)["arms"].append(name)
        rows += by_entry.values()
    return rows


def _settings(arm: Arm, args: PretrainArgs, tuned: set[str]) -> dict[str, tuple[Any, str]]:
    defaults = optimizer_defaults(args)
    settings = {}
    for key, value in _leaves(flatten_options(public_options(args))).items():
        if value is not None:
            origin = TUNED if key in tuned else arm.origins.get(key, OPTIONS_DEFAULT)
            settings[key] = defaults.get(key, value) if key.endswith(".hint_method") else value, origin
    unset = {key: value for key, value in defaults.items() if key not in settings and not _is_inherited(key, defaults)}
    return settings | {key: (value, OPTIMIZERS_DEFAULT) for key, value in unset.items()}


def _is_inherited(key: str, values: dict[str, Any]) -> bool:
    """Whether it is a group's setting that only repeats the optimizer's."""
    _, section, *rest = key.split(".", 3)
    return section == "groups" and values.get(f"optim.{rest[-1]}") == values[key]


def _leaves(options: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    leaves: dict[str, Any] = {}
    for key, value in options.items():
        leaves |= _leaves(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return leaves
