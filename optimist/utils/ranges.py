"""Divides a step's samples among ranks and micro-batches."""

from args import ceil_div


def split_evenly(samples: range, parts: int) -> list[range]:
    """Splits a range into consecutive parts whose sizes differ by at most one. The larger parts come first."""
    size, larger = divmod(len(samples), parts)
    bounds = [part * size + min(part, larger) for part in range(parts + 1)]
    return [samples[bounds[part] : bounds[part + 1]] for part in range(parts)]


def micro_batches(samples: range, rank: int, ranks: int, micro_batch_size: int) -> list[range]:
    """Splits a rank's share of a step evenly into as few micro-batches as possible. An idle rank has none."""
    share = split_evenly(samples, ranks)[rank]
    return split_evenly(share, ceil_div(len(share), micro_batch_size)) if share else []
