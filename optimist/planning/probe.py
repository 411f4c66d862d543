"""Finds the fastest micro-batch that fits on a GPU, by trying them."""

import gc
import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from args import ceil_div
from optimist.distributed.launch import is_out_of_memory
from optimist.distributed.strategy import Strategy
from optimist.interfaces import Batch
from optimist.planning.memory import USABLE_SHARE, MemoryModel

Measure = Callable[[int], tuple[float, float]]
"""The seconds and the peak bytes of a pass over a micro-batch of some size, the worst over all ranks."""


def probe_micro_batch(
    strategy: Strategy, memory: MemoryModel, shard_size: int, run_pass: Callable[[range], Any], is_timed: bool
) -> int:
    """`run_pass` computes this rank's gradients of the samples at some positions. Untimed, the largest size wins."""
    fabric, device = strategy.fabric, strategy.fabric.device

    def attempt(size: int) -> tuple[float, float]:
        torch.cuda.reset_peak_memory_stats(device)
        for _ in range(2):  # the first compiles, and leaves gradients as accumulation does
            started = time.perf_counter()
            with strategy.accumulating(is_last=False):  # with no reduction, one rank can fail alone
                run_pass(range(size * strategy.data_ranks))
            torch.cuda.synchronize(device)
        return time.perf_counter() - started if is_timed else 1.0, torch.cuda.max_memory_allocated(device)

    def measure(size: int) -> tuple[float, float]:
        strategy.micro_batch_size = size
        own = math.inf, math.inf
        try:
            own = attempt(size)
        except (RuntimeError, MemoryError) as error:
            is_awaited = strategy.shards or strategy.dims.context > 1  # by other ranks, in a collective
            if is_awaited or not is_out_of_memory(error):
                raise
        strategy.model.zero_grad()
        gc.collect()
        torch.cuda.empty_cache()
        return worst(*own)

    def worst(*values: float) -> Any:
        return fabric.all_reduce(torch.tensor(values, device=device), reduce_op="max").tolist()  # type: ignore[union-attr]

    # Other programs may hold a part of the GPU. What they hold varies, so a deterministic run does not go by it.
    ours = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    usable = USABLE_SHARE * (memory.device_bytes if memory.args.deterministic else ours)
    budget = -worst(memory.parts(shard_size, 1)["optimizer"] - usable)[0]
    per_sample = memory.total(shard_size, 2) - memory.total(shard_size, 1)
    size = fastest_that_fits(memory.args.train.batch_size(strategy.data_ranks), budget, per_sample, measure)
    # Having seen several sizes, compiled blocks would stay on graphs for any size, which a resumed run does not have.
    torch.compiler.reset()
    return size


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


def longest_examples(length: int, sides: int, positions: range) -> Batch:
    """The most that so many examples can need: each has the full length, and all its tokens are targets."""
    ids = np.zeros((1, len(positions) * sides * length), np.int64)
    return Batch(ids, ids, ids.size, list(np.arange(ids.size).reshape(-1, length)))
