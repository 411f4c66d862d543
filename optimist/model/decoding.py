"""Generates for a stream of prompts at once: for `generate`, `chat`, lm-eval's tasks and the samples of a run."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from args import UsageError
from optimist.causal_lm import CausalLM
from optimist.model.built_in import BuiltInLM
from optimist.model.row_caches import ManyRows, OneRow, Prefilled, RowCache, WrongCacheError
from optimist.model.sampling import Sampling

BATCH_SIZE = 64
PREFILL_TOKENS = 2048  # prompts are computed ahead of their turn, so that a free row never costs a pass of its own


@dataclass(frozen=True)
class Prompt:
    """
    Attributes:
        seed: Any integers from 0, such as a seed and a row. With the sample's number they decide all its draws.
        is_finished: Ends a sample by its new ids, as at a stop string.
    """

    ids: list[int]
    max_new_tokens: int
    seed: tuple[int, ...] = (0,)
    samples: int = 1
    is_finished: Callable[[list[int]], bool] | None = None


@dataclass
class Completion:
    """
    Attributes:
        ids: The new ones, with any that stopped it.
        log_probs: Theirs under the model itself, before any temperature, penalty or truncation.
        end: A stop token, `is_finished`, `max_new_tokens`, or the end of the model's context.
    """

    ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    end: Literal["stop", "finished", "length", "context"] | None = None

    @property
    def text_ids(self) -> list[int]:
        return self.ids[:-1] if self.end == "stop" else self.ids


class _Row:
    def __init__(self, prompt: Prompt, sample: int) -> None:
        self.prompt = prompt
        self.ids = list(prompt.ids)
        self.completion = Completion()
        self.random = np.random.default_rng(np.random.SeedSequence(prompt.seed, spawn_key=[sample]))


class Decoder:
    """For a model in evaluation mode, whose `max_seq_length` is its context. Waiting rows replace finished ones.

    Args:
        vocab_size: The tokenizer's. The head may have more rows, for which there is no text.
        batch_size: The most rows at once. There are fewer where memory is short, and one if the model cannot batch.
        uses_cache: False for a sharded model.
    """

    def __init__(self, model: CausalLM, vocab_size: int, batch_size: int = BATCH_SIZE, uses_cache: bool = True) -> None:
        self.model = model
        self.vocab_size = vocab_size
        self.cache: RowCache
        if uses_cache and isinstance(model, BuiltInLM) and model.generates_in_batches():
            self.cache, self.batch_size, self.prefill_tokens = ManyRows(model), batch_size, PREFILL_TOKENS
        else:
            self.cache = OneRow(model, model.kv_cache() if uses_cache else None)
            self.batch_size = self.prefill_tokens = 1

    def check_fits(self, ids: list[int]) -> None:
        context = self.model.max_seq_length
        if len(ids) > context:
            raise UsageError(f"the prompt takes {len(ids):,} tokens, and the model's context is {context:,}.")

    def complete(self, prompts: Iterable[Prompt], sampling: Sampling) -> Iterator[list[Completion]]:
        """Each prompt's samples, in the order of the prompts. It reads only a few batches ahead."""
        if not isinstance(self.cache, OneRow):
            yield from self._in_order(prompts, sampling)
            return
        for prompt in prompts:
            try:
                (samples,) = self._in_order([prompt], sampling)
            except WrongCacheError:
                (samples,) = self._in_order([prompt], sampling)
            yield samples

    def stream(self, prompt: Prompt, sampling: Sampling) -> Iterator[int]:
        """One sample's ids as they come, without the one that stops it."""
        row = _Row(prompt, 0)
        with suppress(WrongCacheError):  # it is too late for this reply, and the next will do without
            for _ in self._steps(iter([[row]]), sampling):
                if row.completion.end != "stop":
                    yield row.ids[-1]

    def _in_order(self, prompts: Iterable[Prompt], sampling: Sampling) -> Iterator[list[Completion]]:
        begun: deque[list[Completion]] = deque()

        def rows_of(prompt: Prompt) -> list[_Row]:
            rows = [_Row(prompt, sample) for sample in range(prompt.samples)]
            begun.append([row.completion for row in rows])
            return rows

        for _ in self._steps(map(rows_of, prompts), sampling):
            while begun and all(completion.end for completion in begun[0]):
                yield begun.popleft()

    def _steps(self, waiting: Iterator[list[_Row]], sampling: Sampling) -> Iterator[None]:
        """`waiting` has the rows of each prompt. It yields whenever each active row has one more token."""
        ready: deque[tuple[_Row, Prefilled]] = deque()
        active: list[_Row] = []
        try:
            while (joining := self._admit(active, ready, waiting)) or active:
                self._advance(active, joining, sampling)
                yield
        finally:
            self.cache.clear()

    def _admit(
        self, active: list[_Row], ready: deque[tuple[_Row, Prefilled]], waiting: Iterator[list[_Row]]
    ) -> list[tuple[_Row, Prefilled]]:
        joining: list[tuple[_Row, Prefilled]] = []
        longest = max(map(self._longest, active), default=0)
        for rows in range(len(active) + 1, self.batch_size + 1):
            ready.extend(() if ready else self._prefill(waiting))
            if not ready:
                break
            longest = max(longest, self._longest(ready[0][0]))
            if rows > 1 and not self.cache.has_room(rows, longest):
                break
            joining.append(ready.popleft())
        return joining

    def _longest(self, row: _Row) -> int:
        return min(len(row.prompt.ids) + row.prompt.max_new_tokens, self.model.max_seq_length)

    @torch.no_grad()
    def _prefill(self, waiting: Iterator[list[_Row]]) -> list[tuple[_Row, Prefilled]]:
        groups, tokens = [], 0
        while tokens < self.prefill_tokens and (rows := next(waiting, None)):
            self.check_fits(rows[0].ids)
            groups.append(rows)
            tokens += max(len(rows[0].ids), 16)  # each prompt's logits are kept too
        prefilled = self.cache.prefill([rows[0].prompt.ids for rows in groups]) if groups else []
        return [(row, prompt) for rows, prompt in zip(groups, prefilled, strict=True) for row in rows]

    @torch.no_grad()
    def _advance(self, active: list[_Row], joining: list[tuple[_Row, Prefilled]], sampling: Sampling) -> None:
        parts = [self.cache.step([row.ids[-1] for row in active])] if active else []
        if joining:
            parts += [prompt.logits[None] for _, prompt in joining]
            self.cache.add([prompt for _, prompt in joining])
            active += [row for row, _ in joining]
        tokens, log_probs = self._pick(torch.cat(parts).float(), active, sampling)
        for index in reversed(range(len(active))):
            row = active[index]
            row.ids.append(tokens[index])
            row.completion.ids.append(tokens[index])
            row.completion.log_probs.append(log_probs[index])
            row.completion.end = self._end_of(row, sampling)
            if row.completion.end:
                self.cache.remove(index)
                active[index] = active[-1]
                active.pop()

    def _pick(self, logits: Tensor, rows: list[_Row], sampling: Sampling) -> tuple[list[int], list[float]]:
        log_probs = logits.log_softmax(-1)
        if log_probs[:, 0].isnan().any():  # any NaN or infinity spreads to the whole row
            raise FloatingPointError(
                "the model's logits are not finite: it has diverged, or needs --precision 32-true."
            )
        seen, new = [row.ids for row in rows], [len(row.completion.ids) for row in rows]
        tokens = sampling.pick(logits[:, : self.vocab_size], seen, new, [1 - row.random.random() for row in rows])
        return tokens.tolist(), log_probs.gather(-1, tokens[:, None])[:, 0].tolist()

    def _end_of(self, row: _Row, sampling: Sampling) -> Any:
        prompt, new = row.prompt, row.completion.ids
        if new[-1] in sampling.stop_ids:
            return "stop"
        if prompt.is_finished and prompt.is_finished(new):
            return "finished"
        if len(new) >= prompt.max_new_tokens:
            return "length"
        return "context" if len(row.ids) > self.model.max_seq_length else None


def generate(
    model: CausalLM, prompt: list[int], count: int, sampling: Sampling, *, vocab_size: int, seed: int = 42
) -> list[int]:
    """The ids that follow one prompt, from a model that may be in training."""
    with for_inference(model, len(prompt) + count):
        ((completion,),) = Decoder(model, vocab_size).complete([Prompt(prompt, count, (seed,))], sampling)
    return completion.text_ids


@contextmanager
def for_inference(model: CausalLM, length: int | None = None) -> Iterator[None]:
    """Without dropout or compiling, and with up to its whole context, where a run has built it for shorter samples."""
    was_training, built_for = model.training, model.max_seq_length
    tables: dict[str, Any] = dict(model.named_buffers(recurse=False))  # the rotary ones follow the length
    model.eval()
    model.max_seq_length = min(length or model.context_length(), model.context_length())
    try:
        with torch.compiler.set_stance("force_eager"):
            yield
    finally:
        model.train(was_training)
        model.max_seq_length = built_for
        for name, table in tables.items():
            setattr(model, name, table)
