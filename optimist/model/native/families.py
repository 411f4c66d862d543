"""Translates between transformers' config.json and `Config`, where both compute the same function."""

import copy
from contextlib import suppress
from typing import Any

from args import UsageError
from optimist.model.native.config import Config, make_config
from optimist.model.native.family_table import FAMILIES, Family

_SLIDING, _FULL = "sliding_attention", "full_attention"
_LLAMA3_ROPE = {name: name for name in ("factor", "low_freq_factor", "high_freq_factor")}
_LLAMA3_ROPE["original_max_position_embeddings"] = "original_max_seq_len"
_YARN_ROPE = {"factor": "yarn_factor", "original_max_position_embeddings": "yarn_context"}
_YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "truncate": True}
_COMMON_NAMES = dict(vocab_size="padded_vocab_size", tie_word_embeddings="tie_embeddings")
_TOKEN_IDS = ("pad_token_id", "bos_token_id", "eos_token_id")
# transformers acts on these in any model, though no family's config class declares them.
_ALWAYS_REQUIRED = dict(is_causal=True, is_encoder_decoder=False, quantization_config=None, per_layer_config=None)
_ALWAYS_REQUIRED |= dict(fusion_config=None, attention_chunk_size=None, num_kv_shared_layers=None)
_READ_IN_CODE = {"rope_parameters", "partial_rotary_factor", "sliding_window", "layer_types"}
_HARMLESS = {*_TOKEN_IDS, "architectures", "transformers_version", "_name_or_path", "dtype", "initializer_range"}
_HARMLESS |= {"use_cache", "return_dict", "output_attentions", "output_hidden_states", "chunk_size_feed_forward"}
_HARMLESS |= {"id2label", "label2id", "problem_type"}


def from_transformers(source: dict[str, Any]) -> dict[str, Any]:
    """The `Config` fields for a config.json. Raises a `ValueError` that names any unsupported setting."""
    model_type = str(source.get("model_type"))
    family = FAMILIES.get(model_type)
    if family is None:
        raise ValueError(f"its model_type is {model_type}")
    if model_type == "mistral" and "layer_types" in source:  # transformers loads it as a Ministral
        raise ValueError("it has layer_types")
    for key, value in _ALWAYS_REQUIRED.items():
        _require(key, source.get(key, value), value)
    settings = _parse(source)
    _check_keys(family, settings)
    activation = getattr(settings, family.activation_key)
    if activation not in list(family.activations):
        raise ValueError(f"its {family.activation_key} is {activation}")

    fields = {"name": family.name, **family.fixed, **family.activations[activation], **_mapped_fields(family, settings)}
    fields |= _window_fields(family, settings) | _rope_fields(family, settings)
    if model_type == "falcon":
        fields |= _falcon_fields(settings)
    try:
        config = make_config(fields)
    except UsageError as error:
        raise ValueError(str(error).removeprefix("model_config").lstrip(".: ").removesuffix(".")) from error
    if family.rope != "none":  # transformers sizes the rotary tables by a head_dim even where attention ignores it
        _require("head_dim", getattr(settings, "head_dim", None) or config.head_size, config.head_size)
    if config.rope_n_elem % 2:  # the two libraries pair the dimensions differently
        raise ValueError(f"its rotary embedding has an odd size, {config.rope_n_elem}")
    return fields


def to_transformers(config: Config, prefer: str | None = None) -> dict[str, Any] | None:
    """A config.json that computes the same function, if there is one. `prefer` is the model_type to try first."""
    for model_type in sorted(FAMILIES, key=lambda name: name != prefer):
        with suppress(ValueError):
            source = _nearest_source(model_type, config)
            if _computation(make_config(from_transformers(source))) == _computation(config):
                return source
    return None


def _parse(source: dict[str, Any]) -> Any:
    """transformers' config object, which has the defaults filled in and old spellings resolved."""
    import transformers

    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # loading the model repeats any warning
    try:
        return transformers.CONFIG_MAPPING[source["model_type"]].from_dict(copy.deepcopy(source))
    except Exception as error:  # its checks raise many types, which differ between versions
        raise ValueError(f"transformers refuses its config.json: {error}") from error
    finally:
        transformers.logging.set_verbosity(verbosity)


