"""A finetuning run's examples: read, rendered, tokenized, and split into training and validation parts."""

import hashlib
import itertools
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from args import ExampleArgs, UsageError
from optimist import console
from optimist.data.examples import Examples, MultipleChoiceSet, Sample
from optimist.data.examples.schemas import read_examples
from optimist.data.examples.templates import PromptTemplate, select_style
from optimist.data.examples.tokenize import ExampleTokenizer, TokenizedRecord
from optimist.data.sampler import Mixture
from optimist.data.sources import SourceFile, exclude_validation_files, find_files, mixture_names, validation_files
from optimist.data.tokenizer import Tokenizer
from optimist.data.training_data import TrainingData
from optimist.protocols import Dataset

BUILT_IN_EXAMPLES = Path(__file__).with_name("model-written-examples.jsonl")
PREVIEW_CHARACTERS = 300
PROMPT_TOKENS = 16  # of a sample that has no prompt


@dataclass(frozen=True)
class ExampleData:
    template: PromptTemplate
    """For the style of most of the training examples."""
    style_by_schema: dict[str, str]
    train: dict[str, list[Sample]]
    """Each source of the mixture, by its path."""
    weights: list[float]
    validation: dict[str, list[TokenizedRecord]]
    """By name. A set without a name has the empty one."""
    description: str

    def all_samples(self) -> list[Sample]:
        parts = (*self.train.values(), *map(samples_of, self.validation.values()))
        return [sample for part in parts for sample in part]

    def training_data(self, goldfish_k: int | None) -> TrainingData:
        datasets: dict[str, Dataset] = {name: Examples(samples, goldfish_k) for name, samples in self.train.items()}
        questions = {name: multiple_choice_of(records) for name, records in self.validation.items()}
        tokenizer, samples = self.template.tokenizer, self.all_samples()
        first = mark_targets(samples[0], tokenizer, PREVIEW_CHARACTERS)
        return TrainingData(
            train=Mixture(datasets, self.weights) if len(datasets) > 1 else next(iter(datasets.values())),
            validation={name: Examples(samples_of(records)) for name, records in self.validation.items()},
            max_seq_length=longest(samples, *questions.values()),
            identity={"tokenizer": tokenizer.fingerprint, "corpus": self._fingerprint()},
            description={
                "Data": self.description,
                "Example": f"the first, with its targets between ⟦ and ⟧. --preview shows more.\n{first}",
            },
            tokenizer=tokenizer,
            max_token_id=max_token_id(samples),
            variable_length=True,
            multiple_choice={name: found for name, found in questions.items() if found},
            sample_prompt=self._sample_prompt(),
            sample_stop_id=self.template.stop_id,
            save_files=lambda folder: self.template.save(folder, self.style_by_schema),
        )

    def preview(self, count: int) -> str:
        parts = [f"{self.description}. Targets are between ⟦ and ⟧."]
        for number, sample in enumerate(self.all_samples()[:count], start=1):
            parts.append(
                f"Sample {number}, of {sample.length:,} tokens:\n{mark_targets(sample, self.template.tokenizer)}"
            )
        return "\n\n".join(parts)

    def _sample_prompt(self) -> list[int]:
        """What comes before the first reply of a validation sample, or else of a training sample."""
        ids, is_target, start, stop = [*map(samples_of, self.validation.values()), *self.train.values()][0][0]
        first_target = int(np.argmax(is_target[start:stop]))
        return ids[start:stop][: first_target or min(PROMPT_TOKENS, stop - start - 1)].tolist()

    def _fingerprint(self) -> str:
        """Of the training samples. Moving the files, or saving them in another format, does not change it."""
        digest = hashlib.sha256(repr([weight / sum(self.weights) for weight in self.weights]).encode())
        for samples in self.train.values():
            for ids, is_target, start, stop in samples:
                digest.update(b"%d " % (stop - start) + ids[start:stop].astype("<u4").tobytes())
                digest.update(is_target[start:stop].tobytes())
        return digest.hexdigest()[:24]


