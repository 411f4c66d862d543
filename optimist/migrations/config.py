"""Configs of versions 1 and 2."""

from collections.abc import Mapping
from typing import Any

from args import WARMUP_UNITS


def earlier_defaults(version: int, recipe: str) -> dict[str, Any]:
    """What a config meant by the options that it left unset, where that differs today."""
    if version == 1 and recipe == "pretrain":
        return {"derive_defaults": False, "train.lr_warmup_steps": 100}
    return {}


def earlier_nulls(version: int, recipe: str, stated: Mapping[str, Any]) -> dict[str, Any]:
    """What it meant by null, likewise. `stated` has its values, by option."""
    has_no_warmup = all(stated.get(f"train.{unit}", 0) is None for unit in WARMUP_UNITS)
    is_derived = version == 2 and stated.get("derive_defaults", recipe == "pretrain")
    if version < 3 and not is_derived and has_no_warmup:
        return {"train.lr_warmup_steps": 0}
    return {}
