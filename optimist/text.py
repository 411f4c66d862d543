"""Opens users' text files, as any editor may have saved them, and finds what a misspelling meant."""

import codecs
import difflib
import io
from collections.abc import Iterable
from typing import Any, TextIO

# UTF-32's marks begin like UTF-16's, so they come first.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def as_text(stream: Any, encoding: str = "utf-8") -> TextIO:
    """Decodes a buffered stream by its byte-order mark, or else as `encoding`. Every line ends in \\n.

    Undecodable bytes become lone surrogates, so that `first_flaw` can say where they are.
    """
    start = stream.peek(4)
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS.items() if start.startswith(mark)), encoding)
    return io.TextIOWrapper(stream, encoding=encoding, errors="surrogateescape")


def first_invalid_character(text: str) -> int | None:
    """The position of the first character that no text has: an undecodable byte, or the NUL of a binary file."""
    return first_surrogate(text) if "\0" not in text else text.index("\0")


def first_surrogate(text: str) -> int | None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return error.start
    return None


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence with a space before it, or nothing."""
    return "".join(f" Did you mean {near}?" for near in difflib.get_close_matches(word, list(known), n=1))


def differences(before: Any, now: Any, name: str = "") -> list[str]:
    """A phrase for each value that differs between two nested mappings."""
    if isinstance(before, dict) and isinstance(now, dict):
        keys = dict.fromkeys([*before, *now])
        return [line for key in keys for line in differences(before.get(key), now.get(key), f"{name}.{key}")]
    return [] if before == now else [f"{name[1:]} from {before} to {now}".strip()]
