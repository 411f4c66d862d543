"""The signals that stop a run or a study."""

import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

EXIT_STOPPED = 75  # EX_TEMPFAIL: try again later
SCHEDULER_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]
if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
    SCHEDULER_SIGNALS.append(signal.SIGHUP)
STOP_SIGNALS = [*SCHEDULER_SIGNALS, signal.SIGINT]


@contextmanager
def handle_signals(numbers: Iterable[int], handler: Callable[..., Any]) -> Iterator[None]:
    is_main_thread = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handler) for number in numbers if is_main_thread}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)


def exit_for_requeueing(*_: object) -> None:
    """Outside the training loop there is nothing to save, and every write is atomic."""
    with suppress(OSError):
        os.write(2, b"Stopped by a signal, with nothing to save. Start again with --resume auto.\n")
    os._exit(EXIT_STOPPED)
