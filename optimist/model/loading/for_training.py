"""The model that a run's arguments ask for: its definition, and the checkpoint that it starts from."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from args import FinetuneArgs, RunArgs, UsageError
from optimist.causal_lm import CausalLM
from optimist.model.adapters.for_training import resume_adapter, start_adapter
from optimist.model.adapters.lora import Adapter
from optimist.model.custom import FactoryDefinition
from optimist.model.loading import checkpoints, locating, starting_weights
from optimist.model.loading.backends import (
    LoadOptions,
    define_from_config,
    has_definition,
    saved_definition,
    transformers_definition,
)
from optimist.model.loading.conversion import as_transformers
from optimist.model.loading.state_dict import WeightSource
from optimist.model.native.catalog import DEFAULT_MODEL, is_known, named_fields
from optimist.model.native.config import make_config, validate_fields
from optimist.model.native.spec import NativeDefinition
from optimist.model.spec import ModelDefinition, sample_length, stored_backend
from optimist.storage import hub
from optimist.utils import console, files

_SHAPE = ("n_layer", "n_head", "n_embd")


@dataclass(frozen=True)
class RequestedModel:
    """A run's model, before the data has settled its vocabulary and its longest sample.

    Attributes:
        checkpoint: The one that the run resumes, or else the one that it starts from.
        tokenizer_folder: Where its tokenizer is, if it has one.
    """

    args: RunArgs
    definition: ModelDefinition
    checkpoint: Path | None
    is_resumed: bool
    tokenizer_folder: Path | None

    @property
    def length(self) -> int:
        return sample_length(self.definition, self.args.train.max_seq_length)

    def fingerprint(self) -> str | None:
        """Of the files behind the arguments: the starting weights, or else a config.json."""
        if self.checkpoint:
            return checkpoints.open_weights(self.checkpoint, None, LoadOptions.from_args(self.args)).fingerprint()
        return files.fingerprint(self.definition.origin.config) if self.definition.origin.config else None

    def build(self, length: int, vocab_size: int | None, tokens: Mapping[int, Sequence[int]]) -> CausalLM:
        """With at least `vocab_size` rows, and new ones for `tokens`. The trainer reads the weights one at a time."""
        args, definition, checkpoint = self.args, self.definition, self.checkpoint
        if vocab_size:
            definition = definition.with_vocabulary(vocab_size, args.tensor_parallel)
        if checkpoint is None:
            return definition.build(length, WeightSource())
        if isinstance(args, FinetuneArgs) and args.lora.r:
            if self.is_resumed:
                return resume_adapter(args, definition, checkpoint, length)
            return start_adapter(args, definition, checkpoint, length, tokens)
        if self.is_resumed:
            model = definition.build(length, WeightSource())
            model.starting_weights = starting_weights.stored_record(checkpoint)
            return model
        if locating.is_peft_adapter(checkpoint) and (adapter := Adapter.from_checkpoint(checkpoint)):
            alone = f"`finetune --lora.r {adapter.lora.r}` trains it alone"
            console.warn(f"the adapter is merged, and all weights are trained. {alone}.")
        weights = checkpoints.open_weights(checkpoint, None, LoadOptions.from_args(args))
        model = definition.build(length, WeightSource(weights, tokens=tokens))
        model.starting_weights = starting_weights.describe(args, weights)
        return model


def request_model(args: RunArgs, resumed: Path | None = None, with_weights: bool = True) -> RequestedModel:
    """Without `with_weights`, none are downloaded or converted, and the result cannot be built."""
    options = LoadOptions.from_args(args)
    if resumed:
        return _resume(args, resumed, options)
    if args.starting_weights():
        name, option = locating.starting_name(args)
        if with_weights:
            folder = checkpoints.find_model(name, option, options, args.model_name)
        else:
            folder = locating.locate_files(name, option, options)
        definition = _from_checkpoint(args, folder, options)
        if not definition.origin.name:  # a run or a litgpt model, which may be on the Hub too
            definition = _with_origin(definition, locating.pinned(name, options))
        return RequestedModel(args, definition, folder, False, folder)
    if args.model_factory:
        return RequestedModel(args, _from_factory(args, {}), None, False, None)
    if _names_a_config(args, is_resumed=False):
        definition, folder = _from_config_json(args, options)
        has_tokenizer = any((folder / file).exists() for file in ("tokenizer.json", "vocab.json"))
        return RequestedModel(args, definition, None, False, folder if has_tokenizer else None)
    return RequestedModel(args, _from_fields(args, options), None, False, None)


def _resume(args: RunArgs, checkpoint: Path, options: LoadOptions) -> RequestedModel:
    """What the arguments define without the network is defined again, so that the trainer notices any change."""
    if options.backend not in ("auto", backend := stored_backend(checkpoint)):
        raise UsageError(f"cannot resume {checkpoint} on another backend than its own, {backend}.")
    options = dataclasses.replace(options, backend=backend)
    definition = saved_definition(checkpoint, options)  # it refuses one that needs code which the user has not named
    if Adapter.from_checkpoint(checkpoint) is None:
        starting_weights.check_unchanged(args, checkpoint, options)
    if args.starting_weights() or args.model_factory or not (args.model_name or args.model_config):
        definition = _from_checkpoint(args, checkpoint, options)
    elif not _names_a_config(args, is_resumed=True):
        definition = _from_fields(args, options)
    elif Path(args.model_name or "").expanduser().is_dir():
        definition, _ = _from_config_json(args, options)
    else:
        definition = _amended(args, definition)
    return RequestedModel(args, definition, checkpoint, True, checkpoint)


def _from_checkpoint(args: RunArgs, folder: Path, options: LoadOptions) -> ModelDefinition:
    definition = _read_definition(args.starting_weights() or "", folder, options)
    if isinstance(definition, FactoryDefinition):
        return _from_factory(args, definition.arguments)
    return _amended(args, _with_name(args, definition) if args.model_name else definition)


def _from_config_json(args: RunArgs, options: LoadOptions) -> tuple[ModelDefinition, Path]:
    """The architecture in the folder or the repository that `model_name` is, and where its files are."""
    name = hub.with_revision(args.model_name or "", args.revision)
    folder = locating.locate_files(name, "model_name", options)
    return _amended(args, _read_definition(name, folder, options)), folder


def _with_origin(definition: Any, name: str) -> ModelDefinition:
    return dataclasses.replace(definition, origin=dataclasses.replace(definition.origin, name=name))


def _names_a_config(args: RunArgs, is_resumed: bool) -> bool:
    """Whether `model_name` is a folder or a Hugging Face name, and neither a name that is known here nor a label."""
    if not (name := args.model_name):
        return False
    is_folder = Path(name).expanduser().is_dir()
    if is_known(name) and not args.revision:
        if (Path(name) / "config.json").exists():
            console.warn(f"{name} is the built-in model of that name. For the folder, give --model_name ./{name}")
        return False
    if is_folder and any(Path(name).expanduser().glob("*config.*")):
        return True
    if set(_SHAPE) <= set(args.model_config or ()):
        return False
    if not (is_resumed or is_folder or "/" in hub.absolute_name(name) or "@" in name):
        named_fields(name)  # refuses it, and suggests the nearest names
    return True


def _read_definition(name: str, folder: Path, options: LoadOptions) -> ModelDefinition:
    if has_definition(folder) or not ((folder / "config.json").exists() or locating.is_peft_adapter(folder)):
        return saved_definition(folder, options)
    if locating.is_peft_adapter(folder):
        name, options = locating.peft_base(folder), dataclasses.replace(options, backend="transformers")
        return _read_definition(name, locating.locate_files(name, "its base", options), options)
    if options.factory:
        raise UsageError(f"model_factory cannot apply: {name} is a Hugging Face model.", "model_factory")
    return _with_origin(define_from_config(folder, locating.label_of(name), options), hub.pinned_name(name, folder))


def _with_name(args: RunArgs, stored: ModelDefinition) -> ModelDefinition:
    """A checkpoint's definition, beside a `model_name`. A Hugging Face model's config.json outranks that."""
    if not is_known(name := args.model_name or ""):
        console.warn(f"model_name has no effect: the checkpoint defines the model, and {name} is no known name.")
        return stored
    if not isinstance(stored, NativeDefinition):
        return stored
    named, config = make_config(named_fields(name)), stored.config
    if not stored.origin.config:
        kept = {key: stored.fields[key] for key in ("padded_vocab_size", "tie_embeddings") if key in stored.fields}
        return dataclasses.replace(stored, fields=named_fields(name) | kept)
    unamended = (key for key in _SHAPE if key not in (args.model_config or ()))
    for key in (key for key in unamended if getattr(named, key) != getattr(config, key)):
        raise UsageError(
            f"model_name {name} has {key} {getattr(named, key)}, and the checkpoint {getattr(config, key)}. "
            "Leave model_name out.",
            "model_name",
        )
    # The name still sets the default sample length, which is shorter for some, such as pythia-14m.
    if config.learned_positions or "label" not in stored.fields:
        return stored
    return dataclasses.replace(stored, fields=stored.fields | {"block_size": min(named.block_size, config.block_size)})


def _amended(args: RunArgs, definition: Any) -> ModelDefinition:
    """With `model_config` and `train.tie_embeddings`."""
    overrides = dict(args.model_config or {})
    if not isinstance(definition, NativeDefinition):
        return definition.amended(overrides, args.train.tie_embeddings)
    fields = dict(definition.fields)
    if "vocab_size" in overrides:
        fields.pop("padded_vocab_size", None)
    if args.train.tie_embeddings is not None:
        overrides["tie_embeddings"] = args.train.tie_embeddings
    if "n_layer" in overrides and "label" in fields:  # config.json's lists have an entry for each layer
        per_layer = (key for key in ("sliding_window_indices", "rope_indices") if fields.get(key))
        fields |= {key: fields[key][: validate_fields(overrides)["n_layer"]] for key in per_layer}
    return dataclasses.replace(definition, fields=validate_fields(fields | overrides))


def _from_fields(args: RunArgs, options: LoadOptions) -> ModelDefinition:
    """A model that a known name or `model_config` defines."""
    name, overrides = args.model_name, args.model_config or {}
    if not overrides or (name and is_known(name)):
        fields = named_fields(name or DEFAULT_MODEL)
    elif missing := [key for key in _SHAPE if key not in overrides]:
        raise UsageError(
            f"model_config alone defines a model, so it needs {', '.join(missing)}. "
            f"To modify a model, name it with --model_name; the default is {DEFAULT_MODEL}.",
            "model_config",
        )
    else:
        fields = {"label": name} if name else {}
    native: Any = _amended(args, NativeDefinition(fields))
    if options.backend != "transformers":
        return native
    definition = transformers_definition(as_transformers(native), native.label, Path(), options)
    return dataclasses.replace(definition, states_vocabulary=native.vocab_size is not None)


def _from_factory(args: RunArgs, stored_arguments: dict[str, Any]) -> ModelDefinition:
    return FactoryDefinition(args.model_factory or "", stored_arguments | (args.model_config or {}), args.seed)
