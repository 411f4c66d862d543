"""A run's schedule and strategy in words, for the run summary and for `optimist plan`."""

import math
from collections.abc import Mapping
from itertools import groupby

from args import LENGTH_LIMITS, OptimArgs, RunArgs
from optim.catalog import find_optimizer
from optimist.config.defaults import Derived
from optimist.distributed.federated import describe_rounds
from optimist.distributed.topology import Topology
from optimist.interfaces import TrainState
from optimist.planning.memory import Sharding
from optimist.planning.schedule import TrainingSchedule
from optimist.utils.console import count, plural
from optimist.utils.ranges import micro_batches

MANY_EPOCHS = 4
JUMP = 0.02


def describe_schedule(
    schedule: TrainingSchedule, optim: OptimArgs, topology: Topology, micro_batch_size: int, with_epochs: bool = True
) -> dict[str, str]:
    batch = schedule.train.global_batch_size
    length = schedule.length
    lr = schedule.lr_schedule
    lines = {
        "Batch": f"{plural(batch, 'sample')} of {length:,} tokens = {batch * length:,} tokens per step",
        "Devices": _describe_accumulation(batch, 0 if schedule.tokens_at else length, topology, micro_batch_size),
        "Length": f"{plural(schedule.total_steps, 'step')} = {count(schedule.total_tokens)} tokens",
        "LR": f"{lr.peak:g} after {plural(schedule.warmup_steps, 'step')} of warmup, then {optim.schedule}",
    }
    if schedule.tokens_at:
        lines["Batch"] = f"{plural(batch, 'sample')} of up to {length:,} tokens per step"
        lines["Length"] = f"{plural(schedule.total_steps, 'step')} = {plural(schedule.total_samples, 'sample')}"
    if schedule.epoch_samples and with_epochs:
        lines["Length"] += f" = {schedule.total_samples / schedule.epoch_samples:.2f} epochs"
    if optim.schedule != "constant" or schedule.decay_steps < schedule.total_steps:
        lines["LR"] += f" to {lr.floor:g} at step {schedule.decay_steps:,}"
    cooldown = schedule.cooldown
    if cooldown:
        end = (
            f"{schedule.learning_rate(schedule.total_steps, schedule.total_samples):g} at step {schedule.total_steps:,}"
        )
        lines["LR"] = f"a {cooldown.shape} cooldown from {cooldown.initial:g} at step {cooldown.start:,} to {end}"
    ramp = schedule.train.batch_ramp
    if ramp:
        lines["Batch"] += f" from step {schedule.first_full_batch_step:,}, growing from {ramp[0]:,} by {ramp[1]:,}"
    return lines


def describe_optimizer(optim: OptimArgs) -> dict[str, str]:
    """The settings that are not derived. Another's class may have defaults of its own."""
    entry = find_optimizer(optim.name)
    parts = [optim.name]
    for name, default in zip(("beta1", "beta2"), entry.betas, strict=True):
        if getattr(optim, name) is not None or name in (entry.settings or ()):
            parts.append(f"{name} {default if getattr(optim, name) is None else getattr(optim, name):g}")
    action = "steps skipped above" if optim.skip_above_max_norm else "gradients clipped to"
    parts.append(f"{action} a norm of {optim.max_norm:g}" if optim.max_norm else "no clipping")
    return {"Optimizer": ", ".join(parts)}


