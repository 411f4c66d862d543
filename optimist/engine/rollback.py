"""Takes a running run back to its last good checkpoint, and past the samples that upset it."""

import dataclasses

from optimist import console
from optimist.checkpoint.format import Checkpoint
from optimist.checkpoint.run_dir import RunDirectory
from optimist.checkpoint.state import read_trained_weights
from optimist.distributed.collectives import sync_errors
from optimist.engine.restoring import restore_states
from optimist.engine.step import Stepper
from optimist.engine.task import Task
from optimist.errors import DivergedError
from optimist.planning.schedule import TrainState
from optimist.train.build import make_plan


def roll_back(stepper: Stepper, task: Task, folder: RunDirectory) -> Checkpoint:
    """Nothing need be saved for it to last: a run that is killed now replays the same spikes and the same rollback."""
    guard, progress, fabric = stepper.guard, stepper.progress, stepper.passes.parallel.fabric
    assert guard is not None
    step = progress.step
    trouble = f"the loss was out of line for {console.plural(guard.spikes_in_a_row, 'step')}, up to step {step}"
    advice = "Try a lower optim.learning_rate or guard.lr_factor, or look at the data."
    if progress.rollbacks >= guard.args.max_rollbacks:
        raise DivergedError(
            f"{trouble}, after {console.plural(progress.rollbacks, 'rollback')} (guard.max_rollbacks). {advice}"
        )
    earlier = fabric.broadcast(folder.back_at(guard.good_step or 0) if folder.is_mine else None)
    if earlier is None or earlier.checkpoint is None:
        raise DivergedError(f"{trouble}, and no checkpoint is known to be good. {advice}")

    checkpoint = earlier.checkpoint
    with sync_errors(fabric):
        read_trained_weights(checkpoint, stepper.passes.parallel, task.weights_file)
        restore_states(stepper, checkpoint)
    guard.restart(checkpoint.step)
    restored = dataclasses.replace(
        TrainState.of(checkpoint.manifest["progress"]),
        cursor=progress.cursor,
        best=progress.best,
        rollbacks=progress.rollbacks + 1,
        rate_factor=progress.rate_factor * guard.args.lr_factor,
    )
    vars(progress).update(vars(restored))
    stepper.plan = make_plan(stepper.args, task, stepper.stream, progress, stepper.plan.epochs)

    passed_over = [checkpoint.manifest["progress"]["cursor"], progress.cursor]
    with sync_errors(fabric):
        if folder.is_mine:
            details = dict(to_step=checkpoint.step, passed_over=passed_over, rate_factor=progress.rate_factor)
            folder.record_event("rollback", step, **details)
            earlier.clear_the_way()
    console.warn(f"{trouble}. Back at step {checkpoint.step}, it goes on after those samples.")
    return checkpoint
