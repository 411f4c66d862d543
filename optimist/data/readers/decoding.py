"""Opens a data file, plain or compressed, and decodes it in blocks or lines."""

import codecs
import gzip
import lzma
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, TypeVar

from args import UsageError
from optimist.data.sources import NAMED_COMPRESSIONS, SourceFile
from optimist.text import as_text, first_invalid_character

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

BLOCK_CHARACTERS = 1 << 14
MAX_RECORD_CHARACTERS = 1 << 26

Item = TypeVar("Item")
OnPosition = Callable[[int], None]


def read_with(
    source: SourceFile, reader: Callable[[Any], Iterator[Item]], on_position: OnPosition | None = None
) -> Iterator[Item]:
    """Runs `reader` on the file's decompressed bytes. Calls `on_position` with the offset in the file."""
    try:
        raw = source.path.open("rb")
    except OSError as error:
        raise UsageError(f"cannot read {source.path}: {error.strerror}.") from error
    with raw:
        try:
            for item in reader(_decompress(raw)):
                if on_position and not raw.closed:
                    on_position(raw.tell())
                yield item
        except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
            raise UsageError(f"{source.path} is damaged or truncated: {error}") from error


def read_blocks(source: SourceFile, stream: Any) -> Iterator[str]:
    line = 1
    with as_text(stream, _select_encoding(source)) as text:
        while block := text.read(BLOCK_CHARACTERS):
            _check_is_text(block, source, line)
            line += block.count("\n")
            yield block


def read_lines(source: SourceFile, stream: Any) -> Iterator[str]:
    with as_text(stream, _select_encoding(source)) as text:
        for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD_CHARACTERS), ""), start=1):
            if len(line) == MAX_RECORD_CHARACTERS:
                raise record_too_large(f"{source.path}, line {number}")
            _check_is_text(line, source, number)
            yield line.lstrip("\ufeff")  # concatenated files keep their byte-order marks


def record_too_large(where: str) -> UsageError:
    return UsageError(f"{where}: a record may have {MAX_RECORD_CHARACTERS:,} characters. Split it.")


def _select_encoding(source: SourceFile) -> str:
    """UTF-8 if the file is valid, non-ASCII UTF-8, and otherwise data.encoding. A folder often mixes the two."""
    if codecs.lookup(source.encoding).name == "utf-8":
        return source.encoding
    decoder, is_ascii = codecs.getincrementaldecoder("utf-8")(), True
    with source.path.open("rb") as raw, suppress(UnicodeError):
        stream = _decompress(raw)
        while block := stream.read(1 << 20):
            if b"\0" in block:  # UTF-16 or UTF-32 without a mark
                return source.encoding
            is_ascii = is_ascii and block.isascii()
            decoder.decode(block)
        decoder.decode(b"", final=True)
        return source.encoding if is_ascii else "utf-8"
    return source.encoding


def _decompress(raw: Any) -> Any:
    if raw.name.lower().endswith(NAMED_COMPRESSIONS):
        from fsspec.compression import compr
        from fsspec.utils import infer_compression

        return compr[infer_compression(raw.name)](raw, mode="rb")
    # gzip and zstd are known by their first bytes, since downloads are often compressed under a plain name.
    magic = raw.peek(4)
    if magic.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=raw)
    if magic.startswith(b"\x28\xb5\x2f\xfd") or magic[1:4] == b"\x2a\x4d\x18":  # zstd, or its skippable frame
        return zstd.ZstdFile(raw, options={zstd.DecompressionParameter.window_log_max: 31})
    return raw


def _check_is_text(text: str, source: SourceFile, first_line: int) -> None:
    if (index := first_invalid_character(text)) is not None:
        line = first_line + text.count("\n", 0, index)
        detail = ": it contains a NUL byte" if text[index] == "\0" else ""
        advice = " If it is an archive, unpack it. If it is compressed, give it that suffix." if detail else ""
        raise UsageError(
            f"{source.path}, line {line}: this is not {source.encoding} text{detail}. "
            "Name the file's encoding with --data.encoding (cp1252 and utf-16-le are common), or save it as UTF-8."
            + advice
        )
