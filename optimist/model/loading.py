"""Finds any checkpoint that a user may name, as a folder that one of the backends reads, and opens its weights."""

import dataclasses
import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from args import UsageError
from optimist import console, files, hub
from optimist.causal_lm import WEIGHTS_FILE
from optimist.checkpoint.format import MANIFEST_FILE, Checkpoint, DamagedCheckpointError, save_tensors
from optimist.checkpoint.sharded import ShardFiles, is_sharded
from optimist.model import conversion
from optimist.model.backends import LoadOptions, has_definition, saved_definition, select_backend
from optimist.model.backends import transformers_definition as define_for_transformers
from optimist.model.definition import Origin, stored_backend
from optimist.model.lora import ADAPTER_FILE, PEFT_CONFIG_FILE, Adapter
from optimist.model.native.by_name import convert_by_name
from optimist.model.native.catalog import is_known, named_fields
from optimist.model.native.config import MODEL_CONFIG_FILE, saved_fields
from optimist.model.native.definition import NativeDefinition
from optimist.model.native.merging import merged_weights
from optimist.model.state_dict import ADAPTER_WEIGHTS_FILE, LazyStateDict, WeightSource, as_lazy, load_tensors

_SMALL_FILES = ("*.json", "*.jinja", "merges.txt", "prompt*.yaml", "model_*.yaml")
_MODEL_FILES = ("model*.safetensors", "pytorch_model*.bin")
_ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_DEFAULTS = LoadOptions()


def find_checkpoint(name: str, option: str, cache: Path | None = None, model_name: str | None = None) -> Path:
    """`find_model` with the default options."""
    return find_model(name, option, LoadOptions(cache=cache), model_name)


def find_model(name: str, option: str, options: LoadOptions, model_name: str | None = None) -> Path:
    """Hugging Face's are downloaded and converted, once. `model_name` is litgpt's, for one that transformers lacks."""
    folder = locate_files(name, option, options)
    if is_peft_adapter(folder):
        return _convert_adapter(name, folder, option, options)
    if not (has_definition(folder) or (folder / MANIFEST_FILE).exists()):
        return _convert_model(name, folder, option, options, model_name)
    if not _has_own_weights(folder):  # in litgpt's layout, with its weights yet to be downloaded
        folder, _ = _download_weights(name, folder, option, [WEIGHTS_FILE])
    _verify_weights(folder, option)
    if options.backend not in ("auto", stored_backend(folder)):
        definition = saved_definition(folder, options)
        return conversion.switch_backend(definition, lambda: open_weights(folder, None, options), folder, options)
    return folder


def locate_files(name: str, option: str, options: LoadOptions) -> Path:
    """The folder with a model's config and tokenizer. No weights are downloaded."""
    patterns = [*_SMALL_FILES, "*.py"] if options.trust_remote_code else _SMALL_FILES
    folder = hub.locate(name, patterns, option, is_enough=_describes_a_model)
    for candidate in (folder, folder / "final"):
        if _has_own_weights(candidate):
            _warn_of_later_steps(candidate, folder)
            return candidate
    if steps := sorted(folder.glob(f"step-*/{MANIFEST_FILE}")):
        raise UsageError(f"{option}: the run in {name} has not finished. Its newest checkpoint is {steps[-1].parent}.")
    if not _describes_a_model(folder):
        raise UsageError(f"{option}: {name} holds neither {WEIGHTS_FILE} nor a config.json of transformers.")
    return folder


def is_peft_adapter(folder: Path) -> bool:
    """Also true of its converted form, which a run trains further. A run's own adapter is merged instead."""
    return (folder / PEFT_CONFIG_FILE).exists()


def peft_base(folder: Path) -> str:
    """The name of the model that a PEFT adapter was trained on."""
    settings = files.read_json(folder / PEFT_CONFIG_FILE)
    if not isinstance(name := settings.get("base_model_name_or_path"), str):
        raise UsageError(f"{folder / PEFT_CONFIG_FILE} names no base model. Set its base_model_name_or_path.")
    return name if Path(name).is_dir() else hub.with_revision(name, settings.get("revision"))


def label_of(name: str) -> str:
    return Path(hub.absolute_name(hub.split_revision(name)[0])).name


def _has_own_weights(folder: Path) -> bool:
    return any((folder / file).is_file() for file in (WEIGHTS_FILE, ADAPTER_FILE)) or is_sharded(folder)


def _describes_a_model(folder: Path) -> bool:
    return has_definition(folder) or (folder / "config.json").exists() or is_peft_adapter(folder)


