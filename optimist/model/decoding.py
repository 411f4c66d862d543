"""Generates one token at a time: for `generate`, `chat`, lm-eval's tasks and the sample at the end of a run."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from optimist.causal_lm import CausalLM, KVCache


@dataclass(frozen=True)
class Sampling:
    """As transformers' options of these names. A temperature of 0 takes the most likely token."""

    stop_ids: tuple[int, ...]
    temperature: float = 0.8
    top_k: int | None = 50
    top_p: float = 1.0
    repetition_penalty: float = 1.0

    @classmethod
    def from_generation_config(cls, settings: Mapping[str, Any], is_stated: bool) -> "Sampling":
        """`is_stated` says whether the model came with them. Then what they leave out has transformers' default."""
        stop_ids = tuple(settings["eos_token_id"])
        if not is_stated:
            return cls(stop_ids)
        given = {key: value for key, value in settings.items() if value is not None}
        return cls(
            stop_ids,
            given.get("temperature", 1.0) if given.get("do_sample") else 0.0,
            given.get("top_k", 50) or None,
            given.get("top_p", 1.0),
            given.get("repetition_penalty", 1.0),
        )

    def pick(self, logits: Tensor, seen: Tensor, generator: torch.Generator | None) -> Tensor:
        """The next id for each row of `logits`. `seen` has each row's ids so far."""
        penalty = self.repetition_penalty
        if penalty != 1:
            repeated = logits.gather(-1, seen)
            penalized = torch.where(repeated > 0, repeated / penalty, repeated * penalty)
            logits = logits.scatter(-1, seen, penalized)
        if self.temperature == 0 or self.top_p == 0:
            return logits.argmax(-1)
        if self.top_k is not None:
            values, kept = logits.topk(min(self.top_k, logits.size(-1)))
            logits = torch.full_like(logits, -torch.inf).scatter(-1, kept, values)
        logits = logits / self.temperature
        if self.top_p < 1:
            ascending, order = logits.sort()
            in_tail = ascending.softmax(-1).cumsum(-1) <= 1 - self.top_p
            in_tail[..., -1] = False
            logits = logits.masked_fill(in_tail.scatter(-1, order, in_tail), -torch.inf)
        return torch.multinomial(logits.softmax(-1), 1, generator=generator).squeeze(-1)


def with_stop_ids(settings: dict[str, Any], more: Iterable[int | None]) -> dict[str, Any]:
    """A generation config that also stops at those ids."""
    stated = settings.get("eos_token_id")
    stop_ids = dict.fromkeys([*(stated if isinstance(stated, list) else [stated]), *more])
    return {**settings, "eos_token_id": [token for token in stop_ids if token is not None]}


class Decoder:
    """For a model in evaluation mode. With a `cache`, only the part of a prompt that it has not seen is computed.

    `vocab_size` is the tokenizer's. The head may have more rows, for which there is no text.
    """

    def __init__(self, model: CausalLM, vocab_size: int, cache: KVCache | None) -> None:
        self.model = model
        self.vocab_size = vocab_size
        self.cache = cache
        self.device = next(model.parameters()).device
        self.cached_ids: list[int] = []

    def stream(self, prompt: list[int], count: int, sampling: Sampling, seed: int | None = None) -> Iterator[int]:
        """Up to `count` more ids, without the one that stops it. Without a seed, it draws from torch's random state."""
        generator = None if seed is None else torch.Generator(self.device).manual_seed(seed)
        context = self.model.max_seq_length
        ids = list(prompt)
        start = 0
        for _ in range(count):
            if len(ids) - start > context:  # half is dropped at once, since each move invalidates the cache
                start = len(ids) - max(1, context // 2)
            logits = self._next_logits(ids[start:]).to(torch.float32, copy=True)
            if not logits.isfinite().all():
                raise FloatingPointError("the model's logits are not finite: its training has diverged.")
            logits[self.vocab_size :] = -torch.inf
            token = int(sampling.pick(logits[None], torch.tensor([ids], device=self.device), generator))
            if token in sampling.stop_ids:
                return
            ids.append(token)
            yield token

    def close(self) -> None:
        if self.cache:
            self.cache.clear()
        self.cached_ids = []

    @torch.no_grad()
    def _next_logits(self, ids: list[int]) -> Tensor:
        inputs = torch.tensor(ids, device=self.device)
        if self.cache is None:
            return _uncached_logits(self.model, inputs, 1)[0]
        known = len(os.path.commonprefix([self.cached_ids, ids[:-1]]))
        self.cached_ids = []  # in case it is interrupted
        logits = self.cache.next_logits(inputs, known)
        self.cached_ids = ids
        return logits


def generate(
    model: CausalLM, prompt: list[int], count: int, sampling: Sampling, *, vocab_size: int, seed: int = 42
) -> list[int]:
    """The ids that follow the prompt. Unlike a stream, it can start again without a cache that proves wrong."""

    def decode(cache: KVCache | None) -> list[int]:
        with closing(Decoder(model, vocab_size, cache)) as decoder:
            return list(decoder.stream(prompt, count, sampling, seed))

    was_training = model.training
    model.eval()
    try:
        cache = model.kv_cache()
        if cache is None or model.has_exact_kv_cache:
            return decode(cache)
        with suppress(Exception):  # a faulty cache may raise any
            recorder = _Recorder(cache)
            new = decode(recorder)
            if all(is_as_uncached(model, ids, torch.stack(logits)) for ids, logits in recorder.windows):
                return new
        return decode(None)
    finally:
        model.train(was_training)


@torch.no_grad()
def is_as_uncached(model: CausalLM, ids: Tensor, logits: Tensor) -> bool:
    """Whether the logits of the last positions of `ids` are, but for rounding, those of one pass without a cache."""
    expected = _uncached_logits(model, ids, len(logits)).float()
    in_fp32 = logits.dtype == next(model.parameters()).dtype == torch.float32
    tolerance = 1e-3 if in_fp32 and not torch.is_autocast_enabled(ids.device.type) else 0.1
    return bool((logits - expected).abs().max() <= tolerance * (expected.max() - expected.min()))


def _uncached_logits(model: CausalLM, ids: Tensor, positions: int) -> Tensor:
    return model(ids[None], head_fn=lambda hidden, head: head(hidden[0, -positions:]))


class _Recorder:
    """A `KVCache` that keeps what another returned: for each window of the context, its ids and its last logits."""

    def __init__(self, cache: KVCache) -> None:
        self.cache = cache
        self.windows: list[tuple[Tensor, list[Tensor]]] = []

    def next_logits(self, ids: Tensor, known: int) -> Tensor:
        logits = self.cache.next_logits(ids, known)
        earlier: list[Tensor] = []
        if self.windows and self.windows[-1][0].equal(ids[:-1]):
            _, earlier = self.windows.pop()
        self.windows.append((ids, [*earlier, logits.clone()]))
        return logits

    def clear(self) -> None:
        self.cache.clear()
