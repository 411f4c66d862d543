"""A finetuning run's examples, as training and validation parts."""

import dataclasses
import itertools
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from args import UsageError
from optimist.data.finetune.cache import SampleRange
from optimist.data.finetune.loader import ExampleLoader
from optimist.data.finetune.pairs import Pairs
from optimist.data.finetune.preview import mark_targets
from optimist.data.finetune.samples import Examples
from optimist.data.finetune.templates import PromptSettings
from optimist.data.sampler import Mixture
from optimist.data.sources import SourceFile, exclude_validation_files, fingerprint_files, mixture_names
from optimist.data.splits import find_splits
from optimist.data.tokenizer import Tokenizer
from optimist.data.training_data import TrainingData
from optimist.interfaces import Dataset
from optimist.utils import console

BUILT_IN_EXAMPLES = Path(__file__).with_name("model-written-examples.jsonl")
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
    train: dict[str, SampleRange]
    weights: list[float]
    validation: dict[str, SampleRange]
    fingerprint: str
    files_fingerprint: str
    description: str
    has_pairs: bool = False

    def parts(self) -> list[SampleRange]:
        return [*self.train.values(), *self.validation.values()]

    def training_data(self, goldfish_k: int | None) -> TrainingData:
        def dataset(samples: SampleRange, goldfish_k: int | None = None) -> Dataset:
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
    """`data.val_path` and `data.split` outrank a folder's own validation and test files, which are never trained on."""
    data = loader.data
    if data.path is None and data.shape != "auto":
        raise UsageError(f"data.shape is {data.shape}. Name your examples with --data.path.")
    paths = {"": data.val_path} if isinstance(data.val_path, str) else data.val_path or {}
    held_out = {name: held_out_files(loader, path, "data.val_path", part) for name, path in paths.items()}
    val_sources = dict(held_out)
    train_files = []
    names = mixture_names(data, "the built-in examples, which a language model wrote")
    train, validation = {}, {}
    for name, (path, _) in zip(names, data.mixture(), strict=True):
        splits = find_splits(path or str(BUILT_IN_EXAMPLES), data, "data.path")
        val_name = name if names[1:] else ""
        if not splits.train:
            raise UsageError(f"{name} has validation and test files, but none to train on. Name one with --data.path.")
        train_files.append(splits.train)
        own = [] if held_out or data.split else splits.held_out(part)
        samples = loader.load(exclude_validation_files(splits.train, held_out))
        if own:
            train[name] = samples
            val_sources[val_name] = own
        else:
            train[name], val, test = loader.split(samples)
            loader.check_has_samples(train[name], name)
            validation[val_name] = test if part == "test" else val
        used = {source.path.resolve() for group in val_sources.values() for source in group}
        _report_held_out(own, [source for source in splits.val + splits.test if source.path.resolve() not in used])
    style = loader.report.main_style()
    validation |= {name: loader.load(sources) for name, sources in val_sources.items()}
    validation = {name: samples for name, samples in validation.items() if samples}
    loader.report.print_warnings()

    tokens = sum(int(samples.lengths().sum()) for samples in train.values())
    targets = sum(int(samples.table["targets"].sum()) for samples in train.values())
    together = loader.encoder.samples_per_example
    sizes = [sum(map(len, part.values())) // together for part in (train, validation)]
    description = (
        f"{', '.join(names)}: {loader.report.description()}. "
        f"{console.plural(sizes[0], 'pair' if together > 1 else 'sample')} to train on, with "
        f"{console.count(tokens)} tokens and {console.count(targets)} targets, and {sizes[1]:,} to validate on"
    )
    weights = [weight for _, weight in data.mixture()]
    encoder = loader.encoder
    prompts = dataclasses.replace(encoder.settings, style=style, by_kind=loader.report.style_by_kind())
    fingerprint = loader.fingerprint(train.values(), weights)
    return ExampleData(
        encoder.tokenizer,
        prompts,
        loader.stop_ids[style],
        train,
        weights,
        validation,
        fingerprint,
        fingerprint_files(train_files),
        description,
        together > 1,
    )


def held_out_files(loader: ExampleLoader, location: str | list[str], option: str, part: str) -> list[SourceFile]:
    """The files to measure on. Of a folder with several splits, they are those of `part`, or else of the other one."""
    splits = find_splits(location, loader.data, option)
    chosen = splits.held_out(part) or splits.val or splits.test
    if not chosen:
        return splits.train
    _report_held_out(chosen, [source for group in splits for source in group if source not in chosen])
    return chosen


def _report_held_out(used: list[SourceFile], unused: list[SourceFile]) -> None:
    def listed(sources: list[SourceFile]) -> str:
        return console.printable(str(sources[0].path)) + (f" and {len(sources) - 1:,} more" if sources[1:] else "")

    if used:
        console.say(f"By its name, the held-out data is {listed(used)}.")
    if unused:
        console.warn(f"not used, as another split by its name: {listed(unused)}. To read a file, give its own path.")
