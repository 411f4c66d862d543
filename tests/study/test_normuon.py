"""The studies' NorMuon baseline, against its equations."""

import torch
from conftest import ROOT

from optim import plugins
from optim.muon import orthogonalize


def test_rows_are_divided_by_their_running_root_mean_square():
    torch.manual_seed(0)
    weight = torch.nn.Parameter(torch.zeros(12, 4, dtype=torch.float64))
    optimizer = plugins.load(f"{ROOT}/studies/normuon.py:NorMuon")([weight], betas=(0.8, 0.9), eps=1e-12)
    expected, momentum, variance = torch.zeros_like(weight), 0, 0
    for rate in (0.1, 0.3, 0.02):
        grad = weight.grad = torch.randn_like(weight) * torch.arange(1, 13)[:, None]
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()

        momentum = 0.8 * momentum + 0.2 * grad
        orthogonal = orthogonalize(0.8 * momentum + 0.2 * grad)
        variance = 0.9 * variance + 0.1 * orthogonal.square().mean(1, keepdim=True)
        update = orthogonal / variance.sqrt()
        expected -= rate * 0.2 * 12**0.5 * update * orthogonal.norm() / update.norm()
        torch.testing.assert_close(weight.detach(), expected)
