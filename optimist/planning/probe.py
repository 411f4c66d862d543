"""Finds the fastest micro-batch that fits on a GPU, by trying them."""

import time
from collections.abc import Callable
from typing import Any

import torch

from args import ceil_div
from optimist.distributed.strategy import Strategy
from optimist.planning.memory import USABLE_SHARE, MemoryModel

Measure = Callable[[int], tuple[float, float]]
"""The seconds and the peak bytes of a pass over a micro-batch of some size, the worst over all ranks."""


def probe_micro_batch(
    strategy: Strategy, memory: MemoryModel, shard_size: int, run_pass: Callable[[range], Any]
) -> int:
    """`run_pass` computes the gradients of the samples at some positions."""
    fabric = strategy.fabric

    def measure(size: int) -> tuple[float, float]:
        strategy.micro_batch_size = size
        torch.cuda.reset_peak_memory_stats(fabric.device)
        for _ in range(2):  # the first compiles, and leaves gradients as accumulation does
            started = time.perf_counter()
            run_pass(range(size * strategy.data_ranks))
            seconds = time.perf_counter() - started
        for param in strategy.trained_parameters:
            param.grad = None
        worst = torch.tensor([seconds, torch.cuda.max_memory_allocated(fabric.device)], device=fabric.device)
        seconds, peak = fabric.all_reduce(worst, reduce_op="max").tolist()  # type: ignore[union-attr]
        return seconds, peak

    unallocated = memory.parts(shard_size, 1)["optimizer"]
    budget = fabric.broadcast(USABLE_SHARE * memory.device_bytes - unallocated)
    per_sample = memory.total(shard_size, 2) - memory.total(shard_size, 1)
    return fastest_that_fits(memory.args.train.batch_size(strategy.data_ranks), budget, per_sample, measure)


def fastest_that_fits(share: int, budget: float, bytes_per_sample: float, measure: Measure) -> int:
    """Tries doubling sizes up to a rank's `share` of the batch.

    It tries none that the last two say would exceed `budget`: a rank that ran out of memory in the middle of a
    collective could not tell the others. Until there are two, it goes by `bytes_per_sample`, with a margin.
    """
    sizes = sorted({ceil_div(share, ceil_div(share, 2**power)) for power in range(share.bit_length() + 1)})
    tried: list[tuple[int, float, float]] = []
    for size in sizes:
        if tried:
            (low, _, low_peak), (high, _, high_peak) = [(0, 0.0, 0.0), *tried][-2:]
            per_sample = (high_peak - low_peak) / (high - low) if low else 1.5 * bytes_per_sample
            if high_peak + (size - high) * per_sample > budget:
                break
        tried.append((size, *measure(size)))
    fitting = [trial for trial in tried if trial[2] <= budget] or tried[:1]
    return min(fitting, key=lambda trial: ceil_div(share, trial[0]) * trial[1])[0]
