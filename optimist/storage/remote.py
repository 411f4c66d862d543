"""A data file's URL as a path: listing it, and reading ranges of one version of it."""

import dataclasses
import fnmatch
import io
import re
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, cast
from urllib.parse import parse_qsl

from optimist.errors import RunError
from optimist.storage import stores, web
from optimist.storage.stores import Entry
from optimist.utils import files, urls

STREAM_BUFFER_BYTES = 1 << 23
LISTING_THREADS = 16
VERSION_CHECK_SECONDS = 30  # for stores whose replies do not say which version they are from
# The keys of Amazon's, Google's and Azure's signatures, and of plain tokens.
_SIGNATURE_KEY = re.compile(
    r"x-(amz|goog)-.*|.*(signature|token|accesskeyid|accessid)|expires|policy|key-pair-id|sig|s[eptvr]|spr|sk\w+"
)

_listed: dict["RemotePath", Entry] = {}
_last_version_check = time.monotonic()


class Status(NamedTuple):
    """What callers read of `os.stat_result`. The object's version and its URL's query take the place of the times."""

    st_size: int
    st_mtime_ns: str
    st_ctime_ns: int | str


def as_path(name: str) -> Path:
    if urls.is_url(name):
        return cast(Path, RemotePath.from_url(name))
    return Path(name.removeprefix("file://")).expanduser()


def as_name(path: Path) -> str:
    """The inverse of `as_path`. Unlike `str`, it keeps a URL's credentials."""
    return path.url if isinstance(path, RemotePath) else str(path)


