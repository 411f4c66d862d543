"""`plan --layouts`: the ways to divide a run over a cluster that fit in memory, by their estimated time per step."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from args import UsageError, ceil_div
from optimist.config.access import with_options
from optimist.distributed import stages
from optimist.planning.memory import MemoryModel

SHOWN = 8
WITHIN_NODE_BYTES_PER_SECOND = 2e11  # NVLink's, on an A100
RECOMPUTATION = 4 / 3


class Cluster(NamedTuple):
    flops: float
    """What a device sustains while it computes."""
    network_gbps: float
    """Of each node's link to the others."""


def rank_layouts(
    memory: MemoryModel, step_flops: float, cluster: Cluster, can_split: Callable[[int, int], bool]
) -> list[dict[str, Any]]:
    """`can_split` says whether the model allows that tensor and pipeline parallelism."""
    fastest: dict[Any, dict[str, Any]] = {}
    for candidate in _candidates(memory, can_split):
        args = candidate.args
        shard_size = candidate.select_sharding().shard_size
        micro = candidate.largest_micro_batch(shard_size)
        if not candidate.fits(shard_size, micro):
            continue
        seconds = _seconds(candidate, shard_size, micro, step_flops, cluster)
        options = {name: getattr(args, name) for name in ("strategy", "tensor_parallel", "pipeline_parallel")}
        if args.pipeline_parallel > 1:
            options["pipeline_schedule"] = args.pipeline_schedule
        options |= {"train.micro_batch_size": micro}
        options |= {"train.activation_checkpointing": args.train.activation_checkpointing}
        layout = {
            "options": options,
            "step_seconds": sum(seconds.values()),
            "seconds_by_part": seconds,
            "memory_gb": candidate.total(shard_size, micro) / 1e9,
        }
        key = shard_size, args.tensor_parallel, args.pipeline_parallel
        fastest[key] = min(fastest.get(key, layout), layout, key=lambda each: each["step_seconds"])
    return sorted(fastest.values(), key=lambda layout: layout["step_seconds"])


def describe_layouts(layouts: list[dict[str, Any]], cluster: Cluster) -> dict[str, str]:
    if not layouts:
        return {"Layouts": "none is estimated to fit. Add devices, or shorten train.max_seq_length."}
    rows = [
        f"an estimate for {cluster.network_gbps:g} Gbit/s between nodes, from a model that no cluster has checked",
        "s/step  bubble  network     GB  options",
    ]
    for layout in layouts[:SHOWN]:
        total = layout["step_seconds"]
        parts = layout["seconds_by_part"]
        flags = " ".join(f"--{name} {str(value).lower()}" for name, value in layout["options"].items())
        shares = f"{parts['bubble'] / total:>6.0%}  {parts['network'] / total:>7.0%}"
        rows.append(f"{total:>6.3g}  {shares}  {layout['memory_gb']:>5.1f}  {flags}")
    return {"Layouts": f"\n{'':<10}".join(rows)}


def _candidates(memory: MemoryModel, can_split: Callable[[int, int], bool]) -> Iterator[MemoryModel]:
    topology = memory.topology
    strategies = ("ddp", "hsdp", "fsdp") if memory.args.can_shard() else ("ddp",)
    for tensor in _divisors(topology.devices):
        for pipeline in (each for each in _divisors(topology.ranks // tensor) if can_split(tensor, each)):
            schedules = stages.STAGES_PER_RANK if pipeline > 1 else ["1f1b"]
            for strategy, schedule, recomputes in itertools.product(strategies, schedules, (False, True)):
                options = {
                    "strategy": strategy,
                    "shard_size": None,
                    "tensor_parallel": tensor,
                    "pipeline_parallel": pipeline,
                    "pipeline_schedule": schedule,
                    "train.activation_checkpointing": recomputes,
                }
                try:
                    args = with_options(memory.args, options)
                    split = topology._replace(tensor_parallel=tensor, pipeline_parallel=pipeline).validate(args)
                    stages.check_stages(memory.model.blocks, pipeline, schedule)
                    candidate = dataclasses.replace(memory, args=args, topology=split)
                    candidate.select_sharding()
                except UsageError:
                    continue
                yield candidate


def _seconds(memory: MemoryModel, shard_size: int, micro: int, step_flops: float, cluster: Cluster) -> dict[str, float]:
    """On the slowest rank. Only what FSDP moves during each micro-batch overlaps with computing."""
    args, model, topology = memory.args, memory.model, memory.topology
    tensor = topology.tensor_parallel
    pipeline = topology.pipeline_parallel
    slices = topology.context_parallel
    schedule = args.pipeline_schedule
    samples = args.train.batch_size(topology.data_ranks)
    loads = memory.loads(micro)
    count = ceil_div(samples, micro)
    passes = args.optim.passes_per_step()
    if pipeline > 1:
        samples += (stages.scheduled_micro_batches(count, pipeline, schedule) - count) * micro
        count = stages.scheduled_micro_batches(count, pipeline, schedule)

    head = model.vocab_size * model.width
    work = [load.blocks * model.largest_block + (head if load.has_head else 0) for load in loads]
    compute = (
        step_flops * samples / args.train.global_batch_size * max(work) / sum(work) / (tensor * slices * cluster.flops)
    )
    compute *= RECOMPUTATION if args.train.activation_checkpointing else 1

    def ring(size: float, ranks: int, stride: int) -> float:
        """To gather or scatter `size` bytes among `ranks` that are `stride` apart. A node's groups share its link."""
        is_local = ranks * stride <= topology.devices
        speed = WITHIN_NODE_BYTES_PER_SECOND if is_local else cluster.network_gbps * 1e9 / 8
        return size * (ranks - 1) / ranks * (1 if is_local else min(stride, topology.devices)) / speed

    compute_bytes = 4 if memory.precision == "32-true" else 2
    stream = samples * memory.length * model.width * compute_bytes
    reductions = max(load.blocks for load in loads) * (6 if args.train.activation_checkpointing else 4)
    exposed = 2 * ring(reductions * stream / slices, tensor, 1)
    exposed += 2 * ring(reductions * stream / slices / tensor, slices, tensor)  # queries, keys, values and outputs
    if pipeline > 1:  # a ring of two moves half
        exposed += ring(4 * stages.STAGES_PER_RANK[schedule] * stream, 2, topology.dims.ranks_per_stage)

    weights = max(load.parameters for load in loads) / tensor
    gradients = 4 * weights * model.trainable / model.parameters
    gather = ring(compute_bytes * weights, shard_size, tensor)
    replicas = topology.dims.copies // shard_size
    reduce = ring(gradients, shard_size, tensor) + 2 * ring(gradients / shard_size, replicas, shard_size * tensor)
    if pipeline > 1 or shard_size * tensor == 1:
        network = passes * (exposed + gather + reduce)
    else:
        network = passes * exposed + max(0.0, passes * count * (2 * gather + reduce) - compute)
    return {"compute": compute, "bubble": compute * stages.bubble(pipeline, count, schedule), "network": network}


def _divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]
