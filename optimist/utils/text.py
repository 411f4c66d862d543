"""Decodes users' text files, and suggests corrections for misspelled names."""

import difflib
import io
import json
from collections.abc import Iterable, Iterator
from typing import Any, TextIO


def as_text(stream: Any, encoding: str = "utf-8") -> TextIO:
    """Decodes a buffered stream by its byte-order mark, or else as `encoding`. Newlines become \\n.

    Undecodable bytes become lone surrogates, so that `first_invalid_character` can locate them.
    """
    marked = json.detect_encoding(stream.peek(4))
    if marked in ("utf-8-sig", "utf-16", "utf-32"):  # the rest are guesses
        encoding = marked
    return io.TextIOWrapper(stream, encoding=encoding, errors="surrogateescape")


def first_invalid_character(text: str) -> int | None:
    """The index of the first NUL, which marks a binary file, or else of the first undecodable byte."""
    return text.index("\0") if "\0" in text else first_surrogate(text)


def first_surrogate(text: str) -> int | None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return error.start
    return None


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A suggestion to append to a message, with a leading space. Empty if no known word is close."""
    matches = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {matches[0]}?" if matches else ""


def differences(before: Any, now: Any, name: str = "") -> list[str]:
    """A phrase for each value that differs between two nested mappings."""
    if isinstance(before, dict) and isinstance(now, dict):
        keys = dict.fromkeys([*before, *now])
        return [line for key in keys for line in differences(before.get(key), now.get(key), f"{name}.{key}")]
    return [] if before == now else [f"{name[1:]} from {before} to {now}".strip()]


def flattened(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
