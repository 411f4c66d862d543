"""Finds any checkpoint that a user may name, as a folder in litgpt's layout."""

import json
from contextlib import suppress
from pathlib import Path

from args import UsageError
from optimist import console, files, hub
from optimist.checkpoint import MANIFEST_FILE, BrokenCheckpointError, Checkpoint
from optimist.model import conversion
from optimist.model.config import MODEL_CONFIG_FILE, source_config
from optimist.model.lora import ADAPTER_FILE
from optimist.model.tensor_files import ADAPTER_WEIGHTS_FILE, WEIGHTS_FILE
from optimist.shard_files import holds_shards

_SMALL_FILES = ("*.json", "*.jinja", "merges.txt", "prompt*.yaml", MODEL_CONFIG_FILE)
_WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin", WEIGHTS_FILE)


def find_checkpoint(name: str, option: str, cache: Path | None = None, model_name: str | None = None) -> Path:
    """Hugging Face's are downloaded and converted, once. `model_name` is litgpt's name for the architecture."""
    folder = hub.locate(name, _SMALL_FILES, option, is_enough=_is_downloaded)
    for candidate in (folder, folder / "final"):
        if any((candidate / file).is_file() for file in (WEIGHTS_FILE, ADAPTER_FILE)) or holds_shards(candidate):
            _remark_on_later_steps(candidate, folder)
            return _verified(candidate, option)
    if steps := sorted(folder.glob(f"step-*/{MODEL_CONFIG_FILE}")):
        raise UsageError(f"{option}: the run in {name} has not finished. Its newest checkpoint is {steps[-1].parent}.")
    if (folder / "adapter_config.json").exists():
        raise UsageError(f"{option}: {name} is a PEFT adapter. Merge it into its base with peft, and name the result.")

    is_converted = (folder / MODEL_CONFIG_FILE).exists()  # in litgpt's layout, with its weights yet to be downloaded
    if not (is_converted or source_config(folder)):
        raise UsageError(f"{option}: {name} holds neither {WEIGHTS_FILE} nor a config.json of transformers.")
    known_as = model_name or Path(name).resolve().name
    fields = {} if is_converted else conversion.model_fields(source_config(folder), known_as, option)
    # Only now, so that a refusal costs no download.
    for pattern in [WEIGHTS_FILE] if is_converted else _WEIGHT_FILES[:2]:
        if not _weight_files(folder):
            folder = hub.locate(name, [pattern], option)
    if not (weights := _weight_files(folder)):
        raise UsageError(f"{option}: {name} lacks its weights, or some of them: {' or '.join(_WEIGHT_FILES)}.")
    if is_converted:
        return folder
    small = sorted(path for pattern in _SMALL_FILES for path in folder.glob(pattern))
    key = files.fingerprint([conversion.VERSION, fields, [files.stamp(path) for path in (*small, *weights)]])
    target = (cache or files.cache_root()) / "models" / key
    return files.cached_folder(target, lambda staging: conversion.convert(fields, small, weights, staging, option))


def _is_downloaded(folder: Path) -> bool:
    """transformers may have fetched the weights alone."""
    return bool(_weight_files(folder)) and (folder / "tokenizer_config.json").exists()


def _remark_on_later_steps(chosen: Path, run: Path) -> None:
    """A finished run that was extended and then stopped still has its old final/."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        step = json.loads((chosen / MANIFEST_FILE).read_text(encoding="utf-8"))["progress"]["step"]
        if (newest := max(run.glob("step-*"))).name > f"step-{step:08d}":
            console.warn(f"using {chosen}, from step {step:,}. The run went on to {newest}.")


def _weight_files(folder: Path) -> list[Path]:
    """Nothing unless all are there."""
    for pattern in _WEIGHT_FILES:
        index = folder / f"{pattern.replace('*', '')}.index.json"
        paths = list(folder.glob(pattern.replace("*", "")))
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            names = json.loads(index.read_text(encoding="utf-8"))["weight_map"].values()
            paths = paths or sorted({folder / Path(name).name for name in names})
        if paths and all(path.exists() for path in paths):
            return paths
    return []


def _verified(folder: Path, option: str) -> Path:
    """Only the weights are checked: a user may amend the other files, or remove the optimizer's state."""

    def is_weights(name: str) -> bool:
        is_shard = name.endswith(".distcp") and not any(folder.glob(f"{WEIGHTS_FILE}*"))
        return is_shard or name in (WEIGHTS_FILE, ADAPTER_WEIGHTS_FILE)

    try:
        if (folder / MANIFEST_FILE).exists():
            Checkpoint.verified(folder, is_weights)
    except BrokenCheckpointError as error:
        raise UsageError(f"{option}: {folder} is broken: {error}.") from error
    return folder
