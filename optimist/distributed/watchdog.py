"""Ends a process that has stalled, failed, or lost its launcher, so that it does not hold its machine."""

import faulthandler
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

import psutil

from optimist.distributed.activity import job_activity

TICK_SECONDS = 0.5
_LAUNCHER_VARIABLE = "OPTIMIST_LAUNCHER_PID"
_watches: list[threading.Event] = []


@contextmanager
def watch_for_stalls(
    seconds: float | None,
    progress: Callable[[], object],
    record: Callable[[], None] = lambda: None,
    problem: str = "no forward pass ended",
) -> Iterator[None]:
    """Exits with status 1 when `progress` has not changed for that long. A watch within this one suspends it."""
    if seconds is None:
        yield
        return
    done = threading.Event()

    def watch() -> None:
        last = None
        idle = 0.0
        while not done.wait(TICK_SECONDS):
            # Ticks are counted and the clock is not read, so that time asleep or suspended is no stall.
            now = progress()
            if now == last and _watches[-1:] == [done]:
                idle += TICK_SECONDS
            else:
                idle = 0.0
            last = now
            if idle >= seconds:
                # In a thread that is not waited for long, since it may be the disk that hangs.
                recorder = threading.Thread(target=record, daemon=True)
                recorder.start()
                recorder.join(5)
                with suppress(OSError, ValueError, AttributeError):
                    faulthandler.dump_traceback(sys.stderr)
                abort(
                    f"the run has stalled: {problem} in {seconds:g} s (train.stall_timeout). Above is "
                    "where this process was. Resume from the last checkpoint with --resume auto."
                )

    _watches.append(done)
    thread = threading.Thread(target=watch, daemon=True)
    with suppress(RuntimeError):  # if the process can start no more threads, a save matters more than its watch
        thread.start()
    try:
        yield
    finally:
        done.set()
        if thread.is_alive():
            thread.join()  # or it may free the run's tensors while Python exits, which aborts the process
        _watches.remove(done)


@contextmanager
def watch_work(seconds: float | None, what: str, record: Callable[[], None] = lambda: None) -> Iterator[None]:
    """For starting and saving, which may take any time, as long as some rank is at work."""
    with (
        job_activity(seconds) as activity,
        watch_for_stalls(seconds, activity, record, f"while it was {what}, no rank did any work"),
    ):
        yield


def abort(message: str) -> NoReturn:
    """Exits at once. The other ranks may be in a collective, and shutting down in order would wait for them."""
    with suppress(OSError, ValueError):  # the log may be on the disk that filled
        print(f"error: {message}", file=sys.stderr, flush=True)
    kill_other_ranks()
    os._exit(1)


def exit_with_launcher() -> None:
    """Fabric's first process watches the others that it starts, but they would outlive it."""
    if "LOCAL_RANK" not in os.environ:
        os.environ[_LAUNCHER_VARIABLE] = str(os.getpid())
        return
    launcher = int(os.environ.get(_LAUNCHER_VARIABLE, os.getpid()))
    if launcher != os.getpid() and os.name == "posix":

        def watch() -> None:
            while os.getppid() == launcher:
                time.sleep(TICK_SECONDS)
            os._exit(1)

        threading.Thread(target=watch, daemon=True).start()


def kill_other_ranks() -> None:
    """Those that this process started."""
    if os.environ.get(_LAUNCHER_VARIABLE) == str(os.getpid()):
        for rank in psutil.Process().children():
            with suppress(psutil.Error):
                rank.kill()
