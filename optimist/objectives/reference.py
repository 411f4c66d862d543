"""The log-probabilities of replies: under the model in training, and under DPO's reference, the model as it began."""

import hashlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from args import UsageError, ceil_div
from optimist.callbacks.base import TrainerView
from optimist.data.sampler import Sampler, sources_of
from optimist.data.training_data import TrainingData
from optimist.distributed.collectives import all_gather
from optimist.distributed.strategy import ReadBatch, Strategy
from optimist.errors import RankError
from optimist.interfaces import Batch, Head
from optimist.kernels.log_probabilities import sequence_log_probabilities
from optimist.utils import console
from optimist.utils.ranges import split_evenly


def log_probabilities(hidden: Tensor, head: Head, batch: Batch, grad_scale: float = 1.0) -> Tensor:
    """Of each reply: the first pair's chosen one, its rejected one, and so on."""
    return sequence_log_probabilities(hidden, head, batch.targets, batch.targets_per_sample().tolist(), grad_scale)


class CachedScores:
    """Every reply's log-probability before the first step. They go into each checkpoint, by a hash of its tokens."""

    def __init__(self) -> None:
        self.keys, self.values = torch.empty(0, dtype=torch.int64), torch.empty(0, dtype=torch.float64)

    def fill(self, trainer: TrainerView, data: TrainingData) -> None:
        """Unless a checkpoint has."""
        if len(self.keys):
            return
        if trainer.state.step and not trainer.run_dir.is_branch:
            raise UsageError("the checkpoint has no reference log-probabilities, so this run cannot go on with DPO.")
        training = sources_of(data.train)
        datasets = [*training, *data.validation.values()]
        strategy, scores, done = trainer.strategy, dict[int, float](), 0
        console.say("Scoring every pair with the model as it is now, which is DPO's reference")
        with console.ProgressBar("Scoring", sum(map(len, datasets)), as_percentage=True) as bar:
            for dataset in datasets:
                parts = ceil_div(len(dataset), strategy.micro_batch_size * strategy.data_ranks)
                for positions in split_evenly(range(len(dataset)), parts):
                    for batch, values in score(strategy, Sampler(dataset, 0, shuffled=False).batch, positions):
                        if batch.tokens:
                            scores.update(zip(_keys(batch), values.tolist(), strict=True))
                    done += len(positions)
                    bar.show(done)
        everyones = [scores] if trainer.args.has_data_per_rank() else all_gather(trainer.fabric, scores)
        scores = dict(sorted(item for each in everyones for item in each.items()))
        self.keys, self.values = torch.tensor(list(scores)), torch.tensor(list(scores.values()), dtype=torch.float64)

    def state_dict(self) -> dict[str, Any]:
        return {"keys": self.keys, "values": self.values} if len(self.keys) else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.keys, self.values = state["keys"], state["values"]

    def __call__(self, batch: Batch) -> Tensor:
        keys = torch.tensor(_keys(batch))
        places = torch.searchsorted(self.keys, keys).clamp(max=len(self.keys) - 1)
        if batch.tokens and not self.keys[places].equal(keys):
            raise RankError(
                "the data has a pair that DPO's reference did not score when the run began. Restore the data, or "
                "start a new run from these weights with --checkpoint_dir."
            )
        return self.values[places]


def score(strategy: Strategy, read: ReadBatch, positions: range) -> Iterator[tuple[Batch, Tensor]]:
    """This rank's micro-batches, each with the log-probabilities of its replies."""
    batches = []

    def record(hidden: Tensor, head: Head, batch: Batch) -> Tensor:
        batches.append(batch)
        return log_probabilities(hidden, head, batch)

    results = strategy.evaluate(read, positions, record)
    return zip(batches, (values for values, _ in results), strict=True)


def _keys(batch: Batch) -> list[int]:
    """Padding after a reply's last target is left out, so that a key does not depend on the micro-batch."""
    padded, keys = batch.padded(), []
    for inputs, targets in zip(padded.inputs, padded.targets, strict=True):
        end = len(targets) - (targets[::-1] >= 0).argmax()
        digest = hashlib.blake2b(inputs[:end].tobytes() + targets[:end].tobytes(), digest_size=8).digest()
        keys.append(int.from_bytes(digest, "little", signed=True))
    return keys