def _require(key: str, value: Any, supported: Any) -> None:
    if value != supported and not (value is None and supported is False):
        raise ValueError(f"its {key} is {'set' if isinstance(value, dict) else value}")


def _check_keys(family: Family, settings: Any) -> None:
    """A key that a later transformers adds to the class is accepted only at its default, the earlier behavior."""
    for key, value in family.required.items():
        _require(key, getattr(settings, key), value)
    known = {*_COMMON_NAMES, *family.names, *family.required, *family.other_keys, family.activation_key}
    known = {settings.attribute_map.get(key, key) for key in known} | _READ_IN_CODE | _HARMLESS
    values = settings.to_dict()
    for key, default in type(settings)().to_dict().items():
        if key not in known:
            _require(key, values.get(key, default), default)


def _names(family: Family) -> dict[str, str]:
    return family.names | _COMMON_NAMES


def _mapped_fields(family: Family, settings: Any) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, name in _names(family).items():
        value = getattr(settings, key, None)
        if isinstance(getattr(Config, name), bool):
            value = bool(value)
        elif name == "attention_scores_scalar":
            value = _whole_number(key, value)
        if value is not None and fields.setdefault(name, value) != value:
            first = next(other for other, its_name in family.names.items() if its_name == name)
            raise ValueError(f"its {key} is {value}, and its {first} is {fields[name]}")
    fields["vocab_size"] = fields.get("padded_vocab_size")
    return fields | {name: fields[original] for name, original in family.copies.items() if original in fields}


def _whole_number(key: str, value: Any) -> int:
    if not isinstance(value, int | float) or value < 1 or value % 1:
        raise ValueError(f"its {key} is {value}")
    return int(value)


def _window_fields(family: Family, settings: Any) -> dict[str, Any]:
    window = None if family.window == "none" else settings.sliding_window
    uniform = [_FULL if window is None else _SLIDING] * settings.num_hidden_layers
    layer_types = getattr(settings, "layer_types", None) or uniform
    if {*layer_types} - {_SLIDING, _FULL} or (family.window != "per layer type" and layer_types != uniform):
        raise ValueError(f"its layer_types are {' and '.join(sorted({*map(str, layer_types)}))}")
    if _SLIDING not in layer_types:
        return {}
    indices = [int(kind == _SLIDING) for kind in layer_types]
    return dict(sliding_window_size=_whole_number("sliding_window", window), sliding_window_indices=indices)


def _rope_fields(family: Family, settings: Any) -> dict[str, Any]:
    if family.rope == "none":
        return {}
    parameters = copy.deepcopy(settings.rope_parameters)
    rope = parameters[_FULL] if family.rope == "per layer type" else parameters
    fields = _rope_table_fields(family, rope)
    if fields.keys() & {"rope_adjustments", "yarn_factor"}:
        settings.standardize_rope_params()  # as building a scaled table does, which lets top-level keys override
        if settings.rope_parameters != parameters:
            raise ValueError("its rope_parameters contradict its other keys")
    if family.rope == "per layer type":
        local = _rope_table_fields(family, parameters[_SLIDING])
        if local.keys() & {"rope_adjustments", "yarn_factor"}:
            raise ValueError("its sliding-window layers have rope scaling")
        indices = [int(kind == _SLIDING) for kind in settings.layer_types]
        return fields | dict(rope_local_base_freq=local["rope_base"], rope_indices=indices)
    if set(fields.get("rope_adjustments", ())) == {"factor"} and rope["factor"] % 1 == 0:
        # The same scaling in the form that checkpoints store. It would scale a second, local table too.
        fields["rope_condense_ratio"] = int(fields.pop("rope_adjustments")["factor"])
    return fields


