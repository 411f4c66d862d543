"""How a model is placed on the ranks, and how they compute one gradient from a global batch."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from lightning.fabric import Fabric
from torch import Tensor, nn

from args import RunArgs, UsageError, ceil_div
from optim.shards import tensor_norms
from optimist.causal_lm import CausalLM, to_device
from optimist.distributed.collectives import all_gather, collective_timeout, sum_over_ranks
from optimist.distributed.dims import ParallelDims
from optimist.distributed.shards import Shards
from optimist.errors import RankError
from optimist.interfaces import IGNORE_INDEX, Batch, GradStats, Head, Metrics, Objective
from optimist.utils.ranges import micro_batches

T = TypeVar("T")
ReadBatch = Callable[[range], Batch]
BatchFn = Callable[[Tensor, Head, Batch], Tensor]


class Strategy:
    """A subclass defines `setup`. The defaults suit ranks that share one data set and one gradient.

    Attributes:
        dims: The number of ranks in each kind of parallelism: `pipeline`, `data`, `context` and `tensor`.
        data_rank: This rank's index among those that divide the global batch.
        data_ranks: Their number.
        shards: The parameters' shards, if the model is sharded.
        checkpoint_subdir: Set where each rank writes checkpoints of its own: their folder in the run directory.
        sync_interval: The steps after which all ranks hold the same weights.
        needs_warmup_pass: Whether the first backward pass rounds differently from later ones.
    """

    process_group_backend: ClassVar[str | None] = None
    state_key: ClassVar[str] = "strategy"

    def __init__(self, fabric: Fabric, args: RunArgs) -> None:
        self.fabric = fabric
        self.args = args
        self.dims = ParallelDims.from_ranks(fabric.world_size, *args.parallel_sizes())
        self.data_rank = self.dims.data_rank(fabric.global_rank)
        self.data_ranks = self.dims.data
        self.shards: Shards | None = None
        self.checkpoint_subdir: str | None = None
        self.sync_interval = 1
        self.needs_warmup_pass = False
        self.micro_batch_size = 1
        self.kernel = "torch"
        self.forward_passes = 0
        self._reduction_gain = 1.0  # what reducing the gradients leaves, relative to the ranks' mean
        self._metric_names = ["loss"]
        self._expert_counts: Tensor | None = None
        self._last_read: tuple[Any, list[Batch]] = (None, [])

    def setup(self, model: CausalLM, initialize: bool) -> dict[str, nn.Parameter]:
        """Places the model, sets `self.model`, and returns this rank's parameters, or shards of them, by name.

        A model on the meta device gets its initial weights if `initialize` is set. Otherwise a checkpoint will fill it.
        """
        raise NotImplementedError

    def set_trained_parameters(self, params: list[nn.Parameter]) -> None:
        """Called once with those that the optimizer steps, in its order."""
        self.trained_parameters = params

    def micro_batches(self, read: ReadBatch, positions: range) -> list[Batch]:
        """This rank's part of a global batch. The last result is cached, so the next batch can be read ahead."""
        key = (read, positions, self.micro_batch_size)
        if self._last_read[0] != key:
            self._last_read = (key, list(self._read_batches(read, positions, self.micro_batch_size)))
        return self._last_read[1]

    def forward_backward(self, batches: list[Batch], objective: Objective, weight: float) -> Metrics:
        """Accumulates the gradient of `weight` times the summed loss. Returns this rank's sums, with the loss's."""
        sums: Metrics = {"loss": self._zero()}
        compute_loss = self._loss_function(objective, weight, sums)
        for batch in batches:
            with self.accumulating(is_last=batch is batches[-1]):
                loss = self.forward(batch, compute_loss)
                self.fabric.backward(loss * (weight if batch.tokens else 0.0))
        return sums

    def finish_gradients(self, sums: Metrics, totals: GradStats, loss_scale: float) -> GradStats:
        """Unscales and clips the gradients. Returns `totals` with the loss, the norm and the objective's metrics."""
        if self.shards:
            self.shards.take_gradients()
        grads: dict[Tensor, Tensor] = {param: param.grad for param in self.trained_parameters if param.grad is not None}
        own_norm: float | Tensor = 0.0
        if self.shards:
            own_norm = self.shards.own_squares(grads) * self.dims.model
        elif grads and self.data_rank == 0:  # the other ranks have the same
            own_norm = torch.stack(tensor_norms(list(grads.values()))).norm()
        norm, sums, expert_load = self._sum_by_name(sums, own_norm)
        scale = loss_scale * self._reduction_gain
        max_norm = self.args.optim.max_norm
        norm = (math.sqrt(norm) if self.shards else norm) / scale
        clip = min(1.0, max_norm / (norm + 1e-6)) if max_norm and math.isfinite(norm) else 1.0
        if grads and clip != scale:
            torch._foreach_mul_(list(grads.values()), clip / scale)
        means = {name: total / (totals.denominator or 1) for name, total in sums.items()}
        return totals._replace(loss=means.pop("loss"), norm=norm, metrics=means | expert_load)

    def after_step(self, step: int, is_last: bool, applied: GradStats | None) -> None:
        """Called at the end of every step. `applied` is None if it was skipped."""

    def accumulating(self, is_last: bool) -> AbstractContextManager[Any]:
        """Wraps each micro-batch's forward and backward pass."""
        return nullcontext()

    def gathered(self) -> AbstractContextManager[Any]:
        """Within it every rank has the whole model, and may run it without gradients as often as it likes."""
        return nullcontext()

    def forward(self, batch: Batch, batch_fn: BatchFn) -> Tensor:
        """Runs the model, and returns `batch_fn(hidden, head, batch)`."""
        self.forward_passes += 1
        layout: dict[str, Any] = {} if batch.sequences is None else {"sequences": batch.sequences}
        if self.dims.context > 1:
            layout["context_group"] = self._context_group
        ids = to_device(batch.inputs, self.fabric.device)
        name = type(self.model).__name__
        results: list[Tensor] = []

        def head_fn(hidden: Tensor, head: Head) -> Tensor:
            if not isinstance(head, Head):
                raise RankError(f"{name}.forward must wrap its output layer: head_fn(hidden, optimist.Head(layer)).")
            results.append(batch_fn(hidden, dataclasses.replace(head, kernel=self.kernel), batch))
            return results[-1]

        def check_output(module: nn.Module, inputs: Any, output: Any) -> None:
            if len(results) != 1 or output is not results.pop():
                raise RankError(f"{name}.forward must return head_fn's result as it is. Add terms as Head.aux_loss.")

        with self.model.register_forward_hook(check_output, prepend=True):
            return self._call_model(ids, head_fn=head_fn, **layout)

    def evaluate(
        self, read: ReadBatch, positions: range, batch_fn: BatchFn, micro_batch_size: int | None = None
    ) -> list[tuple[Tensor, int]]:
        """Without dropout or gradients: `batch_fn`'s result and the targets of each of this rank's micro-batches."""
        batches = self._read_batches(read, positions, micro_batch_size or self.micro_batch_size)
        with self._evaluating():
            return [(self.forward(batch, batch_fn), batch.target_count()) for batch in batches]

    def evaluate_sum(
        self, read: ReadBatch, positions: range, batch_fn: BatchFn, micro_batch_size: int | None = None
    ) -> tuple[float, float]:
        """The sums over all ranks of `evaluate`'s results and targets."""
        results = self.evaluate(read, positions, batch_fn, micro_batch_size)
        total, targets = self.sum(sum((value for value, _ in results), self._zero()), sum(n for _, n in results))
        return total, targets

    def sum(self, *values: float | Tensor) -> list[float]:
        """Sums over the ranks that divide the global batch. A vector gives one sum for each of its elements."""
        # The ranks that share a copy of the model hold equal values.
        return [total / self.dims.model for total in sum_over_ranks(self.fabric, *values)]

    def gather_datasets(self, value: T) -> list[T]:
        """The values of all ranks that have a data set of their own. Where they share one, just this value."""
        return [value]

    def broadcast(self, value: T) -> T:
        """The value of the rank that writes this rank's checkpoints."""
        return self.fabric.broadcast(value)

    def identity(self) -> Any:
        """What a resumed run must share with its checkpoint. Most strategies can resume each other's runs."""
        return None

    def check_ranks_agree(self, identity: dict[str, Any]) -> None:
        """Each node reads its own files, and one path may hold different ones."""
        first, *others = all_gather(self.fabric, identity)
        for rank, other in enumerate(others, start=1):
            names = [name for name in first if other.get(name) != first[name]]
            if names:
                raise UsageError(f"rank {rank} has another {' and '.join(names)} than rank 0. Give all the same files.")

    def check_start(self, step: int, total_steps: int) -> None:
        """Called once the weights and the state are in place, before the first step."""

    def saved_weights(self) -> dict[str, Tensor]:
        """The model's tensors that this rank has, and that checkpoints hold."""
        return {name: each for name, each in self.model.state_dict(keep_vars=True).items() if self.model.is_saved(name)}

    def state_dict(self) -> dict[str, Any]:
        """What checkpoints should hold."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Called on resuming, and in a rollback."""

    @property
    def compute_dtype(self) -> torch.dtype:
        """The dtype of matrix products."""
        dtypes = {"32-true": torch.float32, "16-mixed": torch.float16}
        return dtypes.get(self.fabric.strategy.precision.precision, torch.bfloat16)

    @cached_property
    def _context_group(self) -> Any:
        groups = self.dims.context_groups()
        return torch.distributed.new_subgroups_by_enumeration(groups, collective_timeout(self.args))[0]

    def _loss_function(self, objective: Objective, weight: float, sums: Metrics) -> BatchFn:
        """It returns a micro-batch's summed loss, and adds its metrics to `sums`."""
        self._expert_counts = None

        def compute_loss(hidden: Tensor, head: Head, batch: Batch) -> Tensor:
            head = dataclasses.replace(head, z_loss=self.args.train.z_loss or 0.0)
            result = objective.loss(hidden, head, batch, weight)
            if not (isinstance(result, tuple) and len(result) == 2):
                raise RankError(f"{type(objective).__name__}.loss must return a pair: the loss, and a dict of metrics.")
            loss, metrics = result
            if loss.ndim:
                raise RankError(f"{type(objective).__name__}.loss must return a sum, not a shape {tuple(loss.shape)}.")
            metrics = {**metrics, "loss": loss}
            if head.aux_loss is not None:  # logged apart, so that the loss stays comparable between models
                shares = batch.targets_per_sample() * objective.count(batch) / max(1, batch.target_count())
                metrics["aux_loss"] = (head.aux_loss * to_device(shares.astype(np.float32), hidden.device)).sum()
                loss = loss + metrics["aux_loss"]
            if head.expert_counts is not None:
                counts = head.expert_counts * bool(batch.tokens)
                self._expert_counts = counts if self._expert_counts is None else self._expert_counts + counts
            if batch.tokens:
                for name, value in metrics.items():
                    sums[name] = sums.get(name, self._zero()) + (value.detach() if torch.is_tensor(value) else value)
            return loss

        return compute_loss

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        was_training = self.model.training
        self.model.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            self.model.train(was_training)

    def _sum_by_name(self, sums: Metrics, norm: float | Tensor) -> tuple[float, dict[str, float], Metrics]:
        """In one all-reduce. An objective may return other metrics for other batches, so a new name takes more."""
        if self.data_ranks == 1:
            self._metric_names = sorted(sums)
        counts = [] if self._expert_counts is None else [self._expert_counts.flatten()]
        for _ in range(2):
            names = self._metric_names
            values = [value for name in names for value in (sums.get(name, 0.0), name in sums)]
            total_norm, has_new, *totals = self.sum(norm, bool(sums.keys() - names), *values, *counts)
            if not has_new:
                break
            self._metric_names = sorted(set(names).union(*all_gather(self.fabric, list(sums))))
        found = zip(names, totals[0::2], totals[1::2], strict=False)
        by_name = {name: total for name, total, is_present in found if is_present}
        if self._expert_counts is None:
            return total_norm, by_name, {}
        return total_norm, by_name, describe_load(np.reshape(totals[len(values) :], self._expert_counts.shape))

    def _load_unsharded(self, model: CausalLM, initialize: bool) -> None:
        self.model = model
        if next(model.parameters()).is_meta:
            if initialize:
                model.materialize(self.args.seed, self.fabric.device, self.compute_dtype)
            else:
                model.allocate(torch.device("cpu"))

    def _call_model(self, *args: Any, **kwargs: Any) -> Tensor:
        with self.fabric.autocast():
            return self.model(*args, **kwargs)

    def _read_batches(self, read: ReadBatch, positions: range, size: int) -> Iterator[Batch]:
        parts = micro_batches(positions, self.data_rank, self.data_ranks, size)
        for part in parts:
            yield self._validate(read(part))
        # A rank with too few runs fillers of no weight, to join the reduction and, if sharded, every gather.
        most = ceil_div(ceil_div(len(positions), self.data_ranks), size)
        for _ in range((most if self.shards else min(1, most)) - len(parts)):
            yield self._validate(read(positions[:1])).as_filler()

    def _validate(self, batch: Batch) -> Batch:
        """A user's batch may be wrong in ways that would end in an assertion on the GPU, or pass in silence."""
        if batch.tokens < 1:
            raise RankError("a Batch's tokens must count its inputs that are not padding, and this one has none.")
        model = self.model
        inputs, targets = np.asarray(batch.inputs), np.asarray(batch.targets)
        if (
            inputs.ndim != 2
            or inputs.shape != targets.shape
            or not {inputs.dtype.kind, targets.dtype.kind} <= {"i", "u"}
        ):
            raise RankError("a Batch's inputs and targets must be integer arrays of one shape, (samples, length).")
        ids = np.concatenate([inputs.ravel(), targets[targets != IGNORE_INDEX]])
        outside = ids[(ids < 0) | (ids >= model.vocab_size)]
        if outside.size:
            raise RankError(
                f"the data has token id {outside[0]:,}, and the model's ids end at {model.vocab_size - 1:,}."
            )
        length = max(map(len, batch.sequences or inputs))
        if length > model.max_seq_length:
            raise RankError(
                f"a sample has {length:,} tokens. Raise train.max_seq_length from {model.max_seq_length:,}."
            )
        checked = Batch(inputs.astype(np.int64), targets.astype(np.int64), batch.tokens, batch.sequences)
        checked = checked if model.supports_packing else checked.padded()
        checked.extras.update(batch.extras)
        return checked

    def _zero(self) -> Tensor:
        dtype = torch.float32 if self.fabric.device.type == "mps" else torch.float64  # MPS has no float64
        return torch.zeros((), dtype=dtype, device=self.fabric.device)


def describe_load(counts: np.ndarray) -> Metrics:
    """From the tokens of each layer's experts in a step."""
    busiest = counts.max(1) / counts.mean(1).clip(min=1e-9)
    return {"expert_load": float(busiest.max()), "idle_experts": float((counts == 0).mean())}
