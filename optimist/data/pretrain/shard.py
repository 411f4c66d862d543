"""One file of the token cache: the tokens of some data files, checksummed in blocks."""

import hashlib
import json
import os
import struct
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from args import ceil_div
from optimist.data.ranges import RangeReader
from optimist.utils import files

FORMAT_VERSION = 2
SUFFIX = ".tokens"
BLOCK_BYTES = 1 << 14
OFFSET_DTYPE = np.dtype("<i8")
_TRAILER = struct.Struct("<QI")  # the manifest's size and CRC-32


class DamagedShardError(Exception):
    pass


class Entry(NamedTuple):
    """The tokens of one data file."""

    key: str
    stamp: list[Any]
    offset: int
    """In bytes. The ids come first, and then the documents' ends."""
    tokens: int
    documents: int
    largest_id: int
    sha256: str


class Shard:
    def __init__(self, path: Path) -> None:
        """Reads its manifest. Raises `DamagedShardError`, or `OSError` if it is gone."""
        self.path = path
        with path.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(0, size - _TRAILER.size))
            length, checksum = _TRAILER.unpack(file.read().ljust(_TRAILER.size))
            start = size - _TRAILER.size - length
            text = os.pread(file.fileno(), length, start) if start >= 0 else b""
        if not text or zlib.crc32(text) != checksum:
            raise DamagedShardError("its manifest is damaged")
        manifest = json.loads(text)
        files.check_format_version(path, manifest["format_version"], FORMAT_VERSION)
        self.dtype = np.dtype(manifest["dtype"])
        self.data_bytes = manifest["data_bytes"]
        self.reads_markers = manifest.get("reads_markers", False)
        self.entries = [Entry(**entry) for entry in manifest["entries"]]

    def read(self, reader: RangeReader, start: int, size: int) -> bytes:
        """Checks the blocks that the range lies in."""
        first, end = start // BLOCK_BYTES, ceil_div(start + size, BLOCK_BYTES)
        content = reader.read(
            self.path, first * BLOCK_BYTES, min(end * BLOCK_BYTES, self.data_bytes) - first * BLOCK_BYTES
        )
        if _checksums(content) != reader.read(self.path, self.data_bytes + 4 * first, 4 * (end - first)) or not content:
            raise DamagedShardError(f"the block at byte {first * BLOCK_BYTES:,} fails its checksum")
        return content[start - first * BLOCK_BYTES :][:size]


class ShardWriter:
    def __init__(self, file: BinaryIO, dtype: np.dtype) -> None:
        self.file = file
        self.dtype = dtype
        self.entries: list[Entry] = []
        self._written = 0
        self._partial_block = b""
        self._checksums = bytearray()

    def add(self, key: str, stamp: list[Any], batches: Iterable[tuple[np.ndarray, list[int]]]) -> None:
        """Each batch has ids, and the positions in it at which documents end."""
        offset = self._written
        digest = hashlib.sha256()
        tokens = documents = largest_id = 0
        with tempfile.SpooledTemporaryFile(1 << 20) as all_ends:
            for ids, ends in batches:
                content = ids.astype(self.dtype, copy=False).tobytes()
                self._write(content)
                digest.update(content)
                all_ends.write((tokens + np.array(ends, OFFSET_DTYPE)).tobytes())
                tokens += len(ids)
                documents += len(ends)
                largest_id = max(largest_id, int(ids.max(initial=0)))
            all_ends.seek(0)
            while content := all_ends.read(1 << 20):
                self._write(content)
        self.entries.append(Entry(key, stamp, offset, tokens, documents, largest_id, digest.hexdigest()))

    def finish(self) -> None:
        entries = [entry._asdict() for entry in self.entries]
        manifest = dict(format_version=FORMAT_VERSION, dtype=self.dtype.str, data_bytes=self._written, entries=entries)
        text = json.dumps(manifest | {"reads_markers": True}).encode()
        self.file.write(self._checksums + _checksums(self._partial_block) + text)
        self.file.write(_TRAILER.pack(len(text), zlib.crc32(text)))

    def _write(self, content: bytes) -> None:
        self.file.write(content)
        self._written += len(content)
        pending = self._partial_block + content
        whole = len(pending) - len(pending) % BLOCK_BYTES
        self._checksums += _checksums(pending[:whole])
        self._partial_block = pending[whole:]


@contextmanager
def writing_shard(path: Path, dtype: np.dtype) -> Iterator[ShardWriter]:
    """It appears whole or not at all, even if two processes write it at once."""
    staging = files.staging_path(path)
    try:
        with staging.open("wb") as file:
            writer = ShardWriter(file, dtype)
            yield writer
            writer.finish()
        files.sync(staging)
        staging.replace(path)
    finally:
        staging.unlink(missing_ok=True)


def _checksums(content: bytes) -> bytes:
    view = memoryview(content)
    blocks = (view[start : start + BLOCK_BYTES] for start in range(0, len(view), BLOCK_BYTES))
    return b"".join(zlib.crc32(block).to_bytes(4, "little") for block in blocks)
