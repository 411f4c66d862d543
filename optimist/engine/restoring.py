"""Gives the parts of a step the state that a checkpoint holds."""

from args import RunArgs, UsageError
from optimist.callbacks.early_stopping import Best
from optimist.checkpoint.format import Checkpoint
from optimist.checkpoint.run_dir import BEST, RunDirectory
from optimist.checkpoint.state import own_state_file, read_states
from optimist.engine.resuming import check_same, resets_data_position
from optimist.engine.step import Stepper
from optimist.engine.task import Task
from optimist.planning.schedule import TrainState


def restore_states(stepper: Stepper, checkpoint: Checkpoint) -> None:
    parallel = stepper.passes.parallel
    states = read_states(checkpoint, parallel.shards)
    if stepper.optimizer.is_tied_to_its_layout:
        states["optimizer"] = checkpoint.tensors(own_state_file(parallel.fabric.global_rank))
    for name, part in stepper.stateful_parts().items():
        if name in states:
            part.load_state_dict(states[name])


def starting_progress(args: RunArgs, folder: RunDirectory, task: Task, validated: set[str]) -> TrainState:
    progress = TrainState.of(folder.checkpoint.manifest["progress"]) if folder.checkpoint else TrainState()
    if resets_data_position(folder, args, task.identity["corpus"]):
        progress.cursor = 0
    metric = args.eval.best_metric()
    if metric and metric not in validated:
        found = f"only {', '.join(sorted(validated))}" if validated else "nothing: see data.split and data.val_path"
        raise UsageError(f"the best checkpoint is to go by {metric}, but this run validates {found}.")
    has_lost_best = folder.is_branch or folder.path / BEST in folder.superseded
    if has_lost_best or progress.best is None or progress.best.metric != metric:
        progress.best = Best(metric) if metric else None
    return progress


def resume(stepper: Stepper, folder: RunDirectory) -> None:
    if folder.checkpoint is None:
        return
    if not folder.is_branch:
        check_same(folder, {"seed": stepper.args.seed})
    if not stepper.args.fresh_optimizer:
        check_same(folder, {"optimizer": stepper.optimizer.label})
        restore_states(stepper, folder.checkpoint)
    elif stepper.rounds and not stepper.ends_a_round():
        raise UsageError("fresh_optimizer needs a checkpoint from the end of a round.")
    if stepper.rounds and stepper.rounds.targets and stepper.progress.step >= stepper.plan.total_steps:
        raise UsageError("the run would end in the middle of a round, unaveraged. Give it one more step.")
    if stepper.guard and folder.is_branch:  # the new folder has nothing to roll back to yet
        stepper.guard.restart(None)
