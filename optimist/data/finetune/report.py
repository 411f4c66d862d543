"""What reading a set of files found: how its columns were read, and all that was left out or cut."""

from collections import Counter
from dataclasses import dataclass, field, fields
from typing import Any

from optimist.utils import console
from optimist.utils.refusals import refuse_new_run

MAX_UNREAD_NAMES = 50


@dataclass
class Report:
    """It is stored with the tokenized examples, so that a cached run warns as the first one did.

    Attributes:
        warnings: For each warning, the number of examples and the places of the first and the last. One about
            no particular example has a count of 0.
        notes: The same for what the summary says, where the data has one clear reading.
        refusals: The same for what a new run may not train on.
        unread: The same for each column, or key of a message, that was not read.
        content: The same for those of them that held text which a model might need.
        absent: The same for each column that the user named and a row did not have.
        marks: The same for each column that was false, which may mean that a reply is wrong.
        settled: Those of them whose meaning other rows show.
        place_for_text: The role that could put more text in the prompt, and the column that it has now.
        columns: For each schema's description, the columns that were read.
        styles: The number of examples by kind and prompt style, as "kind style".
        length_needed: The smallest length at which a dropped example would have had a target.
        cut: How many examples did not fit, and `longest` the most tokens among them.
        added_targets: The ids of the tokenizer's added tokens that are targets.
    """

    warnings: dict[str, list[Any]] = field(default_factory=dict)
    unread: dict[str, list[Any]] = field(default_factory=dict)
    notes: dict[str, list[Any]] = field(default_factory=dict)
    refusals: dict[str, list[Any]] = field(default_factory=dict)
    content: dict[str, list[Any]] = field(default_factory=dict)
    absent: dict[str, list[Any]] = field(default_factory=dict)
    marks: dict[str, list[Any]] = field(default_factory=dict)
    settled: dict[str, None] = field(default_factory=dict)
    place_for_text: tuple[str, str] = ("input", "")
    columns: dict[str, dict[str, None]] = field(default_factory=dict)
    styles: Counter[str] = field(default_factory=Counter)
    length_needed: int | None = None
    cut: int = 0
    longest: int = 0
    added_targets: list[int] = field(default_factory=list)

    def warn(self, warning: str, where: str) -> None:
        """`{}` in the warning stands for the number of examples. Any advice follows ` | `."""
        _count(self.warnings, warning, [1, where, where])

    def note(self, note: str, where: str) -> None:
        _count(self.notes, note, [1, where, where])

    def refuse(self, problem: str, where: str) -> None:
        _count(self.refusals, problem, [1, where, where])

    def add_unread(self, name: str, where: str, is_content: bool) -> None:
        name = self._unread_name(name[:60])
        for entries in (self.unread, self.content) if is_content else (self.unread,):
            _count(entries, name, [1, where, where])

    def add_absent(self, name: str, where: str) -> None:
        _count(self.absent, name, [1, where, where])

    def add_mark(self, name: str, where: str) -> None:
        _count(self.marks, name, [1, where, where])

    def needs_length(self, length: int | None) -> None:
        self.length_needed = min(filter(None, (length, self.length_needed)), default=None)

    def merge(self, other: "Report") -> None:
        if other.content and not self.content:
            self.place_for_text = other.place_for_text
        for kind in ("warnings", "notes", "refusals", "absent", "marks"):
            for key, entry in getattr(other, kind).items():
                _count(getattr(self, kind), key, entry)
        for kind in ("unread", "content"):
            for name, entry in getattr(other, kind).items():
                _count(getattr(self, kind), self._unread_name(name), entry)
        self.settled |= other.settled
        for schema, columns in other.columns.items():
            self.columns.setdefault(schema, {}).update(columns)
        self.styles.update(other.styles)
        self.needs_length(other.length_needed)
        self.cut += other.cut
        self.longest = max(self.longest, other.longest)
        self.added_targets = sorted({*self.added_targets, *other.added_targets})

    def print_warnings(self) -> None:
        for warning, entry in self.warnings.items():
            console.warn(console.printable(_sentence(warning, entry)))

    def raise_refusals(self) -> None:
        for problem, entry in self.refusals.items():
            refuse_new_run(_sentence(problem, entry))

    def description(self) -> str:
        parts = [f"{schema} in {', '.join(names)}" if names else schema for schema, names in self.columns.items()]
        styles = dict.fromkeys(key.split()[1] for key in self.styles if key.split()[1] != "plain")
        text = "; ".join(parts) + (f", in the style {' or '.join(styles)}" if styles else "")
        if self.unread:
            text += f"; not read: {', '.join(self.unread)}"
        for name, (count, _, _) in self.absent.items():
            text += f"; no {name} in {console.plural(count, 'example')}"
        for note, (count, _, _) in self.notes.items():
            text += f"; {note.replace('{}', console.plural(count, 'example'), 1)}"
        return console.printable(text.replace("\n", "\\n"))

    def style_by_kind(self) -> dict[str, str]:
        return {kind: style for kind, style in map(str.split, self.styles)}

    def main_style(self) -> str:
        counts: Counter[str] = Counter()
        for key, count in self.styles.items():
            counts[key.split()[1]] += count
        return counts.most_common(1)[0][0]

    def to_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Report":
        known: dict[str, Any] = {each.name: stored[each.name] for each in fields(cls) if each.name in stored}
        known["styles"] = Counter(stored["styles"])
        return cls(**known)

    def _unread_name(self, name: str) -> str:
        return name if name in self.unread or len(self.unread) < MAX_UNREAD_NAMES else "other columns"


def _sentence(text: str, entry: list[Any]) -> str:
    count, first, _ = entry
    problem, _, advice = text.replace("{}", console.plural(count, "example"), 1).partition(" | ")
    return f"{problem}. The first is {first}. {advice}".strip() if count else problem


def _count(entries: dict[str, list[Any]], key: str, new: list[Any]) -> None:
    """An example counts once, however many of its turns have the problem."""
    entry = entries.get(key)
    if entry is None:
        entries[key] = list(new)
    elif entry[2] != new[2]:
        entry[0] += new[0]
        entry[2] = new[2]
