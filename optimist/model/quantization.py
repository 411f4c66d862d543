"""QLoRA's frozen matrices (Dettmers et al., 2023), as bitsandbytes' 4-bit layers."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from args import UsageError

METHODS = ("bnb.nf4", "bnb.nf4-dq", "bnb.fp4", "bnb.fp4-dq")


def applies_to(name: str, weight: Tensor) -> bool:
    """True for the blocks' matrices, except MoE routers. The embedding and the head would lose too much accuracy."""
    return name.startswith("transformer.h.") and weight.ndim == 2 and ".gate." not in name


def make_linear(
    weight: Tensor, bias: nn.Parameter | None, method: str, compute_dtype: torch.dtype, device: torch.device | None
) -> nn.Module:
    # Fabric's BitsandbytesPrecision would make these layers, but does not support CPUs.
    bnb, options = _import_bnb(), _options(method)
    layer = bnb.nn.Linear4bit(weight.size(1), weight.size(0), False, compute_dtype, **options, device="meta")
    layer.weight = bnb.nn.Params4bit(weight.float(), **options, module=layer).to(device or "cpu")
    layer.bias = bias
    layer.support_avx512bf16_for_cpu = False  # otherwise validation repacks the weight in an untrainable form
    return layer


def fake_quantize(weight: Tensor, method: str) -> Tensor:
    """Quantizes and dequantizes: the matrix that the 4-bit layer multiplies by."""
    functional = _import_bnb().functional
    return functional.dequantize_4bit(*functional.quantize_4bit(weight.float(), blocksize=64, **_options(method)))


def _options(method: str) -> dict[str, Any]:
    quant_type = method.removeprefix("bnb.").removesuffix("-dq")
    return {"quant_type": quant_type, "compress_statistics": method.endswith("-dq")}


@contextmanager
def quiet_bitsandbytes() -> Iterator[None]:
    """On import it advises installing a kernel that training never uses."""
    logger = logging.getLogger("bitsandbytes.backends.cpu.ops")
    was_disabled, logger.disabled = logger.disabled, True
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
