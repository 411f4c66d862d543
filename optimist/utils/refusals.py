"""Refuses what would train the wrong thing, without locking a stored run out of its own data."""

from collections.abc import Iterator
from contextlib import contextmanager

from args import UsageError
from optimist.utils import console

_is_resuming = False


@contextmanager
def resuming(is_resuming: bool = True) -> Iterator[None]:
    """Wraps the loading of what a run has already trained with."""
    global _is_resuming
    before = _is_resuming
    _is_resuming = is_resuming
    try:
        yield
    finally:
        _is_resuming = before


def refuse_new_run(problem: str, fixes: dict[str, str] | None = None) -> None:
    """`fixes` maps what the user may have meant to the flags that say so. Each gets a line, ready to paste."""
    if _is_resuming:  # an earlier release let it start, and other data would be another run
        console.warn(console.printable(f"{problem} The run goes on as it began."))
        return
    lines = [f"  {meaning}: {flags}" for meaning, flags in (fixes or {}).items()]
    raise UsageError(console.printable("\n".join([problem, *lines])))
