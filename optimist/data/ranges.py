"""Reads byte ranges of many files, local or remote, with few of them open and a bounded cache."""

import os
import threading
from collections import OrderedDict
from concurrent.futures import Future
from pathlib import Path

from optimist.storage.remote import RemotePath

MAX_OPEN_FILES = 128
MAX_CACHED_BYTES = 1 << 28


class RangeReader:
    """Threads may share it. A remote range is fetched once, also if it is asked for while it is on its way."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._descriptors: OrderedDict[Path, int] = OrderedDict()
        self._fetches: OrderedDict[tuple[Path, int, int], Future[bytes]] = OrderedDict()
        self._cached_bytes = 0

    def read(self, path: Path, start: int, size: int) -> bytes:
        """Fewer bytes than `size` only at the end of the file."""
        if isinstance(path, RemotePath):
            return self._fetch(path, start, size)
        with self._lock:  # or another thread might close the file
            if path not in self._descriptors:
                self._descriptors[path] = os.open(path, os.O_RDONLY)
                if len(self._descriptors) > MAX_OPEN_FILES:
                    os.close(self._descriptors.popitem(last=False)[1])
            self._descriptors.move_to_end(path)
            return os.pread(self._descriptors[path], size, start)

    def close(self) -> None:
        """Files are opened again when they are read."""
        with self._lock:
            while self._descriptors:
                os.close(self._descriptors.popitem()[1])

    __del__ = close

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return RangeReader, ()

    def _fetch(self, path: RemotePath, start: int, size: int) -> bytes:
        key = (path, start, size)
        own: Future[bytes] = Future()
        with self._lock:
            fetch = self._fetches.setdefault(key, own)  # type: ignore[arg-type]
            if fetch is own:
                self._cached_bytes += size
            while self._cached_bytes > MAX_CACHED_BYTES:
                self._cached_bytes -= self._fetches.popitem(last=False)[0][2]
        if fetch is own:
            try:
                own.set_result(path.read_range(start, start + size))
            except BaseException as error:
                with self._lock:  # the next read tries again, since the outage may be over by then
                    if self._fetches.pop(key, None):  # type: ignore[arg-type]
                        self._cached_bytes -= size
                own.set_exception(error)
        return fetch.result()
