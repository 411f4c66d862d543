"""What a comparison found, for the terminal and for the page."""

from dataclasses import dataclass, field
from typing import NamedTuple

from optimist.inference.comparison.paired import Difference
from optimist.utils import console

HEADER = ("Data", "Metric", "Examples", "Baseline", "Model", "Difference", "95% interval", "Verdict")


class Finding(NamedTuple):
    data: str
    metric: str
    examples: int
    difference: Difference
    lower_is_better: bool | None

    def cells(self) -> tuple[str, ...]:
        value, baseline, low, high = self.difference
        form = ".1%" if self.metric == "accuracy" else ".4f" if max(abs(value), abs(baseline)) < 1000 else ".4g"
        interval = "" if low is None or high is None else f"{low:+{form}} to {high:+{form}}"
        figures = f"{self.examples:,}", f"{baseline:{form}}", f"{value:{form}}", f"{value - baseline:+{form}}", interval
        return self.data, self.metric, *figures, self.difference.verdict(self.lower_is_better)


@dataclass
class Example:
    """`losses` and `replies` are the baseline's and the model's. `references` are by their titles."""

    title: str
    losses: tuple[float, float]
    prompt: str
    references: dict[str, str]
    replies: list[str] = field(default_factory=list)


@dataclass
class Findings:
    rows: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    examples: list[Example] = field(default_factory=list)

    def as_text(self) -> str:
        table = [HEADER, *(row.cells() for row in self.rows)]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]
        return console.printable("\n".join([*lines, *self.notes]))
