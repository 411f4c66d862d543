"""Requests to stop, save or roll back, from signals, `max_time` and callbacks. All ranks agree on them."""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from lightning.fabric import Fabric
from torch import Tensor

from args import UsageError
from optimist.distributed.collectives import all_gather, sum_over_ranks
from optimist.errors import RunError


class Stop(NamedTuple):
    reason: str
    finished: bool = False


class Save(NamedTuple):
    name: str | None


class Rollback(NamedTuple):
    step: int
    reason: str
    lr_factor: float


Request = Stop | Save | Rollback | Exception


class Agreed(NamedTuple):
    stop: Stop | None = None
    saves: tuple[str | None, ...] = ()
    rollback: Rollback | None = None


class Requests:
    def __init__(self, fabric: Fabric, deadline: float | None) -> None:
        """`deadline` is by `time.monotonic`."""
        self.fabric = fabric
        self.deadline = deadline
        self.pending: list[Request] = []
        self.signaled = False

    @property
    def has_rollback(self) -> bool:
        return any(isinstance(request, Rollback) for request in self.pending)

    def on_signal(self, number: int, frame: object) -> None:
        if self.signaled and number == signal.SIGINT:
            raise KeyboardInterrupt  # the second Ctrl-C does not wait
        self.signaled = True

    def check_interrupts(self) -> None:
        """Called only after a step, so that every launch makes progress."""
        if self.signaled:
            self.pending.append(Stop("a signal"))
        elif self.deadline is not None and time.monotonic() >= self.deadline:
            self.pending.append(Stop("train.max_time"))

    @contextmanager
    def deferring_errors(self) -> Iterator[None]:
        """Like `sync_errors`, but all ranks raise the error in the next `agree`, so that none has to wait now."""
        try:
            yield
        except (UsageError, RunError, OSError) as error:
            self.pending.append(RunError(str(error)) if isinstance(error, OSError) else error)

    def agree(self, *flags: float | Tensor) -> tuple[Agreed, list[float]]:
        """The requests of all ranks, and the sums of their other `flags`. All ranks must call it."""
        own, self.pending = self.pending, []
        count, *sums = sum_over_ranks(self.fabric, len(own), *flags)
        return self._merge(own) if count else Agreed(), sums

    def _merge(self, own: list[Request]) -> Agreed:
        requests = [request for each in all_gather(self.fabric, own) for request in each]
        for request in requests:
            if isinstance(request, Exception):
                raise request
        stops = [request for request in requests if isinstance(request, Stop)]
        rollback = min((request for request in requests if isinstance(request, Rollback)), default=None)
        if rollback:
            self.pending += stops  # until the next step, whose checkpoint will hold the rollback
            return Agreed(rollback=rollback)
        saves = dict.fromkeys(request.name for request in requests if isinstance(request, Save))
        return Agreed(max(stops, key=lambda stop: stop.finished, default=None), tuple(saves))
