"""The options of the commands that are no recipe."""

import argparse
from collections.abc import Callable
from typing import NoReturn

from args import UsageError


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str | None, add_help: bool = True) -> None:
        super().__init__(f"optimist {command}", description=description, add_help=add_help, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See {self.prog} --help.")


def bounded(kind: type, low: float, high: float = float("inf")) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not low <= kind(text) <= high:
            raise argparse.ArgumentTypeError(f"must be at least {low}" + f" and at most {high}" * (high < float("inf")))
        return kind(text)

    return number