@dataclasses.dataclass(frozen=True, order=True, repr=False)
class RemotePath:
    """A URL, with the methods of `Path` that the readers use. It prints without its credentials.

    Attributes:
        parts: The scheme, the host or bucket, and each name below that.
    """

    parts: tuple[str, ...]
    query: str = ""

    @classmethod
    def from_url(cls, url: str) -> "RemotePath":
        address, query = urls.split_query(url.partition("#")[0] if urls.is_http(url) else url)
        scheme, _, rest = address.partition("://")
        host, *names = rest.split("/")
        if not urls.is_http(url):  # on the web, each slash counts
            names = [name for name in names if name]
        return cls((scheme, host, *names), query)

    @property
    def url(self) -> str:
        return f"{self.parts[0]}://{'/'.join(self.parts[1:])}" + (f"?{self.query}" if self.query else "")

    def __str__(self) -> str:
        return urls.without_credentials(self.url)

    __repr__ = __str__

    # Its name, and its neighbors

    @property
    def name(self) -> str:
        return self.parts[-1]

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def stem(self) -> str:
        return self.name.removesuffix(self.suffix)

    @property
    def parent(self) -> "RemotePath":
        return RemotePath(self.parts[:-1], self.query)

    @property
    def parents(self) -> list["RemotePath"]:
        return [self.parent, *self.parent.parents] if len(self.parts) > 2 else []

    def __truediv__(self, name: str) -> "RemotePath":
        return RemotePath((*self.parts, name), self.query)

    def with_name(self, name: str) -> "RemotePath":
        return self.parent / name

    def with_suffix(self, suffix: str) -> "RemotePath":
        return self.with_name(self.stem + suffix)

    def resolve(self) -> "RemotePath":
        return self

    # Listing

    def stat(self) -> Status:
        """Of the version that was listed. A new signature does not change it, so the cache stays valid."""
        entry = self._entry()
        if entry is None:
            raise FileNotFoundError(2, "there is no such file", str(self))
        pairs = parse_qsl(self.query, keep_blank_values=True)
        selectors = [pair for pair in pairs if not _SIGNATURE_KEY.fullmatch(pair[0].lower())]
        return Status(entry.size, entry.version, files.fingerprint(selectors) if selectors else 0)

    def exists(self) -> bool:
        return self._entry() is not None

    def is_file(self) -> bool:
        entry = self._entry()
        return entry is not None and not entry.is_folder

    def is_dir(self) -> bool:
        entry = None if self._is_on_the_web else self._entry()
        return entry is not None and entry.is_folder

    def files(self) -> list["RemotePath"]:
        """Itself, the visible files under it, or those that it matches as a glob, in order."""
        _listed.pop(self, None)
        if self._is_on_the_web:
            return [self] if self.is_file() else []
        stores.forget_listings(self.url)
        wildcards = [index for index, part in enumerate(self.parts) if index > 1 and re.search(r"[*?\[]", part)]
        matches = [self] if not wildcards else self._glob(wildcards[0])
        return list(dict.fromkeys(file for match in matches for file in match._visible_files()))

    @property
    def _is_on_the_web(self) -> bool:
        return urls.is_http(self.url)

    def _entry(self) -> Entry | None:
        if self not in _listed:
            entry = (web if self._is_on_the_web else stores).look_up(self.url)
            if entry is None:
                return None
            _listed[self] = entry
        return _listed[self]

    def _children(self) -> list["RemotePath"]:
        children = {self / name: entry for name, entry in stores.list_folder(self.url).items()}
        _listed.update(children)
        return list(children)

    def _glob(self, first_wildcard: int) -> list["RemotePath"]:
        def matching(path: RemotePath, pattern: tuple[str, ...]) -> Iterator[RemotePath]:
            if not pattern:
                yield path
            elif path.is_dir():
                if pattern[0] == "**":
                    yield from matching(path, pattern[1:])
                for child in path._children():
                    if fnmatch.fnmatchcase(child.name, pattern[0]):
                        yield from matching(child, pattern if pattern[0] == "**" else pattern[1:])

        root = RemotePath(self.parts[:first_wildcard], self.query)
        return sorted(matching(root, self.parts[first_wildcard:]), key=lambda path: path.url)

    def _visible_files(self) -> list["RemotePath"]:
        found = []
        level = [self]
        with ThreadPoolExecutor(LISTING_THREADS) as pool:
            while level:
                found += [path for path in level if path.is_file()]
                listings = pool.map(RemotePath._children, [path for path in level if path.is_dir()])
                level = [child for children in listings for child in children if not child.name.startswith(".")]
        return sorted(found, key=lambda path: path.url)

    # Reading

    def read_range(self, start: int, stop: int) -> bytes:
        """A file that has changed since it was listed ends the run."""
        size, listed_version, _ = self.stat()
        stop = min(stop, size)

        def read() -> bytes:
            content, version = (web if self._is_on_the_web else stores).read_range(self.url, start, stop)
            if version is None:
                # Asking may list the whole folder. The end of a long file is worth that, since it goes into the cache.
                ends_a_stream = stop == size and size > STREAM_BUFFER_BYTES
                is_due = ends_a_stream or len(content) != stop - start or _is_time_to_check_a_version()
                version = self._current_version() if is_due else listed_version
            if version != listed_version:
                raise RunError(f"{self} has changed since the run started. Restore it, or start a new run.")
            if len(content) != stop - start:
                raise OSError(f"it sent {len(content):,} of {stop - start:,} bytes")
            return content

        try:
            return stores.retrying(read, self.url) if start < stop else b""
        except FileNotFoundError:
            raise RunError(f"{self} has been deleted since the run started.") from None

    def read_bytes(self) -> bytes:
        return self.read_range(0, self.stat().st_size)

    def open(self, mode: str = "rb") -> io.BufferedReader:
        return io.BufferedReader(_Stream(self), STREAM_BUFFER_BYTES)

    def _current_version(self) -> str:
        system, path = stores.filesystem(self.url)
        system.invalidate_cache(path)
        entry = stores.look_up(self.url)
        if entry is None:
            raise FileNotFoundError(path)
        return entry.version


def _is_time_to_check_a_version() -> bool:
    global _last_version_check
    if time.monotonic() < _last_version_check + VERSION_CHECK_SECONDS:
        return False
    _last_version_check = time.monotonic()
    return True


class _Stream(io.RawIOBase):
    def __init__(self, path: RemotePath) -> None:
        self.path = path
        self.name = str(path)
        self.position = 0
        self.size = path.stat().st_size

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
