"""Files in object stores, through fsspec: listing them, and reading ranges of them with retries."""

import io
import re
import time
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, TypeVar, cast

from args import UsageError
from optimist.errors import RunError

RETRY_SECONDS: tuple[float, ...] = (0.2, 1, 3, 10, 30, 60)
STREAM_BUFFER_BYTES = 1 << 23
_VERSION_KEYS = (
    "ETag",
    "etag",
    "generation",
    "blob_id",
    "LastModified",
    "last_modified",
    "mtime",
    "updated",
    "created",
)

Result = TypeVar("Result")
_listed: dict[str, "Status"] = {}


class Status(NamedTuple):
    """What callers read of `os.stat_result`. The store's version of the object takes the place of the times."""

    st_size: int
    st_mtime_ns: str
    st_ctime_ns: int = 0


def is_url(name: object) -> bool:
    return bool(re.match(r"(?!file://)[A-Za-z][\w+-]+://", str(name)))


def as_path(name: str) -> Path:
    return cast(Path, RemotePath(name)) if is_url(name) else Path(name.removeprefix("file://")).expanduser()


def filesystem(url: str) -> tuple[Any, str]:
    """The file system, and the URL as its own path."""
    import fsspec

    try:
        return fsspec.core.url_to_fs(url)
    except (ImportError, ValueError) as error:
        raise UsageError(f"cannot open {url}: {error}") from error


def retrying(action: Callable[[], Result], url: str) -> Result:
    """Each store's client has errors of its own for a lost connection, so all but the lasting ones are retried."""
    for wait in (*RETRY_SECONDS, None):
        try:
            return action()
        except (FileNotFoundError, UsageError, RunError):
            raise
        except Exception as error:
            if isinstance(error, PermissionError) or "Credentials" in type(error).__name__:
                raise UsageError(f"cannot access {url}: {error}. Check the store's credentials.") from error
            if wait is None:
                raise RunError(f"cannot reach {url} in {len(RETRY_SECONDS) + 1} tries: {error}") from error
            time.sleep(wait)
    raise AssertionError


class RemotePath(PurePosixPath):
    """A URL, with the methods of `Path` that the readers use. It reads the version of an object that was listed."""

    def __str__(self) -> str:
        return super().__str__().replace(":/", "://", 1)

    def resolve(self) -> "RemotePath":
        return self

    def stat(self) -> Status:
        if str(self) not in _listed:
            _listed[str(self)] = self._current_status()
        return _listed[str(self)]

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def is_file(self) -> bool:
        return str(self) in _listed or self._ask("isfile")

    def is_dir(self) -> bool:
        return str(self) not in _listed and self._ask("isdir")

    def files(self) -> list["RemotePath"]:
        """Itself, the visible files under it, or those that it matches as a glob, in order."""
        system, path = filesystem(str(self))
        system.invalidate_cache()
        is_glob = bool(re.search(r"[*?\[]", path))
        found = retrying(lambda: (system.glob if is_glob else system.find)(path, detail=True), str(self))
        paths = []
        for name, info in sorted(found.items()):
            file = RemotePath(system.unstrip_protocol(name))
            if info["type"] == "directory":
                paths += file.files()
            elif is_glob or not any(part.startswith(".") for part in file.parts[len(self.parts) :]):
                _listed[str(file)] = _status(info)
                paths.append(file)
        return list(dict.fromkeys(paths))

    def read_range(self, start: int, stop: int) -> bytes:
        system, path = filesystem(str(self))
        stop = min(stop, (listed := self.stat()).st_size)

        def read() -> bytes:
            try:
                content = system.cat_file(path, start=start, end=stop)
            finally:  # afterwards, so that the bytes are known to be of that version
                if self._current_status() != listed:
                    raise RunError(f"{self} has changed since the run started. Restore it, or start a new run.")
            if len(content) != stop - start:
                raise OSError(f"it sent {len(content):,} of {stop - start:,} bytes")
            return content

        try:
            return retrying(read, str(self)) if start < stop else b""
        except FileNotFoundError as error:
            raise RunError(f"{self} has been deleted since the run started.") from error

    def read_bytes(self) -> bytes:
        return self.read_range(0, self.stat().st_size)

    def open(self, mode: str = "rb") -> io.BufferedReader:
        return io.BufferedReader(_Stream(self), STREAM_BUFFER_BYTES)

    def _current_status(self) -> Status:
        system, path = filesystem(str(self))
        system.invalidate_cache(path)
        return _status(retrying(lambda: system.info(path), str(self)))

    def _ask(self, question: str) -> bool:
        system, path = filesystem(str(self))
        return retrying(lambda: getattr(system, question)(path), str(self))


def _status(info: dict[str, Any]) -> Status:
    return Status(info["size"], str(next((info[key] for key in _VERSION_KEYS if info.get(key)), "")))


class _Stream(io.RawIOBase):
    def __init__(self, path: RemotePath) -> None:
        self.path, self.name, self.position, self.size = path, str(path), 0, path.stat().st_size

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.position = offset + (0, self.position, self.size)[whence]
        return self.position

    def readall(self) -> bytes:
        return self.read(max(0, self.size - self.position)) or b""

    def readinto(self, buffer: Any) -> int:
        content = self.path.read_range(self.position, self.position + len(buffer))
        buffer[: len(content)] = content
        self.position += len(content)
        return len(content)