def _convert_model(
    name: str, folder: Path, option: str, options: LoadOptions, model_name: str | None, fields: dict | None = None
) -> Path:
    """`fields` are the native model's, where an earlier run has settled them."""
    origin = dataclasses.replace(Origin.from_checkpoint(folder), name=hub.pinned_name(name, folder))
    label = label_of(name)
    if fields is None:
        selection = select_backend(origin.config, label, options)
        fields, settled = selection.fields, None
        if fields is None:
            try:  # before the download, which a refusal would waste
                _ = define_for_transformers(origin.config, label, folder, options).model_class
            except UsageError:
                if not (fields := settled := _fields_by_name(model_name, origin.config, options)):
                    raise
        if selection.reason and not fields:
            console.say(f"Using transformers for {label}, and not the native model: {selection.reason}")
    else:
        settled = fields
    folder, weight_files = _download_weights(name, folder, option, _MODEL_FILES)

    def convert(target: Path) -> list[str] | None:
        if fields and fields.get("hf_config"):
            origin.save(target)
            return convert_by_name(fields, weight_files, target)  # type: ignore[func-returns-value]
        tensors = {key: tensor for path in weight_files for key, tensor in load_tensors(path).items()}
        return conversion.convert_tensors(origin.config, tensors, fields, label, origin, folder, target, options)

    uses_own_code = options.trust_remote_code and "auto_map" in origin.config
    key = [origin.name, fields, settled is not None, uses_own_code]
    return conversion.cached_conversion(folder, label, key, options, convert)


def _fields_by_name(model_name: str | None, source: dict[str, Any], options: LoadOptions) -> dict[str, Any] | None:
    if not (model_name and is_known(model_name)) or options.backend != "auto" or source.get("quantization_config"):
        return None
    if "hf_config" not in (fields := named_fields(model_name)):
        return None
    console.warn(f"transformers cannot read this config.json, so the model is litgpt's {model_name}, unchecked.")
    return fields


def _convert_adapter(name: str, folder: Path, option: str, options: LoadOptions) -> Path:
    from optimist.model.hf import adapter_files

    if _has_own_weights(folder):
        return folder
    settings = files.read_json(folder / PEFT_CONFIG_FILE)
    adapter_files.check_settings(settings, name)
    if options.backend == "native":
        raise UsageError(f"{name} is a PEFT adapter, which needs the transformers backend.", "model_backend")
    options, base_name = dataclasses.replace(options, backend="transformers"), peft_base(folder)
    try:
        base = find_model(base_name, "its base", options)
    except UsageError as error:
        fix = f"If it has moved, correct base_model_name_or_path in {PEFT_CONFIG_FILE}."
        raise UsageError(f"{option}: {name} is a PEFT adapter, and needs {error} {fix}") from error
    folder, (weights_file,) = _download_weights(name, folder, option, _ADAPTER_FILES)

    def convert(target: Path) -> list[str]:
        frozen, definition = open_weights(base, None, options), saved_definition(base, options)
        try:
            found = adapter_files.read_adapter(settings, load_tensors(weights_file), definition, frozen)  # type: ignore[arg-type]
        except UsageError as error:
            raise UsageError(f"{option}: {name}: {error}") from error
        if not (target / "tokenizer.json").exists():
            conversion.copy_small_files(base, target)
        found.definition.save(target)
        Adapter(found.lora, None, pinned(base_name, options), frozen.fingerprint(), peft=found.settings).save(target)
        save_tensors(found.tensors, target / ADAPTER_WEIGHTS_FILE)
        files.write_json(target / PEFT_CONFIG_FILE, settings)
        return found.warnings

    return conversion.cached_conversion(folder, label_of(name), [files.stamp(base)], options, convert)


def pinned(name: str, options: LoadOptions) -> str:
    """A name for the same files from any working directory, and after a branch on the Hub has moved."""
    with console.muted():
        return hub.pinned_name(name, locate_files(name, "checkpoint", options))


def _download_weights(name: str, folder: Path, option: str, patterns: Any) -> tuple[Path, list[Path]]:
    """The files of the first format that the model has."""
    for pattern in patterns:
        if not (paths := _weight_files(folder, patterns)):
            folder = hub.locate(hub.pinned_name(name, folder), [pattern], option)
    if not (paths := paths or _weight_files(folder, patterns)):
        raise UsageError(f"{option}: {name} lacks its weights, or some of them: {' or '.join(patterns)}.")
    return folder, paths


def _weight_files(folder: Path, patterns: Any) -> list[Path]:
    """All the weight files, or none if any is missing."""
    for pattern in patterns:
        index = folder / f"{pattern.replace('*', '')}.index.json"
        paths = list(folder.glob(pattern.replace("*", "")))
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            names = json.loads(index.read_text(encoding="utf-8"))["weight_map"].values()
            paths = paths or sorted({folder / Path(name).name for name in names})
        if paths and all(path.exists() for path in paths):
            return paths
    return []


