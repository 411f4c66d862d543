"""Chooses the next token of each row of a batch."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Sampling:
    """As transformers' options of these names. A temperature of 0 takes the most likely token."""

    stop_ids: tuple[int, ...]
    temperature: float = 0.8
    top_k: int | None = 50
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    min_p: float = 0.0
    min_new_tokens: int = 0
    no_repeat_ngram_size: int = 0
    suppress_tokens: Sequence[int] = ()
    bad_words_ids: Sequence[list[int]] = ()

    @classmethod
    def from_generation_config(cls, settings: Mapping[str, Any], is_stated: bool) -> "Sampling":
        """`is_stated` says whether the model came with them. Then what they leave out has transformers' default."""
        stop_ids = tuple(settings["eos_token_id"])
        if not is_stated:
            return cls(stop_ids)
        given = {each.name: settings[each.name] for each in fields(cls) if settings.get(each.name) is not None}
        given["temperature"] = given.get("temperature", 1.0) if settings.get("do_sample") else 0.0
        given["top_k"] = given.get("top_k", 50) or None
        given["stop_ids"] = stop_ids
        return cls(**given)

    def pick(self, logits: Tensor, seen: Sequence[list[int]], new: Sequence[int], draws: Sequence[float]) -> Tensor:
        """The next id for each row of `logits`, which it changes.

        Args:
            seen: Each row's ids so far.
            new: How many of them were generated.
            draws: For each row, a uniform number in (0, 1]. It alone decides, so no row depends on another.
        """
        for row, ids, count in zip(logits, seen, new, strict=True):
            if self.repetition_penalty != 1:
                repeated = torch.tensor(list(set(ids)), device=row.device)
                values = row[repeated]
                row[repeated] = (values / self.repetition_penalty).where(values > 0, values * self.repetition_penalty)
            if banned := [token for token in self._banned(ids, count) if token < len(row)]:
                row[banned] = -torch.inf
        if self.temperature == 0 or self.top_p == 0:
            return logits.argmax(-1)
        weights, candidates = self._candidates(logits)
        totals = weights.cumsum(-1)
        chosen = torch.searchsorted(totals, totals[:, -1:] * totals.new_tensor(draws)[:, None])
        return (chosen if candidates is None else candidates.gather(-1, chosen)).squeeze(-1)

    def _candidates(self, logits: Tensor) -> tuple[Tensor, Tensor | None]:
        """Their weights, and their ids unless those are all in order."""
        candidates = None
        if self.top_k is not None or self.top_p < 1:
            logits, candidates = logits.topk(min(self.top_k or logits.size(-1), logits.size(-1)))
        largest = logits.amax(-1, keepdim=True)
        weights = ((logits - largest) / max(self.temperature, torch.finfo(logits.dtype).tiny)).exp()
        if self.top_p < 1:
            totals = weights.cumsum(-1)
            weights = weights.masked_fill(totals - weights >= self.top_p * totals[:, -1:], 0)
        return (weights.masked_fill(weights < self.min_p, 0) if self.min_p else weights), candidates

    def _banned(self, ids: list[int], new: int) -> Iterator[int]:
        yield from self.suppress_tokens
        if new < self.min_new_tokens:
            yield from self.stop_ids
        size = self.no_repeat_ngram_size
        ngrams = (ids[start : start + size] for start in range(len(ids) - size + 1 if size else 0))
        for *start, last in (*self.bad_words_ids, *ngrams):
            if not start or ids[-len(start) :] == start:
                yield last


def with_stop_ids(settings: dict[str, Any], more: Iterable[int | None]) -> dict[str, Any]:
    """A generation config that also stops at those ids."""
    stated = settings.get("eos_token_id")
    stop_ids = dict.fromkeys([*(stated if isinstance(stated, list) else [stated]), *more])
    return {**settings, "eos_token_id": [token for token in stop_ids if token is not None]}