def _rope_table_fields(family: Family, rope: dict[str, Any]) -> dict[str, Any]:
    kind, share = rope.get("rope_type", rope.get("type", "default")), rope.get("partial_rotary_factor", 1.0)
    if kind not in ("default", "linear", "llama3", "yarn"):
        raise ValueError(f"its rope_type is {kind}")
    if share is None or family.rope != "partial":
        _require("partial_rotary_factor", share, 1.0)
    fields = dict(rope_base=_whole_number("rope_theta", rope.get("rope_theta")), rotary_percentage=share)
    if kind == "default":
        return fields
    names = {"llama3": _LLAMA3_ROPE, "yarn": _YARN_ROPE}.get(kind, {"factor": "factor"})
    for key in names:
        if not isinstance(rope.get(key), int | float) or rope[key] <= 0:
            raise ValueError(f"its rope scaling's {key} is {rope.get(key)}")
    if kind == "yarn":
        for key in rope.keys() - {*names, "rope_type", "type", "rope_theta", "partial_rotary_factor"}:
            _require(f"rope scaling's {key}", rope[key], _YARN_DEFAULTS.get(key))
        return fields | {name: rope[key] for key, name in names.items()}
    if kind == "llama3" and rope["high_freq_factor"] <= rope["low_freq_factor"]:
        raise ValueError("its high_freq_factor is not above its low_freq_factor")
    return fields | {"rope_adjustments": {name: rope[key] for key, name in names.items()}}


def _falcon_fields(settings: Any) -> dict[str, Any]:
    norms = settings.num_ln_in_parallel_attn
    if settings.new_decoder_architecture:
        _require("parallel_attn", settings.parallel_attn, True)
        if norms not in (None, 1, 2):
            raise ValueError(f"its num_ln_in_parallel_attn is {norms}")
        return dict(n_query_groups=settings.num_kv_heads, shared_attention_norm=norms == 1)
    _require("num_ln_in_parallel_attn", norms or 1, 1)
    if not settings.multi_query:
        _require("num_kv_heads", settings.num_kv_heads, settings.num_attention_heads)
    groups = 1 if settings.multi_query else settings.num_attention_heads
    return dict(n_query_groups=groups, shared_attention_norm=bool(settings.parallel_attn))


def _nearest_source(model_type: str, config: Config) -> dict[str, Any]:
    """As much of the config as the family can express, in the spellings that transformers 4 reads too."""
    family = FAMILIES[model_type]
    fitting = [key for key, mlp in family.activations.items() if all(getattr(config, n) == mlp[n] for n in mlp)]
    if not fitting:
        raise ValueError(f"a {model_type} has no {config.mlp_class_name}")
    source: dict[str, Any] = {"model_type": model_type, "architectures": [family.class_name]}
    source |= {key: getattr(config, name) for key, name in _names(family).items()}
    source |= {family.activation_key: fitting[0], **copy.deepcopy(family.required)}
    source |= dict.fromkeys(_TOKEN_IDS)  # the class's defaults may lie outside this vocabulary
    source |= _window_keys(family, config) | _rope_keys(model_type, config)
    if "query_pre_attn_scalar" in source:
        source["query_pre_attn_scalar"] = config.attention_scores_scalar or config.head_size
    if config.n_expert:
        width_key = "moe_intermediate_size" if "moe_intermediate_size" in source else "intermediate_size"
        source[width_key] = config.moe_intermediate_size or config.intermediate_size
    if model_type == "phi3":
        source["original_max_position_embeddings"] = config.block_size
    if model_type == "falcon":
        source |= _falcon_keys(config)
    # A model_config may give a float as an int, which transformers' type checks refuse.
    floats = [key for key in source if key.endswith(("_eps", "_epsilon", "softcapping", "_coef", "dropout", "pdrop"))]
    return source | {key: float(source[key]) for key in floats if source[key] is not None}


def _window_keys(family: Family, config: Config) -> dict[str, Any]:
    if family.window == "none":
        return {}
    windows = _windows(config)
    window = config.sliding_window_size if any(windows) else None
    keys: dict[str, Any] = {"sliding_window": window}
    if family.window == "per layer type":
        keys["layer_types"] = [_SLIDING if size else _FULL for size in windows]
    if "use_sliding_window" in family.other_keys:
        keys["use_sliding_window"] = window is not None
    elif family.window == "per layer type":  # Gemma builds the window's mask even if no layer uses it
        keys["sliding_window"] = window or config.block_size
    if "max_window_layers" in family.other_keys:
        keys["max_window_layers"] = windows.index(window) if window else config.n_layer
    return keys


