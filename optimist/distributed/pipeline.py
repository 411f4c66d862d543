"""Pipeline parallelism on torch.distributed.pipelining, with FSDP and tensor parallelism inside each stage."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.fabric import Fabric
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleaved1F1B

from args import RunArgs
from optimist.causal_lm import CausalLM, to_device
from optimist.distributed.collectives import collective_timeout, read_all
from optimist.distributed.fsdp import FSDP
from optimist.distributed.shards import Shards, local_tensor
from optimist.distributed.stages import divide_blocks, scheduled_micro_batches
from optimist.distributed.strategy import BatchFn, ReadBatch
from optimist.interfaces import Batch, Head, Metrics, Objective

VALIDATION_MICRO_BATCHES_PER_RANK = 4  # at once: torch allocates a buffer for each


class Pipeline(FSDP):
    """Each rank has the parameters of its own stages. The rest of its model stays on the meta device.

    A stage's weights are gathered once per step, and its gradients reduced once, after its last micro-batch.

    A tied embedding belongs to the last stage. The first fetches it before each step, and returns its gradient. So
    there is one copy to optimize, clip and save.
    """

    reshards_after_forward = False

    def __init__(self, fabric: Fabric, args: RunArgs, shard_size: int) -> None:
        super().__init__(fabric, args, shard_size)
        self.stage_rank = self.dims.pipeline_rank(fabric.global_rank)
        self._schedule: tuple[Any, Any] = (None, None)

    def forward_backward(self, batches: list[Batch], objective: Objective, weight: float) -> Metrics:
        sums: Metrics = {"loss": self._zero()}
        compute_loss = self._loss_function(objective, weight, sums)
        self._lend_tied_weights()
        self._run(batches, lambda hidden, head, batch: compute_loss(hidden, head, batch) * _weight(batch, weight))
        self._return_tied_gradients()
        return self._from_last_stage(dict(zip(sums, read_all(list(sums.values())), strict=True)))

    def evaluate(
        self, read: ReadBatch, positions: range, batch_fn: BatchFn, micro_batch_size: int | None = None
    ) -> list[tuple[Tensor, int]]:
        batches = list(self._read_batches(read, positions, micro_batch_size or self.micro_batch_size))
        results: list[Tensor] = []
        at_once = VALIDATION_MICRO_BATCHES_PER_RANK * self.dims.pipeline

        def record(hidden: Tensor, head: Head, batch: Batch) -> Tensor:
            results.append(batch_fn(hidden, head, batch))
            return hidden.new_zeros(())

        self._lend_tied_weights()
        with self._evaluating():
            for start in range(0, len(batches), at_once):
                self._run(batches[start : start + at_once], record)
        shared = self._from_last_stage([result.tolist() for result in results])
        values = (torch.tensor(value, dtype=torch.float64, device=self.fabric.device) for value in shared)
        return [(value, batch.target_count()) for value, batch in zip(values, batches, strict=False)]

    def saved_weights(self) -> dict[str, Tensor]:
        weights = super().saved_weights()
        owners = {name: self._owners_names.get(name, name) for name in weights}
        return {name: weights[owner] for name, owner in owners.items() if self._rank_of.get(owner) == self.stage_rank}

    def _roots(self, model: CausalLM) -> list[Any]:
        args = self.args
        footprint = model.footprint(self.fabric.device.type)
        stages = [
            model.pipeline_stage(each) for each in divide_blocks(footprint, self.dims.pipeline, args.pipeline_schedule)
        ]
        self._width = footprint.width
        self._stage_count = len(stages)
        self._shapes = {name: param.detach() for name, param in model.named_parameters()}
        first_names = {param: name for name, param in model.named_parameters()}
        self._owners_names = {
            name: first_names[param] for name, param in model.named_parameters(remove_duplicate=False)
        }
        ranks = {module: index % self.dims.pipeline for index, stage in enumerate(stages) for module in stage.modules()}
        self._rank_of = {name: ranks[model.get_submodule(name.rpartition(".")[0])] for name in model.state_dict()}
        own = range(self.stage_rank, len(stages), self.dims.pipeline)
        self._stages = [_PaddedStage(stages[index], index, self.compute_dtype) for index in own]
        return self._stages

    def _make_shards(self, model: CausalLM, mesh: Any, row_orders: dict[str, Tensor]) -> Shards:
        self._group = mesh.get_group(0)
        stage_group = dist.new_subgroups(self.dims.ranks_per_stage, timeout=collective_timeout(self.args))[0]
        own = {name: model.get_parameter(name) for name in self._shapes if self._rank_of[name] == self.stage_rank}
        return _StageShards(own, self._shapes, row_orders, stage_group, self._group)

    def _run(self, batches: list[Batch], batch_fn: BatchFn) -> None:
        """With a backward pass unless gradients are disabled. `batch_fn` runs on the last stage."""
        args = self.args
        count = scheduled_micro_batches(len(batches), self.dims.pipeline, args.pipeline_schedule)
        batches = [*batches, *[batches[-1].as_filler()] * (count - len(batches))]
        rows, length = np.max([batch.inputs.shape for batch in batches], axis=0).tolist()
        ids = np.zeros((count, rows, length), np.int64)
        for padded, batch in zip(ids, batches, strict=True):
            padded[: len(batch.inputs), : batch.inputs.shape[1]] = batch.inputs

        def run_stage(stage: nn.Module, inputs: Tensor, batch: Batch) -> Tensor:
            def head_fn(hidden: Tensor, head: Head) -> Tensor:
                return torch.stack([batch_fn(hidden, dataclasses.replace(head, kernel=self.kernel), batch).float()])

            self.forward_passes += 1
            with self.fabric.autocast():
                return stage(inputs, head_fn=head_fn, sequences=batch.sequences)

        for stage in self._stages:
            stage.batches = iter(batches)
            stage.run = run_stage
        schedule = self._schedule_for(_Shape(count, rows, length, torch.is_grad_enabled()))
        inputs = [to_device(ids.reshape(-1, length), self.fabric.device)] if self.stage_rank == 0 else []
        try:
            run = schedule.step if torch.is_grad_enabled() else schedule.eval
            run(*inputs, target=torch.zeros(count), return_outputs=False)
        except RuntimeError as error:  # torch wraps a stage's errors, which would hide their type
            raise error.__cause__ or error from None
        for stage in self._stages:
            for unit in (*stage.blocks, stage):
                cast(FSDPModule, unit).reshard()

    def _schedule_for(self, shape: "_Shape") -> Any:
        """torch fixes the number and the shape of the micro-batches, so another batch size needs a new schedule."""
        if self._schedule[0] == shape:
            return self._schedule[1]
        self._schedule = (None, None)  # frees its buffers first
        ids = torch.empty(shape.rows, shape.length, dtype=torch.int64, device="meta")
        hidden = torch.empty(*ids.shape, self._width, dtype=self.compute_dtype, device="meta", requires_grad=True)
        loss = torch.empty(1, device="meta", requires_grad=True)
        stages: list[Any] = [
            PipelineStage(
                stage,
                stage.index,
                self._stage_count,
                self.fabric.device,
                input_args=hidden if stage.index else ids,
                output_args=loss if stage.index == self._stage_count - 1 else hidden,
                group=self._group,
            )
            for stage in self._stages
        ]
        options: Any = dict(n_microbatches=shape.count, loss_fn=lambda loss, _: loss.sum(), scale_grads=False)
        schedule = ScheduleInterleaved1F1B(stages, **options) if stages[1:] else Schedule1F1B(stages[0], **options)
        self._schedule = (shape, schedule)
        return schedule

    def _ties(self) -> Iterator[tuple[Tensor, int, bool]]:
        """Each parameter here that another stage shares, that stage's rank, and whether it belongs to this one."""
        for name, owners_name in self._owners_names.items():
            borrower, owner = self._rank_of[name], self._rank_of[owners_name]
            if self.stage_rank == owner != borrower:
                yield self.model.get_parameter(owners_name), borrower, True
            elif self.stage_rank == borrower != owner:
                yield self.model.get_parameter(name), owner, False

    def _lend_tied_weights(self) -> None:
        for param, other, is_owner in self._ties():
            if is_owner:
                dist.send(local_tensor(param), group=self._group, group_dst=other)
            else:
                dist.recv(local_tensor(param), group=self._group, group_src=other)

    def _return_tied_gradients(self) -> None:
        for param, other, is_owner in self._ties():
            assert param.grad is not None
            grad = local_tensor(param.grad)
            if is_owner:
                received = torch.empty_like(grad)
                dist.recv(received, group=self._group, group_src=other)
                grad.add_(received)
            else:
                dist.send(grad, group=self._group, group_dst=other)
                param.grad = None

    def _from_last_stage(self, own: Any) -> Any:
        everyones = [own] * self.dims.pipeline
        dist.all_gather_object(everyones, own, self._group)
        return everyones[-1]


