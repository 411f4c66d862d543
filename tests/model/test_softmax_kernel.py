"""The Triton kernel, wherever Triton is installed. Without a GPU, its interpreter runs it."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from conftest import ROOT

# In its own process, because Triton reads TRITON_INTERPRET when it is imported.
BESIDE_TORCH = """
import torch
import torch.nn.functional as F
from optimist.kernels.softmax_kernel import COLUMNS_AT_ONCE, softmax_loss

torch.manual_seed(0)
torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
for width in (5, 1000, 2 * COLUMNS_AT_ONCE + 3):
    logits = (30 * torch.randn(4, width)).requires_grad_()
    targets = torch.tensor([0, width - 1, -100, 3])
    expected = F.cross_entropy(logits, targets, reduction="none")
    normalizers = logits.logsumexp(1) * (targets >= 0)
    (expected_gradient,) = torch.autograd.grad(0.25 * (expected + 0.001 * normalizers**2).sum(), logits)
    expected = expected, normalizers

    copy = logits.detach().clone()
    losses, gradient = softmax_loss(copy, targets, None, None, 0.0)
    assert gradient is None and torch.equal(copy, logits)
    torch.testing.assert_close(losses, expected)
    losses, gradient = softmax_loss(copy, targets, None, torch.tensor(0.25), 0.001)
    torch.testing.assert_close(losses, expected)
    torch.testing.assert_close(gradient, expected_gradient)
"""


COMPILING = """
import triton
from triton.backends.compiler import GPUTarget

from optimist.kernels.softmax_kernel import COLUMNS_AT_ONCE, WARPS, _one_row

for capability in (75, 80, 90):
    constants = dict(WIDTH=50304, COLUMNS=COLUMNS_AT_ONCE)
    types = dict(logits="*fp16" if capability < 80 else "*bf16", targets="*i64", losses="*fp32")
    types |= dict(normalizers="*fp32", scale="*fp32", z_loss="fp32")
    source = triton.compiler.ASTSource(_one_row, types | dict.fromkeys(constants, "constexpr"), constants)
    compiled = triton.compile(source, GPUTarget("cuda", capability, 32), {"num_warps": WARPS})
    assert f".target sm_{capability}" in compiled.asm["ptx"] and compiled.asm["cubin"]
"""
APART = Path(sys.prefix, "triton")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not (APART.exists() or importlib.util.find_spec("triton")), reason="`make test` installs it"),
]


def run_with_triton(code, **variables):
    path = os.pathsep.join([str(ROOT), str(APART)])
    environment = os.environ | variables | {"PYTHONPATH": path, "TRITON_CACHE_DIR": str(Path.cwd())}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)


def test_losses_and_gradients_are_torchs():
    run_with_triton(BESIDE_TORCH, TRITON_INTERPRET="0" if torch.cuda.is_available() else "1")


def test_it_compiles_for_a_t4_an_a100_and_an_h100():
    run_with_triton(COMPILING)
