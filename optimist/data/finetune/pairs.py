"""Preference pairs for DPO and SimPO. The cache holds each as two samples: the chosen one, then the rejected one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from args import UsageError
from optimist.data.finetune.conversation import Conversation
from optimist.data.finetune.encoder import ExampleEncoder
from optimist.data.finetune.report import Report
from optimist.data.finetune.samples import Examples, Sample
from optimist.data.finetune.truncation import TokenizedExample
from optimist.data.sampler import concatenate
from optimist.interfaces import Batch


class PairEncoder(ExampleEncoder):
    samples_per_example = 2

    def cache_key(self) -> list[Any]:
        return [*super().cache_key(), "pairs"]

    def encode(self, conversation: Conversation, where: str, report: Report) -> TokenizedExample:
        if not conversation.chosen_turns:
            raise UsageError(
                f"{where}: preference tuning needs a chosen and a rejected reply. If the columns have other names, "
                "give --data.columns.chosen and --data.columns.rejected."
            )
        prompt = conversation.messages[: -conversation.chosen_turns]
        samples = []
        cut_before = report.cut
        for messages in (conversation.messages, prompt + conversation.rejected):
            own = super().encode(conversation._replace(messages=messages, rejected=()), where, report).samples
            if len(own) > 1:
                raise UsageError(
                    f"{where}: a side of this pair has several replies, and the chat template rewrites the earlier "
                    "ones, so they are no single sequence. Keep one reply on each side, or set --data.chat_template."
                )
            report.cut = min(report.cut, cut_before + 1)  # a pair counts once
            if not own:  # the report says why
                return TokenizedExample([])
            samples += own
        chosen, rejected = (sample.ids[: sample.stop] for sample in samples)
        if np.array_equal(chosen, rejected):
            report.warn("kept {} whose chosen and rejected replies have the same tokens, which teaches nothing", where)
        return TokenizedExample(samples)


@dataclass(frozen=True)
class Pairs:
    """A batch has two sequences for each pair. They branch off one copy of the prompt, which is computed once."""

    samples: Sequence[Sample]

    def __len__(self) -> int:
        return len(self.samples) // 2

    def batch(self, indices: Sequence[int]) -> Batch:
        return concatenate([self._as_batch(index) for index in indices])

    def _as_batch(self, index: int) -> Batch:
        chosen, rejected = (Examples(self.samples).batch([2 * index + side]) for side in (0, 1))
        length = min(chosen.tokens, rejected.tokens)
        is_own = (chosen.inputs[0, :length] != rejected.inputs[0, :length]) | (chosen.targets[0, :length] >= 0)
        shared = int((is_own | (rejected.targets[0, :length] >= 0)).argmax())
        inputs = np.concatenate([chosen.inputs, rejected.inputs[:, shared:]], axis=1)
        targets = np.concatenate([chosen.targets, rejected.targets[:, shared:]], axis=1)
        return Batch(
            inputs, targets, inputs.size, [np.arange(chosen.tokens), np.r_[:shared, chosen.tokens : inputs.size]]
        )