def _rope_keys(model_type: str, config: Config) -> dict[str, Any]:
    kind = FAMILIES[model_type].rope
    if kind == "none":
        return {}
    base_key, share_key = "rope_theta", "partial_rotary_factor"
    if model_type == "gpt_neox":
        base_key, share_key = "rotary_emb_base", "rotary_pct"
    keys: dict[str, Any] = {base_key: config.rope_base}
    if kind == "partial":
        keys[share_key] = float(config.rotary_percentage)
    if kind == "per layer type":
        keys["rope_local_base_freq"] = config.rope_local_base_freq or config.rope_base
    adjustments = config.rope_adjustments or {}
    factor = config.rope_condense_ratio * adjustments.get("factor", 1)
    if config.yarn_factor:
        yarn = {"factor": float(config.yarn_factor), "original_max_position_embeddings": config.yarn_context}
        keys["rope_scaling"] = {"rope_type": "yarn", **yarn}
    elif set(adjustments) == set(_LLAMA3_ROPE.values()):
        keys["rope_scaling"] = {"rope_type": "llama3", **{key: adjustments[name] for key, name in _LLAMA3_ROPE.items()}}
    elif factor != 1:
        keys["rope_scaling"] = {"rope_type": "linear", "factor": float(factor)}
    return keys


def _falcon_keys(config: Config) -> dict[str, Any]:
    groups = config.n_query_groups
    norms = 1 if config.shared_attention_norm else 2
    if config.parallel_residual and (norms == 2 or groups not in (1, config.n_head)):
        return dict(new_decoder_architecture=True, num_kv_heads=groups, num_ln_in_parallel_attn=norms)
    return dict(new_decoder_architecture=False, multi_query=groups == 1)


def _windows(config: Config) -> list[int | None]:
    """Each layer's window."""
    indices = config.sliding_window_indices or [0] * config.n_layer
    return [config.sliding_window_size if index else None for index in indices]


def _rope_tables(config: Config) -> list[dict[str, Any]]:
    """Each layer's rotary settings."""
    if not config.rope_n_elem:
        return []
    local = dict(size=config.rope_n_elem, base=config.rope_local_base_freq, stretch=config.rope_condense_ratio)
    main = local | dict(base=config.rope_base)
    adjustments = config.rope_adjustments or {}
    if set(adjustments) <= {"factor"}:
        main["stretch"] *= adjustments.get("factor", 1)
    else:
        main["adjustments"] = adjustments
    return [local if index else main for index in config.rope_indices or [0] * config.n_layer]


def _computation(config: Config) -> dict[str, Any]:
    """The architecture in a form that is equal for two configs that spell one function differently."""
    ignored = {"vocab_size", "padding_multiple", "router_aux_loss_coef", "sliding_window_size"}
    ignored |= {"sliding_window_indices", "rotary_percentage", "rope_base", "rope_condense_ratio", "rope_adjustments"}
    ignored |= {"rope_local_base_freq", "rope_indices", "moe_intermediate_size"}
    if config.mlp_class_name not in ("GptNeoxMLP", "GemmaMLP"):
        ignored.add("gelu_approximate")
    if not config.n_expert_groups:  # litgpt's plain router always normalizes
        ignored.add("norm_topk_prob")
    fields = {name: value for name, value in config.architecture().items() if name not in ignored}
    if config.mlp_class_name == "LLaMAMoE":
        fields["intermediate_size"] = config.moe_intermediate_size or config.intermediate_size
    return fields | dict(
        norm_from_name=("Gemma" if config.norm_class_name == "RMSNorm" else "OLMo") in config.name,
        attn_bias=config.attn_bias or config.bias,
        attention_scores_scalar=config.attention_scores_scalar or config.head_size,
        windows=_windows(config),
        rope_tables=_rope_tables(config),
    )
