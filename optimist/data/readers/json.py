"""Reads records from JSON and JSON-lines files without holding the file in memory.

Files of either kind go by either name, so one reader takes both: a series of objects, or of lists of them.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from args import UsageError
from optimist.data.readers import decoding
from optimist.data.readers.record import Record
from optimist.data.sources import SourceFile

_SPACE = re.compile(r"[\s\ufeff]*")
_LONGEST_TOKEN = 16  # an error this near the buffer's end may be a literal or an escape that is cut in two


def read_json(source: SourceFile, stream: Any) -> Iterator[Record]:
    text = _Text(source, decoding.blocks(source, stream))
    while first := text.peek():
        if first != "[":
            yield text.record()
            continue
        text.advance()
        while text.peek() != "]":
            yield text.record()
            if text.peek() == ",":
                text.advance()
            elif text.peek() != "]":
                raise text.invalid("the list goes on without a comma" if text.peek() else "the list is never closed")
        text.advance()


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise KeyError(Counter(key for key, _ in pairs).most_common(1)[0][0])
    return fields


class _Text:
    def __init__(self, source: SourceFile, blocks: Iterator[str]) -> None:
        self.path, self.blocks = source.path, blocks
        self.buffer, self.position, self.line = "", 0, 1
        self.decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)

    @property
    def where(self) -> str:
        return f"{self.path}, line {self.line}"

    def invalid(self, problem: str) -> UsageError:
        return UsageError(f"{self.where}: not valid JSON ({problem}).")

    def peek(self) -> str:
        """The next character that is no space, or nothing at the end."""
        while True:
            self._move_to(_SPACE.match(self.buffer, self.position).end())  # type: ignore[union-attr]
            if self.position < len(self.buffer) or not self._read_more():
                return self.buffer[self.position : self.position + 1]

    def advance(self) -> None:
        self.position += 1

    def record(self) -> Record:
        if (first := self.peek()) != "{":
            raise self.invalid(f'a record is one object, as in {{"text": "..."}}, and here is {first or "the end"!r}')
        while True:
            try:
                fields, end = self.decoder.raw_decode(self.buffer, self.position)
                break
            except json.JSONDecodeError as error:
                cut_short = error.msg.startswith("Unterminated") or error.pos > len(self.buffer) - _LONGEST_TOKEN
                if not (cut_short and self._read_more()):
                    raise self.invalid(f"{error.msg.removesuffix(' at')}{self._lines_down(error.pos)}") from error
            except KeyError as error:
                raise UsageError(f"{self.where}: the key {error} is set twice.") from error
            except (ValueError, RecursionError) as error:
                raise self.invalid("too deep or too long") from error
        record = Record(self.where, fields)
        self._move_to(end)
        return record

    def _lines_down(self, position: int) -> str:
        lines = self.buffer.count("\n", self.position, position)
        return f", found on line {self.line + lines}" if lines else ""

    def _move_to(self, position: int) -> None:
        self.line += self.buffer.count("\n", self.position, position)
        self.position = position

    def _read_more(self) -> bool:
        """At least doubles what is unread, so that a long record is parsed only a few times."""
        unread = len(self.buffer) - self.position
        if unread >= decoding.MAX_RECORD_CHARACTERS:
            raise decoding.too_large(self.where)
        new, size = [], 0
        while size <= unread and (block := next(self.blocks, None)):
            new.append(block)
            size += len(block)
        if new:
            self.buffer, self.position = "".join([self.buffer[self.position :], *new]), 0
        return bool(new)
