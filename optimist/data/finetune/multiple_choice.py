"""Multiple-choice questions: parsing answers and text records, and rendering prompts."""

import itertools
import re
import string
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from args import UsageError
from optimist.data.finetune.conversation import Conversation, reply, request
from optimist.data.finetune.row import Row
from optimist.data.readers.record import Record, format_names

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

    def conversation(self) -> Conversation:
        options = tuple(map(self.reply, range(len(self.options))))
        answer = () if self.answer is None else (reply(options[self.answer]),)
        return Conversation("choice", (request(self.prompt()), *answer), options=options)

    def _option(self, index: int) -> str:
        return f"{LETTERS[index]}. {self.options[index]}"


def infer_mmlu_header(rows: list[list[str]]) -> list[str] | None:
    """MMLU's files have no header: a question, four options and a letter."""
    is_mmlu = all(len(row) == 6 for row in rows) and all(row[5].strip() in ("A", "B", "C", "D") for row in rows)
    return ["question", "A", "B", "C", "D", "answer"] if is_mmlu else None


class Options(NamedTuple):
    texts: list[str]
    labels: list[str] | None = None
    """What the row itself calls them."""


def read_options(row: Row, value: Any, column: str) -> Options:
    """From a list of texts, a mapping from labels to texts, or labels and texts as ARC has them."""
    labels = None
    if isinstance(value, dict) and set(value) == {"label", "text"} and all(isinstance(v, list) for v in value.values()):
        labels, value = value["label"], value["text"]
    elif isinstance(value, dict):
        labels = sorted(value, key=lambda key: (len(str(key).strip()), str(key).strip().upper()))
        value = [value[label] for label in labels]
    elif isinstance(value, list) and value and all(isinstance(each, dict) for each in value):
        label, text = ("key", "value") if "key" in value[0] else ("label", "text")
        if not all(label in each and text in each for each in value):
            raise row.error(f"each option in {column!r} needs a label and a text, or a key and a value.")
        for each in value:
            for key in each.keys() - {label, text}:
                row.leave_unread(f"{column}.{key}", each[key])
        by_label = {each[label]: each[text] for each in value if isinstance(each[label], str | int)}
        return read_options(row, by_label if len(by_label) == len(value) else None, column)
    if not isinstance(value, list):
        raise row.error(f"{column!r} must be a list of options, or a mapping from labels to them.")
    if labels is not None:
        labels = [str(label).strip().upper() for label in labels]
        if not len(set(labels)) == len(labels) == len(value):
            raise row.error(f"each option needs a label of its own, and the labels are {format_names(labels)}.")
    texts = [row.record.as_text(option, "an option").strip() for option in value]
    while texts and not texts[-1]:  # a question with fewer options than the table has columns
        texts.pop()
    if "" in texts:
        raise row.error(f"option {LETTERS[min(texts.index(''), 25)]} is empty.")
    if not 2 <= len(texts) <= len(LETTERS):
        raise row.error(f"a question needs from 2 to {len(LETTERS)} options, and this has {len(texts)}.")
    return Options(texts, labels)


def read_answer(row: Row, column: str, options: Options) -> str | None:
    """None for an unlabeled question, whose answer is empty or -1."""
    value = row.value(column, required=False)
    answer = row.record.as_text(value, column).strip()
    is_option_text = isinstance(value, str) and answer in options.texts
    return answer if answer and (is_option_text or answer not in ("-1", "-1.0")) else None


def _by_label(answer: str, options: Options) -> int | None:
    labels = (options.labels or [])[: len(options.texts)]
    label = answer.upper().removesuffix(".0")
    return labels.index(label) if label in labels else None


def _by_letter(answer: str, options: Options) -> int | None:
    match = re.fullmatch(r"\(?([A-Za-z])(?:[.)]\s*(.*))?", answer, re.DOTALL)
    if not match:
        return None
    index = _by_label(match[1], options) if "".join(options.labels or "").isalpha() else LETTERS.index(match[1].upper())
    is_valid = index is not None and index < len(options.texts) and match[2] in (None, "", options.texts[index])
    return index if is_valid else None


