"""Opens a data file, plain or compressed, and decodes it in blocks or lines."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from xopen import xopen

from args import UsageError
from optimist.data.sources import SourceFile
from optimist.errors import RunError
from optimist.utils.text import as_text, first_invalid_character

BLOCK_CHARACTERS = 1 << 14
MAX_RECORD_CHARACTERS = 1 << 26

_OTHER_SUFFIXES: dict[str, Any] = {".lzma": "xz", ".zstd": "zst"}  # that xopen does not know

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
            stream = xopen(raw, "rb", threads=0, format=_OTHER_SUFFIXES.get(source.path.suffix.lower()))
            for item in reader(stream):
                if on_position and not raw.closed:
                    on_position(raw.tell())
                yield item
        except (UsageError, RunError, MemoryError):
            raise
        except Exception as error:  # each decompressor has errors of its own
            problem = "is damaged or truncated, or is not compressed as its name says"
            raise UsageError(f"{source.path} {problem}: {error}") from error


def read_blocks(source: SourceFile, stream: Any) -> Iterator[str]:
    line = 1
    with as_text(stream, source.encoding) as text:
        while block := text.read(BLOCK_CHARACTERS):
            _check_is_text(block, source, line)
            line += block.count("\n")
            yield block


def read_lines(source: SourceFile, stream: Any) -> Iterator[str]:
    with as_text(stream, source.encoding) as text:
        for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD_CHARACTERS), ""), start=1):
            if len(line) == MAX_RECORD_CHARACTERS:
                raise record_too_large(f"{source.path}, line {number}")
            _check_is_text(line, source, number)
            yield line.lstrip("\ufeff")  # concatenated files keep their byte-order marks


def record_too_large(where: str) -> UsageError:
    return UsageError(f"{where}: a record may have {MAX_RECORD_CHARACTERS:,} characters. Split it.")


def _check_is_text(text: str, source: SourceFile, first_line: int) -> None:
    index = first_invalid_character(text)
    if index is not None:
        line = first_line + text.count("\n", 0, index)
        detail = ": it contains a NUL byte" if text[index] == "\0" else ""
        advice = " If it is an archive, unpack it." if detail else ""
        raise UsageError(
            f"{source.path}, line {line}: this is not {source.encoding} text{detail}. "
            "Name the file's encoding with --data.encoding (cp1252 and utf-16-le are common), or save it as UTF-8."
            + advice
        )
