"""The state of the sequences that are being generated: of many for most built-in models, and of one for any model."""

import itertools
import os
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

import psutil
import torch
from torch import Tensor

from optimist.causal_lm import CausalLM, KVCache
from optimist.model.cached_attention import CachedPass, Layers, Prefill, Step

SHARE_OF_FREE_MEMORY = 0.4
GROWTH = 1.25


class Prefilled(NamedTuple):
    """A prompt that has been computed. Any number of rows can start from it."""

    ids: list[int]
    logits: Tensor
    layers: Layers


class RowCache(Protocol):
    def prefill(self, prompts: list[list[int]]) -> list[Prefilled]: ...

    def has_room(self, rows: int, length: int) -> bool:
        """For that many sequences of up to that length."""

    def add(self, prompts: list[Prefilled]) -> None:
        """As the last rows."""

    def step(self, tokens: list[int]) -> Tensor:
        """Adds a token to each row, and returns the logits after it."""

    def remove(self, row: int) -> None:
        """The last row takes its place."""

    def clear(self) -> None: ...


class ManyRows:
    """For a model whose `forward` takes a `CachedPass`. A prompt reuses what it has in common with the last one."""

    def __init__(self, model: CausalLM) -> None:
        self.model = model
        self.device = next(model.parameters()).device
        is_on_gpu = self.device.type == "cuda"
        free = torch.cuda.mem_get_info(self.device)[0] if is_on_gpu else psutil.virtual_memory().available
        self.budget = SHARE_OF_FREE_MEMORY * free
        self.rows: list[list[int]] = []
        self.layers: Layers = []
        self.last: tuple[list[int], Layers] = [], []

    def prefill(self, prompts: list[list[int]]) -> list[Prefilled]:
        last_ids, past = self.last
        if prompts[1:] and not last_ids:  # the others may start with the same system prompt or examples
            return self.prefill(prompts[:1]) + self.prefill(prompts[1:])
        known = [len(os.path.commonprefix([last_ids, ids[:-1]])) for ids in prompts]
        cached = Prefill(list(map(len, prompts)), known, past, self.device)
        new = [ids[start:] for ids, start in zip(prompts, known, strict=True)]
        ends = [end - 1 for end in itertools.accumulate(map(len, new))]
        logits = self._logits(list(itertools.chain(*new)), cached, ends)
        self.last = prompts[-1], cached.layers[-1]
        return list(map(Prefilled, prompts, logits, cached.layers))

    def has_room(self, rows: int, length: int) -> bool:
        ids, layers = self.last
        per_token = sum(tensor.nbytes for pair in layers for tensor in pair) / len(ids)
        return rows * length * per_token * GROWTH <= self.budget

    def add(self, prompts: list[Prefilled]) -> None:
        self._reserve(len(self.rows) + len(prompts), max(len(each.ids) for each in prompts), prompts[0].layers)
        for prompt in prompts:
            self._write(len(self.rows), prompt.layers)
            self.rows.append(list(prompt.ids))

    def step(self, tokens: list[int]) -> Tensor:
        lengths = list(map(len, self.rows))
        self._reserve(len(lengths), max(lengths) + 1, self.layers)
        logits = self._logits(tokens, Step(lengths, self.layers, self.device), slice(None))
        for ids, token in zip(self.rows, tokens, strict=True):
            ids.append(token)
        return logits

    def remove(self, row: int) -> None:
        if len(self.rows) == 1:  # a chat goes on from it
            self.last = self.rows[row], [(keys.clone(), values.clone()) for keys, values in self._read(row)]
        elif row < len(self.rows) - 1:
            self._write(row, self._read(len(self.rows) - 1))
            self.rows[row] = self.rows[-1]
        self.rows.pop()

    def clear(self) -> None:
        self.rows, self.layers = [], []

    def _logits(self, ids: list[int], cached: CachedPass, columns: Any) -> Tensor:
        inputs = torch.tensor([ids], device=self.device)
        return self.model(inputs, head_fn=lambda hidden, head: head(hidden[0, columns]), cached=cached)

    def _read(self, row: int) -> Layers:
        at = slice(row, row + 1), slice(None), slice(len(self.rows[row]))
        return [(keys[at], values[at]) for keys, values in self.layers]

    def _write(self, row: int, layers: Layers) -> None:
        for stored, new in zip(itertools.chain(*self.layers), itertools.chain(*layers), strict=True):
            stored[row, :, : new.size(2)] = new[0]

    def _reserve(self, rows: int, length: int, like: Layers) -> None:
        """The cache grows with its rows, one layer at a time. For a whole context it could take many gigabytes."""
        if self.layers and rows <= len(self.layers[0][0]) and length <= self.layers[0][0].size(2):
            return
        used = max(map(len, self.rows), default=0)
        capacity = int(GROWTH * max(length, used)) + 32
        for index, pair in enumerate(like):
            keys, values = (each.new_zeros(rows, each.size(1), capacity, each.size(3)) for each in pair)
            for new, old in zip((keys, values), self.layers[index] if self.rows else (), strict=False):
                new[: len(self.rows), :, :used] = old[: len(self.rows), :, :used]
            self.layers[index : index + 1] = [(keys, values)]


