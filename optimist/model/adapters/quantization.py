"""QLoRA's frozen matrices (Dettmers et al., 2023), as bitsandbytes' 4-bit layers."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from args import UsageError

METHODS = ("bnb.nf4", "bnb.nf4-dq", "bnb.fp4", "bnb.fp4-dq")


def applies_to(name: str, weight: Tensor) -> bool:
    """True for the blocks' matrices, except MoE routers. The embedding and the head would lose too much accuracy."""
    return name.startswith("transformer.h.") and weight.ndim == 2 and ".gate." not in name


def make_linear(
    weight: Tensor, bias: nn.Parameter | None, method: str, compute_dtype: torch.dtype, device: torch.device | None
) -> nn.Module:
    # Fabric's BitsandbytesPrecision would make these layers, but does not support CPUs.
    bnb = _import_bnb()
    options = _options(method)
    layer = bnb.nn.Linear4bit(weight.size(1), weight.size(0), False, compute_dtype, **options, device="meta")
    layer.weight = bnb.nn.Params4bit(weight.float(), **options, module=layer).to(device or "cpu")
    layer.bias = bias
    layer.support_avx512bf16_for_cpu = False  # otherwise validation repacks the weight in an untrainable form
    layer.register_forward_pre_hook(_autocast_input)
    return layer


def _autocast_input(layer: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """The output has the input's dtype, which after a norm is fp32."""
    device = inputs[0].device.type
    return (inputs[0].to(torch.get_autocast_dtype(device)),) if torch.is_autocast_enabled(device) else inputs


def make_stack(weight: Tensor, method: str, device: torch.device) -> nn.Parameter:
    """A 3-D parameter, such as fused experts, in 4 bits. Its module needs `dequantize_in_forward`."""
    return _import_bnb().nn.Params4bit(weight.float().flatten(0, 1), **_options(method)).to(device)


def dequantize_in_forward(
    caller: nn.Module, owner: nn.Module, shapes: dict[str, torch.Size], compute_dtype: torch.dtype
) -> None:
    """`owner`'s stacks of those names are dequantized while `caller` runs, which is it or an adapter around it.

    The backward pass runs `caller` again, or it would keep every layer's dequantized weights.
    """
    functional = _import_bnb().functional
    forward = caller.forward

    def dequantized(*args: Any, **kwargs: Any) -> Any:
        stored: dict[str, Any] = {name: owner._parameters[name] for name in shapes}
        for name, param in stored.items():
            full = functional.dequantize_4bit(param.data, param.quant_state).to(compute_dtype).view(shapes[name])
            owner._parameters[name] = nn.Parameter(full, requires_grad=False)
        try:
            return forward(*args, **kwargs)
        finally:
            owner._parameters.update(stored)

    caller.forward = partial(checkpoint, dequantized, use_reentrant=False)


def fake_quantize(weight: Tensor, method: str) -> Tensor:
    """Quantizes and dequantizes: the matrix that the 4-bit layer multiplies by."""
    functional = _import_bnb().functional
    quantized = functional.quantize_4bit(weight.float().flatten(0, -2), blocksize=64, **_options(method))
    return functional.dequantize_4bit(*quantized).view(weight.shape)


def _options(method: str) -> dict[str, Any]:
    quant_type = method.removeprefix("bnb.").removesuffix("-dq")
    return {"quant_type": quant_type, "compress_statistics": method.endswith("-dq")}


@contextmanager
def quiet_bitsandbytes() -> Iterator[None]:
    """On import it advises installing a kernel that training never uses."""
    logger = logging.getLogger("bitsandbytes.backends.cpu.ops")
    was_disabled = logger.disabled
    logger.disabled = True
    try:
        yield
    finally:
        logger.disabled = was_disabled


def _import_bnb() -> Any:
    try:
        with quiet_bitsandbytes():
            import bitsandbytes
    except ImportError as error:
        raise UsageError("4-bit weights need bitsandbytes: pip install bitsandbytes", "quantize") from error
    return bitsandbytes
