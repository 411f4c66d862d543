"""The Triton kernel, wherever Triton is installed. Without a GPU, its interpreter runs it."""

import importlib.util
import os
import subprocess
import sys

import pytest
import torch

# In its own process, because Triton reads TRITON_INTERPRET when it is imported.
BESIDE_TORCH = """
import torch
import torch.nn.functional as F
from optimist.model.softmax_kernel import COLUMNS_AT_ONCE, softmax_loss

torch.manual_seed(0)
torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
for width in (5, 1000, 2 * COLUMNS_AT_ONCE + 3):
    logits = (30 * torch.randn(4, width)).requires_grad_()
    targets = torch.tensor([0, width - 1, -100, 3])
    expected = F.cross_entropy(logits, targets, reduction="none")
    (expected_gradient,) = torch.autograd.grad(0.25 * expected.sum(), logits)

    copy = logits.detach().clone()
    losses, gradient = softmax_loss(copy, targets, None, None)
    assert gradient is None and torch.equal(copy, logits)
    torch.testing.assert_close(losses, expected)
    losses, gradient = softmax_loss(copy, targets, None, torch.tensor(0.25))
    torch.testing.assert_close(losses, expected)
    torch.testing.assert_close(gradient, expected_gradient)
"""


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="only torch's GPU builds come with Triton")
def test_losses_and_gradients_are_torchs():
    interpret = {} if torch.cuda.is_available() else {"TRITON_INTERPRET": "1"}
    subprocess.run([sys.executable, "-c", BESIDE_TORCH], env=os.environ | interpret, check=True)
