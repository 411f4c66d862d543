"""Generates one token at a time, with a KV cache that lasts from one prompt to the next."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from litgpt.generate.base import sample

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


class Decoder:
    """For a model in evaluation mode. Only the part of a prompt that it has not seen before is computed."""

    def __init__(self, model: CausalLM, uses_cache: bool = True) -> None:
        self.model, self.device = model, next(model.parameters()).device
        self.cache: KVCache | None = model.kv_cache() if uses_cache else None
        self.cached_ids: list[int] = []

    def stream(self, prompt: list[int], count: int, sampling: Sampling) -> Iterator[int]:
        """Up to `count` more ids, without the one that stops it."""
        ids = list(prompt)
        for _ in range(count):
            logits = self._next_logits(ids).to(torch.float32, copy=True)
            if not logits.isfinite().all():
                raise FloatingPointError("the model's logits are not finite: its training has diverged.")
            if (penalty := sampling.repetition_penalty) != 1:
                logits[ids] = torch.where(logits[ids] > 0, logits[ids] / penalty, logits[ids] * penalty)
            ids.append(int(sample(logits[None, None], sampling.temperature, sampling.top_k, sampling.top_p)))
            if ids[-1] in sampling.stop_ids:
                return
            yield ids[-1]

    def close(self) -> None:
        if self.cache:
            self.cache.clear()
        self.cached_ids = []

    @torch.no_grad()
    def _next_logits(self, ids: list[int]) -> torch.Tensor:
        inputs = torch.tensor(ids, device=self.device)
        if self.cache is None:
            return self.model(inputs[None], head_fn=lambda hidden, head: head(hidden[0, -1]))
        known = len(os.path.commonprefix([self.cached_ids, ids[:-1]]))
        self.cached_ids = []  # in case it is interrupted
        logits = self.cache.next_logits(inputs, known)
        self.cached_ids = list(ids)
        return logits
