"""Multiple-choice questions: their answers in any form, their text records, and their prompts."""

import re
import string
from collections.abc import Callable, Iterator
from dataclasses import dataclass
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
    """From 0. None where the question is unlabelled."""

    def prompt(self) -> str:
        return "\n".join([self.question, *(self._option(index) for index in range(len(self.options))), "Answer:"])

    def reply(self, index: int) -> str:
        return " " + self._option(index)

    def _option(self, index: int) -> str:
        return f"{LETTERS[index]}. {self.options[index]}"


def implied_header(rows: list[list[str]]) -> list[str] | None:
    """MMLU's files have no header: a question, four options and a letter."""
    is_mmlu = all(len(row) == 6 for row in rows) and all(row[5].strip() in ("A", "B", "C", "D") for row in rows)
    return ["question", "A", "B", "C", "D", "answer"] if is_mmlu else None


def _by_letter(answer: str, options: list[str]) -> int | None:
    match = re.fullmatch(r"\(?([A-Za-z])(?:[.)]\s*(.*))?", answer, re.DOTALL)
    index = LETTERS.index(match[1].upper()) if match else len(options)
    return index if match and index < len(options) and (match[2] or options[index]) == options[index] else None


def _by_text(answer: str, options: list[str]) -> int | None:
    return options.index(answer) if answer in options else None


def _by_number(first: int) -> Callable[[str, list[str]], int | None]:
    def read(answer: str, options: list[str]) -> int | None:
        match = re.fullmatch(r"([0-9]{1,2})(\.0*)?", answer)
        return int(match[1]) - first if match and 0 <= int(match[1]) - first < len(options) else None

    return read


def _by_letter_or_text(answer: str, options: list[str]) -> int | None:
    readings = {_by_letter(answer, options), _by_text(answer, options)} - {None}
    return readings.pop() if len(readings) == 1 else None


_FORMS = {"letter": _by_letter, "text": _by_text, "from_0": _by_number(0), "from_1": _by_number(1)}


def with_answers(parts: list[tuple[Record, str, list[str]]], column: str, form: str) -> list[Question]:
    """Reads the answers in the one form that fits every row: a letter may be an option's text, and 2 the second or
    the third. `parts` are each row's record, question and options."""
    labelled = {}
    for row, (record, _, options) in enumerate(parts):
        value = record.value(column, required=False)
        answer = record.as_text(value, column).strip()
        if answer and (answer not in ("-1", "-1.0") or (isinstance(value, str) and answer in options)):
            labelled[row] = (answer, options)

    def read_all(read: Callable[[str, list[str]], int | None]) -> dict[int, Any]:
        return {row: read(*each) for row, each in labelled.items()}

    readings = {name: read_all(read) for name, read in _FORMS.items() if form in ("auto", name)}
    if form == "auto" and all(None in answers.values() for answers in readings.values()):
        readings["letter or text"] = read_all(_by_letter_or_text)
    name, answers = min(readings.items(), key=lambda reading: list(reading[1].values()).count(None))
    for row, answer in answers.items():
        if answer is None:
            raise parts[row][0].error(
                f"the answer {labelled[row][0][:40]!r} names none of the {len(labelled[row][1])} options "
                f"in the form {name}, which {'fits most rows' if form == 'auto' else 'data.answer_form asks for'}."
            )
    for other, rival in readings.items():
        if None not in rival.values() and rival != answers:
            row = next(row for row in answers if rival[row] != answers[row])
            raise parts[row][0].error(
                f"the answer {labelled[row][0][:40]!r} could be option {LETTERS[answers[row]]} or "
                f"{LETTERS[rival[row]]}, and no row settles it. Set --data.answer_form {name} or {other}."
            )
    return [Question(question.strip(), options, answers.get(row)) for row, (_, question, options) in enumerate(parts)]


def starts_with_a_record(text: str) -> bool:
    """Whether either of the first two is one, so that a faulty first record is reported and not taken for prose."""
    return RECORD_END in text and any(_parse(part) for part in text.split(RECORD_END, 2)[:2])


def read_text_records(text: str, path: Path) -> Iterator[tuple[str, Question]]:
    """A record is a question, lines from `A. text` on, and `Answer: X` or `Answer: X. text`, ended by `RECORD_END`."""
    line = 1
    for part in text.split(RECORD_END):
        where = f"{path}, line {line + part.count(chr(10), 0, len(part) - len(part.lstrip()))}"
        line += part.count("\n")
        if not part.replace("\ufeff", "").strip():
            continue
        if (question := _parse(part)) is None:
            raise UsageError(
                f"{where}: a record is a question, lines from `A. text` on, `Answer:` with the letter of one of them "
                f"and perhaps its text, and {RECORD_END}. To train on the file as prose, set --data.shape text."
            )
        yield where, question


def _parse(record: str) -> Question | None:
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
