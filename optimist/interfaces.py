"""The interfaces for data and objectives, and the plain records that the packages exchange. It does not import torch.

The other interfaces are `causal_lm.CausalLM`, `distributed.strategy.Strategy` and `callbacks.base.Callback`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, runtime_checkable

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor, nn

IGNORE_INDEX = -100
Metrics = dict[str, Any]


class _BatchFields(NamedTuple):
    inputs: np.ndarray
    targets: np.ndarray
    tokens: int
    sequences: list[np.ndarray] | None = None


class Batch(_BatchFields):
    """A micro-batch.

    Attributes:
        inputs: Token ids, as an int64 array of shape (samples, length).
        targets: The token that follows each input, or `IGNORE_INDEX` (-100) where no loss is computed.
        tokens: The number of inputs that are not padding.
        sequences: Only where samples or documents are packed into one row: the columns of each. Samples may share
            their start.
    """

    @cached_property
    def extras(self) -> dict[str, Any]:
        """What `Objective.prepare` leaves for `Objective.loss`."""
        return {}

    def target_count(self) -> int:
        """The number of targets that are not ignored."""
        return int((self.targets != IGNORE_INDEX).sum())

    def targets_per_sample(self) -> np.ndarray:
        """`target_count` for each sample."""
        counted = self.targets != IGNORE_INDEX
        return counted.sum(1) if self.sequences is None else np.array([counted[0, at].sum() for at in self.sequences])

    def as_filler(self) -> Batch:
        """A copy without tokens or targets. A rank that is short of samples runs it, to join the collectives."""
        filler = self._replace(targets=np.full_like(self.targets, IGNORE_INDEX), tokens=0)
        filler.extras.update(self.extras)
        return filler

    def padded(self) -> Batch:
        """The same samples, one in each row and padded at the end."""
        if self.sequences is None:
            return self
        inputs = np.zeros((len(self.sequences), max(map(len, self.sequences))), np.int64)
        targets = np.full_like(inputs, IGNORE_INDEX)
        for row, columns in enumerate(self.sequences):
            inputs[row, : len(columns)], targets[row, : len(columns)] = (
                self.inputs[0, columns],
                self.targets[0, columns],
            )
        return Batch(inputs, targets, self.tokens)


@runtime_checkable
class Dataset(Protocol):
    """Samples by index. The same indices must always give the same batch, or a run cannot resume exactly."""

    def __len__(self) -> int:
        """The number of samples."""

    def batch(self, indices: Sequence[int]) -> Batch:
        """Those samples, as one micro-batch."""


@runtime_checkable
class TokenSource(Protocol):
    """A tokenized corpus as one long sequence of ids. A run splits it, and cuts it into samples.

    Attributes:
        fingerprint: Identifies the content, so that a run is not resumed on other data. It should be cheap to compute,
            and stay the same when files move.
        max_token_id: None where only a full read could tell. Ids are then checked as they are read.
        document_ends: The position after each document's last token, or None. A split falls between documents.
    """

    fingerprint: str
    max_token_id: int | None
    document_ends: Sequence[int] | np.ndarray | None

    def __len__(self) -> int:
        """The number of tokens."""

    def read(self, start: int, stop: int) -> np.ndarray:
        """The ids from `start` up to `stop`, which lie within the source."""


@dataclass(frozen=True)
class Head:
    """A model's output layer. An objective gets it unapplied, so that a fused loss never forms the full logits.

    Attributes:
        linear: The layer from hidden states to logits.
        softcap: If set, the logits become softcap · tanh(logits / softcap).
        compiled: Whether the loss should be compiled.
        scale: A factor on the logits, before the soft cap.
        aux_loss: A term that the model adds to any objective, such as its routers' load-balancing loss. It has a value
            for each sample, which is weighted by that sample's targets.
        kernel: The run's kernel, which the trainer fills in.
        z_loss: `train.z_loss` in a training pass, which the trainer fills in too.
        expert_counts: The tokens that each expert got, as (layers, experts). The run logs their balance.
        context_group: The context-parallel ranks. They have the same hidden states, and must return the same loss.
    """

    linear: nn.Module
    softcap: float | None = None
    compiled: bool = False
    scale: float = 1.0
    aux_loss: Tensor | None = None
    kernel: str = "torch"
    z_loss: float = 0.0
    expert_counts: Tensor | None = None
    context_group: Any = None

    def __call__(self, hidden: Tensor) -> Tensor:
        """The logits."""
        logits = self.linear(hidden) if self.scale == 1 else self.linear(hidden) * self.scale
        return logits if self.softcap is None else (logits / self.softcap).tanh() * self.softcap


class Objective:
    """What a run minimizes: the sum of `loss` over the global batch, divided by the sum of `count`.

    Both are sums, so the gradient does not depend on how the batch is divided among devices and micro-batches.

    Attributes:
        state_key: The name of its state in a checkpoint.
        validates_accuracy: Whether its `validate` gives `val_accuracy`, which `eval.keep_best` may then name.
    """

    state_key: ClassVar[str] = "objective"
    validates_accuracy: ClassVar[bool] = False

    def setup(self, trainer: Any, data: Any) -> None:
        """Runs on every rank before the first step of each launch, once any saved state is loaded.

        It gets the `TrainerView` and the `TrainingData`.
        """

    def prepare(self, model: nn.Module, batches: list[Batch], step: int) -> list[Batch]:
        """Runs without gradients before a step, on this rank's micro-batches. It may fill each one's `extras`.

        It returns one batch for each that it gets. One whose `tokens` is 0 is a filler, which gets no weight.
        """
        return batches

    def count(self, batch: Batch) -> float:
        """The batch's share of the denominator. By default its target tokens."""
        return batch.target_count()

    def loss(self, hidden: Tensor, head: Head, batch: Batch, grad_scale: float) -> tuple[Tensor, Metrics]:
        """The summed loss, and any other sums to log. Those are divided by the count too.

        It runs inside the model's forward pass, where FSDP has gathered the head. `grad_scale` is the factor by which
        the caller will multiply the loss. Only a loss that forms its own fp16 gradients needs it.
        """
        raise NotImplementedError

    def validate(self, strategy: Any, read: Any, positions: range) -> dict[str, tuple[float, float]] | None:
        """The sum and the count, over all ranks, of `val_loss` and any other metrics of some validation samples.

        `strategy.evaluate(read, positions, function)` runs the model on this rank's share of them. With None, the
        default, the run validates by the cross-entropy, so that runs with different objectives compare.
        """
        return None

    def identity(self) -> Any:
        """What a resumed run must share with its checkpoint, as plain JSON. By default the class's name."""
        return type(self).__name__

    def state_dict(self) -> dict[str, Any]:
        """What checkpoints should hold, as for a `Callback`."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> Any:
        """Called on resuming, and in a rollback."""


class Stateful(Protocol):
    """Something whose state is saved in checkpoints, as tensors and plain values."""

    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class GradStats(NamedTuple):
    """What a forward and backward pass over a global batch found.

    Attributes:
        loss: The mean loss.
        norm: The gradient's norm before clipping.
        denominator: The objective's count: by default the target tokens.
        tokens: The inputs that are not padding.
        flops: The model's floating-point operations.
        metrics: The means of the objective's other sums.
        local_denominator: The part of the denominator behind this rank's gradient. Unless ranks train separate models,
            that is all of it. The other fields are always the same on all ranks.
    """

    loss: float
    norm: float
    denominator: float
    tokens: int
    flops: float = 0.0
    metrics: Metrics = {}  # noqa: RUF012
    local_denominator: float = 0

    @property
    def is_finite(self) -> bool:
        """Whether the loss and the norm are."""
        return math.isfinite(self.loss) and math.isfinite(self.norm)


class BaseFolder(NamedTuple):
    """A model that an adapter needs, and the checksum of its manifest when it was read, if it has one."""

    path: Path
    checksum: str | None


@dataclass
class Best:
    """The best validation so far: its `metric`'s name, its `value` and its `step`."""

    metric: str
    value: float | None = None
    step: int = 0
    validations_since: int = 0
    last_judged_step: int = -1


