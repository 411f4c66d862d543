"""A sharded model's parameters as plain local tensors, which any elementwise optimizer can step."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from optim.shards import Unsharded, tensor_norms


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

    def norm(self, tensors: dict[Tensor, Tensor]) -> float:
        squares = next(iter(self.local.values())).new_zeros((), dtype=torch.float64)
        if tensors:  # one stage may have none
            norms = torch.stack(tensor_norms(list(tensors.values()))).double()
            squares = norms.square() @ norms.new_tensor([self.weight_in_sums(param) for param in tensors])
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
        """In rounds in which every rank works on one parameter, of about the same size."""
        rank, ranks = dist.get_rank(self.group), dist.get_world_size(self.group)
        pending = iter(sorted(tensors, key=lambda param: self.full_shape(param).numel()))
        while params := list(itertools.islice(pending, ranks)):
            own = None
            for owner, param in enumerate(params):
                inputs = [self.gather(self.names[param], tensor) for tensor in tensors[param]]
                own = (param, *inputs) if owner == rank else own
            computed = [result.contiguous() for result in function(*own)] if own else []
            for owner, param in enumerate(params):
                results = computed
                if owner != rank:
                    results = [tensors[param][0].new_empty(self.full_shape(param)) for _ in range(outputs)]
                for tensor in (*results, *replicated.get(param, ())):
                    dist.broadcast(tensor, group=self.group, group_src=owner)
                yield param, [self.local_part(self.names[param], result) for result in results]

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
