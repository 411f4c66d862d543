"""A pretraining corpus: its tokenizer, its training and validation tokens, and the samples cut from them."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from args import RunArgs, UsageError
from optimist.data.pretrain.documents import DocumentStarts
from optimist.data.pretrain.splitting import Spans, split_bounds, splits_by_position, spread_split
from optimist.data.pretrain.token_cache import TokenCache, tokenize
from optimist.data.pretrain.token_files.source import TokenFiles
from optimist.data.pretrain.windows import TokenRange, Windows
from optimist.data.readers import has_ids
from optimist.data.run_files import find_run_files
from optimist.data.sampler import Mixture
from optimist.data.sources import SourceFile, fingerprint_files
from optimist.data.tokenizer import DEFAULT_VOCAB_SIZE, SMALLEST_VOCAB_SIZE, Tokenizer, has_tokenizer, train_tokenizer
from optimist.data.training_data import TrainingData
from optimist.interfaces import Dataset, TokenSource
from optimist.utils import console, files

PROMPT_TOKENS = 16


@dataclass(frozen=True)
class Corpus:
    """Tokenized text. `description` says how much, and each of `caches` has the `folder` that it is in."""

    tokenizer: Tokenizer | None
    train: dict[str, TokenRange]
    """Each corpus of the mixture, by its path."""
    weights: list[float]
    validation: dict[str, TokenRange]
    """By name. A set without a name has the empty one."""
    sources: list[TokenSource]
    description: str
    files_fingerprint: str = ""
    stages: Sequence[tuple[float, Sequence[float]]] = ()
    """As `DataArgs.stages` gives them."""
    masks_documents: bool = False

    @property
    def caches(self) -> list[TokenCache]:
        return [source for source in self.sources if isinstance(source, TokenCache)]

    def identify_by_digest(self) -> None:
        """Makes `identity` independent of how the text is divided into files, as a study needs. It reads it all."""
        for cache in self.caches:
            cache.fingerprint = cache.digest[:24]
        for tokens in (*self.train.values(), *self.validation.values()):
            if isinstance(tokens.source, Spans):
                tokens.source.identify()

    def identity(self) -> dict[str, str | None]:
        """What must stay the same for a run to resume. Moving or touching the files does not change it."""
        parts = list(self.fingerprints().values())
        parts += [f"{weight / sum(self.weights):.12g}" for weight in self.weights[1:]]
        parts += [files.fingerprint(self.stages)] if self.stages[1:] else []
        return {"tokenizer": self.tokenizer.fingerprint if self.tokenizer else None, "corpus": " ".join(parts)}

    def fingerprints(self) -> dict[str, str]:
        return {name: f"{tokens.source.fingerprint}:{len(tokens)}" for name, tokens in self.train.items()}

    def training_samples(self, length: int, goldfish_k: int | None = None) -> Dataset | Mixture:
        datasets: dict[str, Dataset] = {}
        for name, tokens in self.train.items():
            datasets[name] = Windows(tokens, length, goldfish_k=goldfish_k, find_starts=self._starts(name, tokens))
            if not len(datasets[name]):
                raise UsageError(
                    f"{name} has {len(tokens):,} tokens to train on, and one sample needs {length + 1:,}. "
                    "Give more text, or lower --train.max_seq_length."
                )
        return Mixture(datasets, self.weights) if len(datasets) > 1 else datasets[name]

    def validation_samples(self, length: int) -> dict[str, Windows]:
        return {
            name: Windows(
                tokens, length, keep_tail=True, find_starts=self._starts(name or "the validation data", tokens)
            )
            for name, tokens in self.validation.items()
        }

    def training_data(self, length: int, goldfish_k: int | None) -> TrainingData:
        max_ids = [source.max_token_id for source in self.sources if source.max_token_id is not None]
        return TrainingData(
            train=self.training_samples(length, goldfish_k),
            validation=self.validation_samples(length),
            max_seq_length=length,
            identity={**self.identity(), "train.max_seq_length": length},
            description={"Data": self.description},
            tokenizer=self.tokenizer,
            token_files=[source for source in self.sources if isinstance(source, TokenFiles)],
            measures_bits_per_byte=True,
            max_token_id=max(max_ids) if len(max_ids) == len(self.sources) else None,
            sample_prompt=[*self.validation.values(), *self.train.values()][0][:PROMPT_TOKENS].tolist(),
            validation_fingerprint=" ".join(
                f"{tokens.source.fingerprint}:{tokens.start}:{tokens.stop}" for tokens in self.validation.values()
            )
            + (" masked" if self.masks_documents else ""),
            files_fingerprint=self.files_fingerprint,
            validation_overlap=self._overlap(),
            corpus_fingerprints=self.fingerprints(),
        )

    def _starts(self, name: str, tokens: TokenRange) -> DocumentStarts | None:
        return DocumentStarts(name, tokens, self.tokenizer) if self.masks_documents else None

    def _overlap(self) -> str:
        trained = {(tokens.source.fingerprint, tokens.start) for tokens in self.train.values()}
        is_copy = any((tokens.source.fingerprint, tokens.start) in trained for tokens in self.validation.values())
        return "a copy of the training data among the validation data" if is_copy else ""


def find_tokenizer(args: RunArgs, checkpoint: Path | None) -> Tokenizer | None:
    """The one that `tokenizer_dir` names, or else the checkpoint's if it has one."""
    if args.tokenizer_dir is not None:
        tokenizer = Tokenizer.from_name(args.tokenizer_dir)
    elif checkpoint and has_tokenizer(checkpoint):
        tokenizer = Tokenizer(checkpoint)
    else:
        return None
    return tokenizer.with_special_tokens(args.data.added_tokens())


