"""Parses the options of a command that are not a run's arguments."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from args import UsageError

BACKENDS = ("auto", "native", "transformers")
EXPORT_FORMATS = ("transformers", "peft", "litgpt")
EXPORT_DTYPES = ("float32", "bfloat16", "float16")


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str | None, add_help: bool = True) -> None:
        super().__init__(f"optimist {command}", description=description, add_help=add_help, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See {self.prog} --help.")


def bounded(kind: type, low: float, high: float = math.inf) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not low <= kind(text) <= high:
            raise argparse.ArgumentTypeError(
                f"must be from {low} to {high}" if high < math.inf else f"must be at least {low}"
            )
        return kind(text)

    return number


def boolean(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError("must be true or false. Put the checkpoint before it")
    return text.lower() == "true"


def check_is_new_folder(path: Path) -> None:
    target = path.expanduser()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UsageError(f"{path} exists and is not an empty folder. Choose another.")
