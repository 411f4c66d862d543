"""Builds a finetuning run's model with its adapter: a new one, a resumed one, or one that peft wrote."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

from args import FinetuneArgs, LoraArgs, UsageError
from optimist import console, hub
from optimist.causal_lm import CausalLM
from optimist.model import loading, locating
from optimist.model.backends import LoadOptions
from optimist.model.definition import ModelDefinition
from optimist.model.lora import Adapter
from optimist.model.state_dict import ADAPTER_WEIGHTS_FILE, WeightSource

_MERGE_FIRST = "To start a new adapter from it, merge it first with `optimist export`."


def build_with_adapter(
    args: FinetuneArgs,
    definition: ModelDefinition,
    checkpoint: Path,
    is_resumed: bool,
    length: int,
    tokens: Mapping[int, Sequence[int]],
) -> CausalLM:
    """An adapter's checkpoints do not hold the frozen weights, so a resumed run reads its base again."""
    options, (name, option) = LoadOptions.from_args(args), locating.starting_name(args)
    stored = Adapter.from_checkpoint(checkpoint)
    if is_resumed and stored is None:
        raise UsageError(
            f"cannot resume {checkpoint}: the method has changed. It was trained in full, so unset lora.r."
        )
    if stored and is_resumed and hub.split_revision(stored.base)[0] == hub.split_revision(hub.absolute_name(name))[0]:
        name = stored.base  # the same commit, wherever the branch is now
    start = locating.locate_files(name, option, options) if is_resumed else checkpoint
    if stored and locating.is_peft_adapter(start):
        if tokens:
            option = "data.special_tokens" if args.data.special_tokens else "data.chat_template"
            raise UsageError(f"{option} cannot apply to the existing adapter {name}. {_MERGE_FIRST}")
        adapter = _continued(args, stored, name)
        base = loading.open_base(checkpoint, stored, None, options)
        factors = loading.open_file(checkpoint, ADAPTER_WEIGHTS_FILE)
        return definition.build(length, WeightSource(base, factors, args.quantize), adapter)

    if stored and is_resumed:
        weights, tokens = loading.find_base(checkpoint, stored, name, option, options), stored.tokens
    else:
        weights = loading.open_weights(checkpoint, None, options)
    if weights is None:
        raise UsageError(f"{option} must name the adapter's base model, not the adapter itself.", option)
    adapter = Adapter(args.lora, args.quantize, locating.pinned(name, options), weights.fingerprint(), tokens)
    definition, adapter = definition.new_adapter(adapter)
    return definition.build(length, WeightSource(weights, None, args.quantize, tokens), adapter)


def _continued(args: FinetuneArgs, stored: Adapter, name: str) -> Adapter:
    """A PEFT adapter keeps its own settings, except for dropout and the base's precision."""
    if args.lora.r != stored.lora.r:
        raise UsageError(f"lora.r is {args.lora.r}, but {name} has rank {stored.lora.r}. {_MERGE_FIRST}", "lora.r")
    given = {key: value for key, value in vars(args.lora).items() if value != getattr(LoraArgs, key)}
    if ignored := [key for key, value in given.items() if key != "dropout" and value != getattr(stored.lora, key)]:
        console.warn(f"lora.{' and lora.'.join(ignored)} cannot change an existing adapter. Its own settings hold.")
    settings = {**(stored.peft or {}), "lora_dropout": args.lora.dropout}
    return dataclasses.replace(stored, quantize=args.quantize, peft=settings)
