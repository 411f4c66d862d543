"""Gives the layers that a family has copied from Llama the operations of `optimist.kernels.fused`."""

from functools import partial
from types import FunctionType, MethodType
from typing import Any

from torch import Tensor, nn
from transformers.activations import SiLUActivation
from transformers.models.llama import modeling_llama as llama

from optimist.kernels import fused


def fuse_layers(network: nn.Module) -> None:
    module: Any
    for module in network.modules():
        if _has_code_of(llama.LlamaRMSNorm.forward, module.forward) and module.weight.ndim == 1:
            module.forward = partial(_norm, module)
        elif _has_code_of(llama.LlamaMLP.forward, module.forward) and isinstance(module.act_fn, SiLUActivation):
            module.forward = partial(_mlp, module)
        elif _calls_llamas_rotation(module.forward):
            forward = module.forward
            # Other models of the family call that global function too, so this layer gets globals of its own.
            names = forward.__globals__ | {"apply_rotary_pos_emb": _rotate}
            copy = FunctionType(forward.__code__, names, None, forward.__defaults__, forward.__closure__)
            copy.__kwdefaults__ = forward.__kwdefaults__
            module.forward = MethodType(copy, module)


def _calls_llamas_rotation(forward: Any) -> bool:
    if not hasattr(forward, "__func__") or "apply_rotary_pos_emb" not in forward.__code__.co_names:
        return False
    names = ("apply_rotary_pos_emb", "rotate_half")
    return all(_has_code_of(getattr(llama, name), forward.__globals__.get(name)) for name in names)


def _has_code_of(original: Any, function: Any) -> bool:
    """Names do not tell: a class with the same name and attributes may compute something else."""
    ours, theirs = (getattr(each, "__code__", None) for each in (original, function))  # a Hub kernel has none
    parts = ("co_code", "co_names", "co_consts")
    return ours is not None and all(getattr(ours, part) == getattr(theirs, part, None) for part in parts)


def _norm(layer: Any, hidden_states: Tensor) -> Tensor:
    return fused.rms_norm(hidden_states, layer.weight, layer.variance_epsilon)


def _mlp(layer: Any, x: Tensor) -> Tensor:
    return layer.down_proj(fused.swiglu(layer.gate_proj(x), layer.up_proj(x)))


def _rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> tuple[Tensor, Tensor]:
    cos, sin = cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim)
    return fused.rotate(q, cos, sin), fused.rotate(k, cos, sin)
