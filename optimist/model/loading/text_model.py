"""Reads a Hugging Face config.json as that of a text model, where it can without importing transformers."""

from typing import Any


def text_model(source: dict[str, Any]) -> dict[str, Any]:
    """The config.json of what is trained. Of a multimodal model, that is the decoder alone."""
    share = _stored_rotary_share(source)
    if source.get("model_type") == "gpt_neox" and share:
        return {"rotary_pct": share, **source}  # transformers 5.3 writes the first spelling, and reads only this one
    if "vision_config" not in source and "text_config" not in source:
        return source
    from optimist.model.hf import config

    if source.get("quantization_config") or not config.is_built_in(source):
        return source
    return config.text_model(source)


def _stored_rotary_share(source: dict[str, Any]) -> float | None:
    rope = source.get("rope_parameters")
    return rope.get("partial_rotary_factor") if isinstance(rope, dict) else None
