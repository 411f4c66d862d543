"""Puts a model on the run's devices, under any strategy. What differs between strategies ends here."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from args import RunArgs
from optim.shards import Unsharded
from optimist.distributed.collectives import patience, sum_over_ranks
from optimist.distributed.fsdp import Shards
from optimist.engine.task import Task


@dataclass
class Parallel:
    fabric: Fabric
    module: nn.Module
    wrapped: Any
    """What to call: the module under DDP, or else itself."""
    tensor_parallel: int = 1
    shards: Shards | None = None
    reduction_gain: float = 1.0
    """What the reduction leaves, over the mean of the ranks' gradients."""
    is_alone: bool = False
    """A federated participant's passes know of no other rank."""

    @property
    def data_rank(self) -> int:
        return 0 if self.is_alone else self.fabric.global_rank // self.tensor_parallel

    @property
    def data_ranks(self) -> int:
        return 1 if self.is_alone else self.fabric.world_size // self.tensor_parallel

    @property
    def whole_model(self) -> Unsharded:
        return self.shards or Unsharded()

    def named_parameters(self) -> dict[str, nn.Parameter]:
        """What this rank's optimizer steps."""
        return self.shards.local if self.shards else dict(self.module.named_parameters())

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        with self.fabric.autocast() if self.wrapped is self.module else nullcontext():
            return self.wrapped(*args, **kwargs)

    def accumulating(self, more_to_come: bool) -> AbstractContextManager[Any]:
        """DDP reduces once a step. FSDP reduces every micro-batch, or it would hold the whole gradient."""
        if self.wrapped is self.module:
            return nullcontext()
        return self.fabric.no_backward_sync(self.wrapped, enabled=more_to_come)

    def total(self, *values: float | Tensor) -> list[float]:
        """Sums over the data-parallel ranks. The ranks of a tensor-parallel group hold equal values."""
        if self.is_alone:
            return list(map(float, values))
        return [value / self.tensor_parallel for value in sum_over_ranks(self.fabric, *values)]


def compute_dtype(fabric: Fabric) -> torch.dtype:
    return {"32-true": torch.float32, "16-mixed": torch.float16}.get(
        fabric.strategy.precision.precision, torch.bfloat16
    )


def keep_apart(fabric: Fabric, task: Task) -> Parallel:
    """The model must have its weights. Fabric's `setup_module` would send rank 0's to the others."""
    model = fabric.strategy.precision.convert_module(task.model).to(fabric.device)
    return Parallel(fabric, model, model, is_alone=True)


def replicate(fabric: Fabric, task: Task, predivide: float | None) -> Parallel:
    """The model must have its weights."""
    wrapped: Any = fabric.setup_module(task.model)
    if predivide is None or fabric.world_size == 1:
        return Parallel(fabric, task.model, wrapped)

    def divide_and_sum(_: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        work = dist.all_reduce(bucket.buffer().div_(predivide), async_op=True)
        return work.get_future().then(lambda done: done.value()[0])

    wrapped._forward_module.register_comm_hook(None, divide_and_sum)
    return Parallel(fabric, task.model, wrapped, reduction_gain=fabric.world_size / predivide)


def shard(fabric: Fabric, args: RunArgs, task: Task, shard_size: int) -> Parallel:
    """The model must be on the meta device. Each rank allocates its own parts only, and they are left empty."""
    tensor_parallel = args.tensor_parallel
    data_ranks = fabric.world_size // tensor_parallel
    sizes = {"replicate": data_ranks // shard_size, "shard": shard_size, "tensor": tensor_parallel}
    sizes = {name: size for name, size in sizes.items() if size > 1 or name == "shard"}
    mesh = init_device_mesh(fabric.device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    for group in mesh.get_all_groups():  # they do not inherit the job's
        dist.distributed_c10d._set_pg_timeout(patience(args), group)

    model = fabric.strategy.precision.convert_module(task.model)
    row_orders = task.split_model(mesh["tensor"]) if tensor_parallel > 1 else {}
    data_mesh = mesh[tuple(name for name in sizes if name != "tensor")]
    predivide = args.gradient_predivide if shard_size > 1 else None  # with nothing to scatter, FSDP takes the mean
    half = compute_dtype(fabric) if fabric.strategy.precision.precision.endswith("mixed") else None
    policy = MixedPrecisionPolicy(param_dtype=half, reduce_dtype=half and torch.float32, cast_forward_inputs=False)
    # The root, which keeps a tied embedding and head together, lets go too: validation has no backward pass to do it.
    for module in (*task.blocks, model):
        unit: Any = fully_shard(module, mesh=data_mesh, reshard_after_forward=True, mp_policy=policy)
        if predivide:
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
            unit.set_custom_reduce_scatter(_DivideAndScatter(predivide))
    task.allocate(fabric.device)
    for buffer in model.buffers():  # allocating made the rotary tables anew, in fp32
        buffer.data = buffer.to(next(model.parameters()).dtype) if buffer.is_floating_point() else buffer
    gain = data_ranks / predivide if predivide else 1.0
    return Parallel(fabric, model, model, tensor_parallel, Shards(model, row_orders), gain)


@dataclass
class _DivideAndScatter:
    divisor: float

    def allocate(self, size: Sequence[int], **options: Any) -> Tensor:
        return torch.empty(*size, **options)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **options: Any) -> Any:
        reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)  # its name before 2.13
        return reduce_scatter(output_tensor, input_tensor.div_(self.divisor), **options)
