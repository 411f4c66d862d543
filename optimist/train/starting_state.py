"""The state and the schedule with which a launch starts: a new run's, or a checkpoint's with what the run changes."""

import dataclasses
from collections.abc import Callable
from typing import Any

from args import LENGTH_LIMITS, RunArgs, UsageError, ceil_div
from optimist.checkpoint.format import Checkpoint
from optimist.checkpoint.records import state_from_dict
from optimist.checkpoint.resume import check_identity, saved_arguments
from optimist.checkpoint.run_dir import RunDirectory
from optimist.interfaces import Best, Cooldown, TrainState
from optimist.planning.schedule import TrainingSchedule
from optimist.storage.layout import BEST
from optimist.train.resumed_data import ResumedData

# For a branch that changes the sample length after the learning rate has decayed.
EXTENSION_RATE = 0.1  # of the peak
EXTENSION_STEPS_PER_STEP = 20  # the checkpoint's steps for each of the branch's


def starting_state(
    run_dir: RunDirectory,
    args: RunArgs,
    identity: dict[str, Any],
    resumed: ResumedData,
    best_metric: str | None,
    resets_best: bool,
) -> TrainState:
    """A new state, or the checkpoint's if the run is the same one."""
    state = TrainState()
    checkpoint = run_dir.checkpoint
    if checkpoint:
        state = state_from_dict(checkpoint.manifest["progress"])
        resets_position = _resets_data_position(checkpoint, args, resumed.is_same_corpus)
        if resets_position:
            state.data_position = 0
        may_differ = {
            "corpus": resets_position or resumed.is_same_corpus or resumed.has_new_mixture,
            "train.max_seq_length": resumed.earlier_length,
        }
        check_identity(run_dir, {name: part for name, part in identity.items() if not may_differ.get(name)})
    state.cooldown = _select_cooldown(run_dir, args, state, has_new_length=bool(resumed.earlier_length))
    has_lost_best = resets_best or run_dir.is_branch or run_dir.path / BEST in run_dir.superseded
    if has_lost_best or state.best is None or state.best.metric != best_metric:
        state.best = Best(best_metric) if best_metric else None
    return state


def cooldown_at_new_length(
    checkpoint: Checkpoint, args: RunArgs, state: TrainState, schedule_of: Callable[[TrainState], TrainingSchedule]
) -> Cooldown | None:
    """A run that is under way keeps its schedule. One that has decayed gets a short new decay, not its peak again."""
    if args.optim.cooldown_steps is not None:
        return state.cooldown
    rate = (checkpoint.manifest["metrics"].get("lr") or 0.0) / state.lr_factor
    least = EXTENSION_RATE * args.optim.rates(args.train.global_batch_size)[0]
    saved = saved_arguments(checkpoint)["train"]
    by_limits = schedule_of(dataclasses.replace(state, cooldown=None))
    has_new_limit = any(saved[limit] != getattr(args.train, limit) for limit in LENGTH_LIMITS)
    has_decayed = rate <= least * 1.001 and (state.cooldown or state.step > by_limits.warmup_steps)
    if has_new_limit and has_decayed and by_limits.total_steps > state.step:
        return Cooldown(state.step, by_limits.total_steps - state.step, least)
    if schedule_of(state).total_steps > state.step:
        return state.cooldown
    return Cooldown(state.step, max(2, ceil_div(state.step, EXTENSION_STEPS_PER_STEP)), max(rate, least))


def _select_cooldown(run_dir: RunDirectory, args: RunArgs, state: TrainState, has_new_length: bool) -> Cooldown | None:
    """A run goes on with its cooldown, also when a requeued job repeats the option."""
    steps = args.optim.cooldown_steps
    shape = args.optim.cooldown_shape or "linear"
    current = state.cooldown
    if not steps:
        return current if steps is None else None
    learning_rate = run_dir.checkpoint.manifest["metrics"].get("lr") if run_dir.checkpoint else None
    if learning_rate is None:
        raise UsageError("optim.cooldown_steps needs a checkpoint after the first step: name it with --resume.")
    if current and not run_dir.is_branch and (current.steps, current.shape) == (steps, shape):
        return current
    peak, minimum = args.optim.rates(args.train.global_batch_size)
    if has_new_length:
        return Cooldown(state.step, steps, max(learning_rate / state.lr_factor, EXTENSION_RATE * peak), shape)
    if learning_rate / state.lr_factor <= minimum:
        raise UsageError(
            f"optim.cooldown_steps has nothing to decay: the checkpoint's learning rate is {learning_rate:g}, and "
            f"optim.min_lr is {minimum:g}. Branch from an earlier checkpoint, or lower optim.min_lr."
        )
    return Cooldown(state.step, steps, learning_rate / state.lr_factor, shape)


def _resets_data_position(checkpoint: Checkpoint, args: RunArgs, is_same_corpus: bool) -> bool:
    """A requeued job repeats its flags, and must not reset again. Naming a checkpoint or new data always does."""
    if not args.reset_data_position:
        return False
    is_repeat = args.resume in (True, "auto") and saved_arguments(checkpoint)["reset_data_position"]
    return not (is_repeat and is_same_corpus)
