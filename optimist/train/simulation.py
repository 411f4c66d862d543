"""`plan --simulate`: the real trainer as one rank of a whole job, on torch's fake process group and fake tensors."""

import dataclasses
import gc
import os
import tempfile
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.fabric import Fabric
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.fabric.strategies import DDPStrategy
from torch import Tensor, nn
from torch._subclasses import fake_tensor

from args import RunArgs, UsageError, ceil_div
from optimist.causal_lm import CausalLM
from optimist.checkpoint.run_dir import RunDirectory
from optimist.config.access import with_options
from optimist.data.training_data import TrainingData
from optimist.distributed.launch import precision_plugin
from optimist.distributed.strategy import Strategy
from optimist.interfaces import Batch, GradStats, Metrics
from optimist.planning.fake_tensors import FakeExecution, local_tensors
from optimist.planning.forecast import Forecast, ResolvedRun
from optimist.storage.run_owner import open_owner
from optimist.train.checks import check_pipeline
from optimist.train.run import Run
from optimist.train.trainer import Trainer
from optimist.utils import console
from optimist.utils.process import preserve_process_state

SMALL_TENSOR = 4096
MOST_BLOCK_PASSES = 2048  # each takes a few tenths of a second
_NEEDS_VALUES = (
    fake_tensor.DynamicOutputShapeException,
    fake_tensor.DataDependentOutputException,
    fake_tensor.UnsupportedOperatorException,
)


class RankResult(NamedTuple):
    rank: int
    memory: dict[str, float]
    moved: dict[str, int]


def with_simulation(forecast: Forecast) -> Forecast:
    """Adds the figures of the rank that needs the most memory. Raises `UsageError` where the job would."""
    run = forecast.run
    assert run is not None
    run.spec.check_run(run.args.tensor_parallel, run.memory.topology.ranks)
    check_pipeline(run.args, run.spec)
    if getattr(run.args, "quantize", None):
        raise UsageError("--simulate cannot apply: bitsandbytes quantizes weights by their values.")
    if run.args.has_data_per_rank():
        raise UsageError("--simulate cannot apply to a federated run. Simulate one participant, on one device.")
    if dist.is_initialized():
        raise UsageError("--simulate cannot run in a process that has a process group.")
    _check_length(run)
    results = [_simulate_rank(run, rank) for rank in _distinct_ranks(run)]
    rank, memory, moved = max(results, key=lambda result: sum(result.memory.values()))
    total = sum(memory.values())
    device_bytes = run.memory.device_bytes
    figures = {
        "simulated_memory_gb": total / 1e9,
        "simulated_memory_gb_by_part": {kind: size / 1e9 for kind, size in memory.items()},
        "simulated_memory_gb_by_rank": {str(each.rank): sum(each.memory.values()) / 1e9 for each in results},
        "simulated_collectives_gb": {kind: size / 1e9 for kind, size in moved.items()},
        "simulated_fits": total <= device_bytes,
    }
    parts = ", ".join(f"{kind} {size / 1e9:,.2f}" for kind, size in memory.items())
    lines = {"Simulated": f"a peak of {total / 1e9:,.2f} GB of tensors on rank {rank}: {parts}"}
    if moved:
        lines["Traffic"] = f"GB per step on that rank: {', '.join(f'{k} {v / 1e9:,.2f}' for k, v in moved.items())}"
    return dataclasses.replace(forecast, figures=forecast.figures | figures, lines=forecast.lines | lines)


def _check_length(run: ResolvedRun) -> None:
    micro_batches = ceil_div(run.args.train.batch_size(run.memory.topology.data_ranks), run.micro_batch_size)
    blocks = max(load.blocks for load in run.memory.loads(run.micro_batch_size))
    if micro_batches * blocks > MOST_BLOCK_PASSES:
        raise UsageError(
            f"--simulate would take too long: a rank runs {micro_batches:,} micro-batches through {blocks} layers, "
            f"and the limit is {MOST_BLOCK_PASSES:,} for their product. Give the job's --num_nodes, or lower "
            "--train.global_batch_size."
        )


def _distinct_ranks(run: ResolvedRun) -> list[int]:
    """The first rank of each kind of stage. Of equal stages, the earliest holds the most activations."""
    topology = run.memory.topology
    stages: dict[Any, int] = {}
    for index, load in enumerate(run.memory.loads(run.micro_batch_size)):
        stages.setdefault((load.parameters, load.has_head), index)
    return [index * topology.dims.ranks_per_stage for index in stages.values()]


