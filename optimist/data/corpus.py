"""A run's corpus: its tokenizer, and its tokens in training and validation parts."""

import itertools
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from args import PretrainArgs, UsageError
from optimist import console, files
from optimist.data.sampler import Dataset, Mixture, Windows
from optimist.data.sources import mixture_names, training_files, validation_files, without_held_out
from optimist.data.token_cache import TokenCache, tokenize
from optimist.data.tokenizer import DEFAULT_VOCAB_SIZE, SMALLEST_VOCAB_SIZE, Tokenizer, train_tokenizer


@dataclass(frozen=True)
class Corpus:
    tokenizer: Tokenizer
    train: dict[str, np.ndarray]
    """Each corpus of the mixture, by its path."""
    weights: list[float]
    validation: dict[str, np.ndarray]
    """By name. A set without a name has the empty one."""
    caches: list[TokenCache]
    description: str

    def identity(self) -> dict[str, str]:
        """What must stay the same for a run to resume. Moving or touching the files does not change it."""
        parts = [
            f"{cache.digest[:24]}:{len(tokens)}"
            for cache, tokens in zip(self.caches, self.train.values(), strict=False)
        ]
        parts += [f"{weight / sum(self.weights):.12g}" for weight in self.weights[1:]]
        return {"tokenizer": self.tokenizer.fingerprint, "corpus": " ".join(parts)}

    def check_ids_fit(self, embedding_rows: int) -> None:
        self.tokenizer.check_fits(max(cache.largest_id for cache in self.caches), embedding_rows)

    def training_samples(self, length: int, goldfish_k: int | None = None) -> Dataset | Mixture:
        sources: dict[str, Dataset] = {
            name: Windows(tokens, length, goldfish_k=goldfish_k) for name, tokens in self.train.items()
        }
        for name, samples in sources.items():
            if not len(samples):
                raise UsageError(
                    f"{name} has {len(self.train[name]):,} tokens to train on, and one sample needs {length + 1:,}. "
                    "Give more text, or lower --train.max_seq_length."
                )
        return Mixture(sources, self.weights) if len(sources) > 1 else samples

    def validation_samples(self, length: int) -> dict[str, Windows]:
        return {name: Windows(tokens, length, keep_tail=True) for name, tokens in self.validation.items()}


def load_corpus(args: PretrainArgs, vocab_size: int | None, checkpoint: Path | None) -> Corpus:
    """Tokenizes what is not cached yet. Without `tokenizer_dir`, the tokenizer is the checkpoint's or a new one."""
    data, cache = args.data, files.cache_root(args.data.cache_dir)
    val_sources = validation_files(data)
    names = mixture_names(data, "Python's standard library")
    groups = zip(names, training_files(data), strict=True)
    sources = {name: without_held_out(group, val_sources) for name, group in groups}

    if args.tokenizer_dir is not None:
        tokenizer = Tokenizer.named(args.tokenizer_dir)
    elif checkpoint is not None:
        tokenizer = Tokenizer(checkpoint)
    elif args.strategy == "federated":  # one trained on a participant's text would not be the others'
        console.warn("with no --tokenizer_dir, a federated run takes each byte as a token.")
        tokenizer = train_tokenizer([], SMALLEST_VOCAB_SIZE, cache)
    else:
        everything = [source for group in sources.values() for source in group]
        tokenizer = train_tokenizer(everything, vocab_size or DEFAULT_VOCAB_SIZE, cache)

    caches = {name: tokenize(group, tokenizer, cache) for name, group in sources.items()}
    val_caches = {name: tokenize(group, tokenizer, cache) for name, group in val_sources.items()}
    train: dict[str, np.ndarray] = {}
    validation: dict[str, np.ndarray] = {name: held.tokens for name, held in val_caches.items()}
    all_by_documents = True
    for name, whole in caches.items():
        bounds, by_documents = split_bounds(whole.document_ends, data.split_weights())
        train[name], val, test = (whole.tokens[start:stop] for start, stop in itertools.pairwise(bounds))
        all_by_documents &= by_documents
        if not val_caches:
            validation[name if len(caches) > 1 else ""] = test if args.eval.part == "test" else val
    validation = {name: tokens for name, tokens in validation.items() if len(tokens) > 1}

    weights = [weight for _, weight in data.mixture()]
    shares = [f" ({weight / sum(weights):.0%})" if len(weights) > 1 else "" for weight in weights]
    description = (
        f"{', '.join(map(str.__add__, names, shares))}: "
        f"{console.plural(sum(len(whole.document_ends) for whole in caches.values()), 'document')}, "
        f"{console.count(sum(map(len, train.values())))} tokens to train on and "
        f"{console.count(sum(map(len, validation.values())))} to validate on"
        f"{'' if all_by_documents else ' (too few documents to split, so split by tokens)'}"
    )
    return Corpus(tokenizer, train, weights, validation, [*caches.values(), *val_caches.values()], description)


def split_bounds(document_ends: np.ndarray, weights: tuple[float, ...]) -> tuple[list[int], bool]:
    """The parts' bounds in tokens, and whether they fall between documents: they do if each part gets one."""
    shares = [total / sum(weights) for total in itertools.accumulate(weights, initial=0.0)]
    documents = [round(share * len(document_ends)) for share in shares]
    sizes = [stop - start for start, stop in itertools.pairwise(documents)]
    if all(size or not weight for size, weight in zip(sizes, weights, strict=True)):
        return [int(document_ends[count - 1]) if count else 0 for count in documents], True
    return [round(share * int(document_ends[-1])) for share in shares], False