def _by_text(answer: str, options: Options) -> int | None:
    return options.texts.index(answer) if answer in options.texts else None


def _by_number(answer: str, options: Options, first: int = 0) -> int | None:
    match = re.fullmatch(r"([0-9]{1,2})(\.0*)?", answer)
    return int(match[1]) - first if match and 0 <= int(match[1]) - first < len(options.texts) else None


def _by_letter_or_text(answer: str, options: Options) -> int | None:
    candidates = {_by_letter(answer, options), _by_text(answer, options)} - {None}
    return candidates.pop() if len(candidates) == 1 else None


FORMS: dict[str, Callable[[str, Options], int | None]] = {"letter": _by_letter, "text": _by_text}
FORMS |= {"from_0": _by_number, "from_1": partial(_by_number, first=1)}
FORMS |= {"label": _by_label, "letter or text": _by_letter_or_text}


def select_answer_form(rows: Iterable[tuple[Record, str | None, Options]], asked: str, preferred: str = "") -> str:
    """The one form that fits the answers of all rows. The `preferred` one outranks all others but the text.

    A single row can be ambiguous: a letter may be an option's text, and 2 may mean the second option or the third.
    """
    failures = dict.fromkeys((name for name in FORMS if asked in ("auto", name)), 0)
    first_failures: dict[str, tuple[Record, str, int]] = {}
    conflicts: dict[tuple[str, str], tuple[Record, str, int, int]] = {}
    for record, answer, options in rows:
        if answer is None:
            continue
        indices = {}
        for name in failures:
            index = FORMS[name](answer, options)
            if index is None:
                failures[name] += 1
                first_failures.setdefault(name, (record, answer, len(options.texts)))
            elif not failures[name]:
                indices[name] = index
        for one, other in itertools.permutations(indices, 2):
            if indices[one] != indices[other]:
                conflicts.setdefault((one, other), (record, answer, indices[one], indices[other]))

    name = preferred if failures.get(preferred) == 0 else min(failures, key=failures.__getitem__)
    if failures[name]:
        record, text, count = first_failures[name]
        raise record.error(
            f"the answer {text[:40]!r} names none of the {count} options "
            f"in the form {name}, which {'fits most rows' if asked == 'auto' else 'data.answer_form asks for'}."
        )
    rivals = ("text",) if name == preferred else ("letter", "text", "from_0", "from_1")
    for other in rivals:
        if failures.get(other) == 0 and (name, other) in conflicts:
            record, text, one_index, other_index = conflicts[name, other]
            raise record.error(
                f"the answer {text[:40]!r} could be option {LETTERS[one_index]} or {LETTERS[other_index]}, "
                f"and no row decides it. Set --data.answer_form {name} or {other}."
            )
    return name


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
        question = _parse_record(part)
        if question is None:
            raise UsageError(
                f"{where}: a record is a question, lines from `A. text` on, `Answer:` with the letter of one of them "
                f"and optionally its text, and {RECORD_END}. To train on the file as prose, set --data.shape text."
            )
        yield where, question


def _parse_record(record: str) -> Question | None:
    record = record.strip().lstrip("\ufeff").strip()
    answer = _ANSWER.search(record)
    if not answer:
        return None
    body = record[: answer.start()]
    marks = list(_OPTION.finditer(body))
    first = max((index for index, mark in enumerate(marks) if mark[1] == "A"), default=len(marks))
    marks = marks[first:]
    if len(marks) < 2 or "".join(mark[1] for mark in marks) != LETTERS[: len(marks)]:
        return None
    ends = [*(mark.start() for mark in marks[1:]), len(body)]
    options = [body[mark.end() : end].strip() for mark, end in zip(marks, ends, strict=True)]
    index = _by_letter(f"{answer[1]}. {answer[2] or ''}".strip(), Options(options))
    return None if index is None else Question(body[: marks[0].start()].strip(), options, index)
