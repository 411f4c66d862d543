"""Multiple-choice questions: parsing answers and text records, and rendering prompts."""

import re
import string
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from args import UsageError
from optimist.data.readers.record import Record

LETTERS = string.ascii_uppercase
RECORD_END = "<|endoftext|>"

_OPTION = re.compile(r"^[ \t]*([A-Z])\.[ \t]", re.MULTILINE)
_ANSWER = re.compile(r"\n[ \t]*Answer:[ \t]*([A-Z])(?:\.(.*))?\Z", re.DOTALL | re.IGNORECASE)


@dataclass(frozen=True)
class Question:
    question: str
    options: list[str]
    answer: int | None
    """The correct option's index, or None if the question is unlabeled."""

    def prompt(self) -> str:
        return "\n".join([self.question, *(self._option(index) for index in range(len(self.options))), "Answer:"])

    def reply(self, index: int) -> str:
        return " " + self._option(index)

    def _option(self, index: int) -> str:
        return f"{LETTERS[index]}. {self.options[index]}"


def infer_mmlu_header(rows: list[list[str]]) -> list[str] | None:
    """MMLU's files have no header: a question, four options and a letter."""
    is_mmlu = all(len(row) == 6 for row in rows) and all(row[5].strip() in ("A", "B", "C", "D") for row in rows)
    return ["question", "A", "B", "C", "D", "answer"] if is_mmlu else None


def _by_letter(answer: str, options: list[str]) -> int | None:
    if not (match := re.fullmatch(r"\(?([A-Za-z])(?:[.)]\s*(.*))?", answer, re.DOTALL)):
        return None
    index, text = LETTERS.index(match[1].upper()), match[2]
    return index if index < len(options) and text in (None, "", options[index]) else None


def _by_text(answer: str, options: list[str]) -> int | None:
    return options.index(answer) if answer in options else None


def _by_number(answer: str, options: list[str], first: int = 0) -> int | None:
    match = re.fullmatch(r"([0-9]{1,2})(\.0*)?", answer)
    return int(match[1]) - first if match and 0 <= int(match[1]) - first < len(options) else None


def _by_letter_or_text(answer: str, options: list[str]) -> int | None:
    candidates = {_by_letter(answer, options), _by_text(answer, options)} - {None}
    return candidates.pop() if len(candidates) == 1 else None


_PARSERS: dict[str, Callable[..., int | None]] = {"letter": _by_letter, "text": _by_text}
_PARSERS |= {"from_0": _by_number, "from_1": partial(_by_number, first=1)}


def parse_questions(rows: list[tuple[Record, str, list[str]]], column: str, form: str) -> list[Question]:
    """Builds questions from (record, question, options) rows, parsing the answers in the one form that fits all.

    A single row can be ambiguous: a letter may be an option's text, and 2 may mean the second option or the third.
    """
    labeled = {}
    for row, (record, _, options) in enumerate(rows):
        value = record.value(column, required=False)
        answer = record.as_text(value, column).strip()
        is_option_text = isinstance(value, str) and answer in options
        if answer and (is_option_text or answer not in ("-1", "-1.0")):  # -1 means unlabeled
            labeled[row] = (answer, options)

    def read_all(read: Callable[..., int | None]) -> dict[int, Any]:
        return {row: read(*each) for row, each in labeled.items()}

    candidates = {name: read_all(read) for name, read in _PARSERS.items() if form in ("auto", name)}
    if form == "auto" and all(None in answers.values() for answers in candidates.values()):
        candidates["letter or text"] = read_all(_by_letter_or_text)
    name, answers = min(candidates.items(), key=lambda candidate: list(candidate[1].values()).count(None))
    for row, answer in answers.items():
        if answer is None:
            raise rows[row][0].error(
                f"the answer {labeled[row][0][:40]!r} names none of the {len(labeled[row][1])} options "
                f"in the form {name}, which {'fits most rows' if form == 'auto' else 'data.answer_form asks for'}."
            )
    for other, other_answers in candidates.items():
        if None not in other_answers.values() and other_answers != answers:
            row = next(row for row in answers if other_answers[row] != answers[row])
            raise rows[row][0].error(
                f"the answer {labeled[row][0][:40]!r} could be option {LETTERS[answers[row]]} or "
                f"{LETTERS[other_answers[row]]}, and no row decides it. Set --data.answer_form {name} or {other}."
            )
    return [Question(question.strip(), options, answers.get(row)) for row, (_, question, options) in enumerate(rows)]


def starts_with_record(text: str) -> bool:
    """Tries the first two records, so that a malformed first one is reported instead of read as prose."""
    return RECORD_END in text and any(_parse_record(part) for part in text.split(RECORD_END, 2)[:2])


def read_text_records(text: str, path: Path) -> Iterator[tuple[str, Question]]:
    """A record is a question, lines from `A. text` on, and `Answer: X` or `Answer: X. text`, ended by `RECORD_END`."""
    line = 1
    for part in text.split(RECORD_END):
        blank_lines = part.removesuffix(part.lstrip()).count("\n")
        where = f"{path}, line {line + blank_lines}"
        line += part.count("\n")
        if not part.replace("\ufeff", "").strip():
            continue
        if (question := _parse_record(part)) is None:
            raise UsageError(
                f"{where}: a record is a question, lines from `A. text` on, `Answer:` with the letter of one of them "
                f"and optionally its text, and {RECORD_END}. To train on the file as prose, set --data.shape text."
            )
        yield where, question


def _parse_record(record: str) -> Question | None:
    record = record.strip().lstrip("\ufeff").strip()
    if not (answer := _ANSWER.search(record)):
        return None
    body = record[: answer.start()]
    marks = list(_OPTION.finditer(body))
    first = max((index for index, mark in enumerate(marks) if mark[1] == "A"), default=len(marks))
    marks = marks[first:]
    if len(marks) < 2 or "".join(mark[1] for mark in marks) != LETTERS[: len(marks)]:
        return None
    ends = [*(mark.start() for mark in marks[1:]), len(body)]
    options = [body[mark.end() : end].strip() for mark, end in zip(marks, ends, strict=True)]
    index = _by_letter(f"{answer[1]}. {answer[2] or ''}".strip(), options)
    return None if index is None else Question(body[: marks[0].start()].strip(), options, index)
