"""Puts an export into its folder. The folder stays the one that it was, and no file in it is ever replaced."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from args import UsageError
from optimist.storage import layout
from optimist.storage.ownership import RECORD_FILE
from optimist.utils import files

BASE_FOLDER = "base"
# What an export may write, and what a loader would take for a part of it.
_MODEL_FILE = re.compile(
    r"(adapter_|generation_|tokenizer_|source_|source_generation_)?config\.json|(tokenizer|vocab|origin|backend)\.json"
    r"|(special_tokens_map|added_tokens)\.json|tokenizer\.model|merges\.txt|chat_template\.(jinja|json)"
    r"|(prompt|prompt_style|model_config|model_extras|adapter)\.yaml|model.*\.index\.json|(modeling|configuration)_.*\.py"
    r"|\w*processor_config\.json|additional_chat_templates"
)
_LAST_FILES = ("config.json", "adapter_config.json", "lit_model.pth")  # nothing loads without its format's
_ARRIVALS_FILE = ".arrivals.json"
_STAGING_NAME = "optimist-export"


def is_model_file(name: str) -> bool:
    return bool(_MODEL_FILE.fullmatch(name))


def check_target_folder(target: Path, with_base: bool = False) -> None:
    """Refuses a folder that holds a model or a run. Any other file may be there."""
    if target.exists() and not target.is_dir():
        raise UsageError(f"{target} is a file. Name a folder.")
    names = {path.name for path in target.glob("*")} - {path.name for path in _left_by_killed_exports(target)}
    taken = [*filter(is_model_file, names), layout.weights_among(names)]
    if with_base and BASE_FOLDER in names:
        taken.append(BASE_FOLDER)
    file = min(filter(None, taken), default=None)
    if file:
        raise UsageError(f"{target / file} is in the way of the export. Choose another folder.")
    if layout.is_run_directory(target):
        marker = RECORD_FILE if RECORD_FILE in names else layout.EVENTS_FILE
        raise UsageError(f"{target} holds a run, as {target / marker} shows. Export into a folder of its own.")


@contextmanager
def publishing(target: Path) -> Iterator[Path]:
    """Yields a hidden folder, whose content goes into `target` if the block succeeds.

    A new folder appears in one step. In one that exists, the file without which nothing loads arrives last, and what a
    kill leaves before that is removed by the next export.
    """
    _remove(_left_by_killed_exports(target))
    # Inside it, since it may be a mount point, or have a parent that cannot be written to.
    staging = files.staging_path(target / _STAGING_NAME if target.is_dir() else target)
    try:
        staging.mkdir(parents=True)
        yield staging
        for path in (*staging.rglob("*"), staging):
            files.sync(path)
        if not os.path.lexists(target):
            with suppress(OSError):  # it has appeared just now
                staging.rename(target)
        if staging.exists():
            _move_into(staging, target)
        files.sync(target)
        files.sync(target.parent if os.access(target.parent, os.R_OK) else target)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _move_into(staging: Path, target: Path) -> None:
    paths = sorted(staging.iterdir(), key=lambda path: (_order(path.name), path.name))
    files.write_json(staging / _ARRIVALS_FILE, {path.name: _identity(path) for path in paths})
    files.sync(staging / _ARRIVALS_FILE)
    try:
        for path in paths:
            files.link_without_replacing(path, target / path.name)
    except BaseException as error:
        _remove(_arrivals(staging, target))
        if isinstance(error, FileExistsError):
            raise UsageError(f"{target / path.name} has appeared during the export. Choose another folder.") from error
        raise


def _left_by_killed_exports(target: Path) -> list[Path]:
    return [path for staging in files.abandoned(target / _STAGING_NAME) for path in _arrivals(staging, target)]


def _arrivals(staging: Path, target: Path) -> list[Path]:
    """What an export has moved into the folder, unless that is all of it."""
    try:
        expected = json.loads((staging / _ARRIVALS_FILE).read_bytes())
    except (OSError, ValueError):
        return []
    arrived = [path for path in target.iterdir() if path.name in expected and _identity(path) == expected[path.name]]
    return [] if target / list(expected)[-1] in arrived else arrived


def _identity(path: Path) -> list[int]:
    """It outlasts a move, and changes when the file is edited or replaced."""
    status = path.lstat()
    return [status.st_ino, status.st_size, status.st_mtime_ns]


def _order(name: str) -> int:
    return _LAST_FILES.index(name) if name in _LAST_FILES else -1


def _remove(paths: list[Path]) -> None:
    for path in paths:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
