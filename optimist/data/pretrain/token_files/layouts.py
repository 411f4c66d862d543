"""Where the tokens and the documents are in each format. Only headers are read."""

import functools
import json
import struct
from collections.abc import Callable
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np

from args import UsageError
from optimist.data.ranges import RangeReader

MEGATRON_MAGIC = b"MMIDIDX\0\0"
MEGATRON_HEADER = struct.Struct("<9sQBQQ")
MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
LLMC_HEADER_BYTES = 1024
LLMC_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
SNIFFED_BYTES = 4096
LLMC_EVALUATION = 20240522
LITDATA_DTYPES = {
    "no_header_tensor": {
        11: "u1",
        12: "i1",
        13: "<i2",
        14: "<i2",
        15: "<i4",
        16: "<i4",
        17: "<i8",
        18: "<i8",
        20: "<u2",
    },
    "no_header_numpy": dict(enumerate(("i1", "<i2", "<i4", "<i8", "u1", "<u2", "<u4", "<u8"))),
}


@dataclass(frozen=True)
class Layout:
    path: Path
    format: str
    dtype: np.dtype
    offset: int
    """Of the first token, in bytes."""
    tokens: int
    documents: int | None = None
    document_end: Callable[[int], int] | None = None
    """From a document's index to the position after its last token."""


