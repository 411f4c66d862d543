"""Returns a run to an earlier checkpoint, to continue after the samples that it has seen since."""

import dataclasses

from optimist.checkpoint.logs import MetricsFile
from optimist.checkpoint.manager import CheckpointManager
from optimist.checkpoint.records import state_from_dict
from optimist.checkpoint.state import load_weights
from optimist.distributed.collectives import sync_errors
from optimist.errors import DivergedError
from optimist.interfaces import TrainState
from optimist.train.requests import Rollback
from optimist.utils import console


def roll_back(
    request: Rollback, current: TrainState, checkpoints: CheckpointManager, metrics_file: MetricsFile | None
) -> TrainState:
    """Nothing is saved for it: a run that is killed now replays the same steps and the same rollback."""
    run_dir = checkpoints.roll_back(request.step)
    with sync_errors(checkpoints.fabric):
        checkpoint = run_dir.checkpoint if run_dir else None
        if run_dir is None or checkpoint is None:
            raise DivergedError(
                f"{request.reason}, and there is no good checkpoint to roll back to. "
                "Try a lower optim.learning_rate, or look at the data."
            )
        load_weights(checkpoint, checkpoints.strategy)
        checkpoints.load_states(checkpoint)
        saved = state_from_dict(checkpoint.manifest["progress"])
        lr_factor = current.lr_factor * request.lr_factor
        if checkpoints.run_dir.is_writer:
            skipped = [saved.data_position, current.data_position]
            details = {"to_step": saved.step, "passed_over": skipped, "rate_factor": lr_factor}
            checkpoints.run_dir.record_event("rollback", current.step, **details)
            checkpoints.run_dir.set_aside(run_dir.superseded)
        if metrics_file:
            metrics_file.rewind(saved.step)
    console.warn(f"{request.reason}. Rolled back to step {saved.step}, and continuing after those samples.")
    return dataclasses.replace(
        saved,
        data_position=current.data_position,
        best=current.best,
        cooldown=current.cooldown,
        rollbacks=current.rollbacks + 1,
        lr_factor=lr_factor,
    )
