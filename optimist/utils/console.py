"""Console messages and progress bars. All but one process of a run are muted."""

import errno
import os
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stdout
from typing import TextIO

from tqdm import tqdm

PLAIN_LINE_SECONDS = 5.0

_muted = False


@contextmanager
def muted(mute: bool = True) -> Iterator[None]:
    global _muted
    before = _muted
    _muted = _muted or mute
    try:
        yield
    finally:
        _muted = before


def stdout_to_stderr(enabled: bool = True) -> AbstractContextManager[object]:
    """Keeps messages out of stdout, for a command that prints its result there."""
    return redirect_stdout(sys.stderr) if enabled else nullcontext()


def say(message: str = "") -> None:
    if not _muted:
        _write(message, sys.stdout)


def warn(message: str) -> None:
    if not _muted:
        _write(f"warning: {message}", sys.stderr)


def _write(message: str, stream: TextIO) -> None:
    try:
        tqdm.write(message, file=stream)
        stream.flush()
    except OSError as error:
        if error.errno != errno.EIO:
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())  # its terminal has closed, and the run must save


def printable(text: str) -> str:
    """Replaces the control characters that a terminal would act on, in text from a corpus or a model."""
    return "".join(char if char.isprintable() or char in "\n\t" else "\ufffd" for char in text)


def quoted(text: str) -> str:
    return "\n".join(f"  | {line}" for line in printable(text).splitlines())


def count(number: float) -> str:
    for unit, size in (("T", 1e12), ("B", 1e9), ("M", 1e6)):
        if number >= size:
            return f"{number / size:.2f}{unit}"
    return f"{number:,.0f}"


def plural(number: int, noun: str) -> str:
    suffix = "es" if noun.endswith(("s", "ch")) else "s"
    return f"{number} {noun}" if number == 1 else f"{number:,} {noun}{suffix}"


class ProgressBar:
    """Draws a bar on a terminal, and otherwise prints a line every few seconds."""

    def __init__(self, title: str, total: int, done: int = 0, as_percentage: bool = False) -> None:
        self.title = title
        self.total = total
        self.as_percentage = as_percentage
        self.started = time.monotonic()
        self.done_at_start = done
        self.last_printed = self.started if as_percentage else -PLAIN_LINE_SECONDS
        amount = "{percentage:3.0f}%" if as_percentage else "{n}/{total}"
        self.bar = tqdm(
            desc=title,
            total=total,
            initial=done,
            bar_format="{desc} " + amount + " |{bar}| {remaining} left{postfix}",
            dynamic_ncols=True,
            smoothing=0.05,
            leave=not as_percentage,
            disable=_muted or not sys.stderr.isatty(),
        )

    def __enter__(self) -> "ProgressBar":
        return self

    def __exit__(self, *_: object) -> None:
        self.bar.close()

    def show(self, done: int, details: str = "", total: int | None = None) -> None:
        self.total = self.bar.total = total or self.total
        now = time.monotonic()
        if not self.bar.disable:
            self.bar.set_postfix_str(details, refresh=False)
            self.bar.update(done - self.bar.n)
        elif now - self.last_printed >= PLAIN_LINE_SECONDS or (done == self.total and not self.as_percentage):
            self.last_printed = now
            left = (now - self.started) * (self.total - done) / max(1, done - self.done_at_start)
            amount = f"{done / max(1, self.total):.0%}" if self.as_percentage else f"{done}/{self.total}"
            say(", ".join(filter(None, [f"{self.title} {amount}", details, f"{tqdm.format_interval(left)} left"])))