def describe_strategy(args: RunArgs, topology: Topology, sharding: Sharding) -> dict[str, str]:
    strategy, shard_size, reason = sharding.strategy, sharding.shard_size, sharding.reason
    if strategy == "federated":
        return {"Strategy": describe_rounds(args, topology.ranks)}
    if topology.ranks == 1:
        return {} if strategy == "ddp" else {"Strategy": f"none: {strategy} has nothing to shard over on one device"}
    copies = plural(topology.dims.copies // shard_size, "replica")
    line = f"{strategy}: {copies}" + (f" in {shard_size:,} shards" if shard_size > 1 else "")
    if topology.tensor_parallel > 1:
        line += f", each layer split over {topology.tensor_parallel} devices"
    if topology.context_parallel > 1:
        line += f", each sample split over {topology.context_parallel} devices"
    if topology.pipeline_parallel > 1:
        line += f", in a pipeline of {topology.pipeline_parallel} devices ({args.pipeline_schedule})"
    return {"Strategy": line + (f" (auto: {reason})" if reason else "")}


def describe_derived(derived: Mapping[str, Derived], with_reasons: bool) -> dict[str, str]:
    """Values without a reason, such as the fields that make a model a Llama, are only in the run's config."""
    shown = {option: each for option, each in derived.items() if each.reason}
    if with_reasons:
        width = max((len(f"{option} {each.value}") for option, each in shown.items()), default=0)
        rows = [f"{f'{option} {each.value}':<{width}}  {each.reason}" for option, each in shown.items()]
        return {"Derived": f"\n{'':<10}".join(rows)} if rows else {}
    values = ", ".join(f"{option.rpartition('.')[2]} {each.value}" for option, each in shown.items())
    return {"Derived": values} if values else {}


def schedule_warnings(
    schedule: TrainingSchedule, optim: OptimArgs, ranks: int, epochs: dict[str, float] | None = None
) -> list[str]:
    """`epochs` has those of each corpus of a mixture."""
    warnings = [] if schedule.cooldown else _learning_rate_warnings(schedule, optim)
    if schedule.train.global_batch_size_after(0) < ranks:
        warnings.append(f"the batch ramp starts below one sample for each of {ranks} ranks, so some will idle.")
    if epochs is None:
        epochs = {"its data": schedule.total_samples / schedule.epoch_samples} if schedule.epoch_samples else {}
    for name, repeats in epochs.items():
        if repeats > MANY_EPOCHS:
            warnings.append(f"the run repeats {name} {repeats:,.1f} times. Expect it to overfit.")
    return warnings


def _learning_rate_warnings(schedule: TrainingSchedule, optim: OptimArgs) -> list[str]:
    warnings = []
    if schedule.warmup_steps > schedule.total_steps:
        warnings.append(
            f"the warmup of {schedule.warmup_steps:,} steps is longer than the run's {schedule.total_steps:,}, so the "
            "learning rate never reaches its peak. Lower train.lr_warmup_steps."
        )
    elif schedule.decay_steps < schedule.warmup_steps:
        warnings.append("the decay ends within the warmup, so the learning rate drops to min_lr after the warmup.")
    if schedule.decay_steps > schedule.total_steps and optim.schedule != "constant":
        warnings.append(f"the decay ends at step {schedule.decay_steps:,}, after the run, so min_lr is never reached.")
    if optim.schedule == "constant" and optim.min_lr and schedule.decay_steps >= schedule.total_steps:
        warnings.append("optim.min_lr has no effect on a constant schedule.")
    return warnings


def resuming_warnings(
    schedule: TrainingSchedule, state: TrainState, last_rate: float | None, changes: list[str]
) -> list[str]:
    """For a run whose checkpoint was saved after a step at the learning rate `last_rate`."""
    if schedule.cooldown:
        changes_length = any(
            change.startswith(tuple(f"train.{limit} " for limit in LENGTH_LIMITS)) for change in changes
        )
        problem = f"the cooldown ends the run at step {schedule.total_steps:,}, whatever its length limit says."
        is_overruled = changes_length and schedule.steps_by_limits != schedule.total_steps
        return [f"{problem} --optim.cooldown_steps 0 returns to the schedule."] if is_overruled else []
    if last_rate is None or state.step >= schedule.total_steps:
        return []
    # At the same step, so that a steep schedule is no jump.
    if math.isclose(schedule.learning_rate(state.step, state.samples) * state.lr_factor, last_rate, rel_tol=JUMP):
        return []
    following = schedule.learning_rate(state.step + 1, schedule.samples_after(state.step + 1)) * state.lr_factor
    return [
        f"the learning rate jumps from {last_rate:.3g} at step {state.step:,} to {following:.3g}, since a schedule "
        "counts from the run's first step. To decay from where it is, use --optim.cooldown_steps."
    ]


def _describe_accumulation(batch: int, length: int, topology: Topology, micro_batch_size: int) -> str:
    ranks = topology.data_ranks
    worker = "CPU process" if topology.accelerator == "cpu" else "GPU"
    worker = worker if topology.tensor_parallel == 1 else "tensor-parallel group"
    worker = worker if topology.context_parallel == 1 else "context-parallel group"
    worker = worker if topology.pipeline_parallel == 1 else "pipeline"
    shares = [
        [len(part) for part in micro_batches(range(batch), rank, ranks, micro_batch_size)] for rank in range(ranks)
    ]
    phrases = []
    for sizes, group in groupby(shares):
        workers = len(list(group))
        of = f"{max(sizes)}" if len(set(sizes)) == 1 else f"{max(sizes)} or {min(sizes)}"
        tokens = f" ({sum(sizes) * length:,} tokens)" if ranks > 1 and length else ""
        phrases.append(
            f"{plural(workers, worker)} {'takes' if workers == 1 else 'each take'} {sum(sizes):,}{tokens} "
            f"in {plural(len(sizes), 'micro-batch')} of {of}"
        )
    return "; ".join(phrases)
