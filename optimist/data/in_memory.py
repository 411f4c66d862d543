"""The data that a Python caller passes as `dataset` and `val_dataset`."""

import dataclasses
import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from args import RunArgs, UsageError
from optimist.data.pretrain.corpus import split_corpus
from optimist.data.tokenizer import Tokenizer
from optimist.data.training_data import TrainingData
from optimist.interfaces import IGNORE_INDEX, Batch, Dataset, TokenSource
from optimist.utils import console, files

UserData = Dataset | TokenSource | Iterable[str] | Iterable[Mapping[str, Any]]
Args = TypeVar("Args", bound=RunArgs)
_KINDS = "an iterable of strings or of rows, a TokenSource, or a Dataset with __len__ and batch(indices)"


def is_tokenized(dataset: object) -> bool:
    return isinstance(dataset, Dataset | TokenSource)


def with_rows_as_files(args: Args, dataset: Any, val_dataset: Any) -> Args:
    """Writes strings or rows to the cache, and points the arguments there: they are then read as any file is."""
    if dataset is not None and args.data.path is not None:
        console.warn("data.path has no effect: the run was given a dataset.")
    if val_dataset is not None and (args.data.val_path or args.data.split):
        console.warn("data.val_path and data.split have no effect: the run was given a val_dataset.")
    if val_dataset is not None and is_tokenized(val_dataset) != is_tokenized(dataset):
        raise UsageError("dataset and val_dataset must both be tokenized, or neither.")
    changes: dict[str, Any] = {}
    if dataset is not None:
        changes["path"] = None if is_tokenized(dataset) else _write_rows(dataset, "dataset", args)
    if val_dataset is not None and not is_tokenized(val_dataset):
        changes |= {"val_path": _write_rows(val_dataset, "val_dataset", args), "split": None}
    return dataclasses.replace(args, data=dataclasses.replace(args.data, **changes))


def tokenized_data(
    args: RunArgs, dataset: Any, val_dataset: Any, tokenizer: Tokenizer | None, length: int
) -> TrainingData:
    """For a `TokenSource` or a `Dataset`."""
    if args.data.val_path and val_dataset is None:
        raise UsageError("data.val_path cannot apply to a tokenized dataset. Pass val_dataset instead.")
    if val_dataset is not None and isinstance(val_dataset, Dataset) != isinstance(dataset, Dataset):
        raise UsageError("dataset and val_dataset must both be a TokenSource, or both a Dataset.")
    if not len(dataset) or (val_dataset is not None and not len(val_dataset)):
        raise UsageError(f"{'val_dataset' if len(dataset) else 'dataset'} is empty.")
    name = type(dataset).__name__
    validation = {} if val_dataset is None else {"": val_dataset}
    if not isinstance(dataset, Dataset):
        corpus = split_corpus(args, tokenizer, {name: dataset}, validation, {} if validation else {name: ""})
        return corpus.training_data(length, args.train.goldfish_k)

    if args.train.goldfish_k or args.data.split or args.data.mask_documents:
        raise UsageError(
            "train.goldfish_k, data.mask_documents and data.split cannot apply to a Dataset, "
            "which makes its own samples."
        )
    probe = _probe(dataset)
    if not np.any(np.asarray(probe.targets) != IGNORE_INDEX):
        console.warn(f"the samples that were checked in {name} have no targets: all are IGNORE_INDEX.")
    return TrainingData(
        train=dataset,
        validation=validation,
        max_seq_length=length,
        identity={"tokenizer": tokenizer.fingerprint if tokenizer else None, "corpus": _fingerprint(dataset, probe)},
        description={"Data": f"{name}: {console.plural(len(dataset), 'sample')} to train on"},
        tokenizer=tokenizer,
        variable_length=probe.sequences is not None or probe.tokens != len(probe.inputs) * length,
        validation_fingerprint="" if val_dataset is None else _fingerprint(val_dataset, _probe(val_dataset)),
    )


def _probe(dataset: Dataset) -> Batch:
    probe = dataset.batch(sorted({index * (len(dataset) - 1) // 7 for index in range(8)}))
    if not isinstance(probe, Batch):
        raise UsageError(f"{type(dataset).__name__}.batch must return an optimist.Batch, not a {type(probe).__name__}.")
    return probe


def _fingerprint(dataset: Dataset, probe: Batch) -> str:
    content = getattr(dataset, "fingerprint", None) or _digest(np.asarray([probe.inputs, probe.targets]).tobytes())
    return f"{content}:{len(dataset)}"


def _write_rows(rows: Any, argument: str, args: RunArgs) -> str:
    if isinstance(rows, str | os.PathLike):
        raise UsageError(f"{argument} must be {_KINDS}. A path goes in the arguments, as data.path or data.val_path.")
    # Iterating over a mapping or a pandas DataFrame gives the names of its columns, which would pass for text.
    is_table = isinstance(rows, Mapping) or hasattr(rows, "columns")
    if is_table or not (isinstance(rows, Iterable) or hasattr(rows, "__getitem__")):
        raise UsageError(f"{argument} is a {type(rows).__name__}, but must be {_KINDS}.")
    lines = []
    for index, row in enumerate(rows):
        if not isinstance(row, str | Mapping):
            raise UsageError(f"{argument}[{index}] is a {type(row).__name__}. {argument} must be {_KINDS}.")
        try:
            lines.append(json.dumps({args.data.text_column: row} if isinstance(row, str) else dict(row)) + "\n")
        except (TypeError, ValueError) as error:
            raise UsageError(f"{argument}[{index}] may hold only text, numbers, lists and mappings: {error}") from error
    content = "".join(lines).encode()

    def write(folder: Path) -> None:
        (folder / f"{argument}.jsonl").write_bytes(content)

    folder = files.cache_root(args.data.cache_dir) / "rows" / _digest(argument.encode() + content)
    return str(files.cached_folder(folder, write) / f"{argument}.jsonl")


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:24]
