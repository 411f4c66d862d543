"""Scores a model on each sample of a data set, so that the scores can be summed, or paired with another model's."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from lightning.fabric import Fabric
from lightning.fabric.plugins.environments import LightningEnvironment

from args import PretrainArgs, UsageError
from optimist.causal_lm import CausalLM
from optimist.data.finetune.cache import SampleSet
from optimist.data.finetune.encoder import ExampleEncoder
from optimist.data.finetune.loader import ExampleLoader
from optimist.data.finetune.pairs import PairEncoder, Pairs
from optimist.data.finetune.reading import read_examples
from optimist.data.finetune.samples import Examples
from optimist.data.finetune.splitting import split_examples
from optimist.data.sampler import select_subset
from optimist.distributed.data_parallel import DataParallel
from optimist.inference.loaded import LoadedModel
from optimist.inference.run_data import DataSet
from optimist.interfaces import Dataset
from optimist.objectives.reference import score
from optimist.utils import console

SCORE = np.dtype(
    [
        ("row", "i8"),  # the example's number in its files
        ("loss", "f8"),  # summed over the targets. Of a pair, the chosen reply's
        ("targets", "i8"),
        ("margin", "f8"),  # the chosen reply's log-probability minus the rejected one's, or NaN
        ("options", "i8"),  # 0 unless it is a question
        ("answer", "i8"),
        ("choice", "i8"),
    ]
)


@dataclass(frozen=True)
class EncodedSet:
    """A data set in one model's tokens. A unit is a sample, or a pair of them."""

    samples: SampleSet
    has_pairs: bool
    description: str

    @property
    def dataset(self) -> Dataset:
        return Pairs(self.samples) if self.has_pairs else Examples(self.samples)

    @cached_property
    def rows(self) -> np.ndarray:
        """The example that each unit comes from."""
        rows = np.searchsorted(self.samples.cache.examples, np.flatnonzero(self.samples.is_member), side="right")
        return rows[:: 1 + self.has_pairs]

    def subset(self, max_samples: int | None) -> np.ndarray:
        """The units that a run with that limit validates on."""
        sampler, positions = select_subset(self.dataset, max_samples or len(self.rows))
        return (
            np.sort([sampler.index(at) for at in positions]) if positions.stop < len(self.rows) else np.array(positions)
        )


def encode_set(model: LoadedModel, found: DataSet, part: str | None, length: int) -> EncodedSet:
    first = next(read_examples(found.files[0], found.data), None)
    has_pairs = bool(first and first.parser and first.parser.schema == "preference")
    encoder = (PairEncoder if has_pairs else ExampleEncoder)(found.data, model.tokenizer, length, model.prompts)
    loader = ExampleLoader(encoder)
    samples = loader.load(found.files)
    if found.is_split:
        samples = split_examples(samples.cache, found.data, encoder.samples_per_example)[2 if part == "test" else 1]
    loader.report.print_warnings()
    if not samples:
        raise UsageError(f"the {part or 'val'} part of data.split has no examples.")
    return EncodedSet(samples, has_pairs, loader.report.description())


def score_set(loaded: LoadedModel, encoded: EncodedSet, units: np.ndarray, micro_batch_size: int) -> np.ndarray:
    """A `SCORE` for each of those units."""
    samples, sides = encoded.samples, 1 + encoded.has_pairs
    model = loaded.module(samples.longest(with_scoring=True))
    loaded.tokenizer.check_token_id(samples.max_token_id(), model.vocab_size)
    log_probs = _log_probabilities(model, encoded.dataset, units.tolist(), micro_batch_size, "Scoring")
    if not np.isfinite(log_probs).all():
        raise FloatingPointError("the loss is not finite: this model has diverged, or needs --precision 32-true.")
    scores = np.zeros(len(units), SCORE)
    scores["row"], scores["loss"] = encoded.rows[units], -log_probs[::sides]
    scores["targets"] = samples.table["targets"][sides * units]
    scores["margin"] = log_probs[::2] - log_probs[1::2] if encoded.has_pairs else np.nan

    questions = samples.multiple_choice()
    asked = np.searchsorted(np.flatnonzero(samples.is_member), samples.questions["sample"])
    _, places, indices = np.intersect1d(units, asked, return_indices=True)
    by_option = iter(_log_probabilities(model, questions, indices.tolist(), micro_batch_size, "Scoring the options"))
    for place, (_, options, answer) in zip(places, (questions.questions[index] for index in indices), strict=True):
        means = [next(by_option) / len(option) for option in options]
        scores[["options", "answer", "choice"]][place] = len(options), answer, np.argmax(means)
    return scores


def _log_probabilities(model: CausalLM, dataset: Dataset, indices: Sequence[int], size: int, title: str) -> np.ndarray:
    """Of the targets of each sequence."""
    accelerator = next(model.parameters()).device.type
    fabric = Fabric(accelerator=accelerator, devices=1, plugins=[LightningEnvironment()])  # also in a SLURM job
    strategy = DataParallel(fabric, PretrainArgs())
    strategy.micro_batch_size = size
    strategy.setup(model, initialize=False)
    values: list[float] = []
    with console.ProgressBar(title, len(indices), as_percentage=True) as bar:
        for start in range(0, len(indices), size):
            positions = range(start, min(start + size, len(indices)))
            batches = score(strategy, lambda part: dataset.batch([indices[at] for at in part]), positions)
            values += itertools.chain.from_iterable(found.tolist() for _, found in batches)
            bar.show(positions.stop)
    return np.array(values)
