"""The arithmetic of a pipeline: which blocks each stage gets, and how many micro-batches a schedule takes."""

import itertools

from args import UsageError, ceil_div
from optimist.causal_lm import Footprint
from optimist.utils.ranges import split_evenly

STAGES_PER_RANK = {"1f1b": 1, "interleaved": 2}


def check_stages(blocks: int, ranks: int, schedule: str) -> None:
    stages = ranks * STAGES_PER_RANK[schedule]
    if stages > blocks and ranks > 1:
        raise UsageError(
            f"pipeline_parallel {ranks} with the {schedule} schedule has {stages} stages, but the model has only "
            f"{blocks} layers.",
            "pipeline_parallel",
        )


def divide_blocks(model: Footprint, ranks: int, schedule: str) -> list[range]:
    """Each stage's blocks. Stage i runs on the pipeline's rank i % `ranks`.

    The last stage has fewer, since it also computes the head. Of the others, the later ones get any that are left over,
    since the earlier ones hold more activations.
    """
    check_stages(model.blocks, ranks, schedule)
    stages = ranks * STAGES_PER_RANK[schedule]
    head = model.vocab_size * model.width / model.largest_block
    in_last = min(model.blocks - stages + 1, max(1, round((model.blocks + head) / stages - head)))
    sizes = [len(part) for part in reversed(split_evenly(range(model.blocks - in_last), stages - 1))]
    bounds = itertools.accumulate([*sizes, in_last], initial=0)
    return [range(start, stop) for start, stop in itertools.pairwise(bounds)]


def scheduled_micro_batches(count: int, ranks: int, schedule: str) -> int:
    """The fewest from `count` that the schedule can run."""
    return max(count, ranks) if schedule == "1f1b" else ceil_div(count, ranks) * ranks


def passes_in_flight(rank: int, ranks: int, micro_batches: int, schedule: str) -> int:
    """The most forward passes through a stage that this rank holds activations for."""
    if schedule == "1f1b":
        return min(micro_batches, ranks - rank)
    stages = STAGES_PER_RANK[schedule]
    return min(stages * micro_batches, (stages - 1) * ranks + 2 * (ranks - 1 - rank) + 1)


def bubble(ranks: int, micro_batches: int, schedule: str) -> float:
    """The time that a rank idles while the pipeline fills and drains, relative to the time that it computes."""
    return (ranks - 1) / (STAGES_PER_RANK[schedule] * micro_batches)