class _Shape(NamedTuple):
    count: int  # type: ignore[assignment]
    rows: int
    length: int
    has_backward: bool


class _PaddedStage(nn.Module):
    """Micro-batches travel in one shape. A stage computes only the part that holds samples."""

    batches: Iterator[Batch]
    """In the order of their forward passes, which every schedule keeps."""
    run: Callable[[nn.Module, Tensor, Batch], Tensor]

    def __init__(self, stage: Any, index: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.stage = stage
        self.index = index
        self.dtype = dtype
        self.allocate = stage.allocate
        self.initial_weights = stage.initial_weights

    @property
    def blocks(self) -> Any:
        return self.stage.blocks

    def forward(self, padded: Tensor) -> Tensor:
        batch = next(self.batches)
        rows, length = batch.inputs.shape
        output = self.run(self.stage, padded[:rows, :length], batch)
        if output.ndim == 1:  # the loss
            return output
        return F.pad(output.to(self.dtype), (0, 0, 0, padded.size(1) - length, 0, len(padded) - rows)).contiguous()


class _StageShards(Shards):
    """Other stages' parameters are empty shards without gradients, so all ranks have the same names and groups."""

    def __init__(
        self,
        own: dict[str, Any],
        everyones: dict[str, Tensor],
        row_orders: dict[str, Tensor],
        stage: Any,
        pipeline: Any,
    ) -> None:
        super().__init__(own, row_orders, stage)
        self.pipeline = pipeline
        like = next(iter(self.local.values()))
        self.local = {
            name: self.local[name] if name in own else nn.Parameter(like.new_empty(0, *full.shape[1:]))
            for name, full in everyones.items()
        }
        self.names = {param: name for name, param in self.local.items()}

    def from_other_stages(self, own: Any) -> list[Any]:
        if 0 not in dist.get_process_group_ranks(self.pipeline):
            return []
        everyones = [own] * self.pipeline.size()
        dist.gather_object(own, everyones if dist.get_rank() == 0 else None, dst=0, group=self.pipeline)
        return everyones[1:] if dist.get_rank() == 0 else []


def _weight(batch: Batch, weight: float) -> float:
    return weight if batch.tokens else 0.0
