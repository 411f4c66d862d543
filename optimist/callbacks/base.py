"""The hooks of a callback, and what it sees of the trainer."""

from pathlib import Path
from typing import Any, Protocol

import torch
from lightning.fabric import Fabric
from torch import nn

from args import RunArgs
from optimist.causal_lm import CausalLM
from optimist.checkpoint.run_dir import RunDirectory
from optimist.distributed.strategy import BatchFn, Strategy
from optimist.interfaces import GradStats, Metrics, Outcome, TrainState


class TrainerView(Protocol):
    """What a callback may use. It steers the run only through the `request_` methods.

    A request on any one rank counts for all. It takes effect when the step, or its validation, has ended.

    Attributes:
        args: The run's arguments.
        state: Its step, and other counts.
        total_steps: The step at which it will end.
        fabric: For `is_global_zero`, `device` and collectives.
        model: The model. If it is sharded, all ranks must call it together.
        optimizer: The torch optimizer.
        parameters: What the optimizer steps, by name: this rank's shards, if the model is sharded.
        strategy: The run's strategy.
        run_dir: The run directory. Its `path` is `out_dir`, and its `checkpoint` the one that was resumed, if any.
        step_flops: The model's floating-point operations in the latest step, over all ranks.
    """

    args: RunArgs
    state: TrainState
    fabric: Fabric
    model: CausalLM
    optimizer: torch.optim.Optimizer
    parameters: dict[str, nn.Parameter]
    strategy: Strategy
    run_dir: RunDirectory
    step_flops: float

    @property
    def total_steps(self) -> int: ...

    def request_stop(self, reason: str, finished: bool = False) -> None:
        """Saves and stops. With `finished` the run counts as complete: it writes final/, and has no `stopped_by`."""

    def request_checkpoint(self, name: str | None = None) -> None:
        """Saves step-N/, or else a folder of that name, which replaces the last of its name and is never removed.

        The name cannot be one that the run directory uses for something else, such as `final` or `code`.
        """

    def request_rollback(self, step: int, reason: str, lr_factor: float = 1.0) -> None:
        """Returns to the newest checkpoint up to that step, and continues with the data that follows this step's.

        Callbacks' saved state returns too, so limit your rollbacks by `state.rollbacks`, which does not. A step
        that makes the weights NaN or infinite ends the run, unless this is called in that step.
        """

    def record_event(self, event: str, **details: Any) -> None:
        """Adds a line to events.jsonl."""

    def evaluate_batch(
        self, batch_fn: BatchFn | None = None, micro_batch_size: int | None = None
    ) -> tuple[float, float]:
        """Runs the model on the latest step's samples, without dropout or gradients. All ranks must call it.

        Returns the sum of `batch_fn(hidden, head, batch)`, by default the cross-entropy, and the number of targets.
        """


class Callback:
    """Optional behavior around a step. Every hook does nothing by default, and runs on every rank, in list order."""

    @property
    def state_key(self) -> str:
        """The key of its state in checkpoints. By default the class's name."""
        return f"callback {type(self).__name__}"

    def on_train_start(self, trainer: TrainerView) -> None:
        """Before the first step, also of a resumed run, whose state has been loaded by then."""

    def on_step_start(self, trainer: TrainerView) -> None:
        """Before each step, which then sets the learning rate. To change that, use `on_before_optimizer_step`."""

    def should_skip_step(self, trainer: TrainerView, grads: GradStats) -> str | None:
        """After the backward pass. A reason, on any rank, skips the optimizer step on all."""
        return None

    def on_before_optimizer_step(self, trainer: TrainerView, metrics: Metrics) -> None:
        """The gradients are in `.grad`, averaged and clipped. It may add to `metrics`."""

    def on_step_end(self, trainer: TrainerView, metrics: Metrics) -> None:
        """After each step, before saving and validating. It may add to `metrics`. A skipped step has `skipped`."""

    def on_validation_end(self, trainer: TrainerView, metrics: Metrics) -> None:
        """`metrics` has the step's and the validation's. It may add to them.

        A resumed run calls it again with the last validation, if its checkpoint was saved before that.
        """

    def on_log(self, trainer: TrainerView, metrics: Metrics) -> None:
        """With each line of metrics.jsonl."""

    def on_checkpoint_saved(self, trainer: TrainerView, path: Path) -> None:
        """Once a checkpoint is complete, which may be some steps after it was started."""

    def on_rollback(self, trainer: TrainerView) -> None:
        """After the run, and this callback's state, have returned to an earlier checkpoint."""

    def on_train_end(self, trainer: TrainerView, outcome: Outcome) -> None:
        """After the run has finished or stopped, but not after an error."""

    def close(self) -> None:
        """At the very end, after an error too."""

    def kept_checkpoints(self) -> set[int]:
        """The steps whose checkpoints `train.keep_checkpoints` must not remove."""
        return set()

    def state_dict(self) -> dict[str, Any]:
        """What checkpoints should hold: tensors, numbers, strings, and lists and dicts of them. Rank 0's is saved.

        Tensors shaped like `trainer.parameters` go in `{"state": {parameter_name: {key: tensor}}}`, as an optimizer's
        do. Those are saved from all ranks if the model is sharded, and can be resumed with any sharding.
        """
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Called on resuming, and in a rollback."""
