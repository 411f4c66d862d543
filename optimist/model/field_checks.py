"""Checks the fields of a model's definition one by one, so that an error names the field."""

import typing
from typing import Any

from args import UsageError
from optimist.text import did_you_mean

_SIZES = {"block_size", "n_layer", "n_embd", "n_head", "n_query_groups", "head_size", "intermediate_size"}
_SIZES |= {"vocab_size", "padded_vocab_size", "padding_multiple"}


def checked(fields: dict[str, Any], config_class: type) -> dict[str, Any]:
    types = typing.get_type_hints(config_class)
    for name, value in fields.items():
        option = f"model_config.{name}"
        if name not in types:
            nearest = did_you_mean(str(name), types)
            raise UsageError(f"{option} is not a field of a model.{nearest}", "model_config")
        if not _is_of(value, types[name]):
            expected = str(types[name]).replace("typing.Literal", "one of ").removeprefix("<class '").removesuffix("'>")
            raise UsageError(f"{option} is {value!r}, but must be {expected}.", "model_config")
        if name in _SIZES and value is not None and value < 1:
            raise UsageError(f"{option} is {value}, but must be at least 1.", "model_config")
        if name.endswith("dropout") and not 0 <= value < 1:
            raise UsageError(f"{option} is {value}, but must be at least 0 and below 1.", "model_config")
        if (
            name in ("init_std", "norm_eps", "rope_base", "final_logit_softcapping")
            and value is not None
            and value <= 0
        ):
            raise UsageError(f"{option} is {value}, but must be above 0.", "model_config")
        if name == "position_offset" and value < 0:
            raise UsageError(f"{option} is {value}, but must be at least 0.", "model_config")
        if name == "rotary_percentage" and not 0 <= value <= 1:
            raise UsageError(f"{option} is {value}, but must be from 0 to 1.", "model_config")
    return dict(fields)


def _is_of(value: Any, annotation: Any) -> bool:
    origin, choices = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Literal:
        return value in choices
    if origin is list:
        return isinstance(value, list)
    if choices:
        return any(_is_of(value, choice) for choice in choices)
    if annotation in (int, float):
        return isinstance(value, int | annotation) and not isinstance(value, bool)
    return isinstance(value, annotation)
