"""Tells work from a hang, where there are no steps to count."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil
import torch
import torch.distributed as dist

BUSY_CPU_SECONDS, BUSY_BYTES = 0.03, 1 << 16  # between two looks, which are half a second apart
LONGEST_SHARING_SECONDS = 10.0


class Activity:
    """Counts the times that this process or its children were seen to compute, read or write."""

    def __init__(self) -> None:
        self.count = 0
        self.thread = threading.get_ident()
        self.last: tuple[Any, float, int] = (None, 0.0, 0)

    def look(self) -> int:
        frame, cpu, io = self.last
        self.last = (sys._current_frames().get(self.thread), *_usage())
        spins = torch.cuda.is_initialized() and dist.is_initialized()  # as a rank does while it waits in NCCL
        is_busy = abs(self.last[1] - cpu) > BUSY_CPU_SECONDS and not spins
        if is_busy or self.last[0] is not frame or abs(self.last[2] - io) > BUSY_BYTES:
            self.count += 1
        return self.count


@contextmanager
def job_activity(timeout: float | None) -> Iterator[Callable[[], object]]:
    """Yields a function whose result changes while any rank is active, since the others may be waiting for that one."""
    own = Activity()
    shared = [0]
    done = threading.Event()

    def share(interval: float, store: Any) -> None:
        """In a thread that nothing waits for, since the store's machine may be the one that hangs."""
        reported = 0
        client = None
        with suppress(RuntimeError):
            while not done.wait(interval):
                client = client or store.clone()
                count = own.count
                shared[0] = client.add("optimist-activity", count - reported)
                reported = count

    if timeout and dist.is_initialized() and dist.get_world_size() > 1:
        arguments = min(LONGEST_SHARING_SECONDS, timeout / 4), dist.distributed_c10d._get_default_store()
        with suppress(RuntimeError):  # the work goes on, even if the process can start no more threads
            threading.Thread(target=share, args=arguments, daemon=True).start()
    try:
        yield lambda: (own.look(), shared[0])
    finally:
        done.set()


def _usage() -> tuple[float, int]:
    """CPU seconds, and bytes read and written. The looking itself is left out of the first."""
    cpu, io = 0.0, 0
    own = psutil.Process()
    for process in (own, *own.children(recursive=True)):
        with suppress(psutil.Error):
            cpu += sum(process.cpu_times()[:2])
            if hasattr(process, "io_counters"):  # macOS has none
                counters = process.io_counters()
                io += counters.read_bytes + getattr(counters, "write_chars", counters.write_bytes)
    return cpu - time.thread_time(), io
