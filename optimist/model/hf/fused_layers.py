"""Gives the layers that a family has copied from Llama the operations of `optimist.model.fused`."""

from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers.activations import SiLUActivation
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from optimist.model import fused


def fuse_layers(network: nn.Module) -> None:
    for module in network.modules():
        if _has_forward_of(LlamaRMSNorm, module) and module.weight.ndim == 1:  # type: ignore[union-attr]
            module.forward = partial(_norm, module)
        elif _has_forward_of(LlamaMLP, module) and isinstance(module.act_fn, SiLUActivation | nn.SiLU):
            module.forward = partial(_mlp, module)


def _has_forward_of(original: Any, module: nn.Module) -> bool:
    """Compares the code, since classes with the same name and attributes may compute something else."""
    ours, theirs = original.forward.__code__, getattr(module.forward, "__code__", None)
    return all(getattr(ours, part) == getattr(theirs, part, None) for part in ("co_code", "co_names", "co_consts"))


def _norm(layer: Any, hidden_states: Tensor) -> Tensor:
    return fused.rms_norm(hidden_states, layer.weight, layer.variance_epsilon)


def _mlp(layer: Any, x: Tensor) -> Tensor:
    return layer.down_proj(fused.swiglu(layer.gate_proj(x), layer.up_proj(x)))
