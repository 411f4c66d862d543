"""Samples of unequal length in one row of tokens, which attention must keep apart."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Packing:
    """Maps one packed row of tokens to batches of sequences for attention. Other layers use the packed row."""

    shapes: list[tuple[int, int]]
    """The (sequences, length) of each batch."""
    columns: Tensor
    """For each slot of the flattened batches, its column in the packed row."""
    slots: Tensor
    """For each column, a slot that it fills."""
    positions: Tensor
    """For each column, its position in its sequence."""
    is_in_order: bool
    """Whether slots and columns are the same, so that nothing needs to be copied."""

    @classmethod
    def from_sequences(
        cls, sequences: list[np.ndarray], device: torch.device, as_one_batch: bool | None = None
    ) -> "Packing":
        """Makes one batch per sequence on a CPU, and on a GPU a single one, whose right padding is causally masked."""
        as_one_batch = device.type != "cpu" if as_one_batch is None else as_one_batch
        longest = max(map(len, sequences))
        shapes = [(len(sequences), longest)] if as_one_batch else [(1, len(columns)) for columns in sequences]
        padded = [np.pad(columns, (0, longest - len(columns))) if as_one_batch else columns for columns in sequences]
        slots, positions = np.zeros((2, 1 + max(int(columns.max()) for columns in sequences)), np.int64)
        start = 0
        for columns, row in zip(sequences, padded, strict=True):
            positions[columns] = np.arange(len(columns))
            slots[columns] = start + positions[columns]
            start += len(row)
        order = np.concatenate(padded)

        def place(indices: np.ndarray) -> Tensor:  # MPS might read an array after it is freed
            return torch.from_numpy(indices).to(device, non_blocking=device.type == "cuda")

        return cls(shapes, place(order), place(slots), place(positions), np.array_equal(order, np.arange(len(slots))))

    def unpack(self, heads: Tensor) -> list[Tensor]:
        """From (1, heads, columns, size) to a list of (sequences, heads, length, size)."""
        by_slot = heads.squeeze(0).transpose(0, 1)
        by_slot = by_slot if self.is_in_order else by_slot.index_select(0, self.columns)
        parts = by_slot.split([count * length for count, length in self.shapes])
        return [part.unflatten(0, shape).transpose(1, 2) for part, shape in zip(parts, self.shapes, strict=True)]

    def pack(self, batches: list[Tensor]) -> Tensor:
        """From a list of (sequences, length, heads, size) to (1, columns, heads, size)."""
        by_slot = torch.cat([batch.flatten(0, 1) for batch in batches])
        return (by_slot if self.is_in_order else by_slot.index_select(0, self.slots))[None]
