"""Gives a model its weights: drawn afresh, or from a checkpoint."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from args import UsageError
from optimist.model import lora, quantization
from optimist.model.loading import LazyStateDict, open_base, open_file, open_weights
from optimist.model.lora import is_adapter
from optimist.model.native.config import Config, make_config, saved_fields
from optimist.model.native.gpt import GPT
from optimist.model.state_dict import ADAPTER_WEIGHTS_FILE


@dataclass(frozen=True)
class WeightSource:
    """Where a model's weights come from. What is not stored is drawn from the seed."""

    seed: int = 0
    weights: LazyStateDict | None = None
    adapter: LazyStateDict | None = None
    quantize: str | None = None


def build_model(config: Config, length: int, seed: int, checkpoint: Path | None = None) -> GPT:
    """The model in fp32 on the CPU, for sequences of up to `length`. An adapter is merged into it."""
    model = empty_model(config, length)
    materialize(model, WeightSource(seed, open_weights(checkpoint) if checkpoint else None))
    return model


def load_as_trained(
    folder: Path, length: int, device: torch.device, dtype: torch.dtype = torch.float32, base: str | None = None
) -> GPT:
    """With any adapter apart and the base in as many bits as it had, ready to evaluate. `base` is where that is now."""
    model, adapter = empty_model(make_config(saved_fields(folder)), length), lora.Adapter.saved_in(folder)
    if adapter is None:
        if base:
            raise UsageError(f"--base cannot apply: {folder} is a whole model, not an adapter.")
        origin = WeightSource(weights=open_weights(folder))
    else:
        lora.add_adapters(model, adapter.lora)
        origin = WeightSource(
            0, open_base(folder, adapter, base), open_file(folder, ADAPTER_WEIGHTS_FILE), adapter.quantize
        )
    materialize(model, origin, device, dtype)
    return model.to(device, dtype).eval()


def materialize(
    model: GPT, origin: WeightSource, device: torch.device | None = None, compute_dtype: torch.dtype = torch.float32
) -> None:
    """On the CPU. The blocks' frozen matrices take the dtype that products round them to anyway, or are quantized one
    by one on `device`, so that they are never all in fp32."""
    allocate(model, torch.device("cpu"))
    tensors = model.state_dict(keep_vars=True)
    for name, tensor in initial_weights(model, origin):
        if tensors[name].requires_grad or not quantization.applies_to(name, tensor):
            tensors[name].data.copy_(tensor)
        elif origin.quantize:
            layer = name.removesuffix(".weight")
            bias = model.get_submodule(layer).bias
            model.set_submodule(layer, quantization.linear(tensor, bias, origin.quantize, compute_dtype, device))
        else:
            tensors[name].data = tensor.to(compute_dtype, copy=True)


def empty_model(config: Config, length: int) -> GPT:
    """On the meta device, where it takes no memory."""
    with torch.device("meta"):
        model = GPT(config)
        model.max_seq_length = length
    return model


def allocate(model: GPT, device: torch.device) -> None:
    """Gives a model on the meta device, sharded or not, memory for its weights."""
    model.to_empty(device=device)
    model.reset_parameters()  # the rotary tables
    model.tie()


def initial_weights(model: GPT, origin: WeightSource) -> Iterator[tuple[str, Tensor]]:
    """Each parameter and stored buffer whole, one at a time, however the model is laid out."""
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    names = [name for name, _ in (*model.named_parameters(), *model.named_buffers()) if name in shapes]
    if weights := origin.weights:
        weights.check_fits({lora.base_name(name): shape for name, shape in shapes.items() if not is_adapter(name)})
        if model.config.tie_embeddings and not weights.is_tied():
            raise UsageError(f"train.tie_embeddings is set, but the head and the embedding in {weights.folder} differ.")
    if origin.adapter:
        origin.adapter.check_fits({name: shape for name, shape in shapes.items() if is_adapter(name)})

    def read_or_draw(name: str) -> Tensor:
        stored = origin.adapter if is_adapter(name) else origin.weights
        return stored.read(lora.base_name(name)) if stored else _drawn(model, name, shapes[name], origin.seed)

    return ((name, read_or_draw(name)) for name in names)


def _drawn(model: GPT, name: str, shape: torch.Size, seed: int) -> Tensor:
    """From the seed and the tensor's own name, so that it depends on no other tensor and on no layout."""
    config = model.config
    if len(shape) < 2:
        owner = model.get_submodule(name.rpartition(".")[0])
        return torch.full(shape, 0.0 if name.endswith("bias") or getattr(owner, "add_unit_offset", False) else 1.0)
    if config.init_std is None:  # GPT-NeoX's, with the figures that litgpt uses
        std, residual_std = math.sqrt(2 / 5 / config.n_embd), 1 / math.sqrt(config.n_embd) / config.n_layer
    else:  # GPT-2's, which is also Megatron's
        std, residual_std = config.init_std, config.init_std / math.sqrt(2 * config.n_layer)
    tensor_seed = int.from_bytes(hashlib.sha256(f"{seed} {name}".encode()).digest()[:7], "little")
    generator = torch.Generator().manual_seed(tensor_seed)
    if is_adapter(name):  # as litgpt and PEFT do. B is zero, so training starts from the base
        bound = shape[1] ** -0.5 if name.endswith("lora_A") else 0.0
        return torch.empty(shape).uniform_(-bound, bound, generator=generator)
    return torch.empty(shape).normal_(std=residual_std if name.endswith(".proj.weight") else std, generator=generator)
