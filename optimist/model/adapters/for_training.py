"""Builds a finetuning run's model with its adapter: a new one, a resumed one, or one that peft wrote."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

from args import LORA_ALPHA, RunArgs, UsageError
from optimist.causal_lm import CausalLM
from optimist.interfaces import BaseFolder
from optimist.model.adapters import bases
from optimist.model.adapters.lora import Adapter
from optimist.model.loading import checkpoints, locating, starting_weights
from optimist.model.loading.backends import LoadOptions
from optimist.model.loading.state_dict import ADAPTER_WEIGHTS_FILE, WeightSource
from optimist.model.spec import ModelSpec
from optimist.storage import layout
from optimist.utils import console

_MERGE_FIRST = "To start a new adapter from it, merge it first with `optimist export`."


def start_adapter(
    args: RunArgs, spec: ModelSpec, checkpoint: Path, length: int, tokens: Mapping[int, Sequence[int]]
) -> CausalLM:
    """A new adapter on that checkpoint, or the PEFT adapter that it is."""
    options = LoadOptions.from_args(args)
    name, _ = locating.starting_name(args)
    stored = Adapter.from_checkpoint(checkpoint)
    if stored and locating.is_peft_adapter(checkpoint):
        if tokens:
            cause = "data.special_tokens" if args.data.special_tokens else "data.chat_template"
            if not (args.data.special_tokens or getattr(args.data, "chat_template", None)):
                cause = "training the rows of the markers that its base has never learned"
            raise UsageError(f"{cause} cannot apply to the existing adapter {name}. {_MERGE_FIRST}")
        _check_settings(args, stored, name)
        adapter = _with_run_settings(args, stored)
        name = stored.base
        weights = checkpoints.open_base(checkpoint, stored, None, options)
        source = WeightSource(weights, checkpoints.open_file(checkpoint, ADAPTER_WEIGHTS_FILE), args.quantize)
    else:
        weights = checkpoints.open_weights(checkpoint, None, options)
        adapter = Adapter(args.lora, args.quantize, locating.pinned(name, options), weights.fingerprint(), tokens)
        spec, adapter = spec.new_adapter(adapter)
        source = WeightSource(weights, None, args.quantize, tokens)
    model = spec.build(length, source, adapter)
    model.base_folders = _folders_to_keep(name, adapter, options)
    return model


def resume_adapter(args: RunArgs, spec: ModelSpec, checkpoint: Path, length: int) -> CausalLM:
    """An adapter's checkpoints do not hold the frozen weights, so a resumed run reads its base again."""
    options = LoadOptions.from_args(args)
    name, option = locating.starting_name(args)
    stored = Adapter.from_checkpoint(checkpoint)
    if stored is None:
        raise UsageError(
            f"cannot resume {checkpoint}: the method has changed. It was trained in full, so unset lora.r."
        )
    adapter = _with_run_settings(args, stored)
    if starting_weights.has_the_same_name(args, checkpoint):
        is_peft = locating.is_peft_adapter(Path(name).expanduser())
        hint = locating.peft_base(Path(name).expanduser()) if is_peft else name
        name = checkpoints.locate_base(checkpoint, stored, options, hint)
    else:
        start = locating.locate_files(name, option, options)
        if locating.is_peft_adapter(start):
            name = locating.peft_base(start)
    # Under a new name, it has moved, or else it is another model, which the trainer refuses by its fingerprint.
    if Path(name) != bases.kept_base(checkpoint, stored):
        adapter = dataclasses.replace(adapter, base=locating.pinned(name, options))
    weights = checkpoints.find_base(checkpoint, stored, name, option, options)
    if weights is None:
        raise UsageError(f"{option} must name the adapter's base model, not the adapter itself.", option)
    adapter = dataclasses.replace(adapter, base_fingerprint=weights.fingerprint())
    if args.lora.head and args.train.tie_embeddings:  # the option has tied again what the adapter had untied
        spec, _ = spec.new_adapter(adapter)
    # An adapter from peft did not start at zero, and may train other tensors too. Only such a one has this key.
    is_from_peft = "peft_type" in (stored.peft or {})
    factors = checkpoints.open_file(checkpoint, ADAPTER_WEIGHTS_FILE) if is_from_peft else None
    model = spec.build(length, WeightSource(weights, factors, args.quantize, stored.tokens), adapter)
    model.base_folders = _folders_to_keep(name, adapter, options)
    return model


def _folders_to_keep(base: str, adapter: Adapter, options: LoadOptions) -> dict[str, BaseFolder]:
    """The base, and if that is an adapter too, its base in turn."""
    if not Path(base).expanduser().is_dir():
        return {}
    with console.muted():
        folder = locating.locate_files(base, "its base", options)
    if not bases.must_be_kept(folder, options):
        return {}
    kept = {layout.base_name(adapter.base_fingerprint): BaseFolder(folder, layout.manifest_of(folder).get("checksum"))}
    if inner := Adapter.from_checkpoint(folder):
        kept |= _folders_to_keep(checkpoints.locate_base(folder, inner, options), inner, options)
    return kept


def _check_settings(args: RunArgs, stored: Adapter, name: str) -> None:
    if args.lora.r != stored.lora.r:
        raise UsageError(f"lora.r is {args.lora.r}, but {name} has rank {stored.lora.r}. {_MERGE_FIRST}", "lora.r")
    if args.lora.alpha not in (stored.lora.alpha, LORA_ALPHA):
        problem = f"lora.alpha is {args.lora.alpha:g}, but {name} has {stored.lora.alpha:g}, which cannot change"
        raise UsageError(f"{problem}. Give --lora.alpha {stored.lora.alpha:g}. {_MERGE_FIRST}", "lora.alpha")
    if args.lora.head or not all(args.lora.block_targets().values()):
        raise UsageError(f"{name} keeps the layers that it adapts, so leave out lora's targets. {_MERGE_FIRST}")


def _with_run_settings(args: RunArgs, stored: Adapter) -> Adapter:
    """An adapter keeps its own settings, except for dropout and the base's precision."""
    lora = dataclasses.replace(stored.lora, dropout=args.lora.dropout)
    peft = stored.peft and {**stored.peft, "lora_dropout": args.lora.dropout}
    return dataclasses.replace(stored, lora=lora, quantize=args.quantize, peft=peft)
