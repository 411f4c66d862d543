"""The fused head and loss against torch's own linear layer and cross-entropy."""

import pytest
import torch
import torch.nn.functional as F
from helpers import head_loss
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from optimist.interfaces import Head
from optimist.kernels import avx2_loss, tiled_loss
from optimist.kernels import loss as fused
from optimist.utils import cpu


def make_case(dtype, bias, spread=1.0, rows=(3, 11), vocabulary=301):
    torch.manual_seed(0)
    head = torch.nn.Linear(16, vocabulary, bias=bias, dtype=dtype)
    hidden = (torch.randn(*rows, 16, dtype=dtype) * spread).requires_grad_()
    targets = torch.randint(vocabulary, rows)
    targets[0, :4] = -100
    return head, hidden, targets


def plain_loss(hidden, head, targets, softcap=None):
    logits = head(hidden).to(torch.promote_types(hidden.dtype, torch.float32))
    logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")


def with_gradients(loss, hidden, head, factor=0.37):
    return loss, torch.autograd.grad(loss * factor, [hidden, *(p for p in head.parameters() if p.requires_grad)])


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-11), (torch.float32, 2e-5)])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("softcap", [None, 2.0])
@pytest.mark.parametrize("spread", [1.0, 20.0, 300.0], ids=["mild", "confident", "underflowing"])
def test_value_and_gradients_equal_the_plain_ones(monkeypatch, dtype, tolerance, bias, softcap, spread):
    monkeypatch.setattr(tiled_loss, "LOGITS_PER_TILE", 500)
    head, hidden, targets = make_case(dtype, bias, spread)
    ours = with_gradients(head_loss(hidden, head, targets, softcap=softcap, chunk_rows=8), hidden, head)
    plain = with_gradients(plain_loss(hidden, head, targets, softcap), hidden, head)
    torch.testing.assert_close(ours, plain, rtol=tolerance, atol=tolerance * spread)


@pytest.mark.skipif(not cpu.has_avx2(), reason="it needs AVX2")
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("vocabulary", [1, 97, 301])
@pytest.mark.parametrize("spread", [1.0, 20.0, 300.0], ids=["mild", "confident", "overflowing"])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_the_avx2_kernel_is_as_exact_as_torch(monkeypatch, threads, vocabulary, spread, is_frozen):
    assert avx2_loss.library()
    monkeypatch.setattr(avx2_loss, "tiled_chunk", None)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    head, hidden, targets = make_case(torch.float32, False, spread, rows=(3, 15), vocabulary=vocabulary)
    head.requires_grad_(not is_frozen)
    ours = with_gradients(head_loss(hidden, head, targets, kernel="avx2", chunk_rows=20, z_loss=0.01), hidden, head)
    exact = plain_loss(hidden.double(), head.double(), targets)
    exact = exact + 0.01 * head(hidden.double()).logsumexp(-1)[targets >= 0].square().sum()
    for found, expected in zip(*map(tree_leaves, (ours, with_gradients(exact, hidden, head))), strict=True):
        assert (found - expected).norm() <= 2e-6 * spread * (expected.norm() + 1)


@pytest.mark.parametrize("form", ["torch", "onednn", "soft cap", "not linear", "overflowing"])
def test_the_z_loss_is_palms_and_is_reported_apart(form):
    linear, hidden, targets = make_case(torch.float32, bias=True, spread=300.0 if form == "overflowing" else 2.0)
    layer = torch.nn.Sequential(linear) if form == "not linear" else linear
    head = Head(
        layer, 5.0 if form == "soft cap" else None, kernel="onednn" if form == "onednn" else "torch", z_loss=0.01
    )
    loss, z_loss = fused.with_z_loss(hidden, head, targets, 1.0)
    plain = plain_loss(hidden, linear, targets, head.softcap)
    plain_z = 0.01 * head(hidden).logsumexp(-1)[targets >= 0].square().sum()
    found = loss, z_loss, with_gradients(loss, hidden, linear)[1]
    expected = plain, plain_z, with_gradients(plain + plain_z, hidden, linear)[1]
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-2 if form == "overflowing" else 1e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_under_autocast_the_loss_and_its_gradients_follow_fp32(dtype):
    head, hidden, targets = make_case(torch.float32, bias=True, vocabulary=4000)
    with torch.autocast("cpu", dtype):
        loss = head_loss(hidden, head, targets, gradient_scale=1024.0, chunk_rows=8)
    ours, plain = (with_gradients(each, hidden, head, 1024.0) for each in (loss, plain_loss(hidden, head, targets)))
    assert ours[0].dtype == torch.float32
    torch.testing.assert_close(ours[0], plain[0], rtol=2e-3, atol=0)
    for found, expected in zip(ours[1], plain[1], strict=True):
        assert (found - expected).norm() < 0.02 * expected.norm()


def test_the_gradient_scale_saves_fp16_gradients_that_would_underflow():
    """Every target is token 0, whose bias leaves each other token a probability near 1e-8. fp16 ends at 6e-8."""
    head, hidden, targets = make_case(torch.float32, bias=True, spread=0.3)
    head.bias.data[0], targets = 18.5, targets.clamp(max=0)
    expected = torch.autograd.grad(plain_loss(hidden, head, targets) * 32768, head.weight)[0][1:]

    def error(gradient_scale):
        with torch.autocast("cpu", torch.float16):
            loss = head_loss(hidden, head, targets, gradient_scale=gradient_scale)
        return (torch.autograd.grad(loss * 32768, head.weight)[0][1:] - expected).norm() / expected.norm()

    assert error(32768.0) < 0.02 and error(1.0) > 0.9


def test_the_gpus_form_masks_rows_in_place():
    logits, targets = torch.randn(4, 9, requires_grad=True), torch.tensor([3, -100, 0, 8])
    (losses, _), gradient = fused._softmax_loss(logits.detach(), targets, None, torch.tensor(2.0), 0.0)
    expected = F.cross_entropy(logits, targets, reduction="none")
    torch.testing.assert_close((losses, gradient), (expected, *torch.autograd.grad(2 * expected.sum(), logits)))


def test_no_targets_give_zero_and_a_frozen_head_gets_nothing():
    head, hidden, targets = make_case(torch.float32, bias=True)
    loss, gradients = with_gradients(head_loss(hidden, head, torch.full_like(targets, -100)), hidden, head)
    assert loss == 0 and not any(gradient.any() for gradient in gradients)
    head.requires_grad_(False)
    ours, plain = (with_gradients(form(hidden, head, targets), hidden, head) for form in (head_loss, plain_loss))
    torch.testing.assert_close(ours, plain)


class Watcher(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if torch.is_tensor(result) and not function.is_view:
            self.shapes.append(result.shape)
        return result


@pytest.mark.parametrize("softcap", [None, 2.0])
def test_the_full_logits_never_exist_and_validation_forms_no_gradient(softcap):
    head, hidden, targets = make_case(torch.float32, bias=False, rows=(8, 512), vocabulary=2000)
    with Watcher() as training:
        head_loss(hidden, head, targets, softcap=softcap).backward()
    assert max(shape.numel() for shape in training.shapes) <= 8 * 512 * 2000 / 4
    with torch.no_grad(), Watcher() as validation:
        head_loss(hidden, head, targets, softcap=softcap)
    assert head.weight.shape in training.shapes and head.weight.shape not in validation.shapes
