"""Reads records from JSON and JSON-lines files without holding the file in memory.

The two suffixes are often confused, so one reader accepts both: a sequence of objects, or of lists of objects.
"""

import itertools
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from args import UsageError
from optimist.data.readers import decoding
from optimist.data.readers.record import Record
from optimist.data.sources import SourceFile

_SPACE = re.compile(r"[\s\ufeff]*")
_CHECKED_LINES = 3
_MAX_CHECKED_BLOCKS = 256
_MAX_LISTED_MESSAGES = 10_000
_LONGEST_TOKEN = 16  # an error this close to the buffer's end may be a truncated literal or escape


def read_json(
    source: SourceFile, stream: Any, starts_chat: Callable[[dict[str, Any]], bool] | None = None
) -> Iterator[Record]:
    """With `starts_chat`, a list of messages is one record too."""
    parser = _Parser(source, decoding.read_blocks(source, stream), takes_lists=starts_chat is not None)
    while first := parser.peek():
        if first != "[":
            yield parser.read_record()
            continue
        where = parser.where
        records = parser.read_list()
        record = next(records, None)
        if record is None:
            continue
        if not (starts_chat and starts_chat(record.fields)):
            yield from itertools.chain([record], records)
            continue
        messages = [record.fields, *(each.fields for each in itertools.islice(records, _MAX_LISTED_MESSAGES))]
        if len(messages) > _MAX_LISTED_MESSAGES:
            raise UsageError(f"{where}: this is one list of messages. Give each chat a list of its own.")
        yield Record(where, {"messages": messages})


def refuse_json_lines(source: SourceFile, blocks: Iterator[str]) -> Iterator[str]:
    """Passes on a text file's blocks, unless it starts with JSON objects, whose braces the model would learn."""
    start = list(itertools.islice(blocks, 1))
    if start and start[0].lstrip().startswith("{"):
        newlines = start[0].count("\n")
        while newlines < _CHECKED_LINES and len(start) < _MAX_CHECKED_BLOCKS:
            block = next(blocks, None)
            if block is None:
                break
            start.append(block)
            newlines += block.count("\n")
        lines = "".join(start).lstrip().split("\n")[:_CHECKED_LINES]
        if all(_is_json_object(line) for line in lines if line.strip()):
            raise UsageError(
                f"{source.path} starts with JSON objects, but its name does not say so. "
                "Set --data.format jsonl to read its records, or --data.format text to train on it as it is."
            )
    yield from itertools.chain(start, blocks)


def _is_json_object(line: str) -> bool:
    try:
        return isinstance(json.loads(line), dict)
    except (ValueError, RecursionError):
        return False


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise KeyError(Counter(key for key, _ in pairs).most_common(1)[0][0])
    return fields


class _Parser:
    def __init__(self, source: SourceFile, blocks: Iterator[str], takes_lists: bool) -> None:
        self.path = source.path
        self.blocks = blocks
        self.takes_lists = takes_lists
        self.buffer = ""
        self.position = 0
        self.line = 1
        self.decoder = json.JSONDecoder(object_pairs_hook=_reject_duplicate_keys)

    @property
    def where(self) -> str:
        return f"{self.path}, line {self.line}"

    def error(self, problem: str) -> UsageError:
        return UsageError(f"{self.where}: not valid JSON ({problem}).")

    def peek(self) -> str:
        """The next non-space character, or an empty string at the end of the file."""
        while True:
            self._move_to(_SPACE.match(self.buffer, self.position).end())  # type: ignore[union-attr]
            if self.position < len(self.buffer) or not self._read_more():
                return self.buffer[self.position : self.position + 1]

    def advance(self) -> None:
        self.position += 1

    def read_list(self) -> Iterator[Record]:
        self.advance()
        while self.peek() != "]":
            yield self.read_record()
            if self.peek() == ",":
                self.advance()
            elif self.peek() != "]":
                raise self.error("a comma is missing" if self.peek() else "the list is never closed")
        self.advance()

    def read_record(self) -> Record:
        first = self.peek()
        if not first:
            raise self.error("the list is never closed")
        if first != "{" and not (first == "[" and self.takes_lists):
            raise UsageError(
                f'{self.where}: a record is one JSON object, as in {{"text": "..."}}, but found {first!r}.'
            )
        while True:
            try:
                fields, end = self.decoder.raw_decode(self.buffer, self.position)
                break
            except json.JSONDecodeError as error:
                is_truncated = error.msg.startswith("Unterminated") or error.pos > len(self.buffer) - _LONGEST_TOKEN
                if not (is_truncated and self._read_more()):
                    raise self.error(f"{error.msg.removesuffix(' at')}{self._describe_line(error.pos)}") from error
            except KeyError as error:
                raise UsageError(f"{self.where}: the key {error} is set twice.") from error
            except (ValueError, RecursionError) as error:
                raise self.error("too deep or too long") from error
        record = Record(self.where, fields if first == "{" else {"messages": fields})
        self._move_to(end)
        return record

    def _describe_line(self, position: int) -> str:
        lines = self.buffer.count("\n", self.position, position)
        return f", found on line {self.line + lines}" if lines else ""

    def _move_to(self, position: int) -> None:
        self.line += self.buffer.count("\n", self.position, position)
        self.position = position

    def _read_more(self) -> bool:
        """At least doubles the unread text, so that a long record is parsed only a few times."""
        unread = len(self.buffer) - self.position
        if unread >= decoding.MAX_RECORD_CHARACTERS:
            raise decoding.record_too_large(self.where)
        new, size = [], 0
        while size <= unread:
            block = next(self.blocks, None)
            if not block:
                break
            new.append(block)
            size += len(block)
        if new:
            self.buffer = "".join([self.buffer[self.position :], *new])
            self.position = 0
        return bool(new)
