"""Moves weights and training state between a run and its checkpoints, however either is sharded.

The training state is a dict for each stateful part. A part may keep under "state", by parameter
name, dicts of tensors with that parameter's shape. A sharded run writes those and the weights in shards.
"""

from collections.abc import Iterator
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor

from optimist.checkpoint.format import Checkpoint
from optimist.checkpoint.sharded import WEIGHTS_PREFIX, ShardFiles, is_sharded
from optimist.distributed.shards import Shards
from optimist.distributed.strategy import Strategy

STATE_FILE = "training_state.pt"


def rank_state_file(rank: int) -> str:
    """For state that cannot be resharded: 8-bit blocks do not line up with other shards."""
    return f"optimizer-rank-{rank:05d}.pt"


def take_sharded(shards: Shards, weights: dict[str, Any], states: dict[str, Any]) -> dict[str, Any]:
    """Returns the weights and the sharded state by key, and removes that state from `states`. All ranks call it."""
    names = {id(param): name for name, param in shards.sharded.items()}  # a tied weight has two keys
    sharded = {}
    for key, tensor in weights.items():
        name = names.get(id(tensor))
        sharded[WEIGHTS_PREFIX + key] = shards.for_saving(name, tensor.detach().to_local()) if name else tensor
    rests: dict[str, dict[str, Any]] = {}
    for part, name, entries in _per_parameter(states, shards):
        if shards.holds(name):
            keys = [key for key, value in entries.items() if _has_shape(value, shards.local[name])]
            sharded |= {f"{part}/{name}/{key}": shards.for_saving(name, entries[key]) for key in keys}
            rests.setdefault(part, {})[name] = {key: value for key, value in entries.items() if key not in keys}
    for each in [rests, *shards.from_other_stages(apply_to_collection(rests, Tensor, Tensor.cpu))]:
        for part, rest in each.items():
            state = states.get(part, {})
            states[part] = state | {"state": state.get("state", {}) | rest}  # a copy: it may be in use
    return sharded


def load_states(checkpoint: Checkpoint, shards: Shards | None) -> dict[str, Any]:
    """Each part's state, sharded for this rank."""
    # Mapped, so that a rank reads only what it keeps of an unsharded checkpoint.
    states = checkpoint.load(STATE_FILE, mmap=shards is not None)
    stored = ShardFiles(checkpoint.folder) if is_sharded(checkpoint.folder) else None
    if shards:
        for _, name, entries in _per_parameter(states, shards):
            for key, value in entries.items():
                if torch.is_tensor(value) and value.ndim and not shards.holds(name):
                    entries[key] = _empty(shards, name, value.dtype)
                elif torch.is_tensor(value):
                    is_full = not stored and _has_shape(value, shards.sharded.get(name, shards.local[name]))
                    entries[key] = shards.local_part(name, value) if is_full else value.clone()
    if stored:
        for key in stored.entries:
            if not key.startswith(WEIGHTS_PREFIX):
                part, name, entry = key.split("/", 2)
                states[part]["state"][name][entry] = _read_local(stored, key, name, shards)
    return states


@torch.no_grad()
def load_weights(checkpoint: Checkpoint, strategy: Strategy) -> None:
    """Every parameter and buffer that the checkpoint holds."""
    model, shards = strategy.model, strategy.shards
    stored = ShardFiles(checkpoint.folder) if is_sharded(checkpoint.folder) else None
    full = {} if stored else checkpoint.load(model.weights_file, mmap=True)
    params = {name: shards.local[name] for name in shards.sharded} if shards else dict(model.named_parameters())
    for name, param in params.items():
        if model.is_saved(name) and stored:
            param.copy_(_read_local(stored, WEIGHTS_PREFIX + name, name, shards))
        elif model.is_saved(name):
            param.copy_(shards.local_part(name, full[name]) if shards else full[name])
    for name, buffer in model.named_buffers():
        if stored and WEIGHTS_PREFIX + name in stored.entries:
            buffer.copy_(stored.weight(name))
        elif name in full:
            buffer.copy_(full[name])


def _per_parameter(states: dict[str, Any], shards: Shards) -> Iterator[tuple[str, str, dict[str, Any]]]:
    for part, state in states.items():
        if isinstance(state.get("state"), dict):
            for name, entries in state["state"].items():
                if name in shards.local and isinstance(entries, dict):
                    yield part, name, entries


def _has_shape(value: Any, like: Tensor) -> bool:
    return torch.is_tensor(value) and value.shape == like.shape


def _read_local(stored: ShardFiles, key: str, name: str, shards: Shards | None) -> Tensor:
    if shards is None:
        return stored.read(key)
    if not shards.holds(name):
        return _empty(shards, name, stored.entries[key].properties.dtype)
    if name in shards.row_orders:
        return shards.local_part(name, stored.read(key))
    target = shards.empty_like(name, stored.entries[key].properties.dtype)
    stored.read_into(key, target)
    return target.to_local()


def _empty(shards: Shards, name: str, dtype: torch.dtype) -> Tensor:
    """For another pipeline stage's parameter."""
    return torch.empty_like(shards.local[name], dtype=dtype, requires_grad=False)
