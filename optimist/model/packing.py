"""Samples of unequal length in one row of tokens, which attention must keep apart."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from optimist.causal_lm import to_device

LONGEST_SHORT_ROW = 256


@dataclass(frozen=True)
class Packing:
    """Maps one packed row of tokens to slots, which have each sample whole, one after another.

    The two differ where samples share their start. Only attention uses the slots.
    """

    lengths: list[int]
    longest: int
    bounds: Tensor
    """The first slot of each sample, and the number of slots."""
    columns: Tensor
    """For each slot, its column in the packed row."""
    slots: Tensor
    """For each column, a slot that it fills."""
    positions: Tensor
    """For each column, its position in its sample."""
    is_in_order: bool
    """Whether slots and columns are the same, so that nothing needs to be copied."""

    @classmethod
    def from_sequences(cls, sequences: list[np.ndarray], device: torch.device, padded: bool = False) -> "Packing":
        """With `padded`, each sample has as many slots as the longest, for a model that can only take rows."""
        longest = max(map(len, sequences))
        rows = [np.pad(columns, (0, longest - len(columns))) if padded else columns for columns in sequences]
        bounds = np.cumsum([0, *map(len, rows)], dtype=np.int32)
        slots, positions = np.zeros((2, 1 + max(int(columns.max()) for columns in sequences)), np.int64)
        for columns, start in zip(sequences, bounds, strict=False):
            positions[columns] = np.arange(len(columns))
            slots[columns] = start + positions[columns]
        order = np.concatenate(rows)
        bounds_, order_, slots_, positions_ = (to_device(each, device) for each in (bounds, order, slots, positions))
        is_in_order = np.array_equal(order, np.arange(len(slots)))
        return cls(list(map(len, rows)), longest, bounds_, order_, slots_, positions_, is_in_order)

    @cached_property
    def short_rows(self) -> tuple[int, Tensor | None] | None:
        """If the samples fill several short rows of one length: their number, and any additive mask that they need."""
        ends = np.cumsum(self.lengths)
        total = int(ends[-1])
        lengths = (
            int(end) for end in ends if self.longest <= end <= min(LONGEST_SHORT_ROW, total // 2) and not total % end
        )
        length = next((each for each in lengths if np.isin(np.arange(each, total, each), ends).all()), None)
        if length is None or not self.is_in_order:
            return None
        if len(ends) == total // length:
            return len(ends), None
        columns = torch.arange(length, device=self.positions.device)
        distances = columns[:, None] - columns
        allowed = (distances >= 0) & (distances <= self.positions.view(-1, 1, length, 1))
        return total // length, torch.where(allowed, 0.0, -math.inf)

    def by_slot(self, heads: Tensor) -> Tensor:
        """From (1, heads, columns, size) to (slots, heads, size)."""
        by_column = heads.squeeze(0).transpose(0, 1)
        return by_column if self.is_in_order else by_column.index_select(0, self.columns)

    def unpack(self, heads: Tensor) -> list[Tensor]:
        """From (1, heads, columns, size) to (1, heads, length, size) for each sample."""
        return [part[None].transpose(1, 2) for part in self.by_slot(heads).split(self.lengths)]

    def pack(self, by_slot: Tensor) -> Tensor:
        """From (slots, heads, size) to (1, columns, heads, size)."""
        return (by_slot if self.is_in_order else by_slot.index_select(0, self.slots))[None]
