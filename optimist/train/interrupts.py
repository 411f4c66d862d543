"""Turns signals and `max_time` into a request to stop after the step."""

import signal
import time

from lightning.fabric import Fabric

from optimist.distributed.collectives import sum_over_ranks


class StopRequest:
    def __init__(self, fabric: Fabric, max_time: float | None, started: float | None) -> None:
        self.fabric = fabric
        self.deadline = None if max_time is None else (started or time.monotonic()) + max_time
        self.signalled = False

    def reason(self) -> str | None:
        """Why any rank wants to stop. All ranks must ask."""
        out_of_time = self.deadline is not None and time.monotonic() >= self.deadline
        signalled, timed_out = sum_over_ranks(self.fabric, self.signalled, out_of_time)
        return "a signal" if signalled else "train.max_time" if timed_out else None

    def on_signal(self, number: int, frame: object) -> None:
        if self.signalled and number == signal.SIGINT:
            raise KeyboardInterrupt  # the second Ctrl-C does not wait
        self.signalled = True
