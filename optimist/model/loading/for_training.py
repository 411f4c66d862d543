"""The model that a run's arguments ask for: its spec, and the checkpoint that it starts from."""

import dataclasses
import json
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import yaml

from args import RunArgs, UsageError
from optimist.causal_lm import CausalLM, Extension
from optimist.model.adapters.for_training import resume_adapter, start_adapter
from optimist.model.adapters.lora import Adapter
from optimist.model.custom import FactorySpec
from optimist.model.loading import checkpoints, locating, starting_weights
from optimist.model.loading.backends import (
    LoadOptions,
    has_spec,
    saved_spec,
    spec_from_config,
    spec_from_fields,
)
from optimist.model.loading.long_context import Extended, extend_context
from optimist.model.loading.state_dict import WeightSource
from optimist.model.native.catalog import DEFAULT_MODEL, expert_defaults, is_known, named_fields
from optimist.model.native.spec import SHAPE, NativeSpec
from optimist.model.spec import ModelSpec, stored_backend
from optimist.storage import hub, layout
from optimist.utils import console, files
from optimist.utils.refusals import refuse_new_run


@dataclass(frozen=True)
class RequestedModel:
    """A run's model, before the data has settled its vocabulary and its longest sample.

    Attributes:
        checkpoint: The one that the run resumes, or else the one that it starts from.
        tokenizer_folder: Where its tokenizer is, if it has one.
        extended: How `spec` goes beyond the checkpoint's context, if it does.
    """

    args: RunArgs
    spec: ModelSpec
    checkpoint: Path | None
    is_resumed: bool
    tokenizer_folder: Path | None
    extended: Extended | None = None

    @property
    def length(self) -> int:
        can_extend = self.checkpoint and self.spec.position_keys
        way_out = (
            "extend it with --rope_scaling base" if can_extend else f"raise --model_config.{self.spec.context_key}"
        )
        return self.spec.sample_length(self.args.train.max_seq_length, way_out)

    def fingerprint(self) -> str | None:
        """Of the files behind the arguments: the starting weights, or else a config.json."""
        if self.checkpoint:
            return checkpoints.open_weights(self.checkpoint, None, LoadOptions.from_args(self.args)).fingerprint()
        return files.fingerprint(self.spec.origin.config) if self.spec.origin.config else None

    def build(self, length: int, vocab_size: int | None, tokens: Mapping[int, Sequence[int]]) -> CausalLM:
        """With at least `vocab_size` rows, and new ones for `tokens`. The trainer reads the weights one at a time."""
        model = self._build(length, vocab_size, tokens)
        model.is_pretrained_here = self.spec.origin.is_pretrained_here
        if self.extended and self.extended.earlier:
            earlier = dataclasses.replace(self, spec=self.extended.earlier)
            identity = earlier._build(1, vocab_size, tokens).identity() if self.is_resumed else None
            model.extension = Extension(self.extended.description, json.loads(json.dumps(identity)))
        return model

    def _build(self, length: int, vocab_size: int | None, tokens: Mapping[int, Sequence[int]]) -> CausalLM:
        args, spec, checkpoint = self.args, self.spec, self.checkpoint
        if vocab_size:
            spec = spec.with_vocabulary(vocab_size, args.tensor_parallel)
        if checkpoint is None:
            return spec.build(length, WeightSource())
        if args.lora.r:
            if self.is_resumed:
                return resume_adapter(args, spec, checkpoint, length)
            return start_adapter(args, spec, checkpoint, length, tokens)
        if self.is_resumed:
            model = spec.build(length, WeightSource())
            model.starting_weights = starting_weights.stored_record(checkpoint)
            return model
        adapter = Adapter.from_checkpoint(checkpoint)
        if adapter and locating.is_peft_adapter(checkpoint):
            console.say(
                f"The adapter is merged, and all weights are trained. --lora.r {adapter.lora.r} trains it alone."
            )
        weights = checkpoints.open_weights(checkpoint, None, LoadOptions.from_args(args))
        model = spec.build(length, WeightSource(weights, tokens=tokens))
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
        stored = _read_spec(args.starting_weights() or "", folder, options)
        extended = extend_context(args, _amended(args, stored), stored, None)
        spec = extended.spec
        if not spec.origin.name:  # a run or a litgpt model, which may be on the Hub too
            spec = spec.with_origin(name=locating.pinned(name, options))
        if starting_weights.is_from_scratch(folder):
            spec = spec.with_origin(is_pretrained_here=True)
        return RequestedModel(args, spec, folder, False, folder, extended)
    if args.model_factory:
        return RequestedModel(args, FactorySpec(args.model_factory, {}).for_run(args), None, False, None)
    if _names_a_config(args, is_resumed=False):
        spec, folder = _from_config_json(args, options)
        has_tokenizer = any((folder / file).exists() for file in ("tokenizer.json", "vocab.json"))
        return RequestedModel(args, spec, None, False, folder if has_tokenizer else None)
    return RequestedModel(args, _from_fields(args, options, None), None, False, None)


