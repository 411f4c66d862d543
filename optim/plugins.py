"""Imports the code that a user names: `file.py:name` or `package.module.name`."""

import functools
import hashlib
import importlib
import sys
from pathlib import Path
from types import ModuleType
from typing import Any


def names_a_file(reference: str) -> bool:
    return reference.rpartition(":")[0].endswith(".py")


def load(reference: str) -> Any:
    """Imports and returns the named object. Raises `ValueError` if that fails."""
    source, _, name = reference.rpartition(":" if names_a_file(reference) else ".")
    try:
        if names_a_file(reference):
            path = Path(source).expanduser().resolve()
            module = _run_file(path, path.read_bytes())
        else:
            module = importlib.import_module(source)
    except Exception as error:
        raise ValueError(f"cannot import {source}: {type(error).__name__}: {error}") from error
    if not hasattr(module, name):
        raise ValueError(f"{source} defines no {name!r}")
    return getattr(module, name)


def forget_files() -> None:
    """Makes `load` run each file again, as a new process would."""
    _run_file.cache_clear()


@functools.cache
def _run_file(path: Path, source: bytes) -> ModuleType:
    # The file's directory is not added to `sys.path`, where its own `args.py` or `optim/` would shadow ours.
    module = ModuleType(f"optim_plugin_{hashlib.sha256(bytes(path) + source).hexdigest()[:16]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    exec(compile(source, path, "exec"), module.__dict__)
    return module
