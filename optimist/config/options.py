"""Parses the options of a command that are not a run's arguments."""

import argparse
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from args import UsageError
from optimist.storage.publishing import check_target_folder

BACKENDS = ("auto", "native", "transformers")
# A trained model's weights are held in that type, since there are no small updates to keep.
PRECISIONS = {"32-true": "float32", "bf16-true": "bfloat16", "bf16-mixed": "bfloat16", "16-mixed": "float16"}
EXPORT_FORMATS = ("transformers", "peft", "litgpt", "gguf")
EXPORT_DTYPES = ("float32", "bfloat16", "float16")
GGUF_DTYPES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"} | {
    name: name for name in ("f32", "f16", "bf16", "q8_0")
}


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


def check_export(path: Path, form: str, dtype: str | None, push: str | None = None, public: bool = False) -> None:
    if public and not push:
        raise UsageError("--public cannot apply: it needs --push.")
    if form not in EXPORT_FORMATS or dtype not in (None, *GGUF_DTYPES):
        raise UsageError(f"format must be {' or '.join(EXPORT_FORMATS)}, and dtype {' or '.join(GGUF_DTYPES)}.")
    if form != "gguf" and dtype not in (None, *EXPORT_DTYPES):
        raise UsageError(f"dtype {dtype} is for --format gguf. This format takes {' or '.join(EXPORT_DTYPES)}.")
    if form != "gguf":
        check_target_folder(path.expanduser())
    elif os.path.lexists(path.expanduser()):
        raise UsageError(f"{path} exists. Name a new file, such as model.gguf.")
