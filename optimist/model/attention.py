"""Causal attention over rows or packed samples, for both backends. It takes lengths and a window, and pads nothing.

On a GPU in 16 bits, that is one call of flash attention. Elsewhere each sample or short row has a call.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from optimist.errors import one_line
from optimist.model.cached_attention import Kernel
from optimist.model.packing import Packing
from optimist.utils import console

QUERIES_IN_A_BAND = 512  # or the window's length, if that is more
TOLERANCE = 0.03  # of flash attention's results and gradients, relative to their norm

_flash_kernels: dict[tuple[torch.device, torch.dtype], Callable[..., Tensor] | None] = {}


def select_kernel(device: torch.device, weights_dtype: torch.dtype) -> None:
    """Call it before the blocks run: its one trial must not be compiled or checkpointed with them."""
    dtype = _compute_dtype(device, weights_dtype)
    if device.type != "cuda" or dtype.itemsize != 2 or (device, dtype) in _flash_kernels:
        return
    _flash_kernels[device, dtype] = None
    if torch.cuda.get_device_capability(device) < (8, 0):  # flash attention needs an Ampere
        return
    try:
        _flash_kernels[device, dtype] = _checked(_flash_kernel(), device, dtype)
    except Exception as error:  # a missing or faulty kernel may raise any
        console.warn(f"flash attention does not work on this GPU, so a slower kernel is used: {one_line(error)}.")


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    packing: Packing | None,
    window: int | None,
    scale: float | None,
    kernel: Kernel | None = None,
) -> Tensor:
    """From (rows, heads, length, size) to (rows, length, heads, size). Keys and values may have fewer heads.

    A `kernel` is for what flash attention cannot do here, such as dropout or a soft cap.
    """
    dtype, size = _compute_dtype(q.device, q.dtype), q.size(-1)
    suits_flash = size == v.size(-1) and size % 8 == 0 and (size <= 192 or size == 256)
    flash = _flash_kernels.get((q.device, dtype)) if suits_flash and kernel is None else None
    window = None if window is None or window >= (packing.longest if packing else q.size(2)) else window
    if flash and (packing or window):  # on whole rows, torch chooses among more kernels
        return _with_lengths(flash, q.to(dtype), k.to(dtype), v.to(dtype), packing, window, scale)
    if packing and q.is_cpu and not (kernel or window) and packing.short_rows:  # there a call costs more than a mask
        rows, mask = packing.short_rows
        q, k, v = (packing.by_slot(heads).unflatten(0, (rows, -1)).transpose(1, 2) for heads in (q, k, v))
        return packing.pack(plain_attention(q, k, v, None if mask is None else mask.to(q.dtype), scale).flatten(0, 1))
    kernel = kernel or functools.partial(plain_attention, scale=scale)
    if packing is None:
        return _in_bands(kernel, q, k, v, window)
    samples = zip(*map(packing.unpack, (q, k, v)), strict=True)
    return packing.pack(torch.cat([_in_bands(kernel, q, k, v, window)[0] for q, k, v in samples]))


def plain_attention(
    q: Tensor, k: Tensor, v: Tensor, allowed: Tensor | None, scale: float | None, dropout: float = 0.0
) -> Tensor:
    """The usual `Kernel`."""
    has_flash = allowed is None and _flash_kernels.get((q.device, _compute_dtype(q.device, q.dtype)))
    if q.is_cuda and not has_flash:  # or torch would store all the scores
        k, v = repeat_heads(k, q.size(1)), repeat_heads(v, q.size(1))
    options: dict[str, Any] = dict(is_causal=allowed is None, scale=scale, enable_gqa=k.size(1) != q.size(1))
    return F.scaled_dot_product_attention(q, k, v, allowed, dropout, **options).transpose(1, 2)


def repeat_heads(x: Tensor, heads: int) -> Tensor:
    """Grouped keys or values, with that many heads."""
    return x if x.size(1) == heads else x.repeat_interleave(heads // x.size(1), dim=1)


def _in_bands(kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
    """Each band of queries sees only the keys near it, so no mask grows with the square of the length."""
    length = q.size(2)
    if window is None or length <= window:
        return kernel(q, k, v, None)
    positions, band = torch.arange(length, device=q.device), max(window, QUERIES_IN_A_BAND)
    outputs = []
    for start in range(0, length, band):
        queries, keys = slice(start, start + band), slice(max(0, start - window + 1), start + band)
        allowed = (positions[keys] <= positions[queries, None]) & (positions[keys] > positions[queries, None] - window)
        outputs.append(kernel(q[:, :, queries], k[:, :, keys], v[:, :, keys], allowed[None, None]))
    return torch.cat(outputs, dim=1)


def _with_lengths(
    flash: Callable[..., Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    packing: Packing | None,
    window: int | None,
    scale: float | None,
) -> Tensor:
    rows, _, length, _ = q.shape
    if packing:
        tokens, bounds, longest = map(packing.by_slot, (q, k, v)), packing.bounds, packing.longest
    else:
        tokens, longest = map(lambda heads: heads.transpose(1, 2).flatten(0, 1), (q, k, v)), length
        bounds = length * torch.arange(rows + 1, dtype=torch.int32, device=q.device)
    reach = (-1 if window is None else window - 1, 0)
    attended = flash(
        *(each.contiguous() for each in tokens), bounds, bounds, longest, longest, scale=scale, window_size=reach
    )
    return packing.pack(attended) if packing else attended.unflatten(0, (rows, length))


def _flash_kernel() -> Callable[..., Tensor]:
    from torch.nn.attention.varlen import varlen_attn  # it is slow to import

    has_option = "enable_gqa" in inspect.signature(varlen_attn).parameters
    return functools.partial(varlen_attn, enable_gqa=True) if has_option else varlen_attn  # type: ignore[return-value]


def _checked(flash: Callable[..., Tensor], device: torch.device, dtype: torch.dtype) -> Callable[..., Tensor]:
    """Against the CPU in fp32, with grouped heads, on samples that are shorter and longer than a window."""
    generator, sequences = torch.Generator().manual_seed(0), np.split(np.arange(200), [3, 150])
    cpu = torch.device("cpu")
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
        inputs = [torch.randn(1, heads, 200, 64, generator=generator, requires_grad=True) for heads in (4, 2, 2)]
        for window in (None, 4):
            q, k, v = inputs
            expected = attend(q, k, v, Packing.from_sequences(sequences, cpu), window, 0.2)
            q, k, v = (each.to(device, dtype) for each in inputs)
            found = _with_lengths(flash, q, k, v, Packing.from_sequences(sequences, device), window, 0.2).float().cpu()
            results = ((each, *torch.autograd.grad(each.square().sum(), inputs)) for each in (found, expected))
            if not all((ours - plain).norm() <= TOLERANCE * plain.norm() for ours, plain in zip(*results, strict=True)):
                raise ValueError("its results differ from those of plain attention")
    return flash


def _compute_dtype(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    is_mixed = device.type == "cuda" and torch.is_autocast_enabled("cuda")
    return torch.get_autocast_dtype("cuda") if is_mixed else dtype
