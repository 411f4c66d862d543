"""Reads and replaces a run's options by their names on the command line."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, TypeVar

from args import DECAY_UNITS, WARMUP_UNITS, RunArgs

Args = TypeVar("Args", bound=RunArgs)


def with_options(args: Args, changes: Mapping[str, Any]) -> Args:
    """Returns a copy with some options replaced."""
    for units in (WARMUP_UNITS, DECAY_UNITS):
        if any(changes.get(f"train.{unit}") is not None for unit in units):
            changes = {f"train.{unit}": None for unit in units} | dict(changes)
    return _replace(args, [(key.split("."), value) for key, value in changes.items()])


def get_option(args: RunArgs, option: str) -> Any:
    def child(holder: Any, name: str) -> Any:
        return getattr(holder, name) if dataclasses.is_dataclass(holder) else (holder or {}).get(name)

    return functools.reduce(child, option.split("."), args)


def _replace(holder: Any, changes: list[tuple[list[str], Any]]) -> Any:
    fields = vars(holder) if dataclasses.is_dataclass(holder) else holder or {}
    new = {path[0]: value for path, value in changes if len(path) == 1}
    for name in {path[0] for path, _ in changes if len(path) > 1}:
        new[name] = _replace(fields.get(name), [(path[1:], value) for path, value in changes if path[0] == name])
    return fields | new if isinstance(holder, dict | None) else dataclasses.replace(holder, **new)
