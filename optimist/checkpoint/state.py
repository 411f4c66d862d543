"""Moves weights and training state between a run and its checkpoints, whichever layout either has.

A part's state is a dict. Under "state" it may have, by parameter name, dicts of tensors that are laid out like that
parameter. A sharded run writes those and the weights in shards, and the rest whole.
"""

from typing import Any

import torch
from torch import Tensor

from optimist.checkpoint.format import Checkpoint
from optimist.checkpoint.sharded import WEIGHTS_PREFIX, ShardFiles, is_sharded
from optimist.distributed.data_parallel import Parallel
from optimist.distributed.fsdp import Shards

STATE_FILE = "training_state.pt"


def own_state_file(rank: int) -> str:
    """For state that is tied to its layout: 8-bit blocks do not line up with another's shards."""
    return f"optimizer-rank-{rank:05d}.pt"


def split_off_shards(
    shards: Shards, weights: dict[str, Any], states: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The weights and the state that are sharded, by key, and the state that is not. All ranks call it."""
    names = {id(param): name for name, param in shards.sharded.items()}  # a tied weight has two keys
    sharded: dict[str, Any] = {
        WEIGHTS_PREFIX + key: shards.for_saving(names[id(tensor)], tensor.detach().to_local())
        if id(tensor) in names
        else tensor
        for key, tensor in weights.items()
    }
    rest = {}
    for part, state in states.items():
        rest[part] = {**state, "state": {name: {} for name in state["state"]}} if "state" in state else state
        for name, entries in state.get("state", {}).items():
            for key, value in entries.items():
                if torch.is_tensor(value) and value.shape == shards.local[name].shape:
                    sharded[f"{part}/{name}/{key}"] = shards.for_saving(name, value)
                else:
                    rest[part]["state"][name][key] = value
    return sharded, rest


def read_states(checkpoint: Checkpoint, shards: Shards | None) -> dict[str, Any]:
    """Each part's state, laid out for this rank."""
    states = checkpoint.tensors(STATE_FILE)
    if is_sharded(checkpoint.folder):
        stored = ShardFiles(checkpoint.folder)
        for key in (key for key in stored.entries if not key.startswith(WEIGHTS_PREFIX)):
            part, name, entry = key.split("/")
            states[part]["state"][name][entry] = _read_part(stored, key, name, shards)
    elif shards:
        for name, entries in (item for state in states.values() for item in state.get("state", {}).items()):
            for key, value in entries.items():
                if torch.is_tensor(value) and value.shape == shards.sharded[name].shape:
                    entries[key] = shards.part(name, value)
    return states


@torch.no_grad()
def read_trained_weights(checkpoint: Checkpoint, parallel: Parallel, weights_file: str) -> None:
    shards, stored = parallel.shards, ShardFiles(checkpoint.folder) if is_sharded(checkpoint.folder) else None
    whole = {} if stored else checkpoint.tensors(weights_file)
    for name, param in parallel.named_parameters().items():
        if param.requires_grad and stored:
            param.copy_(_read_part(stored, WEIGHTS_PREFIX + name, name, shards))
        elif param.requires_grad:
            param.copy_(shards.part(name, whole[name]) if shards else whole[name])


@torch.no_grad()
def read_sharded_buffers(checkpoint: Checkpoint, parallel: Parallel) -> None:
    stored = ShardFiles(checkpoint.folder)
    for name, buffer in parallel.module.named_buffers():
        if WEIGHTS_PREFIX + name in stored.entries:
            stored.read_into(WEIGHTS_PREFIX + name, buffer)


def _read_part(stored: ShardFiles, key: str, name: str, shards: Shards | None) -> Tensor:
    if shards is None:
        return stored.read(key)
    if name in shards.row_orders:
        return shards.part(name, stored.read(key))
    target = shards.empty_like(name, stored.entries[key].properties.dtype)
    stored.read_into(key, target)
    return target.to_local()
