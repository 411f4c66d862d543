"""Atomic writes of files and folders, locks, fingerprints, and the on-disk cache."""

import errno
import glob
import hashlib
import json
import math
import os
import platform
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
from filelock import FileLock, Timeout

from args import UsageError
from optimist.errors import RunError
from optimist.utils import console

_UNSUPPORTED = (errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOLCK, errno.ENOSYS)
_HOST = hashlib.sha256(platform.node().encode()).hexdigest()[:8]
_devices_without_locks: set[int] = set()


def sync(path: Path) -> None:
    """Flushes a file to disk, or a folder's entries where the file system can."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in _UNSUPPORTED or not path.is_dir():
                raise
        finally:
            os.close(descriptor)


@contextmanager
def locked(path: Path, timeout: float = math.inf) -> Iterator[None]:
    """Raises `filelock.Timeout`. On a file system without locks it warns, and goes on."""
    lock = FileLock(path)
    deadline = time.monotonic() + timeout
    while not lock.is_locked:
        try:
            lock.acquire(timeout=min(timeout, 0.25))  # briefly, so that the watchdog sees that it is not stuck
        except Timeout:
            if time.monotonic() >= deadline:
                raise
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
            device = path.parent.stat().st_dev
            if device not in _devices_without_locks:
                _devices_without_locks.add(device)
                console.warn(f"{path.parent} has no file locks, so nothing keeps two runs out of one run directory.")
            break
    try:
        yield
    finally:
        lock.release()


def abandoned(target: Path, suffix: str = "partial") -> list[Path]:
    """What killed processes of this machine have left under a `staging_path` of the target."""
    found = []
    for leftover in target.parent.glob(f".{glob.escape(target.name)}.{_HOST}-*.{suffix}"):
        pid = leftover.suffixes[-2].rpartition("-")[2]
        if pid.isdigit() and (int(pid) == os.getpid() or not psutil.pid_exists(int(pid))):
            found.append(leftover)
    return found


def staging_path(target: Path, suffix: str = "partial") -> Path:
    """A hidden name beside it that no other process uses, since locks may be missing or hold on one node only.

    What is `abandoned` there is removed.
    """
    for leftover in abandoned(target, suffix):
        if leftover.is_dir():
            shutil.rmtree(leftover, ignore_errors=True)
        else:
            leftover.unlink(missing_ok=True)
    return target.with_name(f".{target.name}.{_HOST}-{os.getpid()}.{suffix}")


@contextmanager
def _staged_folder(target: Path, is_valid: Callable[[Path], bool]) -> Iterator[Path]:
    """Yields a folder that atomically replaces the cache's `target`, unless that `is_valid` by then."""
    staging, replaced = staging_path(target), staging_path(target, "old")
    try:
        staging.mkdir(parents=True)
        yield staging
        for path in (*staging.iterdir(), staging):
            sync(path)
        try:
            if target.exists() and not is_valid(target):
                target.rename(replaced)
            staging.rename(target)
        except OSError:
            if not is_valid(target):
                raise
        sync(target.parent)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    shutil.rmtree(replaced, ignore_errors=True)


def write_atomically(path: Path, text: str) -> None:
    """For the cache. What a run or a study writes goes through its `Owner`."""
    staging = staging_path(path)
    staging.write_text(text, encoding="utf-8")
    sync(staging)
    staging.replace(path)


def link_without_replacing(source: Path, target: Path) -> None:
    """The first half of a move that raises `FileExistsError`, where a rename would replace the target.

    A folder, or a file on a file system without links, is moved at once.
    """
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:
        if os.path.lexists(target):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(target)) from None
        source.rename(target)


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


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


def check_format_version(path: Path | str, version: int, newest_known: int) -> None:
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


def link_or_copy(source: Path, target: Path) -> None:
    """A hard link, where the file system allows it."""
    try:
        os.link(source.resolve(), target)
    except OSError:
        shutil.copyfile(source, target)


def mark_as_used(path: Path) -> None:
    """For pruning the cache, which may be another user's and read-only."""
    with suppress(OSError):
        os.utime(path)


def remove_folder(folder: Path) -> None:
    """Renames it first, so that a half-removed one is never taken for whole."""
    with suppress(OSError):
        shutil.rmtree(folder.rename(folder.with_name(f".{folder.name}.{os.getpid()}.old")), ignore_errors=True)


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def cache_error(folder: Path, error: OSError) -> Exception:
    """A full disk fails the run, which may pass if it is repeated. Any other cause needs another command."""
    kind = RunError if is_disk_full(error) else UsageError
    return kind(f"cannot write the cache {folder}: {error}. Set --data.cache_dir.")


def cached_folder(folder: Path, build: Callable[[Path], None], is_valid: Callable[[Path], bool] = Path.is_dir) -> Path:
    """Calls `build` to fill the folder, unless it is already valid. One process builds while the others wait."""
    if is_valid(folder):
        mark_as_used(folder)
        return folder
    with ExitStack() as stack:
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(locked(folder.with_name(f".{folder.name}.lock")))
        except OSError as error:
            raise cache_error(folder.parent, error) from error
        try:
            if not is_valid(folder):
                with _staged_folder(folder, is_valid) as staging:
                    build(staging)
        except OSError as error:
            if not is_disk_full(error):
                raise
            raise cache_error(folder, error) from error
    return folder
