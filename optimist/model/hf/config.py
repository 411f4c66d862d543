"""From a config.json to transformers' config and model class. Code from the model's files runs only if trusted."""

import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils import logging

from args import UsageError
from optimist.errors import one_line
from optimist.utils import files

# On text alone, the multimodal rotary embedding of these decoders is the ordinary one.
_TEXT_EQUIVALENTS = {"qwen2_vl_text": "qwen2", "qwen2_5_vl_text": "qwen2", "qwen3_vl_text": "qwen3"}
_CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len", "max_target_positions")


@contextmanager
def quiet() -> Iterator[None]:
    """Hides the libraries' progress bars and notices. What matters in them is checked here, and reported."""
    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(logging.CRITICAL)
    logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()


@contextmanager
def refusing(what: str) -> Iterator[None]:
    """transformers rejects a model with errors of any type. They become a `UsageError` that starts with `what`."""
    try:
        with quiet():
            yield
    except (UsageError, MemoryError):
        raise
    except Exception as error:
        raise UsageError(f"{what}: {one_line(error)}") from error


def is_built_in(source: Mapping[str, Any]) -> bool:
    return source.get("model_type") in CONFIG_MAPPING_NAMES


def load_config(source: Mapping[str, Any], code: Mapping[str, str] | None = None) -> tuple[Any, Any]:
    """The config, and its causal language model's class or None. `code` is trusted Python files, by name."""
    with tempfile.TemporaryDirectory() as folder, refusing("transformers cannot read config.json"):
        files.write_json(Path(folder, "config.json"), _without_kernels(source))
        for name, text in (code or {}).items():
            Path(folder, name).write_text(text, encoding="utf-8")
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=code is not None)
        config.name_or_path = ""
        if code is not None:
            return config, get_class_from_dynamic_module(source["auto_map"]["AutoModelForCausalLM"], folder)
        class_name = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
        if class_name is None:
            return config, None
        model_class = getattr(transformers, class_name)
        takes_text_config = model_class.config_class is config.sub_configs.get("text_config")
        return config.get_text_config() if takes_text_config else config, model_class


def text_model(source: Mapping[str, Any]) -> dict[str, Any]:
    """The config.json of a multimodal model's decoder, if transformers has a model for that alone. Else `source`."""
    outer = _parse(source)
    text = outer.get_text_config(decoder=True)
    model_type = _TEXT_EQUIVALENTS.get(text.model_type, text.model_type)
    if text is outer or model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return dict(source)
    inner = {key: value for key, value in text.to_dict().items() if key not in ("architectures", "_name_or_path")}
    if model_type != text.model_type:
        rope = {key: value for key, value in inner["rope_parameters"].items() if not key.startswith("mrope")}
        inner |= {"model_type": model_type, "rope_parameters": rope}
    is_tied = any(getattr(config, "tie_word_embeddings", False) for config in (outer, text))
    return inner | {"tie_word_embeddings": is_tied}


def auto_class(source: Mapping[str, Any]) -> Any:
    """What a user loads that model with."""
    is_causal_lm = source["model_type"] in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or "vision_config" not in source
    return transformers.AutoModelForCausalLM if is_causal_lm else transformers.AutoModelForImageTextToText


def empty_base(source: Mapping[str, Any]) -> Any:
    """The whole model on the meta device, as peft will be given it. A decoder may be nested in it."""
    config = _parse(source)
    failure = "transformers cannot build the base for peft, so export the adapter merged"
    with refusing(failure), torch.device("meta"):
        if auto_class(source) is transformers.AutoModelForCausalLM:
            config, _ = load_config(source)  # as `from_pretrained` does, it takes the text config if the class wants it
        return auto_class(source).from_config(config, attn_implementation="eager", trust_remote_code=False)


def context_length(config: Any) -> int | None:
    """None for a model without a limit, such as a state-space model."""
    stated = (getattr(config.get_text_config(decoder=True), key, None) for key in _CONTEXT_KEYS)
    return next((length for length in stated if isinstance(length, int) and length > 0), None)


def _parse(source: Mapping[str, Any]) -> Any:
    with refusing("transformers cannot read config.json"):
        return transformers.CONFIG_MAPPING[source["model_type"]].from_dict(_without_kernels(source))


def _without_kernels(source: Mapping[str, Any]) -> dict[str, Any]:
    """These keys can name a kernel on the Hub, which transformers would download and run."""
    return {
        key: _without_kernels(value) if isinstance(value, dict) else value
        for key, value in source.items()
        if not any(word in str(key) for word in ("attn_implementation", "experts_implementation"))
    }
