"""The options kernel, bf16_activations and fp8, as far as a CPU can run them."""

import json
import os
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from conftest import assert_same_run, losses, weights
from helpers import LORA, ONE_STEP, assert_agree, head_loss, on_ranks

from optim import muon
from optim.muon import orthogonalize
from optim.products import has_onednn, onednn_matmul, repeated_linear
from optimist.model.adapters.quantization import make_linear
from optimist.utils import cpu

pytestmark = pytest.mark.skipif(not has_onednn(), reason="this torch has no oneDNN")

OPTIONAL = Path(sys.prefix, "optional")
WIDE = "--model_config.n_embd 64 --model_config.intermediate_size 96 --model_config.bias true --optim.name omuon"
ZEN_4 = {"cpu_name": "AMD EPYC", "avx512_f": True, "avx512_bf16": True}


@pytest.fixture(autouse=True)
def plain_cpu(monkeypatch):
    monkeypatch.setattr(cpu, "features", dict)


def kernel_of(folder):
    return json.loads(Path(folder, "final/checkpoint.json").read_text())["choices"].get("kernel", "torch")


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
def test_onednns_loss_is_torchs_cross_entropy(dtype, tolerance, monkeypatch):
    monkeypatch.setattr("optimist.kernels.tiled_loss.LOGITS_PER_TILE", 128 * 100)
    torch.manual_seed(0)
    head, hidden = torch.nn.Linear(64, 500), torch.randn(300, 64, requires_grad=True)
    targets = torch.randint(500, (300,)).masked_fill(torch.arange(300) % 7 == 0, -100)
    for scale in (1, 100):  # the second overflows the tiles
        inputs, expected = [hidden, *head.parameters()], F.cross_entropy(head(scale * hidden), targets, reduction="sum")
        with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            found = head_loss(scale * hidden, head, targets, kernel="onednn", chunk_rows=128)
        assert found.item() == pytest.approx(expected.item(), rel=tolerance)
        for ours, theirs in zip(torch.autograd.grad(found, inputs), torch.autograd.grad(expected, inputs), strict=True):
            assert (ours - theirs).norm() < 5 * tolerance * theirs.norm()


