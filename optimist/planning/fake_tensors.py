"""Runs torch code without computing or allocating, and counts the memory and the communication that it would take."""

import itertools
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed._tools.fake_collectives  # gives the collectives their fake kernels
from torch import Tensor
from torch._guards import active_fake_mode
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# The kind of each collective, and which of its arguments holds the full tensor. None is for its result.
_COLLECTIVES = {
    "c10d::_allgather_base_": ("all-gather", 0),
    "c10d::allgather_": ("all-gather", 0),
    "c10d::_reduce_scatter_base_": ("reduce-scatter", 1),
    "c10d::allreduce_": ("all-reduce", 0),
    "c10d::broadcast_": ("broadcast", 0),
    "c10d::alltoall_base_": ("all-to-all", 1),
    "c10d::send": ("send", 0),
    "c10d::recv_": ("receive", 0),
    "_c10d_functional::all_gather_into_tensor": ("all-gather", None),
    "_c10d_functional::reduce_scatter_tensor": ("reduce-scatter", 0),
    "_c10d_functional::all_reduce": ("all-reduce", 0),
}
NO_BACKWARD = -1


@dataclass
class _Allocation:
    size: int
    backward_pass: int
    """The one that made it."""
    kind: str | None = None


class FakeExecution(TorchDispatchMode):
    """Floating-point tensors are fake, and a number that is read from one is 1.

    Small tensors that are computed from real ones stay real: the device mesh, counts, and the messages between ranks.
    So the trainer's own decisions work as in a real run.

    Attributes:
        moved: The bytes of the full tensors that went through each kind of collective.
    """

    def __init__(self, largest_real: int) -> None:
        super().__init__()
        self.fake_mode = FakeTensorMode(allow_non_fake_inputs=True)
        self.largest_real = largest_real
        self.moved: Counter[str] = Counter()
        self._live: dict[int, _Allocation] = {}
        self._changes: list[tuple[_Allocation, int]] = []

    def label(self, tensors: Iterable[Any], kind: str) -> None:
        for storage in (each.untyped_storage() for each in tensors if isinstance(each, FakeTensor)):
            allocation = self._live.get(storage._cdata)
            if allocation:
                allocation.kind = kind

    def peak(self) -> dict[str, float]:
        """Bytes by kind, at the moment when their sum was largest."""
        totals = list(itertools.accumulate(change for _, change in self._changes))
        by_kind: dict[str, float] = dict.fromkeys(("weights", "gradients", "optimizer", "activations", "buffers"), 0)
        for allocation, change in self._changes[: totals.index(max(totals)) + 1]:
            by_kind[allocation.kind or "activations"] += change
        return by_kind

    @contextmanager
    def running(self) -> Iterator[None]:
        """FSDP frees its gathered weights by resizing their storage, which is no operation that a mode sees."""
        resize = torch.UntypedStorage.resize_

        def resize_and_count(storage: torch.UntypedStorage, size: int) -> Any:
            allocation = self._live.get(storage._cdata)
            if allocation:
                self._changes.append((allocation, size - allocation.size))
                allocation.size = size
                allocation.kind = "buffers"
            return resize(storage, size)

        torch.UntypedStorage.resize_ = resize_and_count  # type: ignore[method-assign, assignment]
        try:
            with self:
                yield
        finally:
            del torch.UntypedStorage.resize_

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(kind is not FakeTensor for kind in types):
            return NotImplemented  # a DTensor, which comes back with its local tensor
        if active_fake_mode():  # DTensor is working out a result's full shape
            return func(*args, **kwargs)
        if func is torch.ops.prim.device.default:
            return args[0].fake_device
        if func is torch.ops.aten.all.default:  # all is finite, and the loss skips no rows, as on a GPU
            return torch.tensor(True)
        inputs = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        if not any(isinstance(each, FakeTensor) for each in inputs) and self._stays_real(func, inputs, args, kwargs):
            if func.name() == "c10d::recv_":  # a pipeline's ranks agree on their tensors' shapes
                inputs[0].fill_(1)
            return func(*args, **kwargs)
        if func is torch.ops.aten._local_scalar_dense.default:
            if args[0].dtype == torch.bool:
                return True
            return 1.0 if args[0].is_floating_point() else 1
        with self.fake_mode:
            result = func(*args, **kwargs)
        for tensor in tree_leaves(result):
            if isinstance(tensor, FakeTensor) and tensor.fake_device.type != "meta":
                self._track(tensor.untyped_storage())
        if func.name() in _COLLECTIVES:
            kind, argument = _COLLECTIVES[func.name()]
            full = tree_leaves(result if argument is None else args[argument])
            self.moved[kind] += sum(tensor.nbytes for tensor in full)
            if kind in ("all-gather", "reduce-scatter", "receive"):
                self.label(full, "buffers")
        return result

    def _stays_real(self, func: Any, inputs: list[Tensor], args: Any, kwargs: Any) -> bool:
        device = kwargs.get("device") or (inputs[0].device if inputs else torch.device("cpu"))
        if device.type == "meta" or func.namespace != "aten":
            return True
        if inputs and not any(each.is_meta for each in inputs):
            return all(each.numel() <= self.largest_real or each.dtype == torch.uint8 for each in inputs)
        if inputs or "device" not in kwargs:
            return not inputs
        like = func(*args, **kwargs | {"device": torch.device("meta")})
        return like.dtype == torch.uint8 or (not like.is_floating_point() and like.numel() <= self.largest_real)

    def _track(self, storage: torch.UntypedStorage) -> None:
        key = storage._cdata
        if key not in self._live:
            allocation = self._live[key] = _Allocation(storage.nbytes(), torch._C._current_graph_task_id())
            self._changes.append((allocation, allocation.size))
            weakref.finalize(storage, self._free, key)

    def _free(self, key: int) -> None:
        allocation = self._live.pop(key)
        self._changes.append((allocation, -allocation.size))
        if not allocation.kind and allocation.backward_pass not in (NO_BACKWARD, torch._C._current_graph_task_id()):
            allocation.kind = "gradients"  # it outlived the backward pass that made it


def local_tensors(values: Any) -> list[Tensor]:
    tensors = (each for each in tree_leaves(values) if isinstance(each, Tensor))
    return [each._local_tensor if isinstance(each, DTensor) else each for each in tensors]