class LayoutReader:
    def __init__(self, reader: RangeReader, token_dtype: str | None) -> None:
        self.reader = reader
        self.token_dtype = token_dtype
        self._litdata_index = functools.cache(_read_litdata_index)

    def layout(self, path: Path, companion: Path | None) -> Layout:
        """`companion` is the index that belongs to the file, if there is one."""
        if companion is None:
            return self._by_header(path)
        if companion.suffix == ".idx":
            return self._megatron(path, companion)
        return self._datatrove(path, companion) if companion.suffix == ".index" else self._litdata(path, companion)

    def _by_header(self, path: Path) -> Layout:
        start = self.reader.read(path, 0, 12).ljust(12, b"\0")
        magic, version, count = struct.unpack("<3i", start)
        dtype = LLMC_DTYPES.get((magic, version))
        if dtype:
            return _sized(Layout(path, "llm.c", np.dtype(dtype), LLMC_HEADER_BYTES, count))
        if magic in (LLMC_EVALUATION, *(known for known, _ in LLMC_DTYPES)):
            raise UsageError(f"{path} is an llm.c file, but no shard of tokens in a known version.")
        if start.startswith(b"\x93NUMPY"):
            return self._numpy(path)
        if self.token_dtype is None:
            width = "uint32, by the look of them" if self._looks_wide(path) else "uint16 as nanoGPT writes, or uint32"
            raise UsageError(
                f"{path} has no header and no index, so it counts as a bare array of token ids. Give their type with "
                f"--data.token_dtype: {width}.",
                "data.token_dtype",
            )
        bare = np.dtype(self.token_dtype).newbyteorder("<")
        tokens, rest = divmod(path.stat().st_size, bare.itemsize)
        if rest:
            raise UsageError(f"{path} is truncated, or not {self.token_dtype}: its size is no multiple of that type's.")
        if self.token_dtype == "uint16" and self._looks_wide(path):
            raise UsageError(
                f"{path} holds ids of 32 bits: as uint16, every other one is about 0. Give --data.token_dtype uint32.",
                "data.token_dtype",
            )
        return Layout(path, "bare array", bare, 0, tokens)

    def _looks_wide(self, path: Path) -> bool:
        """Whether the upper halves of its first ids are all tiny, and the lower ones are not."""
        content = self.reader.read(path, 0, SNIFFED_BYTES)
        low, high = np.frombuffer(content[: len(content) // 4 * 4], "<u2").reshape(-1, 2).T
        is_wide = len(low) >= 16 and high.max() < 16 and np.mean(high < 4) > 0.99 and np.mean(low >= 16) > 0.25
        return bool(is_wide) and not path.stat().st_size % 4

    def _numpy(self, path: Path) -> Layout:
        stream = BytesIO(self.reader.read(path, 0, 1024))
        formats = np.lib.format
        try:
            is_first = formats.read_magic(stream) == (1, 0)
            shape, is_fortran, dtype = (formats.read_array_header_1_0 if is_first else formats.read_array_header_2_0)(
                stream
            )
        except ValueError as error:
            raise UsageError(f"{path} has a damaged NumPy header: {error}") from error
        if dtype.kind not in "iu" or (is_fortran and len(shape) > 1):
            raise UsageError(f"{path} holds {dtype}, but token ids must be integers, stored row by row.")
        return _sized(Layout(path, "NumPy", dtype, stream.tell(), int(np.prod(shape))))

    def _megatron(self, path: Path, index: Path) -> Layout:
        header = self.reader.read(index, 0, MEGATRON_HEADER.size).ljust(MEGATRON_HEADER.size, b"\0")
        magic, version, code, sequences, bounds = MEGATRON_HEADER.unpack(header)
        if magic != MEGATRON_MAGIC or version != 1:
            raise UsageError(f"{index} is not a Megatron index. Only the mmap kind, of version 1, can be read.")
        if code not in MEGATRON_DTYPES:
            raise UsageError(f"{index} describes floating-point data, not token ids.")
        lengths_at = MEGATRON_HEADER.size
        offsets_at, bounds_at = lengths_at + 4 * sequences, lengths_at + 12 * sequences
        _check_size(index, bounds_at + 8 * bounds, or_more=True)
        dtype = np.dtype(MEGATRON_DTYPES[code])

        def end_of(sequence_count: int) -> int:
            if not sequence_count:
                return 0
            last = sequence_count - 1
            offset = self._integer(index, offsets_at + 8 * last, "<q")
            return offset // dtype.itemsize + self._integer(index, lengths_at + 4 * last, "<i")

        def document_end(document: int) -> int:
            return end_of(self._integer(index, bounds_at + 8 * (document + 1), "<q"))

        return _sized(Layout(path, "Megatron", dtype, 0, end_of(sequences), max(0, bounds - 1), document_end))

    def _datatrove(self, path: Path, index: Path) -> Layout:
        documents, rest = divmod(index.stat().st_size, 8)
        size = path.stat().st_size
        tokens = self._integer(index, 8 * documents - 8, "<Q") if documents else 0
        if rest or size not in (2 * tokens, 4 * tokens):
            raise UsageError(f"{path} or its index is truncated: {size:,} bytes cannot be {tokens:,} tokens.")
        dtype = np.dtype("<u2" if size == 2 * tokens else "<u4")
        return Layout(path, "datatrove", dtype, 0, tokens, documents, lambda each: self._integer(index, 8 * each, "<Q"))

    def _litdata(self, path: Path, index: Path) -> Layout:
        dtype, chunks = self._litdata_index(index)
        items = chunks[path.name]["chunk_size"]
        tokens = chunks[path.name]["dim"]
        offset = 4 * (items + 2)

        def document_end(item: int) -> int:
            return (self._integer(path, 4 * (item + 2), "<I") - offset) // dtype.itemsize

        return _sized(Layout(path, "litdata", dtype, offset, tokens, items, document_end))

    def _integer(self, path: Path, offset: int, form: str) -> int:
        size = struct.calcsize(form)
        content = self.reader.read(path, offset, size) if offset >= 0 else b""
        if len(content) < size:
            raise UsageError(f"{path} is damaged or truncated.")
        return struct.unpack(form, content)[0]


def _read_litdata_index(index: Path) -> tuple[np.dtype, dict[str, Any]]:
    content = json.loads(index.read_bytes())
    config = content["config"]
    kind, _, code = config["data_format"][0].partition(":")
    if config.get("compression") or config.get("encryption"):
        raise UsageError(f"{index} describes compressed or encrypted chunks, which cannot be read in place.")
    dtype = LITDATA_DTYPES.get(kind, {}).get(int(code or -1))
    if config.get("item_loader") != "TokensLoader" or dtype is None:
        raise UsageError(f"{index} describes no token ids. Write the chunks with item_loader=TokensLoader().")
    return np.dtype(dtype), {chunk["filename"]: chunk for chunk in content["chunks"]}


def _sized(layout: Layout) -> Layout:
    _check_size(layout.path, layout.offset + layout.tokens * layout.dtype.itemsize)
    return layout


def _check_size(path: Path, expected: int, or_more: bool = False) -> None:
    size = path.stat().st_size
    if size < expected or (size > expected and not or_more):
        problem = "truncated" if size < expected else "too long"
        raise UsageError(f"{path} is {problem}: it has {size:,} bytes, and its header or index says {expected:,}.")
