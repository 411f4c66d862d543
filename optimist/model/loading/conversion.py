"""Converts a model into the cache, once, as a checkpoint of the backend that will run it."""

import dataclasses
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from torch import Tensor

from args import UsageError
from optimist.causal_lm import WEIGHTS_FILE
from optimist.model.loading.backends import LoadOptions, conversion_versions, select_backend, transformers_spec
from optimist.model.loading.mapped import MappedPages, on_disk
from optimist.model.loading.state_dict import LazyStateDict
from optimist.model.loading.weight_files import save_for_torch
from optimist.model.native import naming
from optimist.model.native.spec import NativeSpec
from optimist.model.spec import ModelSpec, Origin
from optimist.storage.layout import NAMED_TEMPLATES
from optimist.utils import console, files

_COPIED: tuple[str, ...] = ("tokenizer*.json", "*_tokens*.json", "vocab.json", "merges.txt", "*.jinja", "prompt*.yaml")
_COPIED += ("config.json", "generation_config.json", NAMED_TEMPLATES)
_WARNINGS_FILE = "warnings.json"


def cached_conversion(
    source: Path, label: str, key: list[Any], options: LoadOptions, convert: Callable[[Path], list[str]]
) -> Path:
    """The cached folder, with the tokenizer's files from `source`. `convert` adds the rest, and returns warnings."""

    def build(staging: Path) -> None:
        copy_small_files(source, staging)
        try:
            files.write_json(staging / _WARNINGS_FILE, {"warnings": convert(staging)})
        except OSError as error:
            raise files.cache_error(staging.parent, error) from error

    paths = sorted([*source.iterdir(), *source.glob(NAMED_TEMPLATES)])
    stamps = [files.stamp(path) for path in paths if path.is_file() and _is_read(path)]
    name = files.fingerprint([*conversion_versions(), label, key, stamps])
    folder = files.cached_folder(options.models_cache / name, build)
    for warning in files.read_json(folder / _WARNINGS_FILE)["warnings"]:
        console.warn(f"{label}: {warning}")
    return folder


def copy_small_files(source: Path, target: Path) -> None:
    for pattern in _COPIED:
        for path in source.glob(pattern):
            copy = target / path.relative_to(source)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)


def _is_read(path: Path) -> bool:
    return path.suffix in (".json", ".jinja", ".yaml", ".py", ".safetensors", ".bin", ".pth", ".lora", ".txt")


def convert_tensors(
    source: dict[str, Any],
    tensors: dict[str, Tensor],
    fields: dict[str, Any] | None,
    label: str,
    origin: Origin,
    code_folder: Path,
    target: Path,
    options: LoadOptions,
) -> list[str]:
    """From a config.json and the tensors of its files to the native backend with `fields`, or else to transformers."""
    from optimist.model.hf.weights import read_weights

    console.say(f"Converting {label} for the {'native' if fields else 'transformers'} backend, once")
    theirs = transformers_spec(source, label, code_folder, options)
    is_text_tower = ("text_config" in source or "vision_config" in source) and theirs.config.model_type != source[
        "model_type"
    ]
    try:
        loaded = read_weights(theirs.model_class, theirs.config, tensors, target, is_text_tower)
    except UsageError as error:
        raise UsageError(f"{label}: {error}") from error
    weights: Iterable[tuple[str, Tensor]] = loaded.state.items()
    if fields:
        ours = NativeSpec(fields | {"label": label, "tie_embeddings": loaded.is_tied}, origin=origin)
        weights = naming.from_transformers(theirs.source["model_type"], ours.config, loaded.state)
        ours.save(target)
    else:
        was_untied = getattr(theirs.config, "tie_word_embeddings", False) and not loaded.is_tied
        dataclasses.replace(theirs.amended({}, False if was_untied else None), origin=origin).save(target)
    pages, state = MappedPages(loaded.state.values()), {}
    mapped = {tensor.untyped_storage().data_ptr() for tensor in loaded.state.values()}
    for name, tensor in weights:
        state[name] = tensor
        if tensor.untyped_storage().data_ptr() not in mapped:
            state[name] = on_disk(tensor, target)
            pages.drop()
    save_for_torch(state, target / WEIGHTS_FILE)
    return loaded.warnings


def switch_backend(spec: ModelSpec, weights: Callable[[], LazyStateDict], folder: Path, options: LoadOptions) -> Path:
    """A checkpoint of one built-in backend as one of the other. An adapter is merged."""
    spec.check_exportable(folder)

    def convert(target: Path) -> list[str]:
        source = spec.transformers_config()
        fields = select_backend(source, str(folder), options).fields
        tensors = {name: on_disk(tensor, target) for name, tensor in spec.transformers_tensors(weights())}
        return convert_tensors(source, tensors, fields, spec.label, spec.origin, folder, target, options)

    return cached_conversion(folder, spec.label, [options.backend], options, convert)
