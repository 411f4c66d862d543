"""The model's settings and tensors, under llama.cpp's names."""

import re
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
import torch
from litgpt.model import build_rope_cache
from torch import Tensor

from args import UsageError
from optimist.data.finetune.templates import PromptTemplate
from optimist.errors import RunError
from optimist.export.generation_settings import generation_settings
from optimist.export.gguf.vocabulary import UnsupportedError, add_vocabulary
from optimist.model.loading import checkpoints
from optimist.model.loading.saved_model import SavedModel
from optimist.model.loading.state_dict import LazyStateDict
from optimist.model.native import families
from optimist.model.native.config import Config
from optimist.utils import console, files

Type = gguf.GGMLQuantizationType
_TYPES = {"f32": Type.F32, "f16": Type.F16, "bf16": Type.BF16, "q8_0": Type.Q8_0}
_ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
_ARCHITECTURES |= {"gpt_neox": "gptneox", "gpt2": "gpt2"}
_WITH_LAYER_NORM = ("gptneox", "gpt2")
_LAYERS = {"wte": "token_embd", "wpe": "position_embd", "ln_f": "output_norm", "lm_head": "output"}
_LAYERS |= {"norm_1": "attn_norm", "attn.qkv": "attn_qkv", "attn.proj": "attn_output", "norm_2": "ffn_norm"}
_LAYERS |= {"attn.norm_q": "attn_q_norm", "attn.norm_k": "attn_k_norm"}
_LAYERS |= {"mlp.fc": "ffn_up", "mlp.fc_1": "ffn_gate", "mlp.fc_2": "ffn_up", "mlp.proj": "ffn_down"}
_LLAMA_3_SCALING = {"factor", "low_freq_factor", "high_freq_factor", "original_max_seq_len"}


def export_gguf(saved: SavedModel, template: PromptTemplate, target: Path, dtype: str) -> None:
    """An adapter is merged."""
    saved.spec.check_exportable(saved.folder)
    settings = generation_settings(saved, template)
    try:
        saved, spec = saved.as_native()
    except UsageError as error:
        raise UnsupportedError(saved.spec.label) from error
    config = spec.config
    architecture = _architecture(saved, config)
    weights = checkpoints.open_weights(saved.folder, saved.base, saved.options)
    staging = files.staging_path(target)
    writer = gguf.GGUFWriter(staging, architecture)
    writer.add_name(config.display_name)
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if dtype == "f32" else f"MOSTLY_{dtype.upper()}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_sizes(writer, config, architecture)
    add_vocabulary(writer, template, config.padded_vocab_size, settings["eos_token_id"])
    unquantized = []
    for name, tensor in _tensors(weights, config, architecture):
        kind = _TYPES[dtype] if tensor.ndim == 2 and not name.startswith("position") else Type.F32
        if kind == Type.Q8_0 and tensor.size(1) % gguf.GGML_QUANT_SIZES[kind][0]:
            kind = Type.F16
            unquantized.append(name)
        if not (tensor.half() if kind == Type.F16 else tensor).isfinite().all():
            raise UsageError(f"{name} is not finite as {dtype}. Try --dtype bf16.")
        writer.add_tensor(name, gguf.quantize(np.ascontiguousarray(tensor.float().numpy()), kind), raw_dtype=kind)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        files.sync(staging)
        files.link_without_replacing(staging, target)
    except FileExistsError as error:
        raise UsageError(f"{target} has appeared during the export. Name another file.") from error
    except OSError as error:
        raise RunError(f"cannot write {target}: {error}. Nothing was left there.") from error
    finally:
        staging.unlink(missing_ok=True)
    if unquantized:
        console.warn(f"{console.plural(len(unquantized), 'tensor')} stayed in f16: q8_0 needs rows of 32 x N values.")
    console.say(f"Wrote {target} for llama.cpp, as {architecture} in {dtype}: {target.stat().st_size / 1e6:,.1f} MB.")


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