def _simulate_rank(run: ResolvedRun, rank: int) -> RankResult:
    """Two steps: a small one that creates the optimizer's state, and one of the full batch size."""
    topology = run.memory.topology
    length = run.memory.length
    batch = run.args.train.global_batch_size
    first = topology.data_ranks
    options = {
        **{"accelerator": "cpu", "devices": topology.devices, "precision": run.memory.precision, "kernel": "torch"},
        **{"strategy": run.sharding.strategy, "train.micro_batch_size": run.micro_batch_size, "compile": False},
        "shard_size": run.sharding.shard_size if run.sharding.strategy == "hsdp" else None,
        "train.batch_ramp": [first, batch - first, first] if batch > first else None,
        **{"train.max_steps": 2, "train.max_tokens": None, "train.max_samples": None, "train.epochs": None},
        **{"train.skip_steps": None, "train.stall_timeout": None, "optim.skip_above_max_norm": False},
        **{"fp8": False, "mirror": None, "eval.keep_best": None, "eval.patience": None, "guard.enabled": False},
    }
    args = with_options(run.args, options)
    data = TrainingData(_Zeros(2 * batch, length), {}, length, {"corpus": "simulated"})
    execution = FakeExecution(max(SMALL_TENSOR, 2 * topology.ranks))
    model = run.build_model()
    attention = _attention_as_on_a_gpu() if topology.accelerator == "cuda" else nullcontext()
    with _fake_job(args, rank, topology.ranks) as fabric, tempfile.TemporaryDirectory() as folder, console.muted():
        strategy = _Replica(fabric, args)
        directory = RunDirectory(Path(folder), open_owner(Path(folder)), "simulated")
        started = Run(args, run.recipe, strategy, directory, time.monotonic())
        try:
            with execution.running(), attention:
                _train(Trainer(started, model, data), execution)
        except _NEEDS_VALUES as error:
            raise UsageError(
                f"--simulate cannot apply: {error.func} needs a tensor's values, as routing to experts does."
            ) from error
    result = RankResult(rank, execution.peak(), dict(execution.moved))
    del model, started, strategy
    gc.collect()
    return result


def _train(trainer: Trainer, execution: FakeExecution) -> None:
    def label_gradients(*_: Any) -> None:
        execution.label(local_tensors([param.grad for param in trainer.parameters.values()]), "gradients")

    for part in trainer.train_optimizer.parts:
        part.register_step_pre_hook(label_gradients)
    for _ in range(2):
        execution.moved.clear()
        trainer.train_step()
        execution.label(local_tensors(list(trainer.optimizer.state.values())), "optimizer")
    execution.label(getattr(trainer.strategy, "buckets", ()), "buffers")
    execution.label(local_tensors([*trainer.model.parameters(), *trainer.model.buffers()]), "weights")


@dataclasses.dataclass(frozen=True)
class _Zeros:
    samples: int
    length: int

    def __len__(self) -> int:
        return self.samples

    def batch(self, indices: Sequence[int]) -> Batch:
        ids = np.zeros((len(indices), self.length), np.int64)
        return Batch(ids, ids, ids.size)


@contextmanager
def _fake_job(args: RunArgs, rank: int, ranks: int) -> Iterator[Fabric]:
    class OneRank(DDPStrategy):
        global_rank, world_size = rank, ranks

        def broadcast(self, obj: Any, src: int = 0) -> Any:
            return obj

    dist.init_process_group("fake", store=dist.HashStore(), rank=rank, world_size=ranks)
    try:
        with preserve_process_state(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Set timeout")
            for launchers_own in ("TORCHELASTIC_RUN_ID", "SLURM_NTASKS"):  # a plan may be made within another job
                os.environ.pop(launchers_own, None)
            precision, plugins = precision_plugin(args.precision or "32-true", "cpu")
            strategy = OneRank(cluster_environment=LightningEnvironment())
            fabric = Fabric(accelerator="cpu", strategy=strategy, devices=1, precision=precision, plugins=plugins)
            fabric._launched = True
            yield fabric
    finally:
        dist.destroy_process_group()


class _Replica(Strategy):
    """In place of DDP, whose C++ reads its tensors: buckets the size of the gradients, reduced once a step."""

    def setup(self, model: CausalLM, initialize: bool) -> dict[str, nn.Parameter]:
        self._load_unsharded(model, initialize)
        self.fabric.strategy.precision.convert_module(model)
        trained = [param for param in model.parameters() if param.requires_grad and self.dims.copies > 1]
        self.buckets = [torch.empty_like(param) for param in trained]
        return dict(model.named_parameters())

    def finish_gradients(self, sums: Metrics, totals: GradStats, loss_scale: float) -> GradStats:
        for bucket in self.buckets:
            dist.all_reduce(bucket)
        return super().finish_gradients(sums, totals, loss_scale)


@contextmanager
def _attention_as_on_a_gpu() -> Iterator[None]:
    """Its kernels apply dropout without storing the scores. The CPU's would store them."""
    attention = F.scaled_dot_product_attention

    def without_dropout(
        q: Tensor, k: Tensor, v: Tensor, attn_mask: Any = None, dropout_p: float = 0, **others: Any
    ) -> Any:
        return attention(q, k, v, attn_mask, **others)

    F.scaled_dot_product_attention = without_dropout  # type: ignore[assignment]
    try:
        yield
    finally:
        F.scaled_dot_product_attention = attention
