"""Reads a GGUF file with the `gguf` package, and computes its logits by llama.cpp's conventions.

It knows only what the file says, and shares no code with the model or the writer, whose mistakes it must find.
"""

import math
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor


class GgufModel:
    """`gelu` is torch's name for the approximation, which the file has no place for."""

    def __init__(self, path: Path, gelu: str) -> None:
        self.path = path
        self.gelu = gelu
        self.reader = gguf.GGUFReader(path)
        self.tensors = {tensor.name: tensor for tensor in self.reader.tensors}
        self.unread = set(self.tensors)
        self.architecture = self.value("general.architecture")

    def value(self, key: str) -> Any:
        field = self.reader.get_field(key)
        return None if field is None else field.contents()

    def logits(self, ids: Tensor) -> Tensor:
        x = self._read("token_embd.weight")[ids]
        if self.architecture == "gpt2":
            x = x + self._read("position_embd.weight")[: len(ids)]
        for index in range(self._size("block_count")):
            block = f"blk.{index}."
            attended = x + self._attention(self._norm(x, f"{block}attn_norm"), block)
            mlp_input = x if self._size("use_parallel_residual") else attended
            x = attended + self._mlp(self._norm(mlp_input, f"{block}ffn_norm"), block)
        return self._linear(self._norm(x, "output_norm"), "output" if "output.weight" in self.tensors else "token_embd")

    def _attention(self, x: Tensor, block: str) -> Tensor:
        if f"{block}attn_qkv.weight" in self.tensors:
            parts = self._linear(x, f"{block}attn_qkv").chunk(3, dim=-1)
        else:
            parts = tuple(self._linear(x, f"{block}attn_{letter}") for letter in "qkv")
        heads = [self._size(f"attention.head_count{suffix}") for suffix in ("", "_kv", "_kv")]
        q, k, v = (part.unflatten(-1, (count, -1)).transpose(0, 1) for part, count in zip(parts, heads, strict=True))
        if self.architecture == "qwen3":
            q, k = self._norm(q, f"{block}attn_q_norm"), self._norm(k, f"{block}attn_k_norm")
        if self.architecture != "gpt2":
            q, k = self._rotate(q), self._rotate(k)
        attended = F.scaled_dot_product_attention(q[None], k[None], v[None], is_causal=True, enable_gqa=True)[0]
        return self._linear(attended.transpose(0, 1).flatten(1), f"{block}attn_output")

    def _rotate(self, x: Tensor) -> Tensor:
        size = self._size("rope.dimension_count")
        frequencies = self._size("rope.freq_base") ** (-torch.arange(0, size, 2) / size)
        if "rope_freqs.weight" in self.tensors:
            frequencies = frequencies / self._read("rope_freqs.weight")
        gain = 1.0
        if self._size("rope.scaling.type") == "yarn":
            factor = self._size("rope.scaling.factor")
            frequencies, gain = (
                frequencies.lerp(frequencies / factor, self._yarn_ramp(size)),
                1 + 0.1 * math.log(factor),
            )
        angles = torch.arange(x.size(1))[:, None] * frequencies
        cos, sin = gain * angles.cos(), gain * angles.sin()
        halves = slice(0, size // 2), slice(size // 2, size)
        first, second = (slice(0, size, 2), slice(1, size, 2)) if self.architecture == "llama" else halves
        rotated = x.clone()
        rotated[..., first] = x[..., first] * cos - x[..., second] * sin
        rotated[..., second] = x[..., first] * sin + x[..., second] * cos
        return rotated

    def _yarn_ramp(self, size: int) -> Tensor:
        """From 0 at the pair that turns 32 times in the original context, to 1 at the one that turns once."""
        turns = self._size("rope.scaling.original_context_length") / (2 * math.pi)
        first, last = (size / 2 * math.log(turns / each, self._size("rope.freq_base")) for each in (32, 1))
        first, last = max(0, math.floor(first)), min(size - 1, math.ceil(last))
        return ((torch.arange(size // 2) - first) / max(1e-3, last - first)).clamp(0, 1)

    def _mlp(self, x: Tensor, block: str) -> Tensor:
        up = self._linear(x, f"{block}ffn_up")
        if self.architecture in ("gpt2", "gptneox"):
            return self._linear(F.gelu(up, approximate=self.gelu), f"{block}ffn_down")
        return self._linear(F.silu(self._linear(x, f"{block}ffn_gate")) * up, f"{block}ffn_down")

    def _norm(self, x: Tensor, name: str) -> Tensor:
        weight = self._read(f"{name}.weight")
        if self.architecture in ("gpt2", "gptneox"):
            epsilon = self._size("attention.layer_norm_epsilon")
            return F.layer_norm(x, weight.shape, weight, self._read(f"{name}.bias"), epsilon)
        return F.rms_norm(x, weight.shape, weight, self._size("attention.layer_norm_rms_epsilon"))

    def _linear(self, x: Tensor, name: str) -> Tensor:
        bias = self._read(f"{name}.bias") if f"{name}.bias" in self.tensors else None
        return F.linear(x, self._read(f"{name}.weight"), bias)

    def _size(self, key: str) -> Any:
        return self.value(f"{self.architecture}.{key}")

    def _read(self, name: str) -> Tensor:
        """From the file and not through the reader's mapping, whose pages would add up in memory."""
        tensor = self.tensors[name]
        self.unread.discard(name)
        stored = np.fromfile(self.path, tensor.data.dtype, tensor.data.size, offset=tensor.data_offset)
        return torch.from_numpy(gguf.dequantize(stored.reshape(tensor.data.shape), tensor.tensor_type))
