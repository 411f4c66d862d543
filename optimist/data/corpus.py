"""A run's corpus: its tokenizer, and its tokens in training and validation parts."""

import itertools
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from args import DataArgs, PretrainArgs, UsageError
from optimist import console, files
from optimist.data.cache import TokenCache, tokenize
from optimist.data.sources import training_files, validation_files
from optimist.data.stream import Windows
from optimist.data.tokenizer import DEFAULT_VOCAB_SIZE, Tokenizer, train_tokenizer


@dataclass(frozen=True)
class Corpus:
    tokenizer: Tokenizer
    train: np.ndarray
    validation: dict[str, np.ndarray]
    """By name. A set without a name has the empty one."""
    caches: list[TokenCache]
    description: str

    def identity(self) -> dict[str, str]:
        """What must stay the same for a run to resume. Moving or touching the files does not change it."""
        return {"tokenizer": self.tokenizer.fingerprint, "corpus": f"{self.caches[0].digest[:24]}:{len(self.train)}"}

    def check_ids_fit(self, embedding_rows: int) -> None:
        largest = max(cache.largest_id for cache in self.caches)
        if largest >= embedding_rows:
            raise UsageError(
                f"the corpus has token id {largest:,}, but the model's embedding has {embedding_rows:,} rows. Use the "
                f"model's own tokenizer, or set --model_config.vocab_size {self.tokenizer.vocab_size}."
            )

    def training_samples(self, length: int) -> Windows:
        samples = Windows(self.train, length)
        if not len(samples):
            raise UsageError(
                f"the training text has {len(self.train):,} tokens, and one sample needs {length + 1:,}. "
                "Give more text, or lower --train.max_seq_length."
            )
        return samples

    def validation_samples(self, length: int) -> dict[str, Windows]:
        return {name: Windows(tokens, length, keep_tail=True) for name, tokens in self.validation.items()}


def load_corpus(args: PretrainArgs, vocab_size: int | None, checkpoint: Path | None) -> Corpus:
    """Tokenizes what is not cached yet. Without `tokenizer_dir`, the tokenizer is the checkpoint's or a new one."""
    data, cache = args.data, files.cache_root(args.data.cache_dir)
    sources, val_sources = training_files(data), validation_files(data)
    held_out = {source.path.resolve() for group in val_sources.values() for source in group}
    if held_out and (kept := [source for source in sources if source.path.resolve() not in held_out]) != sources:
        console.warn(f"data.val_path's files are in data.path too, {'and are not' if kept else 'so are'} trained on.")
        sources = kept or sources

    if args.tokenizer_dir is not None:
        tokenizer = Tokenizer.named(args.tokenizer_dir)
    elif checkpoint is not None:
        tokenizer = Tokenizer(checkpoint)
    else:
        tokenizer = train_tokenizer(sources, vocab_size or DEFAULT_VOCAB_SIZE, cache)

    whole = tokenize(sources, tokenizer, cache)
    val_caches = {name: tokenize(group, tokenizer, cache) for name, group in val_sources.items()}
    bounds, by_documents = split_bounds(whole.document_ends, data.split_weights())
    train, val, test = (whole.tokens[start:stop] for start, stop in itertools.pairwise(bounds))
    parts: dict[str, np.ndarray] = {name: held.tokens for name, held in val_caches.items()}
    parts = parts or {"": test if args.eval.part == "test" else val}
    validation = {name: tokens for name, tokens in parts.items() if len(tokens) > 1}

    description = (
        f"{_name(data)}: {console.plural(len(whole.document_ends), 'document')}, {console.count(len(train))} tokens "
        f"to train on and {console.count(sum(map(len, validation.values())))} to validate on"
        f"{'' if by_documents else ' (too few documents to split, so split by tokens)'}"
    )
    return Corpus(tokenizer, train, validation, [whole, *val_caches.values()], description)


def split_bounds(document_ends: np.ndarray, weights: tuple[float, ...]) -> tuple[list[int], bool]:
    """The parts' bounds in tokens, and whether they fall between documents: they do if each part gets one."""
    shares = [total / sum(weights) for total in itertools.accumulate(weights, initial=0.0)]
    documents = [round(share * len(document_ends)) for share in shares]
    sizes = [stop - start for start, stop in itertools.pairwise(documents)]
    if all(size or not weight for size, weight in zip(sizes, weights, strict=True)):
        return [int(document_ends[count - 1]) if count else 0 for count in documents], True
    return [round(share * int(document_ends[-1])) for share in shares], False


def _name(data: DataArgs) -> str:
    if data.path is None:
        return "Python's standard library"
    return data.path if isinstance(data.path, str) else ", ".join(data.path)
