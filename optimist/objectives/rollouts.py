"""Samples replies from the model in training, and packs them for a step. No id is decoded and encoded again."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from args import ObjectiveArgs
from optimist.data.finetune.prompts import PromptRow
from optimist.data.sampler import concatenate
from optimist.data.training_data import TrainingData
from optimist.distributed.strategy import Strategy
from optimist.interfaces import IGNORE_INDEX, Batch
from optimist.model.decoding import Completion, Decoder, Prompt, for_inference
from optimist.model.sampling import Sampling, with_stop_ids
from optimist.objectives.tools import Tools

NumberedRow = tuple[int, PromptRow]


@dataclass
class Episode:
    """What follows a prompt: a reply, or with tools several, and the tools' results between them.

    Attributes:
        is_sampled: For each id, whether the model wrote it. Only those are targets.
        surprise: The sum of −log p over those.
        messages: As a reward function gets them.
    """

    ids: list[int] = field(default_factory=list)
    is_sampled: list[bool] = field(default_factory=list)
    surprise: float = 0.0
    messages: list[dict[str, Any]] = field(default_factory=list)
    is_truncated: bool = False

    @property
    def sampled(self) -> int:
        return sum(self.is_sampled)

    def add(self, ids: list[int], is_sampled: bool) -> None:
        self.ids += ids
        self.is_sampled += [is_sampled] * len(ids)


class Rollouts:
    def __init__(self, args: ObjectiveArgs, strategy: Strategy, data: TrainingData, tools: Tools | None = None) -> None:
        assert data.tokenizer is not None
        self.args, self.strategy, self.tokenizer, self.tools = args, strategy, data.tokenizer, tools
        self.length = data.max_seq_length

    @torch.no_grad()
    def sample(self, rows: Sequence[NumberedRow], step: int | None, count: int) -> list[list[Episode]]:
        """Each row's episodes, which follow from the seed, the step and the row. Without a step they are greedy."""
        model, groups = self.strategy.model, [[Episode() for _ in range(count)] for _ in rows]
        stop_ids = {token for _, row in rows if row.template for token in row.template.stop_ids}
        stop_ids.update(with_stop_ids(model.generation_settings(), [self.tokenizer.eos_id])["eos_token_id"])
        sampling = Sampling(tuple(stop_ids), 0.0 if step is None else self.args.temperature, top_k=None)
        waiting: list[tuple[PromptRow, tuple[int, ...], list[Episode]]] = [
            (row, (self.strategy.args.seed, step or 0, number), group)
            for (number, row), group in zip(rows, groups, strict=True)
        ]
        with self.strategy.gathered(), for_inference(model, self.length), self.strategy.fabric.autocast():
            decoder = Decoder(model, self.tokenizer.vocab_size)
            for turns_left in reversed(range(self.args.max_turns)):
                prompts = [
                    Prompt(row.ids + group[0].ids, self._room(row, group[0]), seed, len(group))
                    for row, seed, group in waiting
                ]
                finished, waiting = zip(waiting, list(decoder.complete(prompts, sampling)), strict=True), []
                for (row, seed, group), completions in finished:
                    self.strategy.forward_passes += 1  # for the watchdog
                    for place, (episode, completion) in enumerate(zip(group, completions, strict=True)):
                        if self._take_turn(row, episode, completion, turns_left):
                            waiting.append((row, (*seed, 1 + place), [episode]))
        return groups

    def _take_turn(self, row: PromptRow, episode: Episode, completion: Completion, turns_left: int) -> bool:
        """Whether the episode goes on."""
        is_plain = row.template is not None and row.template.style == "plain"
        text = self.tokenizer.decode_after(row.ids if is_plain else [], completion.text_ids)
        episode.add(completion.ids, is_sampled=True)
        episode.surprise -= sum(completion.log_probs)
        episode.messages.append({"role": "assistant", "content": text})
        episode.is_truncated = completion.end != "stop"
        if episode.is_truncated or not self.tools:
            return False
        content, calls = self.tools.parse(text)
        if not calls:
            return False
        tool_calls = [{"type": "function", "function": call} for call in calls]
        episode.messages[-1] |= {"content": content, "tool_calls": tool_calls}
        if turns_left:
            results = [self.tools.run(call) for call in calls]
            ids = self.tools.context_ids(row, results)
            if len(ids) < self._room(row, episode):
                episode.add(ids, is_sampled=False)
                episode.messages += results
                return True
        episode.is_truncated = True
        return False

    def _room(self, row: PromptRow, episode: Episode) -> int:
        return min(self.args.max_new_tokens, self.length - len(row.ids)) - len(episode.ids)


def pack(groups: Sequence[tuple[PromptRow, Sequence[Episode]]], tokens: int) -> Batch:
    """One row, in which each prompt's episodes branch off one copy of it. The targets are in the episodes' order."""
    return concatenate([_branching(row.ids, episodes) for row, episodes in groups])._replace(tokens=tokens)


def count_tokens(rows: Sequence[NumberedRow], groups: Sequence[Sequence[Episode]]) -> int:
    return sum(len(row.ids) for _, row in rows) + sum(len(each.ids) for group in groups for each in group)


def _branching(prompt: list[int], episodes: Sequence[Episode]) -> Batch:
    trunk = len(prompt) - 1  # each branch starts with the prompt's last token, whose target is its first
    inputs, targets, sequences = prompt[:-1], [IGNORE_INDEX] * trunk, []
    for episode in episodes:
        sequences.append(np.r_[:trunk, len(inputs) : len(inputs) + len(episode.ids)])
        inputs += [prompt[-1], *episode.ids[:-1]]
        targets += np.where(episode.is_sampled, episode.ids, IGNORE_INDEX).tolist()
    return Batch(np.array([inputs]), np.array([targets]), len(inputs), sequences)
