"""Sharded training: FSDP, HSDP and tensor parallelism, in any combination."""

import itertools
from collections.abc import Iterator, Sequence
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
    """Each `shard_size` data-parallel ranks share one copy of the weights, gradients and optimizer state.

    Gradients are reduced after every micro-batch: to accumulate them first, each rank would need room for all of them.
    """

    def __init__(self, fabric: Fabric, args: RunArgs, shard_size: int) -> None:
        super().__init__(fabric, args)
        self.shard_size = shard_size

    def setup(self, model: CausalLM, initialize: bool) -> dict[str, nn.Parameter]:
        """Each rank allocates only its own shards, and reads one full tensor at a time."""
        self.model, is_meta = model, next(model.parameters()).is_meta
        given = {} if is_meta else {name: param.detach().clone() for name, param in model.named_parameters()}
        row_orders = self._shard(self.fabric.strategy.precision.convert_module(model))
        if is_meta:
            model.allocate(self.fabric.device)
        model.to(next(model.parameters()).dtype)  # allocating may have made buffers again, in fp32
        buffers = dict(model.named_buffers())
        shards = self.shards = Shards(model, row_orders)

        with sync_errors(self.fabric), torch.no_grad():
            if initialize:
                for name, full in model.initial_weights(self.args.seed) if is_meta else self._from_rank_0(given):
                    if name in buffers:
                        buffers[name].copy_(full)
                    else:
                        shards.local[name].copy_(shards.local_part(name, full))
        return shards.local

    def _shard(self, model: Any) -> dict[str, Tensor]:
        """Returns the row orders that tensor parallelism changed."""
        args, precision = self.args, self.fabric.strategy.precision.precision
        sizes = {"replicate": self.data_ranks // self.shard_size, "shard": self.shard_size}
        sizes = {name: size for name, size in sizes.items() if size > 1 or name == "shard"}
        if args.tensor_parallel > 1:
            sizes["tensor"] = args.tensor_parallel
        # DTensor's caches would take an equal mesh for an earlier run's, whose process groups are gone.
        number = next(_mesh_numbers)
        names = tuple(f"{name}-{number}" for name in sizes)
        data_dimensions = names[:-1] if args.tensor_parallel > 1 else names
        mesh = init_device_mesh(self.fabric.device.type, tuple(sizes.values()), mesh_dim_names=names)
        for group in mesh.get_all_groups():  # they do not inherit the job's timeout
            dist.distributed_c10d._set_pg_timeout(collective_timeout(args), group)

        row_orders = model.apply_tensor_parallel(mesh[names[-1]]) if args.tensor_parallel > 1 else {}
        half = self.compute_dtype if precision.endswith("mixed") else None
        policy = MixedPrecisionPolicy(param_dtype=half, reduce_dtype=half and torch.float32, cast_forward_inputs=False)
        divisor = args.gradient_predivide if self.shard_size > 1 else None  # with nothing to scatter, FSDP averages
        # The root, which keeps a tied embedding and head together, reshards too: validation has no backward pass.
        for module in (*model.blocks, model):
            unit: Any = fully_shard(module, mesh=mesh[data_dimensions], reshard_after_forward=True, mp_policy=policy)
            if divisor:
                unit.set_gradient_divide_factor(1.0)
                unit.set_force_sum_reduction_for_comms(True)
                unit.set_custom_reduce_scatter(_DivideAndScatter(divisor))
                self._reduction_gain = self.data_ranks / divisor
        return row_orders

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
