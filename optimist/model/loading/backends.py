"""Selects the backend for a Hugging Face config.json, and reads the spec that a checkpoint stores."""

import dataclasses
import importlib.metadata
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from args import RunArgs, UsageError
from optimist.model.custom import FactorySpec
from optimist.model.loading.text_model import text_model
from optimist.model.native import families
from optimist.model.native.config import MODEL_CONFIG_FILE, Config
from optimist.model.native.spec import NativeSpec
from optimist.model.spec import BACKEND_FILE, ModelSpec, Origin, stored_backend
from optimist.utils import console, files

if TYPE_CHECKING:
    from optimist.model.hf.spec import TransformersSpec

CONVERSION_VERSION = 4


@dataclass(frozen=True)
class LoadOptions:
    """How to read a model.

    Attributes:
        backend: auto, native or transformers.
        preferred: With auto, the backend that the run's other options call for.
        factory: The user's `model_factory`.
        cache: Where converted models are kept, if not in the default cache.
    """

    backend: str = "auto"
    preferred: str | None = None
    trust_remote_code: bool = False
    factory: str | None = None
    cache: Path | None = None

    @classmethod
    def from_args(cls, args: RunArgs) -> "LoadOptions":
        keys = set(args.model_config or ())
        preferred = None
        if keys:
            are_native = keys <= {field.name for field in dataclasses.fields(Config)}
            preferred = "native" if are_native else "transformers"
        cache = files.cache_root(args.data.cache_dir)
        return cls(args.model_backend, preferred, args.trust_remote_code, args.model_factory, cache)

    @property
    def models_cache(self) -> Path:
        return (self.cache or files.cache_root()) / "models"


@dataclass(frozen=True)
class Selection:
    """`fields` are the native model's, or None for transformers. Then `reason` may say why."""

    fields: dict[str, Any] | None
    reason: str | None = None

    def report(self, label: str) -> None:
        if self.reason:
            console.say(f"{label} runs on the transformers backend, and not on the native one: {self.reason}.")


def select_backend(source: dict[str, Any], label: str, options: LoadOptions) -> Selection:
    """The native model, if it computes exactly what `source` describes. Names of folders decide nothing."""
    if options.backend == "transformers":
        return Selection(None)
    if options.trust_remote_code and "AutoModelForCausalLM" in (source.get("auto_map") or {}):
        found = Selection(None, "it comes with its own code")
    else:
        found = _native_fields(source, options)
    if options.backend == "native":
        if found.fields is None:
            raise UsageError(
                f"the native backend cannot run {label}: {found.reason}. Use --model_backend transformers.",
                "model_backend",
            )
        return found
    if found.fields and options.preferred == "transformers":
        return Selection(None, "model_config has keys that are not the native model's")
    if found.fields and found.fields.get("n_expert") and options.preferred != "native":
        return Selection(None, "it has experts, which transformers fuses")
    return found


def _native_fields(source: dict[str, Any], options: LoadOptions) -> Selection:
    """It is cached, so that later runs of a native model need not import transformers."""

    def decide(folder: Path) -> None:
        try:
            found = Selection(families.from_transformers(text_model(source)))
        except ValueError as error:
            found = Selection(None, str(error).removesuffix("."))
        files.write_json(folder / "selection.json", dataclasses.asdict(found))

    key = files.fingerprint([*conversion_versions(), source])
    return Selection(**files.read_json(files.cached_folder(options.models_cache / key, decide) / "selection.json"))


def conversion_versions() -> list[Any]:
    """For the keys of cached conversions. transformers reads the model, and its reading changes between versions."""
    return [CONVERSION_VERSION, importlib.metadata.version("transformers")]


def transformers_spec(source: dict[str, Any], label: str, folder: Path, options: LoadOptions) -> "TransformersSpec":
    from optimist.model.hf.spec import TransformersSpec

    uses_own_code = options.trust_remote_code and "auto_map" in source
    source = source if uses_own_code else text_model(source)
    return TransformersSpec.from_source(source, label, folder, options.trust_remote_code)


def spec_from_config(folder: Path, label: str, options: LoadOptions) -> ModelSpec:
    """The model that a Hugging Face folder's config.json describes."""
    origin = Origin.from_checkpoint(folder)
    selection = select_backend(origin.config, label, options)
    if selection.fields:
        return NativeSpec(selection.fields | {"label": label}, origin=origin)
    spec = transformers_spec(origin.config, label, folder, options)
    selection.report(label)
    return dataclasses.replace(spec, origin=origin)


def spec_from_fields(native: NativeSpec, options: LoadOptions) -> ModelSpec:
    """The model that the native one's fields describe."""
    if options.backend != "transformers":
        return native
    spec = transformers_spec(native.transformers_config(), native.label, Path(), options)
    return dataclasses.replace(spec, states_vocabulary=native.vocab_size is not None)


def has_spec(folder: Path) -> bool:
    return any((folder / name).exists() for name in (MODEL_CONFIG_FILE, BACKEND_FILE))


def saved_spec(folder: Path, options: LoadOptions) -> ModelSpec:
    """Of a run's checkpoint, a litgpt folder, or a converted model."""
    backend = stored_backend(folder)
    if options.factory and (backend == "factory" or not has_spec(folder)):
        return FactorySpec.from_checkpoint(folder, options.factory)
    if options.factory:
        raise UsageError(f"model_factory cannot apply: {folder} is a model of the {backend} backend.", "model_factory")
    if backend == "factory":
        raise UsageError(
            f"{folder} was trained with {files.read_json(folder / BACKEND_FILE).get('factory')!r}, which is never "
            "imported just because a checkpoint names it. If you trust it, name it again with --model_factory."
        )
    if backend == "native":
        return NativeSpec.from_checkpoint(folder)
    from optimist.model.hf.spec import TransformersSpec

    return TransformersSpec.from_checkpoint(folder, options.trust_remote_code)
