"""The model that a run's arguments ask for: its definition, the checkpoint that it starts from, and its adapter."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from args import FinetuneArgs, LoraArgs, RunArgs, UsageError
from optimist import console, files, hub
from optimist.causal_lm import CausalLM
from optimist.model import loading, locating
from optimist.model.backends import (
    LoadOptions,
    define_from_config,
    has_definition,
    saved_definition,
    transformers_definition,
)
from optimist.model.conversion import as_transformers
from optimist.model.custom import FactoryDefinition
from optimist.model.definition import ModelDefinition, sample_length, stored_backend
from optimist.model.lora import Adapter
from optimist.model.native.catalog import DEFAULT_MODEL, is_known, named_fields
from optimist.model.native.config import make_config, validate_fields
from optimist.model.native.definition import NativeDefinition
from optimist.model.state_dict import ADAPTER_WEIGHTS_FILE, WeightSource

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
            return loading.open_weights(self.checkpoint, None, LoadOptions.from_args(self.args)).fingerprint()
        return files.fingerprint(self.definition.origin.config) if self.definition.origin.config else None

    def build(self, length: int, vocab_size: int | None, tokens: Mapping[int, Sequence[int]]) -> CausalLM:
        """With at least `vocab_size` rows, and new ones for `tokens`. The trainer reads the weights one at a time."""
        args, options = self.args, LoadOptions.from_args(self.args)
        definition = (
            self.definition.with_vocabulary(vocab_size, args.tensor_parallel) if vocab_size else self.definition
        )
        if isinstance(args, FinetuneArgs) and args.lora.r and self.checkpoint:
            return _build_with_adapter(self, args, definition, self.checkpoint, length, tokens)
        if self.is_resumed or not self.checkpoint:
            return definition.build(length, WeightSource())
        if locating.is_peft_adapter(self.checkpoint):
            rank = _stored_adapter(self.checkpoint).lora.r
            console.warn(
                f"the adapter is merged, and all weights are trained. `finetune --lora.r {rank}` trains it alone."
            )
        return definition.build(
            length, WeightSource(loading.open_weights(self.checkpoint, None, options), tokens=tokens)
        )


def request_model(args: RunArgs, resumed: Path | None = None, with_weights: bool = True) -> RequestedModel:
    """Without `with_weights`, none are downloaded or converted, and the result cannot be built."""
    options, checkpoint = LoadOptions.from_args(args), resumed
    if resumed:
        if options.backend not in ("auto", stored_backend(resumed)):
            raise UsageError(f"cannot resume {resumed} on another backend than its own, {stored_backend(resumed)}.")
        options = dataclasses.replace(options, backend=stored_backend(resumed))
        saved_definition(resumed, options)  # refuses a checkpoint that needs the user's code
    elif args.starting_weights() and with_weights:
        checkpoint = loading.find_model(*_start(args), options, args.model_name)
    elif args.starting_weights():
        checkpoint = locating.locate_files(*_start(args), options)

    folder, name = checkpoint, args.model_name
    names_a_config = bool(name) and not args.starting_weights() and _names_a_config(args, bool(resumed))
    if args.model_factory:
        definition = _from_factory(args, checkpoint, options)
    elif names_a_config and not (resumed and not Path(name or "").expanduser().is_dir()):
        name = hub.with_revision(name or "", args.revision)
        config_folder = locating.locate_files(name, "model_name", options)
        definition = _amended(args, _read_definition(name, config_folder, options))
        folder = resumed or config_folder
    elif checkpoint and (args.starting_weights() or names_a_config or not (name or args.model_config)):
        definition = _read_definition(args.starting_weights() or "", checkpoint, options)
        definition = _amended(args, _with_name(name, definition) if name and not names_a_config else definition)
    else:
        definition = _from_fields(args, options)
    if args.starting_weights() and not (resumed or definition.origin.name):  # a litgpt model, perhaps on the Hub
        origin = dataclasses.replace(definition.origin, name=locating.pinned(_start(args)[0], options))
        definition = dataclasses.replace(definition, origin=origin)  # type: ignore[type-var]
    has_tokenizer = checkpoint or (
        folder and any((folder / file).exists() for file in ("tokenizer.json", "vocab.json"))
    )
    return RequestedModel(args, definition, checkpoint, bool(resumed), folder if has_tokenizer else None)


def _start(args: RunArgs) -> tuple[str, str]:
    """The name of the starting weights, and the option that gave it."""
    option = "checkpoint_dir" if isinstance(args, FinetuneArgs) else "initial_checkpoint_dir"
    return hub.with_revision(args.starting_weights() or "", args.revision), option


def _names_a_config(args: RunArgs, is_resumed: bool) -> bool:
    """Whether `model_name` is a folder or a Hugging Face name, and neither a name that is known here nor a label."""
    name = args.model_name or ""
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
    definition = define_from_config(folder, locating.label_of(name), options)
    origin = dataclasses.replace(definition.origin, name=hub.pinned_name(name, folder))
    return dataclasses.replace(definition, origin=origin)  # type: ignore[type-var]


def _with_name(name: str, stored: ModelDefinition) -> ModelDefinition:
    """A checkpoint's definition, beside a `model_name`. A Hugging Face model's config.json outranks that."""
    if not is_known(name):
        console.warn(f"model_name has no effect: the checkpoint defines the model, and {name} is no known name.")
        return stored
    if not isinstance(stored, NativeDefinition):
        return stored
    named, config = make_config(named_fields(name)), stored.config
    if not stored.origin.config:
        kept = {key: stored.fields[key] for key in ("padded_vocab_size", "tie_embeddings") if key in stored.fields}
        return dataclasses.replace(stored, fields=named_fields(name) | kept)
    for key in (key for key in _SHAPE if getattr(named, key) != getattr(config, key)):
        raise UsageError(
            f"model_name {name} has {key} {getattr(named, key)}, and the checkpoint {getattr(config, key)}. "
            "Leave model_name out.",
            "model_name",
        )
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


def _from_factory(args: RunArgs, checkpoint: Path | None, options: LoadOptions) -> ModelDefinition:
    stored: Any = saved_definition(checkpoint, options) if checkpoint else None
    arguments = (stored.arguments if stored else {}) | (args.model_config or {})
    return FactoryDefinition(args.model_factory or "", arguments, args.seed)


def _stored_adapter(folder: Path) -> Adapter:
    if (adapter := Adapter.from_checkpoint(folder)) is None:
        raise UsageError(f"cannot resume {folder}: the method has changed. It was trained in full, so unset lora.r.")
    return adapter


def _build_with_adapter(
    request: RequestedModel,
    args: FinetuneArgs,
    definition: ModelDefinition,
    checkpoint: Path,
    length: int,
    tokens: Mapping[int, Sequence[int]],
) -> CausalLM:
    """An adapter's checkpoints do not hold the frozen weights, so a resumed run reads its base again."""
    options, (name, option) = LoadOptions.from_args(args), _start(args)
    resumed = _stored_adapter(checkpoint) if request.is_resumed else None
    if resumed and hub.split_revision(resumed.base)[0] == hub.absolute_name(name):
        name = resumed.base  # the same commit, wherever the branch is now
    start = locating.locate_files(name, option, options) if resumed else checkpoint
    if locating.is_peft_adapter(start):
        return _continue_adapter(args, definition, checkpoint, name, length, tokens)

    if resumed:
        base, tokens = loading.find_base(checkpoint, resumed, name, option, options), resumed.tokens
    else:
        base = loading.open_weights(checkpoint, None, options)
    if base is None:
        raise UsageError(f"{option} must name the adapter's base model, not the adapter itself.", option)
    tokens = {token: list(pieces) for token, pieces in tokens.items()}
    adapter = Adapter(args.lora, args.quantize, locating.pinned(name, options), base.fingerprint(), tokens)
    definition, adapter = definition.new_adapter(adapter)
    return definition.build(length, WeightSource(base, None, args.quantize, tokens), adapter)


