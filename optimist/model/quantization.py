"""QLoRA's frozen matrices (Dettmers et al., 2023), as bitsandbytes' 4-bit layers."""

from typing import Any

import torch
from torch import Tensor, nn

from args import UsageError

METHODS = ("bnb.nf4", "bnb.nf4-dq", "bnb.fp4", "bnb.fp4-dq")


def applies_to(name: str, weight: Tensor) -> bool:
    """To the blocks' matrices, but for a router's. The embedding and the head lose too much."""
    return name.startswith("transformer.h.") and weight.ndim == 2 and ".gate." not in name


def linear(
    weight: Tensor, bias: nn.Parameter | None, method: str, compute_dtype: torch.dtype, device: torch.device | None
) -> nn.Module:
    # Fabric's BitsandbytesPrecision would make these layers, but refuses a CPU.
    bnb, options = _bitsandbytes(), _options(method)
    layer = bnb.nn.Linear4bit(weight.size(1), weight.size(0), False, compute_dtype, **options, device="meta")
    layer.weight = bnb.nn.Params4bit(weight.float(), **options, module=layer).to(device or "cpu")
    layer.bias = bias
    layer.support_avx512bf16_for_cpu = False  # or the first validation repacks the weight in a form that cannot train
    return layer


def rounded(weight: Tensor, method: str) -> Tensor:
    """The matrix that the 4-bit layer multiplies by."""
    functional = _bitsandbytes().functional
    return functional.dequantize_4bit(*functional.quantize_4bit(weight.float(), blocksize=64, **_options(method)))


def _options(method: str) -> dict[str, Any]:
    return {
        "quant_type": method.removeprefix("bnb.").removesuffix("-dq"),
        "compress_statistics": method.endswith("-dq"),
    }


def _bitsandbytes() -> Any:
    try:
        import bitsandbytes
    except ImportError as error:
        raise UsageError("4-bit weights need bitsandbytes: pip install bitsandbytes", "quantize") from error
    return bitsandbytes
