"""Atomic writes of files and folders, fingerprints, and the on-disk cache."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from args import UsageError


def sync(path: Path) -> None:
    """Flushes a file, or a folder's entries, to disk."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def staged_folder(target: Path) -> Iterator[Path]:
    """Yields a staging folder that atomically replaces `target` if the block succeeds. Hold a lock around it."""
    staging, replaced = (target.with_name(f".{target.name}.{suffix}") for suffix in ("partial", "old"))
    for leftover in (staging, replaced):
        shutil.rmtree(leftover, ignore_errors=True)
    try:
        staging.mkdir(parents=True)
        yield staging
        for path in (*staging.iterdir(), staging):
            sync(path)
        if target.exists():
            target.rename(replaced)
        staging.rename(target)
        sync(target.parent)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    shutil.rmtree(replaced, ignore_errors=True)


def write_atomically(path: Path, text: str) -> None:
    staging = path.with_name(f".{path.name}.partial")
    staging.write_text(text, encoding="utf-8")
    sync(staging)
    staging.replace(path)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise UsageError(f"{path} must hold a JSON object, not a {type(content).__name__}.")
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def check_format_version(path: Path, version: int, newest_known: int) -> None:
    if version > newest_known:
        raise UsageError(f"{path} has format {version}, and this Optimist reads up to {newest_known}. Upgrade it.")


def fingerprint(description: Any) -> str:
    return hashlib.sha256(json.dumps(description, sort_keys=True).encode()).hexdigest()[:24]


def stamp(path: Path) -> list[Any]:
    """A cache key that changes whenever the file does, computed without reading it."""
    status = path.stat()
    return [str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def cache_root(chosen: str | None = None) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "optimist"
    return Path(chosen or os.environ.get("OPTIMIST_CACHE") or default).expanduser()


def mark_as_used(path: Path) -> None:
    """For pruning the cache, which may be another user's and read-only."""
    with suppress(OSError):
        os.utime(path)


def remove_folder(folder: Path) -> None:
    """Renames it first, so that a half-removed one is never taken for whole."""
    with suppress(OSError):
        shutil.rmtree(folder.rename(folder.with_name(f".{folder.name}.{os.getpid()}.old")), ignore_errors=True)


def cached_folder(folder: Path, build: Callable[[Path], None], is_valid: Callable[[Path], bool] = Path.is_dir) -> Path:
    """Calls `build` to fill the folder, unless it is already valid. One process builds while the others wait."""
    if is_valid(folder):
        mark_as_used(folder)
        return folder
    with ExitStack() as stack:
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(folder.with_name(f".{folder.name}.lock")))
        except OSError as error:
            raise UsageError(f"cannot write the cache {folder.parent}: {error}. Set --data.cache_dir.") from error
        if not is_valid(folder):
            build(stack.enter_context(staged_folder(folder)))
    return folder
