"""The errors of a run. Bad input raises `args.UsageError`."""

from args import UsageError

ALSO_ON_RANK_0 = "Rank 0 raises this error too."
"""A note on the other ranks' copies of an error, so that a command reports it once."""


class RankError(UsageError):
    """Bad input that one rank may find alone, in the middle of a step. The others cannot be told, so it ends them."""


class RunError(RuntimeError):
    """A run cannot continue. The message gives the cause."""


class DivergedError(RunError):
    """The loss, the weights or a hint is no longer finite."""


class ObjectiveError(RunError):
    """An objective cannot go on, and says so on all ranks before it changes anything. The last step is saved."""


class StoppedError(Exception):
    """A signal stopped a study. What it had done is saved, and the same call resumes it."""


def one_line(error: Exception, limit: int = 300) -> str:
    """Another library's error, with its type, to quote in a message of ours."""
    reason = " ".join(str(error).split())[:limit]
    return f"{type(error).__name__}: {reason}"