def _warn_of_later_steps(chosen: Path, run: Path) -> None:
    """A finished run that was extended and then stopped still has its old final/."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        step = json.loads((chosen / MANIFEST_FILE).read_text(encoding="utf-8"))["progress"]["step"]
        if (newest := max(run.glob("step-*"))).name > f"step-{step:08d}":
            console.warn(f"using {chosen}, from step {step:,}. The run continued to {newest}.")


def _verify_weights(folder: Path, option: str) -> None:
    """Only the weights are checked: a user may amend the other files, or remove the optimizer's state."""

    def is_weights(name: str) -> bool:
        is_shard = name.endswith(".distcp") and not any(folder.glob(f"{WEIGHTS_FILE}*"))
        return is_shard or name in (WEIGHTS_FILE, ADAPTER_WEIGHTS_FILE)

    try:
        if (folder / MANIFEST_FILE).exists():
            Checkpoint.open(folder, is_weights)
    except DamagedCheckpointError as error:
        raise UsageError(f"{option}: {folder} is damaged: {error}.") from error


def open_file(folder: Path, name: str) -> LazyStateDict:
    """The tensors of that file or, where a sharded run wrote the folder, of its shards."""
    path = folder / name
    if not path.exists() and is_sharded(folder):
        shards = ShardFiles(folder)
        return LazyStateDict(folder, shards.weight_shapes(), shards.weight)
    weights = {name.removeprefix("_orig_mod."): tensor for name, tensor in load_tensors(path).items()}
    if (folder / MODEL_CONFIG_FILE).exists() and any(".attn.attn." in name for name in weights):
        # Its rows are in another order.
        raise UsageError(f"{path} is in litgpt's old layout. Convert or download it again with today's litgpt.")
    return as_lazy(folder, weights)


def open_source(folder: Path, base: str | None = None, options: LoadOptions = _DEFAULTS) -> WeightSource:
    """A checkpoint's weights as they were trained: an adapter apart from its base. `base` is where that is now."""
    if adapter := Adapter.from_checkpoint(folder):
        frozen, factors = open_base(folder, adapter, base, options), open_file(folder, ADAPTER_WEIGHTS_FILE)
        return WeightSource(frozen, factors, adapter.quantize, adapter.tokens)
    if base:
        raise UsageError(f"--base cannot apply: {folder} is a full model, not an adapter.")
    return WeightSource(open_file(folder, WEIGHTS_FILE))


def open_weights(folder: Path, base: str | None = None, options: LoadOptions = _DEFAULTS) -> LazyStateDict:
    """The full model. A 4-bit base is rounded as it was in training, and the adapter is added to that in fp32."""
    if (adapter := Adapter.from_checkpoint(folder)) is None:
        return open_file(folder, WEIGHTS_FILE)
    definition, source = saved_definition(folder, options), open_source(folder, base, options)
    if isinstance(definition, NativeDefinition):
        return merged_weights(folder, definition.config, adapter, source)
    from optimist.model.hf.adapter_files import merged_network

    network = merged_network(definition.build(1, source, adapter), torch.float32, options.models_cache)  # type: ignore[arg-type]
    return as_lazy(folder, network.state_dict(), tuple(filter(None, (source.weights, source.adapter))))


def open_base(
    folder: Path, adapter: Adapter, name: str | None = None, options: LoadOptions = _DEFAULTS
) -> LazyStateDict:
    """The model that the adapter in `folder` was trained on. `name` is where it is now."""
    try:
        base = find_base(folder, adapter, name or adapter.base, "its base", options)
    except UsageError as error:
        raise UsageError(f"{folder} is an adapter, and needs {error} If it has moved, see --base.") from error
    if base is None or base.fingerprint() != adapter.base_fingerprint:
        raise UsageError(f"{folder} is an adapter for other weights than those now in {name or adapter.base}.")
    return base


def find_base(folder: Path, adapter: Adapter, name: str, option: str, options: LoadOptions) -> LazyStateDict | None:
    """The weights of `name` as the adapter in `folder` saw them. If they are others, as they are read today."""
    first = None
    for base in _readings(folder, name, option, dataclasses.replace(options, backend=stored_backend(folder))):
        if base.fingerprint() == adapter.base_fingerprint:
            return base
        first = first or base
    return first


def _readings(folder: Path, name: str, option: str, options: LoadOptions) -> Iterator[LazyStateDict]:
    """Today's reading of a base, and then the first release's, on which an older adapter depends."""
    located = locate_files(name, option, options)
    if located.resolve() == folder.resolve():
        return
    is_from_transformers = not (has_definition(located) or is_peft_adapter(located))
    if options.backend != "native" or not is_from_transformers:
        yield open_weights(find_model(name, option, options), None, options)
        return
    with suppress(UsageError):
        yield (today := open_weights(find_model(name, option, options)))
        if "label" not in saved_fields(folder):  # it overwrote a head that was flagged as tied
            embedding = "transformer.wte.weight"
            yield dataclasses.replace(today, read=lambda key: today.read(embedding if key == "lm_head.weight" else key))
    fields = saved_fields(folder)
    yield open_weights(_convert_model(name, located, option, options, None, fields))
