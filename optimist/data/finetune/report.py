"""What reading a set of files found: how its columns were read, and all that was left out or cut."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from optimist.utils import console

MAX_UNREAD_NAMES = 50


@dataclass
class Report:
    """It is stored with the tokenized examples, so that a cached run warns as the first one did.

    Attributes:
        warnings: For each warning, the number of examples and the places of the first and the last. One about
            no particular example has a count of 0.
        unread: The same for each column of text, or key of a message, that was not read.
        other_columns: Those that were not read and hold no text.
        columns: For each schema's description, the columns that were read.
        styles: The number of examples by kind and prompt style, as "kind style".
        length_needed: The smallest length at which a dropped example would have had a target.
    """

    warnings: dict[str, list[Any]] = field(default_factory=dict)
    unread: dict[str, list[Any]] = field(default_factory=dict)
    other_columns: dict[str, None] = field(default_factory=dict)
    columns: dict[str, dict[str, None]] = field(default_factory=dict)
    styles: Counter[str] = field(default_factory=Counter)
    length_needed: int | None = None

    def warn(self, warning: str, where: str) -> None:
        """`{}` in the warning stands for the number of examples. Any advice follows ` | `."""
        _count(self.warnings, warning, [1, where, where])

    def add_unread(self, name: str, where: str) -> None:
        _count(self.unread, self._unread_name(name[:60]), [1, where, where])

    def needs_length(self, length: int | None) -> None:
        self.length_needed = min(filter(None, (length, self.length_needed)), default=None)

    def merge(self, other: "Report") -> None:
        for warning, entry in other.warnings.items():
            _count(self.warnings, warning, entry)
        for name, entry in other.unread.items():
            _count(self.unread, self._unread_name(name), entry)
        if len(self.other_columns) < MAX_UNREAD_NAMES:
            self.other_columns |= other.other_columns
        for schema, columns in other.columns.items():
            self.columns.setdefault(schema, {}).update(columns)
        self.styles.update(other.styles)
        self.needs_length(other.length_needed)

    def print_warnings(self) -> None:
        if self.unread:
            names = "; ".join(
                f"{name!r} in {console.plural(count, 'example')}, first in {first}"
                for name, (count, first, _) in self.unread.items()
            )
            console.warn(console.printable(f"not read: {names}. data.columns can give a column a role."))
        for warning, (count, first, _) in self.warnings.items():
            problem, _, advice = warning.replace("{}", console.plural(count, "example"), 1).partition(" | ")
            console.warn(console.printable(f"{problem}. The first is {first}. {advice}".strip() if count else problem))

    def description(self) -> str:
        parts = [f"{schema} in {', '.join(names)}" if names else schema for schema, names in self.columns.items()]
        styles = dict.fromkeys(key.split()[1] for key in self.styles if key.split()[1] != "plain")
        text = "; ".join(parts) + (f", in the style {' or '.join(styles)}" if styles else "")
        unread = {**self.unread, **self.other_columns}
        if unread:
            text += f"; not read: {', '.join(unread)}"
        return console.printable(text.replace("\n", "\\n"))

    def style_by_kind(self) -> dict[str, str]:
        return {kind: style for kind, style in map(str.split, self.styles)}

    def main_style(self) -> str:
        counts: Counter[str] = Counter()
        for key, count in self.styles.items():
            counts[key.split()[1]] += count
        return counts.most_common(1)[0][0]

    def to_dict(self) -> dict[str, Any]:
        return {
            "warnings": self.warnings,
            "unread": self.unread,
            "other_columns": self.other_columns,
            "columns": self.columns,
            "styles": self.styles,
            "length_needed": self.length_needed,
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Report":
        fields: dict[str, Any] = stored | {"styles": Counter(stored["styles"])}
        return cls(**fields)

    def _unread_name(self, name: str) -> str:
        return name if name in self.unread or len(self.unread) < MAX_UNREAD_NAMES else "other columns"


def _count(entries: dict[str, list[Any]], key: str, new: list[Any]) -> None:
    """An example counts once, however many of its turns have the problem."""
    entry = entries.get(key)
    if entry is None:
        entries[key] = list(new)
    elif entry[2] != new[2]:
        entry[0] += new[0]
        entry[2] = new[2]
