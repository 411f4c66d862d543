"""`optimist COMMAND`. A command imports torch only once its arguments have been read."""

import sys
from collections.abc import Callable

from args import UsageError
from optimist._version import __version__
from optimist.cli import cache_command, model_commands, train_commands
from optimist.utils.exit_status import exit_status
from optimist.utils.text import did_you_mean

COMMANDS: dict[str, Callable[[list[str]], int]] = {
    "pretrain": train_commands.pretrain,
    "finetune": train_commands.finetune,
    "plan": train_commands.plan,
    "prepare": train_commands.prepare,
    "cache": cache_command.cache,
    "compare": train_commands.compare,
    "scaling": train_commands.scaling,
    "check-optimizer": train_commands.check_optimizer,
    "evaluate": model_commands.evaluate,
    "generate": model_commands.generate,
    "chat": model_commands.chat,
    "average": model_commands.average,
    "export": model_commands.export,
    "presets": train_commands.list_presets,
}


def main(words: list[str] | None = None) -> int:
    """Returns the exit status: 2 for bad input, 1 for a failure, and 75 for a run that was stopped and saved."""
    name, *rest = (sys.argv[1:] if words is None else words) or ["--help"]
    return exit_status(lambda: _run(name, rest))


def _run(name: str, words: list[str]) -> int:
    if name in ("--help", "-h", "--version"):
        print(f"optimist {__version__}" if name == "--version" else _usage())
        return 0
    if name not in COMMANDS:
        nearest = did_you_mean(name, COMMANDS)
        raise UsageError(f"{name!r} is not a command.{nearest} The commands are: {', '.join(COMMANDS)}.")
    return COMMANDS[name](words)


def _usage() -> str:
    rows = [f"  {name:<15} {(command.__doc__ or '').splitlines()[0]}" for name, command in COMMANDS.items()]
    return "\n".join(["usage: optimist COMMAND [--help]", "", *rows])
