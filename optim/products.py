"""fp32 matrix multiplication through oneDNN. torch's default, MKL, does not use AVX-512 on AMD's CPUs."""

from collections.abc import Callable

import torch
from torch import Tensor

SMALLEST_SIDE = 64  # below this, oneDNN's cost per call outweighs its speed


def has_onednn() -> bool:
    private_ops = ("_linear_pointwise", "_reorder_linear_weight", "_is_mkldnn_bf16_supported")
    return torch.backends.mkldnn.is_available() and all(hasattr(torch.ops.mkldnn, name) for name in private_ops)


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, without a gradient. What oneDNN does not suit goes to `F.linear` itself."""
    is_fp32_on_cpu = x.dtype == weight.dtype == torch.float32 and x.is_cpu
    if not is_fp32_on_cpu or min(*weight.shape, x.numel() // max(1, x.size(-1))) < SMALLEST_SIDE:
        return torch.nn.functional.linear(x, weight, bias)
    return torch.ops.mkldnn._linear_pointwise(_by_rows(x.detach()), weight.detach(), bias, "none", [], "")


def repeated_linear(weight: Tensor, bias: Tensor | None = None) -> Callable[[Tensor], Tensor]:
    """`onednn_linear` for many inputs, also in bf16. The weight is put into oneDNN's layout once."""
    mkldnn = torch.ops.mkldnn
    has_dtype = weight.dtype == torch.float32 or (weight.dtype == torch.bfloat16 and mkldnn._is_mkldnn_bf16_supported())
    if not has_dtype or min(weight.shape) < SMALLEST_SIDE:
        return lambda x: torch.nn.functional.linear(x, weight, bias)
    packed = mkldnn._reorder_linear_weight(weight.detach().contiguous(), 1024)  # a typical number of input rows
    return lambda x: mkldnn._linear_pointwise(x.detach(), packed, bias, "none", [], "")


def onednn_matmul(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` for matrices, or for batches of the same size."""
    if left.ndim == 2:
        return onednn_linear(left, right.T)
    return torch.stack([onednn_matmul(*pair) for pair in zip(left, right, strict=True)])


def _by_rows(x: Tensor) -> Tensor:
    """oneDNN copies a transposed input. A channel shuffle is the same copy, about four times as fast."""
    if x.ndim != 2 or x.is_contiguous() or not x.T.is_contiguous():
        return x
    channels_last = x.T.view(1, 1, 1, -1).permute(0, 3, 1, 2)
    return torch.channel_shuffle(channels_last, x.size(1)).view(x.shape)
