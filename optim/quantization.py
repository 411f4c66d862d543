"""Optimizer state in 8 bits, through bitsandbytes' blockwise quantization."""

import functools

import torch
from torch import Tensor

BLOCK_SIZE = 256


def pack(value: Tensor, squared: bool) -> tuple[Tensor, Tensor]:
    """Returns one byte per element and one scale per block. Squares are stored as roots, to halve the dynamic range."""
    from bitsandbytes.functional import quantize_blockwise

    value = value.float().sqrt() if squared else value.float()
    codes, state = quantize_blockwise(value.flatten(), code=_code(squared, value.device), blocksize=BLOCK_SIZE)
    if squared:
        codes.clamp_(min=1)  # a denominator must not round to zero
    return codes.view(value.shape), state.absmax


def unpack(codes: Tensor, scales: Tensor, squared: bool) -> Tensor:
    from bitsandbytes.functional import dequantize_blockwise

    code = _code(squared, codes.device)
    value = dequantize_blockwise(codes.flatten(), absmax=scales, code=code, blocksize=BLOCK_SIZE).view(codes.shape)
    return value.square() if squared else value


@functools.cache
def _code(squared: bool, device: torch.device) -> Tensor:
    from bitsandbytes.functional import create_dynamic_map

    return create_dynamic_map(signed=not squared).to(device)
