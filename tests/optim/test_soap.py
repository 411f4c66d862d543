"""osoap against its equations, written out in NumPy."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import optim
from optim.soap import blocks_of

LR, BETA1, BETA2 = 0.1, 0.8, 0.9


def gradients(shape, steps=26):
    rng = np.random.default_rng(0)
    mixing = [rng.normal(size=(side, side)) for side in shape]  # so that the eigenbasis is not the identity
    return [mixing[0] @ rng.normal(size=shape) @ mixing[1] for _ in range(steps)]


def newton_schulz(matrix):
    left, values, right = np.linalg.svd(matrix / np.linalg.norm(matrix), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return left * values @ right


def by_the_equations(grads, is_head):
    width = grads[0].shape[1]
    weights, momentum, variance, gram, basis = 0, 0, 0, 0, np.eye(width)
    for step, grad in enumerate(grads, start=1):
        gram = 0.9 * gram + 0.1 * grad.T @ grad
        if step <= 20 or step % 5 == 0:
            basis = np.linalg.qr((gram * width / gram.trace() + 0.3 * np.eye(width)) @ basis)[0]
        momentum = BETA1 * momentum + (1 - BETA1) * grad
        hinted = (BETA1 * momentum + (1 - BETA1) * grad) / (1 - BETA1**step)
        squares = (grad**2).mean(1, keepdims=True) if is_head else (grad @ basis) ** 2
        variance = BETA2 * variance + (1 - BETA2) * squares
        root = np.sqrt((variance + (1e-4 if is_head else 0.1) * variance.mean()) / (1 - BETA2**step))
        if is_head:
            columns = np.diag(basis.T @ gram @ basis)
            root = root * np.sqrt(columns / columns.mean() + 0.1)
        update = (hinted @ basis / root) @ basis.T
        weights = weights - LR * (update if is_head else 0.2 * np.sqrt(len(grad)) * newton_schulz(update))
    return weights


def trained(grads, group=None, **options):
    weight = nn.Parameter(torch.zeros(grads[0].shape, dtype=torch.float64))
    optimizer = optim.OSoap([{"params": [weight], **(group or {})}], LR, (BETA1, BETA2), eps=0, **options)
    for grad in grads:
        weight.grad = torch.tensor(grad)
        optimizer.step()
    return weight.detach().numpy()


HEAD = {"orthogonalize": False, "precondition": True}


def test_it_follows_its_equations():
    grads = gradients((9, 4))
    np.testing.assert_allclose(trained(grads), by_the_equations(grads, is_head=False), atol=1e-9)
    np.testing.assert_allclose(trained([grad.T for grad in grads]).T, by_the_equations(grads, False), atol=1e-9)
    np.testing.assert_allclose(trained(grads, HEAD), by_the_equations(grads, is_head=True), atol=1e-9)


def test_with_blocks_of_one_and_no_damping_it_is_omuon_without_a_hint(monkeypatch):
    monkeypatch.setattr(optim.soap, "DAMPING", 0)
    grads = gradients((9, 4))
    weight = nn.Parameter(torch.zeros(9, 4, dtype=torch.float64))
    omuon = optim.OMuon([weight], LR, (BETA1, BETA2), hint_method="none")
    for grad in grads:
        weight.grad = torch.tensor(grad)
        omuon.step()
    np.testing.assert_allclose(trained(grads, block_size=1, hint_method="none"), weight.detach(), atol=1e-6)
    assert np.abs(trained(grads, block_size=2, hint_method="none") - weight.detach().numpy()).max() > 0.05
    assert [blocks_of(side) for side in (768, 2048, 2560, 1031)] == [(1, 768), (2, 1024), (4, 640), (1031, 1)]


def test_rounding_errors_do_not_grow_in_a_direction_without_gradient():
    """As behind a LayerNorm, whose outputs sum to zero."""
    exact = [grad - grad.mean(1, keepdims=True) for grad in gradients((9, 4))]
    rounded = [grad.astype(np.float32).astype(np.float64) for grad in exact]
    for group in (None, HEAD):
        np.testing.assert_allclose(trained(rounded, group), trained(exact, group), rtol=0, atol=1e-5)
    assert not trained([np.zeros((9, 4))] * 3).any() and not trained([np.zeros((9, 4))] * 3, HEAD).any()


def test_a_lookahead_changes_no_state():
    weight = nn.Parameter(torch.ones(6, 3))
    optimizer = optim.OSoap([weight], hint_method="cheating")
    for grad in gradients((6, 3), steps=3):
        before, weight.grad = copy.deepcopy(optimizer.state_dict()["state"]), torch.tensor(grad).float()
        with optimizer.lookahead():
            weight.grad = torch.ones(6, 3)
        torch.testing.assert_close(optimizer.state_dict()["state"], before, rtol=0, atol=0)
        optimizer.step()


def test_bad_settings_are_refused():
    weight = nn.Parameter(torch.ones(2, 2))
    with pytest.raises(ValueError, match="another basis"):
        optim.OSoap([weight], hint_method=lambda grad, variance: grad / (1 + variance))
    with pytest.raises(ValueError, match="refresh_interval"):
        optim.OSoap([weight], refresh_interval=0)
    with pytest.raises(ValueError, match="ns_steps"):
        optim.OMuon([{"params": [weight], "ns_steps": 0}])