class WrongCacheError(Exception):
    """A row's logits were not those of a pass without the cache, which has been dropped."""


class OneRow:
    """With the model's own `cache`, or without any. Unless that is known to be exact, it checks each row."""

    def __init__(self, model: CausalLM, cache: KVCache | None) -> None:
        self.model = model
        self.cache = cache
        self.device = next(model.parameters()).device
        self.ids: list[int] = []
        self.cached_ids: list[int] = []
        self.logits: list[Tensor] = []

    @property
    def is_unproven(self) -> bool:
        return self.cache is not None and not self.model.has_exact_kv_cache

    def prefill(self, prompts: list[list[int]]) -> list[Prefilled]:
        return [Prefilled(ids, self._next_logits(ids), []) for ids in prompts]

    def has_room(self, rows: int, length: int) -> bool:
        return rows == 1

    def add(self, prompts: list[Prefilled]) -> None:
        ((ids, logits, _),) = prompts
        self.ids, self.logits = ids, [logits]

    def step(self, tokens: list[int]) -> Tensor:
        self.ids = self.ids + tokens
        logits = self._next_logits(self.ids)
        if self.is_unproven:
            self.logits.append(logits)
        return logits[None]

    def remove(self, row: int) -> None:
        ids = torch.tensor(self.ids, device=self.device)
        if self.is_unproven and not is_as_uncached(self.model, ids, torch.stack(self.logits)):
            self.cache = None
            raise WrongCacheError

    def clear(self) -> None:
        self.logits = []

    def _next_logits(self, ids: list[int]) -> Tensor:
        inputs = torch.tensor(ids, device=self.device)
        known = len(os.path.commonprefix([self.cached_ids, ids[:-1]]))
        self.cached_ids = []  # in case it is interrupted
        if self.cache is not None:
            with suppress(*[Exception] * self.is_unproven):  # a faulty cache may raise any
                logits = self.cache.next_logits(inputs, known).clone()
                if logits.isfinite().all():
                    self.cached_ids = ids
                    return logits
        return _uncached_logits(self.model, inputs, 1)[0]


@torch.no_grad()
def is_as_uncached(model: CausalLM, ids: Tensor, logits: Tensor) -> bool:
    """Whether the logits of the last positions of `ids` are, but for rounding, those of one pass without a cache."""
    expected = _uncached_logits(model, ids, len(logits)).float()
    in_fp32 = logits.dtype == next(model.parameters()).dtype == torch.float32
    tolerance = 1e-3 if in_fp32 and not torch.is_autocast_enabled(ids.device.type) else 0.1
    return bool((logits - expected).abs().max() <= tolerance * (expected.max() - expected.min()))


@torch.no_grad()
def many_rows_work(model: CausalLM) -> bool:
    """Tries two prompts of unequal length that have a common start."""
    ids = [token % model.vocab_size for token in range(1, 1 + min(9, model.max_seq_length))]
    prompts = [ids[:-1], [*ids[:2], ids[-1]]]
    cache = ManyRows(model)
    try:
        cache.add(cache.prefill(prompts))
        logits = cache.step([ids[-1]] * 2)
    except Exception:  # a family that reads its mask or its keys itself may raise any
        return False
    rows = (torch.tensor(row, device=cache.device) for row in cache.rows)
    return all(is_as_uncached(model, row, found[None]) for row, found in zip(rows, logits, strict=True))


def _uncached_logits(model: CausalLM, ids: Tensor, positions: int) -> Tensor:
    return model(ids[None], head_fn=lambda hidden, head: head(hidden[0, -positions:]))
