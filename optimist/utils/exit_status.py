"""Turns a command's errors into a short message and an exit status."""

import io
import os
import sys
from collections.abc import Callable

from args import UsageError
from optimist.errors import ALSO_ON_RANK_0, RunError, StoppedError
from optimist.utils import console
from optimist.utils.signals import EXIT_STOPPED
from optimist.utils.urls import hide_credentials_in


def exit_status(command: Callable[[], int | None]) -> int:
    """Runs it. The status is 2 for bad input and 1 for a failure, or else the command's own."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a sample must not end a run on an ASCII terminal
    try:
        return command() or 0
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (UsageError, RunError, OSError, FloatingPointError) as error:
        if ALSO_ON_RANK_0 in getattr(error, "__notes__", ()):
            return 0  # if another rank exits non-zero, Fabric kills rank 0 before it can report the error
        print(f"error: {console.printable(hide_credentials_in(str(error)))}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except StoppedError:
        console.say("Stopped, and saved. The same command resumes the study.")
        return EXIT_STOPPED
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
