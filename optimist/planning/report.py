"""A plan in words."""

from itertools import groupby

from args import OptimArgs, RunArgs, micro_batches
from optimist.console import count, plural
from optimist.distributed.topology import Topology
from optimist.planning.schedule import TrainingSchedule

MANY_EPOCHS = 4


def describe_plan(plan: TrainingSchedule, optim: OptimArgs, layout: Topology, micro_batch_size: int) -> dict[str, str]:
    batch, schedule = plan.train.global_batch_size, plan.schedule
    lines = {
        "Batch": f"{plural(batch, 'sample')} of {plan.length:,} tokens = {batch * plan.length:,} tokens a step",
        "Topology": _describe_shares(batch, 0 if plan.tokens_at else plan.length, layout, micro_batch_size),
        "Length": f"{plural(plan.total_steps, 'step')} = {count(plan.total_samples * plan.length)} tokens",
        "Rate": f"{schedule.peak:g} after {plural(plan.warmup_steps, 'step')} of warm-up, then {optim.schedule}",
    }
    if plan.tokens_at:
        lines["Batch"] = f"{plural(batch, 'sample')} of up to {plan.length:,} tokens a step"
        lines["Length"] = f"{plural(plan.total_steps, 'step')} = {plural(plan.total_samples, 'sample')}"
    if plan.epoch_samples:
        lines["Length"] += f" = {plan.total_samples / plan.epoch_samples:.2f} passes over the data"
    if optim.schedule != "constant" or plan.decay_steps < plan.total_steps:
        lines["Rate"] += f" to {schedule.floor:g} at step {plan.decay_steps:,}"
    if ramp := plan.train.batch_ramp:
        lines["Batch"] += f" from step {plan.first_full_batch_step:,}, growing from {ramp[0]:,} by {ramp[1]:,}"
    return lines


def describe_strategy(args: RunArgs, layout: Topology, strategy: str, shard_size: int, reason: str) -> dict[str, str]:
    if strategy == "federated":
        weighting = {"tokens": "by tokens", "equal": "equally"}[args.federated.weighting]
        line = f"federated: {plural(layout.ranks, 'participant')}, averaged {weighting} after every "
        line += plural(args.train.round_steps or 1, "step")
        return {"Strategy": line + (f", through {outer}" if (outer := args.federated.outer_optimizer) else "")}
    if layout.ranks == 1:
        return {} if strategy == "ddp" else {"Strategy": f"none: {strategy} has nothing to shard over on one device"}
    copies = plural(layout.data_ranks // shard_size, "replica")
    line = f"{strategy}: {copies}" + (f" in {shard_size:,} shards" if shard_size > 1 else "")
    if layout.tensor_parallel > 1:
        line += f", each layer split over {layout.tensor_parallel} devices"
    return {"Strategy": line + (f" (auto: {reason})" if reason else "")}


def plan_warnings(
    plan: TrainingSchedule, optim: OptimArgs, ranks: int, epochs: dict[str, float] | None = None
) -> list[str]:
    """`epochs` is the passes over each corpus of a mixture."""
    warnings = []
    if plan.warmup_steps > plan.total_steps:
        warnings.append(
            f"the warm-up of {plan.warmup_steps:,} steps is longer than the run's {plan.total_steps:,}, so the rate "
            "never reaches its peak. Lower train.lr_warmup_steps."
        )
    elif plan.decay_steps < plan.warmup_steps:
        warnings.append("the decay's horizon lies within the warm-up, so the rate drops to min_lr when that ends.")
    if plan.decay_steps > plan.total_steps and optim.schedule != "constant":
        warnings.append(f"the decay ends at step {plan.decay_steps:,}, after the run, so the rate stays above min_lr.")
    if plan.train.global_batch_size_after(0) < ranks:
        warnings.append(f"the batch ramp starts below one sample for each of {ranks} ranks, so some will idle.")
    if epochs is None:
        epochs = {"its data": plan.total_samples / plan.epoch_samples} if plan.epoch_samples else {}
    for name, passes in epochs.items():
        if passes > MANY_EPOCHS:
            warnings.append(f"the run repeats {name} {passes:,.1f} times. Expect it to overfit.")
    if optim.schedule == "constant" and optim.min_lr and plan.decay_steps >= plan.total_steps:
        warnings.append("optim.min_lr has no effect on a constant schedule.")
    return warnings


def _describe_shares(batch: int, length: int, layout: Topology, micro_batch_size: int) -> str:
    ranks, taker = layout.data_ranks, "GPU" if layout.accelerator == "cuda" else "CPU process"
    taker = taker if layout.tensor_parallel == 1 else "tensor-parallel group"
    shares = [
        [len(part) for part in micro_batches(range(batch), rank, ranks, micro_batch_size)] for rank in range(ranks)
    ]
    phrases = []
    for sizes, group in groupby(shares):
        takers = len(list(group))
        of = f"{max(sizes)}" if len(set(sizes)) == 1 else f"{max(sizes)} or {min(sizes)}"
        tokens = f" ({sum(sizes) * length:,} tokens)" if ranks > 1 and length else ""
        phrases.append(
            f"{plural(takers, taker)} {'takes' if takers == 1 else 'each take'} {sum(sizes):,}{tokens} "
            f"in {plural(len(sizes), 'micro-batch')} of {of}"
        )
    return "; ".join(phrases)
