"""Turns any model that a user may name into a checkpoint that one of the backends reads, and opens its weights."""

import dataclasses
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from args import UsageError
from optimist.causal_lm import WEIGHTS_FILE
from optimist.checkpoint.format import save_tensors
from optimist.checkpoint.sharded import ShardFiles, is_sharded
from optimist.migrations import adapter_base
from optimist.model.adapters import bases
from optimist.model.adapters.lora import PEFT_CONFIG_FILE, Adapter
from optimist.model.loading import conversion
from optimist.model.loading.backends import (
    LoadOptions,
    has_spec,
    saved_spec,
    select_backend,
    transformers_spec,
)
from optimist.model.loading.locating import (
    download_weights,
    has_own_weights,
    is_peft_adapter,
    label_of,
    locate_files,
    peft_base,
    pinned,
    verify_weights,
)
from optimist.model.loading.state_dict import ADAPTER_WEIGHTS_FILE, LazyStateDict, WeightSource, as_lazy, load_tensors
from optimist.model.native.by_name import amend_fields, convert_by_name
from optimist.model.native.catalog import is_known, named_fields
from optimist.model.native.config import MODEL_CONFIG_FILE
from optimist.model.spec import Origin, stored_backend
from optimist.storage import hub
from optimist.storage.ownership import MANIFEST_FILE
from optimist.utils import console, files

MODEL_FILES = ("model*.safetensors", "pytorch_model*.bin")
_ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_DEFAULTS = LoadOptions()


def find_model(
    name: str, option: str, options: LoadOptions, model_name: str | None = None, base: str | None = None
) -> Path:
    """Hugging Face's are downloaded and converted, once.

    `model_name` is litgpt's, for one that transformers lacks. `base` is where a PEFT adapter's base is now.
    """
    folder = locate_files(name, option, options)
    if is_peft_adapter(folder):
        return _convert_adapter(name, folder, option, options, base)
    if not (has_spec(folder) or (folder / MANIFEST_FILE).exists()):
        return _convert_model(name, folder, option, options, model_name)
    if not has_own_weights(folder):  # in litgpt's layout, with its weights yet to be downloaded
        folder, _ = download_weights(name, folder, option, [WEIGHTS_FILE])
    verify_weights(folder, option)
    if options.backend not in ("auto", stored_backend(folder)):
        return switch_backend(folder, None, options)
    return folder


def switch_backend(folder: Path, base: str | None, options: LoadOptions) -> Path:
    """A checkpoint, converted for the backend of `options`. An adapter is merged into `base`."""
    spec = saved_spec(folder, options)
    return conversion.switch_backend(spec, lambda: open_weights(folder, base, options), folder, options)


def _convert_model(
    name: str, folder: Path, option: str, options: LoadOptions, model_name: str | None, fields: dict | None = None
) -> Path:
    """`fields` are the native model's, where an earlier run has settled them."""
    origin = dataclasses.replace(Origin.from_checkpoint(folder), name=hub.pinned_name(name, folder))
    label = label_of(name)
    fields = fields or _select_fields(origin.config, label, folder, options, model_name)
    folder, weight_files = download_weights(name, folder, option, MODEL_FILES)

    def convert(target: Path) -> list[str]:
        if fields and fields.get("hf_config"):
            origin.save(target)
            convert_by_name(fields, weight_files, target)
            return []
        tensors = {key: tensor for path in weight_files for key, tensor in load_tensors(path).items()}
        return conversion.convert_tensors(origin.config, tensors, fields, label, origin, folder, target, options)

    uses_own_code = options.trust_remote_code and "auto_map" in origin.config
    key = [origin.name, fields, uses_own_code]
    return conversion.cached_conversion(folder, label, key, options, convert)


def _select_fields(
    source: dict[str, Any], label: str, folder: Path, options: LoadOptions, model_name: str | None
) -> dict[str, Any] | None:
    """The native model's, or None for transformers. A model that neither can run is refused before its download."""
    selection = select_backend(source, label, options)
    if selection.fields:
        return selection.fields
    try:
        _ = transformers_spec(source, label, folder, options).traits
    except UsageError:
        fields = named_fields(model_name) if model_name and is_known(model_name) else {}
        if "hf_config" not in fields or options.backend != "auto" or source.get("quantization_config"):
            raise
        console.warn(f"transformers cannot run this config.json, so the model is litgpt's {model_name}, unchecked.")
        return amend_fields(fields, source)
    selection.report(label)
    return None


