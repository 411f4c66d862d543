"""What the ranks of a run do together: wait, fail as one, and share values."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from lightning.fabric import Fabric
from torch import Tensor

from args import RunArgs, UsageError
from optimist.causal_lm import to_device
from optimist.errors import RunError


def collective_timeout(args: RunArgs) -> timedelta:
    """How long a rank waits for the others: never less than torch's half an hour, or than the watchdog does."""
    return timedelta(seconds=min(max(1800, args.train.stall_timeout or math.inf), 1e6))


@contextmanager
def sync_errors(fabric: Fabric, group: Any = None) -> Iterator[None]:
    """Wraps work that can fail on a single rank: waits for all ranks, and raises the first error on each."""
    failure: Exception | None = None
    try:
        yield
    except (UsageError, RunError) as error:
        failure = error
    except OSError as error:
        failure = RunError(str(error))
    if fabric.world_size > 1 and group is None and not sum_over_ranks(fabric, failure is not None)[0]:
        return  # one small sum is cheap enough for every step
    first = next(filter(None, all_gather(fabric, failure, group)), None)
    if first:
        raise first


def all_gather(fabric: Fabric, own: Any, group: Any = None) -> list[Any]:
    everyone = [own] * fabric.world_size
    if fabric.world_size > 1:
        torch.distributed.all_gather_object(everyone, own, group)
    return everyone


def sum_over_ranks(fabric: Fabric, *values: float | Tensor) -> list[float]:
    """In one all-reduce, for which the host waits once."""
    if fabric.world_size == 1:
        return read_all(values)
    known = np.array([0 if torch.is_tensor(value) else value for value in values], np.float64)
    sent = zip(values, to_device(known, fabric.device).split(1), strict=True)
    totals = torch.cat([value.to(copy).view(-1) if torch.is_tensor(value) else copy for value, copy in sent])
    torch.distributed.all_reduce(totals)
    return totals.tolist()


def read_all(values: Sequence[float | Tensor]) -> list[float]:
    """A vector gives all its elements. The host waits once for those that are on a GPU."""
    on_gpu = [value.double().view(-1) for value in values if torch.is_tensor(value) and value.is_cuda]
    read = iter(torch.cat(on_gpu).tolist() if on_gpu else ())
    numbers: list[float] = []
    for value in values:
        if torch.is_tensor(value) and value.is_cuda:
            numbers += itertools.islice(read, value.numel())
        else:
            numbers += map(float, value.tolist()) if torch.is_tensor(value) and value.ndim else [float(value)]
    return numbers
