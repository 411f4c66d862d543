"""The model's settings and tensors, under llama.cpp's names."""

import dataclasses
import re
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TypeAlias

import gguf
import numpy as np
import torch
from litgpt.model import build_rope_cache
from torch import Tensor

from args import UsageError
from optimist.config.options import GGUF_DTYPES
from optimist.errors import RunError, one_line
from optimist.export.card import CARD_FILE, card_name, model_card
from optimist.export.gguf.readback import GgufModel
from optimist.export.gguf.vocabulary import UnsupportedError, add_vocabulary, chat_templates
from optimist.export.request import ExportRequest
from optimist.export.towers import OtherTowers
from optimist.export.verification import ExportCheck, ExportMismatchError, select_rounding
from optimist.model.loading.saved_model import SavedModel
from optimist.model.loading.state_dict import LazyStateDict
from optimist.model.native import families
from optimist.model.native.config import Config
from optimist.utils import console, files

Type: TypeAlias = gguf.GGMLQuantizationType
_LONG_NAMES = {short: name for name, short in GGUF_DTYPES.items() if name != short}
_TYPES = {"f32": Type.F32, "f16": Type.F16, "bf16": Type.BF16, "q8_0": Type.Q8_0}
_ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
_ARCHITECTURES |= {"gpt_neox": "gptneox", "gpt2": "gpt2"}
_WITH_LAYER_NORM = ("gptneox", "gpt2")
_LAYERS = {"wte": "token_embd", "wpe": "position_embd", "ln_f": "output_norm", "lm_head": "output"}
_LAYERS |= {"norm_1": "attn_norm", "attn.qkv": "attn_qkv", "attn.proj": "attn_output", "norm_2": "ffn_norm"}
_LAYERS |= {"attn.norm_q": "attn_q_norm", "attn.norm_k": "attn_k_norm"}
_LAYERS |= {"mlp.fc": "ffn_up", "mlp.fc_1": "ffn_gate", "mlp.fc_2": "ffn_up", "mlp.proj": "ffn_down"}
_LLAMA_3_SCALING = {"factor", "low_freq_factor", "high_freq_factor", "original_max_seq_len"}


def export_gguf(request: ExportRequest) -> dict[str, Path]:
    """An adapter is merged. Returns the file and its model card, by their names in a repository."""
    target = request.target
    request.saved.spec.check_exportable(request.saved.folder)
    try:
        saved, spec = request.saved.as_native()
    except UsageError as error:
        raise UnsupportedError(request.saved.spec.label) from error
    config = spec.config
    architecture = _architecture(saved, config)
    OtherTowers.find(request)
    staging = files.staging_path(target)
    writer = gguf.GGUFWriter(staging, architecture)
    _add_sizes(writer, config, architecture)
    add_vocabulary(writer, request, config.padded_vocab_size)

    check = ExportCheck(request.saved, request.template.tokenizer)
    request = dataclasses.replace(request, dtype=request.dtype and _LONG_NAMES.get(request.dtype, request.dtype))
    rounded = select_rounding(request, check, saved, "float16", lambda dtype: partial(_round, GGUF_DTYPES[dtype]))
    dtype = GGUF_DTYPES[rounded.dtype]
    writer.add_name(config.display_name)
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if dtype == "f32" else f"MOSTLY_{dtype.upper()}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    card = target.with_name(card_name(target.parent, f"{target.name}.README"))
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        _write(writer, saved.merged_weights(), config, architecture, dtype)
        result = check.conclude(_read_back(staging, request, config, check), rounded, "gguf")
        files.sync(staging)
        files.link_without_replacing(staging, target)
        with card.open("x", encoding="utf-8") as file:
            file.write(model_card(request, result))
    except FileExistsError as error:
        raise UsageError(f"{error.filename} has appeared during the export. Name another file.") from error
    except OSError as error:
        raise RunError(f"cannot write {target}: {error}. Nothing was left there.") from error
    except ExportMismatchError as error:
        raise RunError(f"the export failed its check, so nothing was written: {error}") from error
    finally:
        staging.unlink(missing_ok=True)
    console.say(result)
    console.say(f"Wrote {target} for llama.cpp, as {architecture} in {dtype}: {target.stat().st_size / 1e6:,.1f} MB.")
    return {target.name: target, CARD_FILE: card}


