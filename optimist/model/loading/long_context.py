"""Extends a checkpoint's context. From then on the run's checkpoints define its positions, and not its options."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from args import PretrainArgs, RunArgs, UsageError
from optimist.model.spec import ModelSpec, Rotation

SHORTEST_CONTEXT = 16  # the rule for the base has a pole at 2π


class Extended(NamedTuple):
    spec: ModelSpec
    earlier: ModelSpec | None = None
    """The same with the checkpoint's positions, if its context grows."""
    description: str = ""


def extend_context(
    args: RunArgs, spec: ModelSpec, stored: ModelSpec, saved_fields: Mapping[str, Any] | None
) -> Extended:
    """`spec` is what the options define, and `stored` the checkpoint's. A resumed run has `saved_fields`.

    Those are its saved `model_config`. They describe the model that it began with, so repeating them asks for nothing.
    """
    if not (spec.position_keys and (trained := stored.context_length)):
        return Extended(spec)
    fields = args.model_config or {}
    given = {
        key: fields[key] for key in spec.position_keys if key in fields and fields[key] != (saved_fields or {}).get(key)
    }
    earlier = spec.with_positions_of(stored)
    if saved_fields is not None:
        spec = earlier.for_run(dataclasses.replace(args, model_config=given))

    # In finetuning, the length is only a limit that no example may need.
    follows_length = isinstance(args, PretrainArgs) or args.rope_scaling
    length = max(spec.context_length or 0, (follows_length and args.train.max_seq_length) or 0)
    if length <= trained:
        if args.rope_scaling not in (None, "none") and saved_fields is None:
            problem = f"rope_scaling cannot apply: the run stays within the model's context of {trained:,}"
            raise UsageError(f"{problem}. Raise train.max_seq_length.", "rope_scaling")
        return Extended(spec)

    rotation, change = None, "with the positions as they were"
    if given.keys() - {spec.context_key}:
        change = "with the positions that model_config sets"
    elif args.rope_scaling != "none" and (before := stored.rotation()):
        rotation, change = _scaled(before, args.rope_scaling, trained, length)
    return Extended(
        spec.with_context(length, rotation), earlier, f"extended from {trained:,} to {length:,} tokens, {change}"
    )


def scaled_base(base: float, trained: int, length: int) -> int:
    """The pair that turned once in the old context turns once in the new one (Liu et al., 2023)."""
    before, after = (math.log(max(SHORTEST_CONTEXT, each) / (2 * math.pi)) for each in (trained, length))
    return int(float(f"{base ** (after / before):.3g}"))


def _scaled(before: Rotation, method: str | None, trained: int, length: int) -> tuple[Rotation, str]:
    if (method or ("yarn" if before.yarn_context else "base")) == "yarn":
        context = before.yarn_context or trained
        return Rotation(before.base, length / context, context), f"with YaRN by a factor of {length / context:g}"
    base = scaled_base(before.base, trained, length)
    return before._replace(base=base), f"with the RoPE base raised from {before.base:,.0f} to {base:,}"
