"""A chunk of the fused loss in C++, for narrow heads on CPUs with AVX2. There a BLAS is slowed by packing."""

import ctypes
import functools
import math
import os
import subprocess
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from args import ceil_div
from optimist.kernels.tiled_loss import LARGEST_NORMALIZER, HeadState, Losses, gradient_normalizer, tiled_chunk
from optimist.utils import cpu

PANEL, STRIP = 16, 6  # as in avx2_loss.cpp
WIDEST = 256  # beyond it the inputs leave the cache, and a BLAS is as fast


@functools.cache
def library() -> ctypes.CDLL | None:
    """None where it cannot be built or run. Building takes about a second."""
    if not cpu.has_avx2():
        return None
    flags = ["-std=c++17", "-O3", "-mavx2", "-mfma", "-fopenmp", "-shared", "-fPIC"]
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "avx2_loss.so")
        try:
            command = [os.environ.get("CXX") or "g++", *flags, str(Path(__file__).with_suffix(".cpp")), "-o", path]
            subprocess.run(command, check=True, capture_output=True)
            return ctypes.CDLL(path)
        except (OSError, subprocess.CalledProcessError):
            return None


def avx2_chunk(
    inputs: Tensor, targets: Tensor, head: HeadState, inputs_grad: Tensor | None, factors: Tensor | None, z_loss: float
) -> Losses | None:
    """`tiled_chunk`, which also takes what this kernel does not suit."""
    weight = head.weight
    words, width = weight.shape
    is_plain = type(inputs) is Tensor and weight.dtype == torch.float32 and weight.is_contiguous() and head.bias is None
    is_training = inputs_grad is not None  # the kernel always takes the product for that gradient
    if not (is_plain and is_training and width % PANEL == 0 and width <= WIDEST and library()):
        return tiled_chunk(inputs, targets, head, inputs_grad, factors, z_loss)
    assert inputs_grad is not None

    rows, threads = PANEL * ceil_div(len(inputs), PANEL), torch.get_num_threads()
    sizes, padding = (threads, words, width, rows), (0, 0, 0, rows - len(inputs))
    target_weights = weight[targets]
    target_logits = (inputs * target_weights).sum(1)
    to_bits = math.log2(math.e)
    by_panel_of_rows = F.pad(to_bits * inputs, padding).view(-1, PANEL, width).mT
    odds = None if head.weight_grad is None else inputs.new_empty(ceil_div(words, STRIP), rows // PANEL, STRIP, PANEL)
    sums = inputs.new_zeros(threads, rows // PANEL, width + 1, PANEL)  # of the odds times the weights, and of the odds
    _call("take_odds", sizes, weight, by_panel_of_rows, F.pad(-to_bits * target_logits, padding[2:]), odds, sums)
    expected_weights, normalizer = sums.sum(0).mT.flatten(0, 1)[: len(inputs)].split(width, dim=1)
    if not (normalizer < LARGEST_NORMALIZER).all():
        return None
    losses = Losses(normalizer[:, 0].log(), normalizer[:, 0].log() + target_logits)
    normalizer = gradient_normalizer(normalizer[:, 0], losses, z_loss)[:, None]

    factors = torch.ones_like(normalizer) if factors is None else factors.to(normalizer.dtype)[:, None]
    inputs_grad.copy_((expected_weights / normalizer - target_weights) * factors)
    if head.weight_grad is not None:
        inputs = inputs * factors
        by_panel_of_features = F.pad(inputs / normalizer, padding).view(rows, -1, PANEL).transpose(0, 1)
        _call("add_weight_grad", sizes, odds, by_panel_of_features, head.weight_grad)
        head.weight_grad.index_add_(0, targets, inputs, alpha=-1)
    return losses


def _call(name: str, sizes: tuple[int, ...], *arrays: Tensor | None) -> None:
    """The arrays that it writes must be contiguous already."""
    kept = [None if array is None else array.contiguous() for array in arrays]
    addresses = [ctypes.c_void_p(None if array is None else array.data_ptr()) for array in kept]
    getattr(library(), name)(*map(ctypes.c_int64, sizes), *addresses)
