"""`optimist COMMAND`. A command imports torch only once its arguments have been read."""

import io
import os
import sys
from collections.abc import Callable

from args import UsageError
from optimist import __version__, console
from optimist.cli import model_commands
from optimist.cli import train_commands as commands
from optimist.errors import RunError
from optimist.text import did_you_mean

COMMANDS: dict[str, Callable[[list[str]], int]] = {
    "pretrain": commands.pretrain,
    "finetune": commands.finetune,
    "plan": commands.plan,
    "prepare": commands.prepare,
    "compare": commands.compare,
    "evaluate": model_commands.evaluate,
    "generate": model_commands.generate,
    "export": model_commands.export,
    "presets": commands.list_presets,
}


def main(words: list[str] | None = None) -> int:
    """Returns the exit status: 2 for bad input, 1 for a failure, and 75 for a run that was stopped and saved."""
    name, *rest = (sys.argv[1:] if words is None else words) or ["--help"]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a sample must not end a run on an ASCII terminal
    try:
        if name in ("--help", "-h", "--version"):
            print(f"optimist {__version__}" if name == "--version" else _usage())
            return 0
        if name not in COMMANDS:
            nearest = did_you_mean(name, COMMANDS)
            raise UsageError(f"{name!r} is not a command.{nearest} The commands are: {', '.join(COMMANDS)}.")
        return COMMANDS[name](rest)
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (UsageError, RunError, OSError, FloatingPointError) as error:
        print(f"error: {console.printable(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130


def _usage() -> str:
    rows = [f"  {name:<9} {(command.__doc__ or '').splitlines()[0]}" for name, command in COMMANDS.items()]
    return "\n".join(["usage: optimist COMMAND [--help]", "", *rows])
