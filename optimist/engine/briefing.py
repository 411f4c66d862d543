"""A plan in words."""

from itertools import groupby

from args import OptimArgs, micro_batches
from optimist.console import count, plural
from optimist.engine.plan import Plan

MANY_EPOCHS = 4


def describe_plan(plan: Plan, optim: OptimArgs, ranks: int, micro_batch_size: int, device: str) -> dict[str, str]:
    batch, schedule = plan.train.global_batch_size, plan.schedule
    lines = {
        "Batch": f"{plural(batch, 'sample')} of {plan.length:,} tokens = {batch * plan.length:,} tokens a step",
        "Layout": _describe_layout(batch, ranks, micro_batch_size, device),
        "Length": f"{plural(plan.total_steps, 'step')} = {count(plan.total_samples * plan.length)} tokens = "
        f"{plan.total_samples / plan.epoch_samples:.2f} passes over the data",
        "Rate": f"{schedule.peak:g} after {plural(plan.warmup_steps, 'step')} of warm-up, then {optim.schedule}",
    }
    if optim.schedule != "constant" or plan.decay_steps < plan.total_steps:
        lines["Rate"] += f" to {schedule.floor:g} at step {plan.decay_steps:,}"
    if ramp := plan.train.batch_ramp:
        lines["Batch"] += f", growing from {ramp[0]:,} by {ramp[1]:,} over the first {ramp[2]:,} samples"
    return lines


def plan_warnings(plan: Plan, optim: OptimArgs, ranks: int) -> list[str]:
    warnings = []
    if plan.warmup_steps > plan.total_steps:
        warnings.append(
            f"the warm-up of {plan.warmup_steps:,} steps is longer than the run's {plan.total_steps:,}, so the rate "
            "never reaches its peak. Lower train.lr_warmup_steps."
        )
    elif plan.decay_steps < plan.warmup_steps:
        warnings.append("the decay's horizon lies within the warm-up, so the rate drops to min_lr when that ends.")
    if plan.train.global_batch_size_after(0) < ranks:
        warnings.append(f"the batch ramp starts below one sample for each of {ranks} ranks, so some will idle.")
    if (epochs := plan.total_samples / plan.epoch_samples) > MANY_EPOCHS:
        warnings.append(f"the run repeats its data {epochs:,.1f} times. Expect it to overfit.")
    if optim.schedule == "constant" and optim.min_lr and plan.decay_steps >= plan.total_steps:
        warnings.append("optim.min_lr has no effect on a constant schedule.")
    return warnings


def _describe_layout(batch: int, ranks: int, micro_batch_size: int, device: str) -> str:
    shares = [
        [len(part) for part in micro_batches(range(batch), rank, ranks, micro_batch_size)] for rank in range(ranks)
    ]
    phrases = []
    for sizes, group in groupby(shares):
        takers = len(list(group))
        of = f"{max(sizes)}" if len(set(sizes)) == 1 else f"{max(sizes)} or {min(sizes)}"
        phrases.append(
            f"{plural(takers, device)} {'takes' if takers == 1 else 'each take'} {sum(sizes):,} "
            f"in {plural(len(sizes), 'micro-batch')} of {of}"
        )
    return "; ".join(phrases)