def _write(writer: gguf.GGUFWriter, weights: LazyStateDict, config: Config, architecture: str, dtype: str) -> None:
    """The header needs every tensor's size, so a first pass goes over their shapes alone."""
    shapes = dataclasses.replace(weights, read=lambda name: torch.empty(weights.shapes[name], device="meta"))
    kinds = {}
    for name, tensor in _tensors(shapes, config, architecture):
        kinds[name] = _type_of(dtype, name, tensor)
        values, size = gguf.GGML_QUANT_SIZES[kinds[name]]
        writer.add_tensor_info(name, tensor.shape, np.dtype("f4"), tensor.numel() // values * size, kinds[name])
    with closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, tensor in _tensors(weights, config, architecture):
            writer.write_tensor_data(_quantized(tensor, kinds[name]))
    if dtype == "q8_0" and (count := list(kinds.values()).count(Type.F16)):
        console.say(f"{console.plural(count, 'tensor')} stayed in f16: q8_0 needs rows of 32 x N values.")


def _read_back(path: Path, request: ExportRequest, config: Config, check: ExportCheck) -> Tensor:
    """The logits, once the tokenizer has proved to be the trained one."""
    tokenizer = request.template.tokenizer
    try:
        model = GgufModel(path, config.gelu_approximate)
        logits = model.logits(check.ids[0])
        tokens = model.value("tokenizer.ggml.tokens")
    except (KeyError, ValueError, TypeError, RuntimeError) as error:
        raise ExportMismatchError(f"gguf cannot load it: {one_line(error)}.") from error
    if model.unread:
        raise ExportMismatchError(f"llama.cpp has no use for {min(model.unread)}.")
    if any(tokens[index] != token for token, index in tokenizer.backend.get_vocab().items()):
        raise ExportMismatchError("its vocabulary is not the tokenizer's.")
    if model.value("tokenizer.chat_template") != chat_templates(request).get("default"):
        raise ExportMismatchError("its chat template is not the trained one.")
    return logits


def _type_of(dtype: str, name: str, tensor: Tensor) -> Type:
    """`name` is ours or llama.cpp's."""
    kind = _TYPES[dtype] if tensor.ndim == 2 and not name.startswith(("position", "transformer.wpe")) else Type.F32
    return Type.F16 if tensor.size(-1) % gguf.GGML_QUANT_SIZES[kind][0] else kind


def _quantized(tensor: Tensor, kind: Type) -> np.ndarray:
    with np.errstate(over="ignore"):  # the check reports it
        return gguf.quantize(np.ascontiguousarray(tensor.float().numpy()), kind)


def _round(dtype: str, name: str, tensor: Tensor) -> Tensor:
    """Each row is rounded alone, so the order that llama.cpp has them in does not matter."""
    kind = _type_of(dtype, name, tensor)
    return torch.from_numpy(gguf.dequantize(_quantized(tensor, kind), kind))


def _architecture(saved: SavedModel, config: Config) -> str:
    source = families.to_transformers(config, saved.spec.origin.config.get("model_type")) or {}
    architecture = _ARCHITECTURES.get(source.get("model_type", ""))
    if architecture is None:
        raise UnsupportedError(f"{config.display_name}, which is no Llama, Qwen2, Qwen3, GPT-NeoX or GPT-2")
    scaling = set(config.rope_adjustments or ())
    if config.mlp_class_name != ("GptNeoxMLP" if architecture in _WITH_LAYER_NORM else "LLaMAMLP"):
        raise UnsupportedError(f"{architecture} with this activation function")
    if (config.sliding_window_size or config.block_size) < config.block_size and any(config.sliding_window_indices):
        raise UnsupportedError(f"{architecture} with a sliding window")
    if not scaling <= _LLAMA_3_SCALING or (_scales_positions(config) and architecture != "llama"):
        raise UnsupportedError(f"{architecture} with this scaling of its rotary embedding")
    return architecture


def _add_sizes(writer: gguf.GGUFWriter, config: Config, architecture: str) -> None:
    writer.add_vocab_size(config.padded_vocab_size)
    writer.add_context_length(config.block_size)
    writer.add_embedding_length(config.n_embd)
    writer.add_block_count(config.n_layer)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.n_head)
    writer.add_head_count_kv(config.n_query_groups)
    writer.add_key_length(config.head_size)
    writer.add_value_length(config.head_size)
    if architecture in _WITH_LAYER_NORM:
        writer.add_layer_norm_eps(config.norm_eps)
    else:
        writer.add_layer_norm_rms_eps(config.norm_eps)
    if architecture != "gpt2":
        writer.add_rope_dimension_count(config.rope_n_elem)
        writer.add_rope_freq_base(config.rope_base)
    if config.yarn_factor and config.yarn_context:
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(config.yarn_factor)
        writer.add_rope_scaling_orig_ctx_len(config.yarn_context)
    if architecture == "gptneox":
        writer.add_parallel_residual(config.parallel_residual)


def _tensors(weights: LazyStateDict, config: Config, architecture: str) -> Iterator[tuple[str, Tensor]]:
    for name in weights.shapes:
        index, layer, kind = re.fullmatch(r"(?:transformer\.)?(?:h\.(\d+)\.)?(.+)\.(\w+)", name).groups()  # type: ignore[union-attr]
        if layer == "lm_head" and config.tie_embeddings and architecture != "gptneox":
            continue
        prefix = "" if index is None else f"blk.{index}."
        tensor = weights.read(name)
        if layer != "attn.qkv" or architecture in _WITH_LAYER_NORM:
            yield f"{prefix}{_LAYERS[layer]}.{kind}", tensor
            continue
        for letter, part in zip("qkv", tensor.split(list(config.qkv_rows())), strict=True):
            if architecture == "llama" and letter != "v":  # there it rotates neighbors, where we rotate two halves
                part = part.unflatten(0, (-1, 2, config.head_size // 2)).transpose(1, 2).flatten(0, 2)
            yield f"{prefix}attn_{letter}.{kind}", part
    if _scales_positions(config):
        yield "rope_freqs.weight", _angles(config, scaled=False) / _angles(config, scaled=True)


def _scales_positions(config: Config) -> bool:
    return bool(config.rope_adjustments) or config.rope_condense_ratio != 1


def _angles(config: Config, scaled: bool) -> Tensor:
    """By which each pair of dimensions turns from one position to the next."""
    scaling = dict(condense_ratio=config.rope_condense_ratio, extra_config=config.rope_adjustments) if scaled else {}
    cos, sin = build_rope_cache(2, config.rope_n_elem, base=config.rope_base, **scaling)
    return torch.atan2(sin[1], cos[1])[: config.rope_n_elem // 2]