def load_corpus(args: RunArgs, vocab_size: int | None, checkpoint: Path | None) -> Corpus:
    """Tokenizes what is not cached yet. Without `tokenizer_dir`, the tokenizer is the checkpoint's or a new one."""
    data = args.data
    cache = files.cache_root(args.data.cache_dir)
    train_files, val_files, to_split = find_run_files(data, args.eval.part)
    groups_of_files = [*train_files.values(), *val_files.values()]
    with_ids = [group for group in groups_of_files if group[0].format == "tokens" or has_ids(group[0])]
    if data.token_dtype and not any(group[0].format == "tokens" for group in groups_of_files):
        console.warn("data.token_dtype has no effect: the data has no token files.")
    if with_ids:  # a tokenizer that was trained here would not be theirs
        tokenizer = find_tokenizer(args, checkpoint)
        if tokenizer is None and len(with_ids) < len(groups_of_files):
            raise UsageError(
                f"{with_ids[0][0].path} holds token ids. For the text beside it, give their --tokenizer_dir."
            )
    else:
        tokenizer = _find_or_train_tokenizer(args, vocab_size, checkpoint, list(train_files.values()))

    def source_of(group: list[SourceFile]) -> TokenSource:
        if group[0].format == "tokens":
            return TokenFiles(group, data.token_dtype)
        return tokenize(group, None if group in with_ids else tokenizer, cache)

    training = {name: source_of(group) for name, group in train_files.items()}
    held_out = {name: source_of(group) for name, group in val_files.items()}
    corpus = split_corpus(args, tokenizer, training, held_out, to_split)
    return replace(corpus, files_fingerprint=fingerprint_files(train_files.values()))


def _find_or_train_tokenizer(
    args: RunArgs, vocab_size: int | None, checkpoint: Path | None, corpora: list[list[SourceFile]]
) -> Tokenizer:
    cache = files.cache_root(args.data.cache_dir)
    if args.tokenizer_dir is not None:
        tokenizer = Tokenizer.from_name(args.tokenizer_dir)
    elif checkpoint is not None:
        tokenizer = Tokenizer(checkpoint)
    elif args.has_data_per_rank():  # a tokenizer trained on one rank's text would differ from the others'
        console.warn("each rank has its own data and there is no --tokenizer_dir, so each byte is a token.")
        tokenizer = train_tokenizer([], SMALLEST_VOCAB_SIZE, cache)
    else:
        all_files = [source for sources in corpora for source in sources]
        tokenizer = train_tokenizer(all_files, vocab_size or DEFAULT_VOCAB_SIZE, cache)
    return tokenizer.with_special_tokens(args.data.added_tokens())


def split_corpus(
    args: RunArgs,
    tokenizer: Tokenizer | None,
    sources: Mapping[str, TokenSource],
    val_sources: Mapping[str, TokenSource],
    to_split: Mapping[str, str],
) -> Corpus:
    """`to_split` has the sources that `data.split` divides, each with the name of its validation set."""
    train = {name: _whole(source) for name, source in sources.items()}
    validation = {name: _whole(source) for name, source in val_sources.items()}
    documents = sum(len(source.document_ends) for source in sources.values() if source.document_ends is not None)
    weights = args.data.split_weights()
    remark = ""
    for name, val_name in to_split.items() if any(weights[1:]) else ():
        source = sources[name]
        if splits_by_position(source, args.data):
            bounds, by_documents = split_bounds(
                [len(source)] if source.document_ends is None else source.document_ends, weights
            )
            parts = [TokenRange(source, start, stop) for start, stop in itertools.pairwise(bounds)]
            if not by_documents:
                reason = "no documents are marked" if source.document_ends is None else "too few documents to split"
                remark = f" ({reason}, so split by tokens)"
        else:
            parts = list(map(_whole, spread_split(source, args.data)))
        train[name] = parts[0]
        validation[val_name] = parts[2 if args.eval.part == "test" else 1]
    validation = {name: tokens for name, tokens in validation.items() if len(tokens) > 1}

    shares = [weight for _, weight in args.data.mixture()]
    names = list(sources)
    if len(names) > 1:
        names = [f"{name} ({share / sum(shares):.0%})" for name, share in zip(names, shares, strict=True)]
    description = (
        f"{', '.join(names)}: {console.plural(documents, 'document') + ', ' if documents else ''}"
        f"{console.count(sum(map(len, train.values())))} tokens to train on and "
        f"{console.count(sum(map(len, validation.values())))} to validate on{remark}"
    )
    description += ", with each document masked from the others" if args.data.mask_documents else ""
    corpus = Corpus(tokenizer, train, shares, validation, [*sources.values(), *val_sources.values()], description)
    return replace(corpus, stages=args.data.stages(), masks_documents=args.data.mask_documents)


def _whole(source: TokenSource) -> TokenRange:
    return TokenRange(source, 0, len(source))
