"""What a recipe gives the trainer as its data."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from args import UsageError
from optimist.data.bytes_per_token import bytes_per_token
from optimist.data.finetune.samples import MultipleChoiceSet
from optimist.data.pretrain.token_files.source import TokenFiles
from optimist.data.sampler import Mixture
from optimist.data.tokenizer import Tokenizer
from optimist.interfaces import Dataset

CHECKED_AT_START = 256


@dataclass(frozen=True)
class TrainingData:
    """A run's data. The recipes build it from the arguments.

    Attributes:
        train: The training samples.
        validation: The validation sets, by name. A set without a name has the empty one.
        max_seq_length: The targets of a sample, or of the longest.
        identity: What a resumed run must share with its checkpoint. Under "corpus" is the training data's fingerprint.
        description: Lines for the run summary, by title.
        tokenizer: It is saved in every checkpoint.
        max_token_id: The largest id in the data, if it is known.
        variable_length: Whether samples differ in length. Each epoch of those ends with a step, a short one if need be.
        multiple_choice: The questions on which to measure accuracy, by name.
        sample_prompt: The ids that the sample at the end of a run starts from.
        sample_stop_id: The id that ends that sample, if not the end of text.
        save_files: Adds any other files to a checkpoint.
        token_files: The sources that are read in place.
        measures_bits_per_byte: Whether validation also gives `val_bpb`, which needs the tokenizer.
        validation_fingerprint: It changes when the validation sets do. A resumed run then resets its best value.
        files_fingerprint: Of the training files, apart from how they are read.
        added_targets: The tokenizer's added tokens that the examples teach, such as the end of a turn.
        validation_overlap: Says how much of the validation data is trained on too, if any is known to be.
        corpus_fingerprints: Of each corpus of a pretraining run, by name. With them, a branch can change its mixture.
    """

    train: Dataset | Mixture
    validation: Mapping[str, Dataset]
    max_seq_length: int
    identity: dict[str, Any]
    description: dict[str, str] = field(default_factory=dict)
    tokenizer: Tokenizer | None = None
    max_token_id: int | None = None
    variable_length: bool = False
    multiple_choice: Mapping[str, MultipleChoiceSet] = field(default_factory=dict)
    sample_prompt: Sequence[int] = ()
    sample_stop_id: int | None = None
    save_files: Callable[[Path], None] | None = None
    token_files: Sequence[TokenFiles] = ()
    measures_bits_per_byte: bool = False
    validation_fingerprint: str = ""
    files_fingerprint: str = ""
    added_targets: Sequence[int] = ()
    validation_overlap: str = ""
    corpus_fingerprints: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def token_bytes(self) -> np.ndarray | None:
        return bytes_per_token(self.tokenizer) if self.tokenizer and self.measures_bits_per_byte else None

    def check_vocabulary(self, rows: int) -> None:
        """Refuses ids beyond a model's embedding: now where the largest is known, and otherwise as they are read."""
        if self.tokenizer and self.max_token_id is not None:
            self.tokenizer.check_token_id(self.max_token_id, rows)
        for source in self.token_files:
            source.id_limit = rows
            source.read(0, min(len(source), CHECKED_AT_START))

    def validation_weights(self) -> dict[str, float]:
        """The training weight of each validation set, if they are the held-out parts of a mixture's corpora."""
        if not isinstance(self.train, Mixture) or not self.validation.keys() <= self.train.sources.keys():
            return {}
        return dict(zip(self.train.sources, self.train.weights, strict=True))

    def new_tokens(self) -> dict[int, list[int]]:
        """The ids of `data.special_tokens`, each with the ids that spelled it before if it is new."""
        return self.tokenizer.new_tokens if self.tokenizer else {}

    def needed_vocabulary(self, stated: int | None) -> int | None:
        """The size that a model with the `stated` vocabulary must take or grow to, if any."""
        return self.vocab_size() if stated is None else max((token + 1 for token in self.new_tokens()), default=None)

    def vocab_size(self) -> int:
        """For a model that states no vocabulary."""
        if self.tokenizer:
            return self.tokenizer.vocab_size
        if self.max_token_id is None:
            raise UsageError("the vocabulary's size is unknown. Set model_config.vocab_size or tokenizer_dir.")
        return self.max_token_id + 1