def _resume(args: RunArgs, checkpoint: Path, options: LoadOptions) -> RequestedModel:
    """What the arguments define without the network is defined again, so that the trainer notices any change."""
    backend = stored_backend(checkpoint)
    if options.backend not in ("auto", backend):
        raise UsageError(f"cannot resume {checkpoint} on another backend than its own, {backend}.")
    options = dataclasses.replace(options, backend=backend)
    stored = saved_spec(checkpoint, options)  # it refuses one that needs code which the user has not named
    if Adapter.from_checkpoint(checkpoint) is None:
        starting_weights.check_unchanged(args, checkpoint, options)
    if args.starting_weights() or args.model_factory or not (args.model_name or args.model_config):
        spec = _amended(args, stored)
    elif not _names_a_config(args, is_resumed=True):
        spec = _from_fields(args, options, stored)
    elif Path(args.model_name or "").expanduser().is_dir():
        spec, _ = _from_config_json(args, options)
    else:
        spec = stored.for_run(args)
    saved = yaml.safe_load((checkpoint / layout.CONFIG_FILE).read_bytes())
    extended = extend_context(args, spec, stored, saved["model_config"] or {})
    return RequestedModel(args, extended.spec, checkpoint, True, checkpoint, extended)


def _amended(args: RunArgs, spec: ModelSpec) -> ModelSpec:
    """A checkpoint's model, with the run's options."""
    if args.model_name and not args.model_factory:
        if is_known(args.model_name):
            spec = spec.with_known_name(args.model_name, args.model_config or ())
        else:
            console.warn(
                f"model_name has no effect: the checkpoint defines the model, and {args.model_name} is no known name."
            )
    return spec.for_run(args)


def _from_config_json(args: RunArgs, options: LoadOptions) -> tuple[ModelSpec, Path]:
    """The architecture in the folder or the repository that `model_name` is, and where its files are."""
    name = hub.with_revision(args.model_name or "", args.revision)
    folder = locating.locate_files(name, "model_name", options)
    return _read_spec(name, folder, options).for_run(args), folder


def _names_a_config(args: RunArgs, is_resumed: bool) -> bool:
    """Whether `model_name` is a folder or a Hugging Face name, and neither a name that is known here nor a label."""
    name = args.model_name
    if not name:
        return False
    is_folder = Path(name).expanduser().is_dir()
    if is_known(name) and not args.revision:
        if (Path(name) / "config.json").exists():
            refuse_new_run(
                f"model_name: {name} is both a built-in model and a folder here.",
                {"For the folder": f"--model_name {shlex.quote(f'./{name}')}", "For the other": "rename the folder"},
            )
        return False
    if is_folder and any(Path(name).expanduser().glob("*config.*")):
        return True
    if set(SHAPE) <= set(args.model_config or ()):
        return False
    if not (is_resumed or is_folder or "/" in hub.absolute_name(name) or "@" in name):
        named_fields(name)  # refuses it, and suggests the nearest names
    return True


def _read_spec(name: str, folder: Path, options: LoadOptions) -> ModelSpec:
    if has_spec(folder) or not ((folder / "config.json").exists() or locating.is_peft_adapter(folder)):
        return saved_spec(folder, options)
    if locating.is_peft_adapter(folder):
        name = locating.peft_base(folder)
        options = dataclasses.replace(options, backend="transformers")
        return _read_spec(name, locating.locate_files(name, "its base", options), options)
    if options.factory:
        raise UsageError(f"model_factory cannot apply: {name} is a Hugging Face model.", "model_factory")
    return spec_from_config(folder, locating.label_of(name), options).with_origin(name=hub.pinned_name(name, folder))


def _from_fields(args: RunArgs, options: LoadOptions, resumed: ModelSpec | None) -> ModelSpec:
    """A model that a known name or `model_config` defines. A `resumed` one keeps the defaults of its experts."""
    name, overrides = args.model_name, args.model_config or {}
    if not overrides or (name and is_known(name)):
        fields = named_fields(name or DEFAULT_MODEL)
    elif missing := [key for key in SHAPE if key not in overrides]:
        raise UsageError(
            f"model_config alone defines a model, so it needs {', '.join(missing)}. "
            f"To modify a model, name it with --model_name; the default is {DEFAULT_MODEL}.",
            "model_config",
        )
    else:
        fields = {"label": name} if name else {}
    spec = NativeSpec(fields).for_run(args)
    defaults = expert_defaults(spec.fields)
    if isinstance(resumed, NativeSpec):
        defaults = {name: getattr(resumed.config, name) for name in defaults}
    spec = dataclasses.replace(
        spec, fields=spec.fields | {key: defaults[key] for key in defaults.keys() - overrides.keys()}
    )
    return spec_from_fields(spec, options)
