"""The data that a checkpoint is evaluated on. Where the user leaves something open, its run settles it."""

import dataclasses
import json
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from args import DataArgs, ExampleArgs, PretrainArgs, UsageError
from optimist.checkpoint.resume import read_saved_arguments
from optimist.config.parse import EVALUATION_OPTIONS, evaluation_data
from optimist.config.saved_paths import with_original_paths
from optimist.config.sources import read_file
from optimist.data.finetune.prompts import read_rows
from optimist.data.pretrain.corpus import load_corpus
from optimist.data.pretrain.windows import TokenRange
from optimist.data.run_files import find_run_files, held_out_files
from optimist.data.sources import SourceFile, find_files, fingerprint_files, mixture_names
from optimist.data.splits import check_has_part, find_splits
from optimist.data.tokenizer import Tokenizer
from optimist.storage import layout
from optimist.utils import console, files

TOKENS_PER_READ = 1 << 20


class DataSet(NamedTuple):
    """With `is_split`, only the held-out part of its files counts."""

    files: list[SourceFile]
    data: ExampleArgs
    is_split: bool = False


def find_sets(checkpoint: Path, data: ExampleArgs, part: str | None) -> dict[str, DataSet]:
    """By name. With no path, they are those that the run validated on."""
    manifest = layout.manifest_of(checkpoint)
    saved = read_saved_arguments(checkpoint) if manifest else {}
    is_pretraining = manifest.get("identity", {}).get("recipe") == "pretrain"
    if data.path is None and data.val_path is None:
        if not manifest:
            raise UsageError("evaluate needs --data.path: a file, a folder, a glob or a list of them.")
        data = _runs_data(checkpoint, saved, data)
        part = part or saved["eval"].get("part")
        found = find_run_files(_as_corpus(data) if is_pretraining else data, part or "val")
        sets = {name: DataSet(sources, data) for name, sources in found.validation.items()}
        sets |= {val_name: DataSet(found.train[name], data, True) for name, val_name in found.to_split.items()}
        console.say("With no --data.path, the data is what the run validated on.")
    else:
        data = dataclasses.replace(data, split_by=data.split_by or saved.get("data", {}).get("split_by"))
        sets = _given_sets(data, part)
        sets = {name: s._replace(data=with_trained_columns(checkpoint, data, s.files)) for name, s in sets.items()}
        is_its_corpus = fingerprint_files(each.files for each in sets.values() if each.is_split) == manifest.get(
            "data_files"
        )
        is_pretraining = is_pretraining and is_its_corpus and data.split_by != "position"
        if not is_pretraining:
            return sets
    return _held_out_text(checkpoint, data, part or "val", sets) if is_pretraining else sets


def with_trained_columns(checkpoint: Path, data: ExampleArgs, sources: list[SourceFile]) -> ExampleArgs:
    """A file that has the columns which the run named is read as the run read its own."""
    saved = read_saved_arguments(checkpoint)["data"] if layout.manifest_of(checkpoint) else {}
    data = dataclasses.replace(data, ignore_columns=data.ignore_columns or saved.get("ignore_columns"))
    if data.columns or not saved.get("columns"):
        return data
    as_trained = dataclasses.replace(data, columns=saved["columns"])
    with suppress(UsageError, StopIteration), console.muted():
        if next(read_rows(sources[0], as_trained, [])).parser:
            return as_trained
    return data


def _given_sets(data: ExampleArgs, part: str | None) -> dict[str, DataSet]:
    sets = {}
    paths = [path for path, _ in data.mixture() if path]
    for name, path in zip(mixture_names(data, ""), paths, strict=False):
        if data.split:
            splits = find_splits(path, data, "data.path")
            found = DataSet(splits.train or splits.val, data, is_split=True)
        else:
            check_has_part(dataclasses.replace(data, path=path), part)
            found = DataSet(held_out_files(data, path, "data.path", part or "val"), data)
        sets[name if paths[1:] or data.val_path else ""] = found
    named = {"": data.val_path} if isinstance(data.val_path, str) else data.val_path or {}
    for name, path in named.items():
        sets[name or ("validation" if sets else "")] = DataSet(
            held_out_files(data, path, "data.val_path", part or "val"), data
        )
    return sets


def _runs_data(checkpoint: Path, saved: dict[str, Any], given: ExampleArgs) -> ExampleArgs:
    settings = with_original_paths(read_file(checkpoint / layout.CONFIG_FILE), checkpoint)
    kept = [each for each in settings if each.path[0] == "data" and each.path[1] in EVALUATION_OPTIONS]
    data = evaluation_data([each for each in kept if each.value is not None])
    changed = {name: value for name, value in vars(given).items() if value != getattr(ExampleArgs(), name)}
    if "checkpoint_dir" not in saved:
        changed = {"shape": "text", "token_dtype": saved["data"].get("token_dtype")} | changed
    elif data.path is None and not saved["data"].get("built_in", True):
        raise UsageError("the run was given its data from Python. Name the data to evaluate on with --data.path.")
    return dataclasses.replace(data, **{"split_by": saved["data"].get("split_by")} | changed)


def _as_corpus(data: ExampleArgs) -> DataArgs:
    return DataArgs(**{field.name: getattr(data, field.name) for field in dataclasses.fields(DataArgs)})


def _held_out_text(checkpoint: Path, data: ExampleArgs, part: str, sets: dict[str, DataSet]) -> dict[str, DataSet]:
    """Pretraining splits tokens, where finetuning splits examples. As text, they suit a baseline's tokenizer too."""
    args = PretrainArgs(
        data=dataclasses.replace(_as_corpus(data), val_path=data.val_path), tokenizer_dir=str(checkpoint)
    )
    args.eval.part = part  # type: ignore[assignment]
    with console.muted():
        corpus = load_corpus(args, None, None)
    as_text = ExampleArgs(shape="text", cache_dir=data.cache_dir)
    for name, tokens in corpus.validation.items():
        if name in sets and (sets[name].is_split or sets[name].files[0].format == "tokens"):
            path = _decoded(tokens, Tokenizer(checkpoint), files.cache_root(data.cache_dir))
            sets = sets | {name: DataSet(find_files(str(path), as_text, "data.path"), as_text)}
    return sets


def _decoded(tokens: TokenRange, tokenizer: Tokenizer, cache: Path) -> Path:
    def write(folder: Path) -> None:
        with (folder / "held-out.jsonl").open("w", encoding="utf-8") as file:
            for start in range(tokens.start, tokens.stop, TOKENS_PER_READ):
                ids = tokens.source.read(start, min(start + TOKENS_PER_READ, tokens.stop))
                documents = np.split(ids, np.flatnonzero(ids == tokenizer.eos_id) + 1)
                texts = (tokenizer.decode(document.tolist()) for document in documents)
                file.writelines(json.dumps({"text": text}) + "\n" for text in texts if text.strip())

    key = files.fingerprint([tokens.source.fingerprint, tokens.start, tokens.stop, tokenizer.fingerprint])
    return files.cached_folder(cache / "rows" / key, write) / "held-out.jsonl"
