"""Sharded training: FSDP, HSDP and tensor parallelism, in any combination."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from args import RunArgs
from optimist.causal_lm import CausalLM
from optimist.distributed.collectives import collective_timeout, sync_errors
from optimist.distributed.shards import Shards
from optimist.distributed.strategy import Strategy

_mesh_numbers = itertools.count()


class FSDP(Strategy):
    """Each `shard_size` data- or context-parallel ranks share one copy of the weights, gradients and optimizer state.

    Gradients are reduced after every micro-batch: to accumulate them first, each rank would need room for all of them.
    """

    reshards_after_forward = True  # the root too, since validation has no backward pass

    def __init__(self, fabric: Fabric, args: RunArgs, shard_size: int) -> None:
        super().__init__(fabric, args)
        self.shard_size = shard_size

    def setup(self, model: CausalLM, initialize: bool) -> dict[str, nn.Parameter]:
        """Each rank allocates only its own shards, and reads one full tensor at a time."""
        self.model = model
        is_meta = next(model.parameters()).is_meta
        given = {} if is_meta else {name: param.detach().clone() for name, param in model.named_parameters()}
        self.fabric.strategy.precision.convert_module(model)
        roots = self._roots(model)
        mesh, data_mesh = self._make_meshes()
        row_orders = model.apply_tensor_parallel(mesh[mesh.mesh_dim_names[-1]]) if self.dims.tensor > 1 else {}
        for root in roots:
            self._shard(root, data_mesh)
            if is_meta:
                root.allocate(self.fabric.device)
        model.to(next(model.parameters()).dtype)  # allocating may have made buffers again, in fp32
        buffers = dict(model.named_buffers())
        shards = self.shards = self._make_shards(model, mesh, row_orders)

        with sync_errors(self.fabric), torch.no_grad():
            if initialize:
                initial = (weights for root in roots for weights in root.initial_weights(self.args.seed))
                for name, full in initial if is_meta else self._from_rank_0(given):
                    if name in buffers:
                        buffers[name].copy_(full)
                    elif shards.holds(name):
                        shards.local[name].copy_(shards.local_part(name, full))
        return shards.local

    @contextmanager
    def gathered(self) -> Iterator[None]:
        units: list[Any] = [self.model, *self.model.blocks]
        try:
            for unit in units:
                unit.set_reshard_after_forward(False, recurse=False)
                unit.unshard()
            yield
        finally:
            for unit in units:
                unit.reshard()
                unit.set_reshard_after_forward(self.reshards_after_forward, recurse=False)

    def _roots(self, model: CausalLM) -> list[Any]:
        """The modules that this rank calls."""
        return [model]

    def _make_shards(self, model: CausalLM, mesh: Any, row_orders: dict[str, Tensor]) -> Shards:
        return Shards(dict(model.named_parameters()), row_orders)

    def _make_meshes(self) -> tuple[Any, Any]:
        """That of all ranks, and its data-parallel part."""
        sizes = self.dims.mesh(self.shard_size)
        # DTensor's caches would take an equal mesh for an earlier run's, whose process groups are gone.
        number = next(_mesh_numbers)
        named = {f"{name}-{number}": size for name, size in sizes.items() if size > 1 or name == "shard"}
        mesh = init_device_mesh(self.fabric.device.type, tuple(named.values()), mesh_dim_names=tuple(named))
        for group in mesh.get_all_groups():  # they do not inherit the job's timeout
            dist.distributed_c10d._set_pg_timeout(collective_timeout(self.args), group)
        return mesh, mesh[tuple(name for name in named if name.startswith(("replicate", "shard")))]

    def _shard(self, root: Any, mesh: Any) -> None:
        """Each block by itself, and then the rest, which keeps a tied embedding and head together."""
        half = self.compute_dtype if self.fabric.strategy.precision.precision.endswith("mixed") else None
        policy = MixedPrecisionPolicy(param_dtype=half, reduce_dtype=half and torch.float32, cast_forward_inputs=False)
        divisor = self.args.gradient_predivide if self.shard_size > 1 else None  # with nothing to scatter, it averages
        for module in (*root.blocks, root):
            unit: Any = fully_shard(
                module, mesh=mesh, reshard_after_forward=self.reshards_after_forward, mp_policy=policy
            )
            if divisor:
                unit.set_gradient_divide_factor(1.0)
                unit.set_force_sum_reduction_for_comms(True)
                unit.set_custom_reduce_scatter(_DivideAndScatter(divisor))
                self._reduction_gain = self.dims.copies / divisor

    def _from_rank_0(self, tensors: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in tensors.items():
            full = tensor.to(self.fabric.device).contiguous()
            dist.broadcast(full, 0)
            yield name, full


@dataclass
class _DivideAndScatter:
    divisor: float

    def allocate(self, size: Sequence[int], **options: Any) -> Tensor:
        return torch.empty(*size, **options)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **options: Any) -> Any:
        reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)  # its name before 2.13
        return reduce_scatter(output_tensor, input_tensor.div_(self.divisor), **options)