class ExampleLoader:
    def __init__(self, data: ExampleArgs, tokenizer: Tokenizer, length: int, saved_styles: dict[str, str]) -> None:
        self.data, self.tokenizer, self.saved_styles = data, tokenizer, saved_styles
        self.encoder = ExampleTokenizer(length, data.mask_prompt)
        self.styles: Counter[str] = Counter()
        self.style_by_schema: dict[str, str] = {}
        self.descriptions: dict[str, None] = {}
        PromptTemplate(tokenizer, data.prompt_style)  # refuses an unknown style before the files are read

    def load(self, sources: list[SourceFile]) -> list[TokenizedRecord]:
        records = []
        for source in sources:
            file = read_examples(source, self.data)
            style = select_style(file.schema, self.data.prompt_style, self.saved_styles, self.tokenizer)
            if self.data.prompt_style not in ("auto", style):
                raise UsageError(f"data.prompt_style cannot apply: {source.path} holds {file.description()}.")
            records += self.encoder.tokenize(file, PromptTemplate(self.tokenizer, style))
            self.styles[style] += len(file.examples)
            self.style_by_schema[file.schema] = style
            self.descriptions[file.description() + ("" if style == "plain" else f", in the style {style}")] = None
        self.check_has_samples(records, str(sources[0].path))
        return records

    def check_has_samples(self, records: list[TokenizedRecord], name: str) -> None:
        if samples_of(records):
            return
        self.encoder.report()
        if needed := self.encoder.length_needed:
            raise UsageError(
                f"no example of {name} has a target within {self.encoder.length:,} tokens. "
                f"The shortest needs a train.max_seq_length of {needed:,}."
            )
        raise UsageError(f"{name} has no example with anything to learn.")

    def split(self, records: list[TokenizedRecord]) -> list[list[TokenizedRecord]]:
        """Consecutive parts. Dropped records count, so that the parts are the same for every model and length."""
        weights = self.data.split_weights()
        by_sample = [TokenizedRecord([sample], record.choice) for record in records for sample in record.samples]
        for units in (records, by_sample):
            bounds = [round(len(units) * total / sum(weights)) for total in itertools.accumulate(weights, initial=0)]
            bounds = [0, *(max(1, bound) for bound in bounds[1:])]
            parts = [units[start:stop] for start, stop in itertools.pairwise(bounds)]
            if all(part or not weight for part, weight in zip(parts, weights, strict=True)):
                break
        return parts


def load_example_data(loader: ExampleLoader, part: str = "val") -> ExampleData:
    data = loader.data
    if data.path is None and data.shape != "auto":
        raise UsageError(f"data.shape is {data.shape}. Name your examples with --data.path.")
    val_sources = validation_files(data)
    names, train, validation = mixture_names(data, "the built-in examples, which a language model wrote"), {}, {}
    for name, (path, _) in zip(names, data.mixture(), strict=True):
        records = loader.load(
            exclude_validation_files(find_files(path or str(BUILT_IN_EXAMPLES), data, "data.path"), val_sources)
        )
        training, val, test = loader.split(records)
        loader.check_has_samples(training, name)
        train[name] = samples_of(training)
        validation[name if len(names) > 1 else ""] = test if part == "test" else val
    style = loader.styles.most_common(1)[0][0]
    if val_sources:
        validation = {name: loader.load(sources) for name, sources in val_sources.items()}
    validation = {name: records for name, records in validation.items() if samples_of(records)}
    loader.encoder.report()

    samples = [sample for part in train.values() for sample in part]
    targets = sum(int(is_target[start + 1 : stop].sum()) for _, is_target, start, stop in samples)
    description = (
        f"{', '.join(names)}: {'; '.join(loader.descriptions)}. "
        f"{console.plural(len(samples), 'sample')} to train on, with "
        f"{console.count(sum(sample.length for sample in samples))} tokens and {console.count(targets)} targets, and "
        f"{sum(len(samples_of(records)) for records in validation.values()):,} to validate on"
    )
    weights = [weight for _, weight in data.mixture()]
    return ExampleData(
        PromptTemplate(loader.tokenizer, style), loader.style_by_schema, train, weights, validation, description
    )


def samples_of(records: list[TokenizedRecord]) -> list[Sample]:
    return [sample for record in records for sample in record.samples]


def multiple_choice_of(records: list[TokenizedRecord]) -> MultipleChoiceSet:
    return MultipleChoiceSet([record.choice for record in records if record.choice])


def longest(samples: list[Sample], *multiple_choice_sets: MultipleChoiceSet) -> int:
    """Of the samples, and of the sequences that scoring makes."""
    scored = [
        len(prompt) + len(option)
        for found in multiple_choice_sets
        for prompt, options, _ in found.questions
        for option in options
    ]
    return max(scored + [sample.length for sample in samples])


def max_token_id(samples: list[Sample]) -> int:
    return max(int(ids[start:stop].max()) for ids, _, start, stop in samples)


def mark_targets(sample: Sample, tokenizer: Tokenizer, max_characters: int | None = None) -> str:
    """The sample as the model sees it, with its targets between ⟦ and ⟧."""
    ids, is_target = sample.ids[sample.start : sample.stop], sample.is_target[sample.start : sample.stop].copy()
    is_target[0] = False
    text = ""
    for span in np.split(np.arange(len(ids)), np.flatnonzero(np.diff(is_target)) + 1):
        part = tokenizer.decode(ids[span].tolist(), with_specials=True)
        if max_characters and len(part) > max_characters:
            part = f"{part[: max_characters // 2]} […] {part[-max_characters // 2 :]}"
        text += f"⟦{part}⟧" if is_target[span[0]] else part
    return console.quoted(text)