@dataclass(frozen=True)
class Cooldown:
    """A decay over `steps` steps after the step `start`, from the learning rate `initial`, that ends a run."""

    start: int
    steps: int
    initial: float
    shape: str = "linear"

    def learning_rate(self, step: int, minimum: float) -> float:
        progress = min(1.0, (step - self.start) / self.steps)
        factor = 1 - (progress**0.5 if self.shape == "sqrt" else progress)
        return self.initial * factor + min(minimum, self.initial) * (1 - factor)


@dataclass
class TrainState:
    """How far a run has come, over all ranks.

    Attributes:
        step: The steps so far, including one that is under way.
        samples: The samples consumed. It drives the schedule and the batch ramp.
        data_position: The sampler's position of the next sample. A rollback leaves it ahead of `samples`.
        tokens: The tokens consumed.
        grad_evals: The samples that went through a backward pass.
        skipped_in_a_row: Consecutive steps whose gradient was not finite, or above `optim.max_norm`.
        rollbacks: The rollbacks so far.
        lr_factor: What rollbacks have multiplied the learning rate by.
        best: The best validation, with `eval.keep_best` or `eval.patience`.
        cooldown: The one that `optim.cooldown_steps` started.
    """

    step: int = 0
    samples: int = 0
    data_position: int = 0
    tokens: int = 0
    grad_evals: int = 0
    skipped_in_a_row: int = 0
    rollbacks: int = 0
    lr_factor: float = 1.0
    best: Best | None = None
    cooldown: Cooldown | None = None


@dataclass(frozen=True)
class Outcome:
    """How a run ended.

    Attributes:
        out_dir: The run directory.
        step: The last step.
        validation: The last validation's metrics.
        best: The best validation, with `eval.keep_best` or `eval.patience`.
        stopped_by: What stopped the run before its end, if anything did. It is saved, and can be resumed.
        checkpoint: `final/`, or the checkpoint at which the run stopped.
    """

    out_dir: Path
    step: int
    validation: dict[str, float]
    best: Best | None = None
    stopped_by: str | None = None
    checkpoint: Path | None = None

    @property
    def val_loss(self) -> float | None:
        """The last validation loss, if there was one."""
        return self.validation.get("val_loss")
