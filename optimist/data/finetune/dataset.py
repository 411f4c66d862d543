"""A finetuning run's examples, as training and validation parts."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from args import UsageError
from optimist.data.finetune.cache import SampleSet
from optimist.data.finetune.loader import ExampleLoader
from optimist.data.finetune.pairs import Pairs
from optimist.data.finetune.preview import mark_targets
from optimist.data.finetune.samples import Examples
from optimist.data.finetune.splitting import split_examples
from optimist.data.finetune.templates import PromptSettings
from optimist.data.run_files import find_run_files
from optimist.data.sampler import Mixture
from optimist.data.sources import fingerprint_files
from optimist.data.tokenizer import Tokenizer
from optimist.data.training_data import TrainingData
from optimist.interfaces import Dataset
from optimist.utils import console

PREVIEW_CHARACTERS = 300
PROMPT_TOKENS = 16  # of a sample that has no prompt


@dataclass(frozen=True)
class ExampleData:
    """The tokenized examples.

    Attributes:
        stop_id: The one that ends a reply, in the style of most of the training examples.
        train: Each source of the mixture, by its path.
        validation: By name. A set without a name has the empty one.
    """

    tokenizer: Tokenizer
    prompts: PromptSettings
    stop_id: int
    train: dict[str, SampleSet]
    weights: list[float]
    validation: dict[str, SampleSet]
    fingerprint: str
    files_fingerprint: str
    description: str
    has_pairs: bool = False
    added_targets: Sequence[int] = ()
    overlap: str = ""

    def parts(self) -> list[SampleSet]:
        return [*self.train.values(), *self.validation.values()]

    def training_data(self, goldfish_k: int | None) -> TrainingData:
        def dataset(samples: SampleSet, goldfish_k: int | None = None) -> Dataset:
            return Pairs(samples) if self.has_pairs else Examples(samples, goldfish_k)

        datasets = {name: dataset(samples, goldfish_k) for name, samples in self.train.items()}
        questions = {name: samples.multiple_choice() for name, samples in self.validation.items()}
        lengths = [part.longest() for part in self.train.values()]
        lengths += [part.longest(with_scoring=True) for part in self.validation.values()]
        first = mark_targets(self.parts()[0][0], self.tokenizer, PREVIEW_CHARACTERS)
        return TrainingData(
            train=Mixture(datasets, self.weights) if len(datasets) > 1 else next(iter(datasets.values())),
            validation={name: dataset(samples) for name, samples in self.validation.items()},
            max_seq_length=max(lengths),
            identity={"tokenizer": self.tokenizer.fingerprint, "corpus": self.fingerprint},
            description={
                "Data": self.description,
                "Example": f"the first, with its targets between ⟦ and ⟧. --preview shows more.\n{first}",
            },
            tokenizer=self.tokenizer,
            max_token_id=max(part.max_token_id() for part in self.parts()),
            variable_length=True,
            multiple_choice={name: found for name, found in questions.items() if found},
            sample_prompt=self._sample_prompt(),
            sample_stop_id=self.stop_id,
            save_files=self.prompts.save,
            validation_fingerprint=" ".join(samples.digest() for samples in self.validation.values()),
            files_fingerprint=self.files_fingerprint,
            added_targets=self.added_targets,
            validation_overlap=self.overlap,
        )

    def preview(self, count: int) -> str:
        parts = [f"{self.description}. Targets are between ⟦ and ⟧."]
        shown = itertools.islice(itertools.chain(*self.parts()), 2 * count if self.has_pairs else count)
        for number, sample in enumerate(shown, start=1):
            if self.has_pairs:
                title = f"Pair {(number + 1) // 2}, {'chosen' if number % 2 else 'rejected'}"
            else:
                title = f"Sample {number}"
            parts.append(f"{title}, of {sample.length:,} tokens:\n{mark_targets(sample, self.tokenizer)}")
        return "\n\n".join(parts)

    def _sample_prompt(self) -> list[int]:
        """What comes before the first reply of a validation sample, or else of a training sample."""
        ids, is_target, start, stop = [*self.validation.values(), *self.train.values()][0][0]
        first_target = int(np.argmax(is_target[start:stop]))
        return ids[start:stop][: first_target or min(PROMPT_TOKENS, stop - start - 1)].tolist()


def load_example_data(loader: ExampleLoader, part: str = "val") -> ExampleData:
    data = loader.data
    if data.path is None and data.shape != "auto":
        raise UsageError(f"data.shape is {data.shape}. Name your examples with --data.path.")
    files = find_run_files(data, part)
    together = loader.encoder.samples_per_example
    train = {name: loader.load(sources) for name, sources in files.train.items()}
    validation = {}
    for name, val_name in files.to_split.items():
        train[name], val, test = split_examples(train[name].cache, data, together)
        loader.check_has_samples(train[name], name)
        validation[val_name] = test if part == "test" else val
    style, added_targets = loader.report.main_style(), loader.report.added_targets
    validation |= {name: loader.load(sources) for name, sources in files.validation.items()}
    validation = {name: samples for name, samples in validation.items() if samples}
    loader.report.print_warnings()

    tokens = sum(int(samples.lengths().sum()) for samples in train.values())
    targets = sum(int(samples.table["targets"].sum()) for samples in train.values())
    sizes = [sum(map(len, part.values())) // together for part in (train, validation)]
    description = (
        f"{', '.join(train)}: {loader.report.description()}. "
        f"{console.plural(sizes[0], 'pair' if together > 1 else 'sample')} to train on, with "
        f"{console.count(tokens)} tokens and {console.count(targets)} targets, and {sizes[1]:,} to validate on"
    )
    weights = [weight for _, weight in data.mixture()]
    encoder = loader.encoder
    prompts = encoder.settings.after_training(style, loader.report.style_by_kind())
    fingerprint = loader.fingerprint(train.values(), weights)
    return ExampleData(
        encoder.tokenizer,
        prompts,
        loader.stop_ids[style],
        train,
        weights,
        validation,
        fingerprint,
        fingerprint_files(files.train.values()),
        description,
        together > 1,
        added_targets,
        _overlap(train.values(), validation.values()),
    )


def _overlap(train: Iterable[SampleSet], validation: Iterable[SampleSet]) -> str:
    """Validation files of the user's may repeat examples that are trained on."""
    trained = np.concatenate([samples.table["hash"] for samples in train])
    repeats = sum(int(np.isin(samples.table["hash"], trained).sum()) for samples in validation)
    return f"{console.plural(repeats, 'validation sample')} also in the training data" if repeats else ""
