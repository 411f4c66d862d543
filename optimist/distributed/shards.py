"""A sharded model's parameters as plain local tensors, which any elementwise optimizer can step."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from optim.shards import Unsharded, tensor_norms
from optimist.causal_lm import to_device
from optimist.distributed.replicas import assign_owners, broadcast_from_owners
from optimist.distributed.row_exchange import ByParameter, rows_from_owners, rows_to_owners

ELEMENTS_FOR_A_RANK = 1 << 23  # in a round, unless one parameter has more


class Shards(Unsharded):
    are_whole = False

    def __init__(self, sharded: dict[str, Any], row_orders: dict[str, Tensor], group: Any = None) -> None:
        """`row_orders` says, of each parameter whose rows were regrouped, which of the original rows each one is.

        `group` has the ranks that share these parameters, if not all do.
        """
        self.sharded: dict[str, DTensor] = sharded
        self.row_orders = row_orders
        self.group = group
        self.local = {name: nn.Parameter(local_tensor(param), param.requires_grad) for name, param in sharded.items()}
        self.names: dict[Tensor, str] = {param: name for name, param in self.local.items()}

    def holds(self, name: str) -> bool:
        """False for a parameter of another pipeline stage."""
        return name in self.sharded

    def from_other_stages(self, own: Any) -> list[Any]:
        """All ranks call it. Rank 0 gets the value of one rank of each other pipeline stage."""
        return []

    def take_gradients(self) -> None:
        """Moves the gradients to the local parameters, after a step's last backward pass."""
        for name, param in self.sharded.items():
            local = self.local[name]
            local.data = local_tensor(param)  # FSDP may have moved it, to pad it
            local.grad = None if param.grad is None else local_tensor(param.grad)
            param.grad = None

    def weight_in_sums(self, param: Tensor) -> float:
        """One over the number of ranks that hold this same part, so that a sum over all ranks counts it once."""
        sharded = self.sharded.get(self.names[param])
        if sharded is None:
            return 0.0
        sizes = zip(sharded.device_mesh.shape, sharded.placements, strict=True)
        parts = math.prod(size for size, placement in sizes if not placement.is_replicate())
        return parts / dist.get_world_size(self.group)

    def own_squares(self, tensors: dict[Tensor, Tensor]) -> Tensor:
        """This rank's part of the sum of their squares."""
        if not tensors:  # one stage may have none
            return next(iter(self.local.values())).new_zeros((), dtype=torch.float64)
        norms = torch.stack(tensor_norms(list(tensors.values()))).double()
        return norms.square() @ to_device(np.array([self.weight_in_sums(param) for param in tensors]), norms.device)

    def norm(self, tensors: dict[Tensor, Tensor]) -> float:
        squares = self.own_squares(tensors)
        dist.all_reduce(squares)
        return squares.sqrt().item()

    def full_shape(self, param: Tensor) -> torch.Size:
        return self.sharded[self.names[param]].shape

    def map_several(
        self,
        function: Callable[..., list[Tensor]],
        tensors: dict[Tensor, list[Tensor]],
        outputs: int,
        replicated: dict[Tensor, list[Tensor]],
    ) -> Iterator[tuple[Tensor, list[Tensor]]]:
        """In rounds, in each of which every rank works on about the same amount."""
        rank, ranks = dist.get_rank(self.group), dist.get_world_size(self.group)
        for params in self._rounds(tensors, ranks):
            owners = assign_owners({param: self.full_shape(param) for param in params}, ranks)
            by_rank = [[param for param in params if owners[param] == each] for each in range(ranks)]
            in_one_call = all(map(self._is_split_by_rows, params))
            if in_one_call:
                full = rows_to_owners(by_rank, tensors, self.full_shape, self.group)
            else:
                full = self._gather_each(by_rank, tensors)
            results = {param: function(param, *full.pop(param)) for param in by_rank[rank]}
            like = {param: tensors[param][:1] * outputs for param in params}
            if in_one_call:
                parts = rows_from_owners(by_rank, results, like, self.group)
            else:
                parts = self._broadcast_each(by_rank, results, like)
            broadcast_from_owners({param: replicated.get(param, []) for param in params}, owners, self.group)
            yield from parts.items()

    def _rounds(self, params: Iterable[Tensor], ranks: int) -> Iterator[list[Tensor]]:
        """Each has a parameter for every rank, or more while they are small."""
        chosen: list[Tensor] = []
        for param in sorted(params, key=lambda param: self.full_shape(param).numel()):
            size = (len(chosen) + 1) * self.full_shape(param).numel()
            if chosen and len(chosen) % ranks == 0 and size > ranks * ELEMENTS_FOR_A_RANK:
                yield chosen
                chosen = []
            chosen.append(param)
        yield from [chosen] if chosen else []

    def _is_split_by_rows(self, param: Tensor) -> bool:
        """Over all the ranks, and in no other way, as under plain FSDP."""
        sharded = self.sharded[self.names[param]]
        return sharded.placements == (Shard(0),) and sharded.device_mesh.size() == dist.get_world_size(self.group)

    def _gather_each(self, by_rank: list[list[Tensor]], tensors: ByParameter) -> ByParameter:
        full = {}
        for owner, params in enumerate(by_rank):
            for param in params:
                gathered = [self.gather(self.names[param], tensor) for tensor in tensors[param]]
                if owner == dist.get_rank(self.group):
                    full[param] = gathered
        return full

    def _broadcast_each(self, by_rank: list[list[Tensor]], results: ByParameter, like: ByParameter) -> ByParameter:
        parts = {}
        for owner, params in enumerate(by_rank):
            for param in params:
                empty = (each.new_empty(self.full_shape(param)) for each in like[param])
                full = [each.contiguous() for each in results.get(param, empty)]
                for tensor in full:
                    dist.broadcast(tensor, group=self.group, group_src=owner)
                parts[param] = [self.local_part(self.names[param], tensor) for tensor in full]
        return parts

    def gather(self, name: str, local: Tensor) -> Tensor:
        """Gathers a tensor that is sharded like that parameter, with its rows in their original order."""
        full = self._as_dtensor(name, local).full_tensor()
        return full[self.row_orders[name].argsort()] if name in self.row_orders else full

    def local_part(self, name: str, full: Tensor) -> Tensor:
        """This rank's part of a full tensor. It needs no other rank."""
        return self._shard(name, full[self.row_orders[name]] if name in self.row_orders else full)

    def for_saving(self, name: str, local: Tensor) -> DTensor:
        """The tensor with its rows in their original order, still sharded, so that any topology can load it."""
        return self._as_dtensor(name, self._shard(name, self.gather(name, local)) if name in self.row_orders else local)

    def empty_like(self, name: str, dtype: torch.dtype) -> DTensor:
        return self._as_dtensor(name, torch.empty_like(self.local[name], dtype=dtype, requires_grad=False))

    def _shard(self, name: str, full: Tensor) -> Tensor:
        like = self.sharded[name]
        return local_tensor(distribute_tensor(full, like.device_mesh, like.placements, src_data_rank=None)).clone()

    def _as_dtensor(self, name: str, local: Tensor) -> DTensor:
        like = self.sharded[name]
        return DTensor.from_local(
            local.detach(), like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
        )


def local_tensor(tensor: Tensor) -> Tensor:
    detached = tensor.detach()
    return detached.to_local() if isinstance(detached, DTensor) else detached