@pytest.mark.parametrize(("products", "tolerance"), [("onednn", 1e-5), ("bf16", 0.05)])
def test_orthogonalizing(products, tolerance):
    matrices = torch.randn(2, 96, 64, generator=torch.Generator().manual_seed(0))
    left, values, right = torch.linalg.svd(matrices.double(), full_matrices=False)
    values = values / values.norm(dim=-1, keepdim=True)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    found, expected = orthogonalize(matrices, cpu_products=products), (left * values[:, None]) @ right
    assert found.dtype == torch.float32 and (found - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize(("products", "tolerance"), [("onednn", 1e-4), ("bf16", 0.1)])
@pytest.mark.parametrize(("steps", "is_tall"), [(2, False), (5, False), (5, True)])
def test_pairs_of_newton_schulz_steps_map_each_singular_value(products, tolerance, steps, is_tall, monkeypatch):
    monkeypatch.setattr(muon, "PAIR_STEPS_FROM_ROWS", 64)
    torch.manual_seed(0)
    left, right = (torch.linalg.qr(torch.randn(rows, 64, dtype=torch.float64)).Q for rows in (64, 192))
    values = 1 / torch.arange(1, 65, dtype=torch.float64)
    mapped = values / values.norm()
    for _ in range(steps):
        mapped = 3.4445 * mapped - 4.7750 * mapped**3 + 2.0315 * mapped**5
    matrix, expected = ((right * s) @ left.T if is_tall else (left * s) @ right.T for s in (values, mapped))
    found = orthogonalize(matrix.float(), steps=steps, cpu_products=products)
    assert (found - expected).norm() < tolerance * expected.norm()
    monkeypatch.setattr(muon, "PAIR_STEPS_FROM_ROWS", 65)
    assert not torch.equal(found, orthogonalize(matrix.float(), steps=steps, cpu_products=products))


@pytest.mark.parametrize("transposed", [(False, False), (True, False), (False, True), (True, True)])
def test_products_of_any_layout(transposed):
    torch.manual_seed(0)
    shapes = zip([(70, 90), (90, 65)], transposed, strict=True)
    left, right = (torch.randn(shape[::-1]).T if flip else torch.randn(shape) for shape, flip in shapes)
    for found in (onednn_matmul(left, right), repeated_linear(right.T)(left)):
        torch.testing.assert_close(found, (left.double() @ right.double()).float(), rtol=0, atol=1e-4)


@pytest.mark.parametrize(("features", "dtype"), [(ZEN_4, "float"), ({"amx_bf16": True}, "c10::BFloat16")])
def test_short_attention_is_in_fp32_unless_the_cpu_has_amx(run, monkeypatch, features, dtype):
    monkeypatch.setattr(cpu, "features", lambda: features)
    with torch.profiler.profile(record_shapes=True) as profile:
        run("bf16", f"{WIDE} --precision bf16-mixed --eval.max_new_tokens 0")
    attentions = [event for event in profile.events() if event.name.endswith("flash_attention_for_cpu_backward")]
    assert {event.input_dtypes[1] for event in attentions} == {dtype}


def test_onednn_trains_the_same_run(run, tune):
    run("torch", WIDE)
    with torch.profiler.profile() as profile:
        run("onednn", f"{WIDE} --kernel onednn")
    assert any("_linear_pointwise" in event.key for event in profile.key_averages())
    assert_agree("onednn", "torch")
    for kernel in ("torch", "onednn"):
        tune(f"lora-{kernel}", f"{LORA} --checkpoint_dir torch --kernel {kernel} --data.prompt_style plain")
    assert_agree("lora-onednn", "lora-torch")


def test_auto_goes_by_the_features_and_a_resumed_run_keeps_its_kernel(run, monkeypatch):
    run("old", f"{WIDE} {ONE_STEP}", status=75)
    monkeypatch.setattr(cpu, "features", lambda: ZEN_4)
    run("old", f"{WIDE} --resume true")
    run("new", f"{WIDE} {ONE_STEP}", status=75)
    assert "far slower" not in run("bf16", f"{WIDE} --precision bf16-mixed")
    monkeypatch.setattr(cpu, "features", lambda: ZEN_4 | {"cpu_name": "Intel Xeon"})
    run("new", f"{WIDE} --resume true")
    run("intel", WIDE)
    run("stated", f"{WIDE} --kernel onednn")
    assert [*map(kernel_of, ("old", "new", "bf16", "intel"))] == ["torch", "onednn", "onednn", "torch"]
    assert_same_run("old", "intel")
    assert_same_run("new", "stated")
    assert losses("bf16") == pytest.approx(losses("old"), abs=0.02)
    assert "needs a CUDA GPU" in run("triton", "--kernel triton", status=2)


def test_a_long_run_says_what_bf16_would_gain(run, monkeypatch):
    monkeypatch.setattr(cpu, "features", lambda: ZEN_4)
    monkeypatch.setattr(cpu, "product_flops", {torch.float32: 1e11, torch.bfloat16: 2.5e11}.get)
    assert "as fast in bf16" not in run("short")
    assert "2.5 times as fast in bf16" in run("long", f"--train.max_steps 1e7 --compile false {ONE_STEP}", status=75)


def assert_rounds_more_and_resumes_exactly():
    assert_same_run("whole", "parts")
    assert losses("whole") != losses("plain") and losses("whole") == pytest.approx(losses("plain"), abs=0.05)
    assert weights("whole").keys() == weights("plain").keys()


def test_bf16_activations(run):
    run("plain", "--precision bf16-mixed")
    run("whole", "--precision bf16-mixed --bf16_activations --eval.max_new_tokens 2")
    run("parts", f"--precision bf16-mixed --bf16_activations {ONE_STEP}", status=75)
    run("parts", "--resume true")
    assert_rounds_more_and_resumes_exactly()
    assert "needs precision bf16-mixed" in run("fp32", "--bf16_activations", status=2)


@pytest.mark.slow
@pytest.mark.skipif(not (OPTIONAL / "torchao").is_dir(), reason="`make test` installs torchao there")
def test_fp8(run, tiny, monkeypatch):
    run("plain")
    monkeypatch.setenv("PYTHONPATH", str(OPTIONAL), prepend=os.pathsep)
    runs = [("whole", "--fp8 --eval.max_new_tokens 2"), ("parts", f"--fp8 {ONE_STEP}"), ("parts", "--resume true")]
    on_ranks(1, tiny, runs)
    assert_rounds_more_and_resumes_exactly()


def test_a_4_bit_layer_keeps_autocasts_16_bits_after_a_norm():
    layer = make_linear(torch.randn(64, 64), None, "bnb.nf4", torch.bfloat16, None)
    with torch.autocast("cpu", torch.bfloat16):
        assert layer(torch.randn(2, 64)).dtype == torch.bfloat16