def _continue_adapter(
    args: FinetuneArgs, definition: ModelDefinition, folder: Path, name: str, length: int, tokens: Mapping[int, Any]
) -> CausalLM:
    """`folder` has a PEFT adapter, converted or as this run has trained it so far. Its own settings hold."""
    stored, options = _stored_adapter(folder), LoadOptions.from_args(args)
    merge_first = "To start a new adapter from it, merge it first with `optimist export`."
    if args.lora.r != stored.lora.r:
        raise UsageError(f"lora.r is {args.lora.r}, but {name} has rank {stored.lora.r}. {merge_first}", "lora.r")
    if tokens:
        raise UsageError(f"data.special_tokens cannot apply to the existing adapter {name}. {merge_first}")
    fixed = [
        key for key, value in vars(args.lora).items() if value not in (getattr(LoraArgs, key), vars(stored.lora)[key])
    ]
    if fixed := [key for key in fixed if key != "dropout"]:
        console.warn(f"lora.{' and lora.'.join(fixed)} cannot change an existing adapter. Its own settings hold.")
    settings = {**(stored.peft or {}), "lora_dropout": args.lora.dropout}
    adapter = dataclasses.replace(stored, quantize=args.quantize, peft=settings)
    base, factors = loading.open_base(folder, stored, None, options), loading.open_file(folder, ADAPTER_WEIGHTS_FILE)
    return definition.build(length, WeightSource(base, factors, args.quantize), adapter)
