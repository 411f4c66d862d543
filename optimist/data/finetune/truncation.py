"""Cuts an example's sequences to the run's length, and reports each cut."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from optimist.data.finetune.report import Report
from optimist.data.finetune.samples import Choice, Sample
from optimist.data.finetune.segment_ids import Encoded


class TokenizedExample(NamedTuple):
    """The samples of one example. A dropped example has none."""

    samples: list[Sample]
    choice: Choice | None = None
    keys: tuple[int, int] = (0, 0)
    """Hashes of its prompt and of all its text, which are the same for every model."""


@dataclass(frozen=True)
class Truncation:
    """For the example at `where`."""

    length: int
    mask_prompt: bool
    report: Report
    where: str

    def windows(self, text: Encoded) -> TokenizedExample:
        ids, is_target = text
        starts = range(0, len(ids) - 1, self.length)
        return TokenizedExample([Sample(ids, is_target, n, min(n + self.length + 1, len(ids))) for n in starts])

    def cut_end(self, sequences: list[Encoded], is_cut: bool = False) -> TokenizedExample:
        samples = []
        for ids, is_reply in sequences:
            is_target = is_reply if self.mask_prompt else np.ones_like(is_reply)
            targets = np.flatnonzero(is_target[1:]) + 1
            kept = targets[targets <= self.length]
            if kept.size:
                samples.append(Sample(ids, is_target, 0, int(kept[-1]) + 1))
            elif targets.size:
                self.report.needs_length(int(targets[0]))
        longest = max(len(ids) - 1 for ids, _ in sequences)
        if is_cut or longest > self.length:
            self._count_cut(longest)
        if not samples:
            self.report.warn(f"dropped {{}} whose reply starts after {self.length:,} tokens", self.where)
        elif is_cut or longest > self.length:
            self.report.warn(f"truncated the end of {{}} of more than {self.length:,} tokens", self.where)
        return TokenizedExample(samples)

    def cut_question(self, by_option: list[Encoded], answer: int) -> TokenizedExample:
        ids, is_reply = by_option[answer]
        options = [option_ids[is_option][:-1] for option_ids, is_option in by_option]  # scored without EOS
        longest = max(map(len, options))
        prompt = ids[~is_reply]
        if len(prompt) + longest > self.length:
            self._count_cut(len(prompt) + longest)
        if longest >= self.length:
            self.report.needs_length(longest + 1)
            self.report.warn(f"dropped {{}} with an option of {self.length:,} tokens or more", self.where)
            return TokenizedExample([])
        start = max(0, len(prompt) + longest - self.length)
        if start:
            self.report.warn(f"truncated the start of {{}} of more than {self.length:,} tokens", self.where)
        is_target = is_reply if self.mask_prompt else np.ones_like(is_reply)
        return TokenizedExample([Sample(ids, is_target, start, len(ids))], Choice(prompt[start:], options, answer))

    def _count_cut(self, tokens: int) -> None:
        self.report.cut += 1
        self.report.longest = max(self.report.longest, tokens, self.length + 1)
