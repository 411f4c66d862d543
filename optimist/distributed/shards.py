"""A sharded model's parameters as plain local tensors, which any elementwise optimizer can step."""

import itertools
import math
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from optim.shards import Unsharded, tensor_norms


class Shards(Unsharded):
    are_whole = False

    def __init__(self, model: nn.Module, row_orders: dict[str, Tensor]) -> None:
        """`row_orders` says, of each parameter whose rows were regrouped, which of the original rows each one is."""
        self.row_orders = row_orders
        self.sharded: dict[str, DTensor] = dict(model.named_parameters())  # type: ignore[arg-type]
        self.local = {name: nn.Parameter(_local(param), param.requires_grad) for name, param in self.sharded.items()}
        self.names: dict[Tensor, str] = {param: name for name, param in self.local.items()}

    def take_gradients(self) -> None:
        """Moves the gradients to the local parameters, after a step's last backward pass."""
        for name, param in self.sharded.items():
            local = self.local[name]
            local.data = _local(param)  # FSDP may have moved it, to pad it
            local.grad, param.grad = None if param.grad is None else _local(param.grad), None

    def weight_in_sums(self, param: Tensor) -> float:
        """One over the number of ranks that hold this same part, so that a sum over all ranks counts it once."""
        sharded = self.sharded[self.names[param]]
        sizes = zip(sharded.device_mesh.shape, sharded.placements, strict=True)
        return math.prod(size for size, placement in sizes if not placement.is_replicate()) / dist.get_world_size()

    def norm(self, tensors: dict[Tensor, Tensor]) -> float:
        if not tensors:
            return 0.0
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
        pending = iter(sorted(tensors, key=lambda param: self.full_shape(param).numel()))
        while params := list(itertools.islice(pending, dist.get_world_size())):
            own = None
            for owner, param in enumerate(params):
                inputs = [self.gather(self.names[param], tensor) for tensor in tensors[param]]
                own = (param, *inputs) if owner == dist.get_rank() else own
            computed = [result.contiguous() for result in function(*own)] if own else []
            for owner, param in enumerate(params):
                results = computed
                if owner != dist.get_rank():
                    results = [tensors[param][0].new_empty(self.full_shape(param)) for _ in range(outputs)]
                for tensor in (*results, *replicated.get(param, ())):
                    dist.broadcast(tensor, owner)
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
        return _local(distribute_tensor(full, like.device_mesh, like.placements, src_data_rank=None)).clone()

    def _as_dtensor(self, name: str, local: Tensor) -> DTensor:
        like = self.sharded[name]
        return DTensor.from_local(
            local.detach(), like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
        )


def _local(tensor: Tensor) -> Tensor:
    return detached.to_local() if isinstance(detached := tensor.detach(), DTensor) else detached
