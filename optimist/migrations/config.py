"""Configs of versions 1 and 2. `stated` has a config's values, by option."""

from collections.abc import Mapping
from typing import Any

from args import LORA_BLOCK_TARGETS, WARMUP_UNITS

_LORA = {"lora.alpha": 16.0, **{f"lora.{name}": name in ("query", "value") for name in LORA_BLOCK_TARGETS}}


def added_options(version: int) -> dict[str, Any]:
    """How its runs behaved, in the options that they did not have."""
    return {"data.split_by": "position", "eval.weight_by": "tokens"} if version < 3 else {}


def earlier_defaults(version: int, recipe: str, stated: Mapping[str, Any]) -> dict[str, Any]:
    """What a config meant by the options that it left unset, where that differs today."""
    values = added_options(version)
    if version < 3 and stated.get("data.path", "") is None:
        values["data.built_in"] = True
    if version < 3 and stated.get("lora.r"):
        values |= _LORA
    if version == 2 and stated.get("optim.weight_decay") is not None:  # a run's saved config, with all it derived
        values |= _without_stabilizers(stated) if stated.get("derive_defaults") else {}
    if version < 3 and (stated.get("initial_checkpoint_dir") or stated.get("checkpoint_dir")):
        raises_context = stated.keys() & {"model_config.block_size", "model_config.max_position_embeddings"}
        values |= {"rope_scaling": "none"} if raises_context else {}
    if version == 1 and recipe == "pretrain":
        values |= {"derive_defaults": False, "train.lr_warmup_steps": 100}
    return values


def earlier_values(version: int, recipe: str, stated: Mapping[str, Any]) -> dict[str, Any]:
    """What it meant by the values that it has, likewise."""
    if version >= 3:
        return {}
    values: dict[str, Any] = {}
    is_derived = version == 2 and stated.get("derive_defaults", recipe == "pretrain")
    if not is_derived and all(stated.get(f"train.{unit}", 0) is None for unit in WARMUP_UNITS):
        values["train.lr_warmup_steps"] = 0
    if (
        stated.get("model_config.n_expert")
        and stated.get("model_config.n_layer")
        and stated.get("train.global_batch_size")
    ):
        values["size"] = None  # it did not count the experts
    if not stated.get("lora.r"):  # it lists the defaults of an adapter that it does not have
        values |= {option: None for option, value in _LORA.items() if stated.get(option) == value}
    return values


def _without_stabilizers(stated: Mapping[str, Any]) -> dict[str, Any]:
    values = {"train.z_loss": 0.0, "optim.embedding_weight_decay": stated["optim.weight_decay"]}
    if stated.get("size") and "model_config.n_head" in stated:
        values |= {"model_config.norm_qk": False, "model_config.n_query_groups": stated["model_config.n_head"]}
    return values