def _convert_adapter(name: str, folder: Path, option: str, options: LoadOptions, moved_base: str | None) -> Path:
    from optimist.model.hf import adapter_files, adapters

    if has_own_weights(folder):
        return folder
    settings = files.read_json(folder / PEFT_CONFIG_FILE)
    adapters.check_settings(settings, name)
    if options.backend == "native":
        raise UsageError(f"{name} is a PEFT adapter, which needs the transformers backend.", "model_backend")
    options = dataclasses.replace(options, backend="transformers")
    base_name = moved_base or peft_base(folder)
    try:
        base = find_model(base_name, "its base", options)
    except UsageError as error:
        fix = f"If it has moved, give --base, or correct base_model_name_or_path in {PEFT_CONFIG_FILE}."
        raise UsageError(f"{option}: {name} is a PEFT adapter, and needs {error} {fix}") from error
    folder, (weights_file,) = download_weights(name, folder, option, _ADAPTER_FILES)

    def convert(target: Path) -> list[str]:
        frozen = open_weights(base, None, options)
        spec = saved_spec(base, options)
        try:
            found = adapter_files.read_adapter(settings, load_tensors(weights_file), spec, frozen)  # type: ignore[arg-type]
        except UsageError as error:
            raise UsageError(f"{option}: {name}: {error}") from error
        if not (target / "tokenizer.json").exists():
            conversion.copy_small_files(base, target)
        found.spec.save(target)
        Adapter(found.lora, None, pinned(base_name, options), frozen.fingerprint(), peft=found.settings).save(target)
        save_tensors(found.tensors, target / ADAPTER_WEIGHTS_FILE)
        files.write_json(target / PEFT_CONFIG_FILE, settings)
        return found.warnings

    return conversion.cached_conversion(folder, label_of(name), [files.stamp(base)], options, convert)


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
    """The full model, with any adapter merged."""
    adapter = Adapter.from_checkpoint(folder)
    if adapter is None:
        return open_file(folder, WEIGHTS_FILE)
    return saved_spec(folder, options).merged_weights(open_source(folder, base, options), adapter)


def open_base(
    folder: Path, adapter: Adapter, name: str | None = None, options: LoadOptions = _DEFAULTS
) -> LazyStateDict:
    """The model that the adapter in `folder` was trained on. `name` is where it is now."""
    try:
        base = find_base(folder, adapter, name or locate_base(folder, adapter, options), "its base", options)
    except UsageError as error:
        raise UsageError(f"{folder} is an adapter, and needs {error} If it has moved, see --base.") from error
    if base is None or base.fingerprint() != adapter.base_fingerprint:
        raise UsageError(f"{folder} is an adapter for other weights than those now in {name or adapter.base}.")
    return base


def locate_base(folder: Path, adapter: Adapter, options: LoadOptions, hint: str | None = None) -> str:
    """The name under which the base of the adapter in `folder` is now. `hint` is a name that it may have."""
    if kept := bases.kept_base(folder, adapter):
        return str(kept)
    if not Path(adapter.base).is_absolute():  # it is on the Hub, at a fixed commit
        return adapter.base
    names = [adapter.base, *([hub.absolute_name(hint)] if hint else [])]
    names += [str(place) for name in names for place in bases.places_in_its_run(name)]
    existing = [name for name in dict.fromkeys(names) if Path(name).is_dir()]
    if len(existing) > 1:
        for name in existing:
            with suppress(UsageError), console.muted():
                base = find_base(folder, adapter, name, "its base", options)
                if base and base.fingerprint() == adapter.base_fingerprint:
                    return name
    return existing[0] if existing else adapter.base


def find_base(folder: Path, adapter: Adapter, name: str, option: str, options: LoadOptions) -> LazyStateDict | None:
    """The weights of `name` as the adapter in `folder` saw them. If they are others, as they are read today."""
    first = None
    for base in _readings(folder, name, option, dataclasses.replace(options, backend=stored_backend(folder))):
        if base.fingerprint() == adapter.base_fingerprint:
            return base
        first = first or base
    return first


def _readings(folder: Path, name: str, option: str, options: LoadOptions) -> Iterator[LazyStateDict]:
    """The base's weights, in each form in which the adapter in `folder` may have seen them."""
    located = locate_files(name, option, options)
    if located.resolve() == folder.resolve():
        return
    if options.backend != "native" or has_spec(located) or is_peft_adapter(located):
        yield open_weights(find_model(name, option, options), None, options)
        return
    yield from adapter_base.readings(
        folder,
        today=lambda: open_weights(find_model(name, option, options)),
        with_fields=lambda fields: open_weights(_convert_model(name, located, option, options, None, fields)),
    )
