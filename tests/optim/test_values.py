"""Each optimizer and hint against independently computed values."""

import math

import pytest
import torch

import optim
from optim.hints import HINTS, find_hint
from optim.muon import orthogonalize

GRADIENTS = (0.5, -0.2, 0.3)
ROOT = dict(eps=0.0, eps_root=1e-8)
HINTED = dict(beta3=0.5, **ROOT)


def updates(optimizer_class, gradients=GRADIENTS, **options):
    weight = torch.nn.Parameter(torch.zeros(1, dtype=torch.float64))
    optimizer = optimizer_class([weight], lr=0.1, **options)
    moves = []
    for gradient in gradients:
        before = weight.item()
        weight.grad = torch.full_like(weight, gradient)
        optimizer.step()
        moves.append(weight.item() - before)
    return moves


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("FTRL", ROOT, (-0.100000, -0.055256, -0.097418)),
        ("OFTRL", dict(HINTED, hint_method=0), (-0.134384, -0.003241, -0.072052)),
        ("OFTRL", dict(HINTED, hint_method=1), (-0.125270, -0.034541, -0.063703)),
        ("OFTRL", dict(HINTED, hint_method=5), (-0.125270, -0.044194, -0.062752)),
        ("OFTRL", dict(HINTED, hint_method=8), (-0.131263, -0.062498, -0.071751)),
        ("OFTRL", dict(HINTED, hint_method=16), (-0.125270, -0.008257, -0.062431)),
        ("OFTRL", dict(HINTED, hint_method=18), (-0.100000, -0.034561, -0.054444)),
        ("OFTRL", dict(HINTED, hint_method=20), (-0.100000, -0.016998, -0.047243)),
        ("OOMD", dict(hint_method=lambda grad, last_grad: 2 * grad - last_grad), (-0.135, 0.0675, -0.11925)),
        ("AOFTRL", HINTED, (-0.140000, -0.027663, -0.055856)),
        ("OMD", {}, (-0.045000, -0.022500, -0.047250)),
        ("OOMD", dict(beta3=0.5), (-0.067500, -0.022500, -0.059625)),
        ("AOOMD", HINTED, (-0.067500, -0.010516, -0.064793)),
        ("OGD", ROOT, (-0.090000, -0.047575, -0.086617)),
        ("EG", ROOT, (-0.076159, -0.050244, -0.075053)),
    ],
)
def test_updates_match_reference_values(name, options, expected):
    assert updates(getattr(optim, name), **options) == pytest.approx(expected, abs=6e-7)


def scalar_hint(number, g, h, delta, m, t, b):
    """The table of docs/optimizers.md, in plain floats."""
    if number == 18 or (number in (19, 20) and t == 1):
        return None
    if number in (6, 7) and h == 0:
        return g
    return {
        0: lambda: g,
        **dict.fromkeys((1, 2, 3), lambda: b * h + (1 - b) * g),
        4: lambda: (h + g) / 2,
        5: lambda: (t * h + g) / (t + 1),
        6: lambda: math.copysign(math.sqrt(abs(h * g)), g),
        7: lambda: 2 * h * g / (h + g) if h * g > 0 else 0.0,
        8: lambda: math.sqrt((h * h + g * g) / 2),
        9: lambda: (math.log(1 + h) + math.log(1 + g)) / 2,
        10: lambda: math.tanh(h) + 0.1 * math.log(1 + g),
        11: lambda: (1 + b) * h + (1 - b) * g,
        12: lambda: (1 + b) * h + b * (1 - b) * g,
        13: lambda: 2 * b * h + (1 - b) * g,
        14: lambda: h + g,
        15: lambda: h + (1 - b) * g / (math.sqrt(abs(h)) + 1e-8),
        **dict.fromkeys((16, 17), lambda: b * delta + (1 - b) * g),
        19: lambda: delta * abs(m) / abs(delta),
        20: lambda: delta,
    }[number]()


@pytest.mark.parametrize("number", range(21))
def test_every_hint_follows_its_formula(number):
    gradients, expected = (0.5, 0.1, -0.2, 0.3, 0.4), []
    m = v = h = delta = 0.0
    for t, g in enumerate(gradients, start=1):
        hint = scalar_hint(number, g, h, delta, m, t, b=0.7)
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
        played_m, played_v = (m, v) if hint is None else (0.9 * m + 0.1 * hint, 0.999 * v + 0.001 * hint**2)
        delta, h = -0.1 * played_m / (1 - 0.9**t) / (math.sqrt(played_v / (1 - 0.999**t)) + 1e-8), hint or 0.0
        expected.append(delta)
    for method in (number, find_hint(number).name):
        assert updates(optim.OFTRL, gradients, hint_method=method, beta3=0.7) == pytest.approx(expected, rel=1e-9)


def test_hint_19_takes_its_norms_over_the_whole_model():
    def final_weights(shapes):
        params = [torch.nn.Parameter(torch.zeros(shape, dtype=torch.float64)) for shape in shapes]
        optimizer, generator = optim.OFTRL(params, hint_method=19), torch.Generator().manual_seed(0)
        for _ in range(4):
            gradient = torch.randn(6, generator=generator, dtype=torch.float64) * torch.logspace(-2, 2, 6)
            for param, part in zip(params, gradient.split(shapes), strict=True):
                param.grad = part
            optimizer.step()
        return torch.cat(params)

    torch.testing.assert_close(final_weights([2, 4]), final_weights([6]), rtol=1e-12, atol=0)


def test_aoftrl_correlation_and_omd_mu_by_hand():
    # v = max(0.25 - 0, 1) = 1 after debiasing, and the optimistic mean is 0.7.
    assert updates(optim.AOFTRL, [0.5], correlation=True, c=1.0, **HINTED) == pytest.approx([-0.07])
    assert updates(optim.OMD, [0.5], mu=10.0) == pytest.approx([0.9 * -0.05 / 2])


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float32, 2e-6)])
def test_hint_18_is_torchs_adamw(dtype, tolerance):
    torch.manual_seed(0)
    ours = torch.nn.Parameter(torch.randn(7, 5, dtype=dtype))
    theirs = torch.nn.Parameter(ours.detach().clone())
    options = dict(lr=0.01, betas=(0.8, 0.99), eps=1e-6, weight_decay=0.1)
    optimizers = [optim.OFTRL([ours], hint_method=18, **options), torch.optim.AdamW([theirs], **options)]
    for _ in range(30):
        ours.grad = theirs.grad = torch.randn_like(ours)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)


def quintic_by_svd(matrix):
    left, values, right = torch.linalg.svd(matrix, full_matrices=False)
    values = values / values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return left * values @ right


@pytest.mark.parametrize("shape", [(6, 10), (10, 6)])
@pytest.mark.parametrize("size", [1.0, 1e-30])
def test_newton_schulz_acts_on_the_singular_values(shape, size):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(orthogonalize(matrix * size), quintic_by_svd(matrix), atol=1e-4, rtol=0)
    assert not orthogonalize(matrix * 0).any()


def test_batched_orthogonalization_equals_per_matrix():
    generator = torch.Generator().manual_seed(0)
    gradients = [size * torch.randn(9, 4, generator=generator) for size in (1, 1e-12, 0, 1e6)]
    together, alone = ([torch.nn.Parameter(torch.zeros(9, 4)) for _ in gradients] for _ in range(2))
    for param, gradient in zip(together + alone, gradients * 2, strict=True):
        param.grad = gradient
    for params in (together, *([param] for param in alone)):
        optim.Muon(params, lr=1).step()
    torch.testing.assert_close(together, alone)


def test_omuon_orthogonalizes_oftrls_update_and_muon_nesterov_momentum():
    torch.manual_seed(0)

    def zeros():
        return [torch.nn.Parameter(torch.zeros(4, 9, dtype=torch.float64)) for _ in range(2)]

    def groups(params):
        return [{"params": params[:1]}, {"params": params[1:], "orthogonalize": False}]

    params = {name: zeros() for name in ("omuon", "oftrl", "muon", "nesterov", "adamw")}
    optimizers = [
        optim.OMuon(groups(params["omuon"]), lr=0.1),
        optim.OFTRL(params["oftrl"], lr=0.1, betas=(0.9, 0.95)),
        optim.Muon(groups(params["muon"]), lr=0.1),
        torch.optim.SGD(params["nesterov"], lr=1, momentum=0.9, nesterov=True),
        torch.optim.AdamW(params["adamw"], lr=0.1, betas=(0.9, 0.95), weight_decay=0),
    ]
    for _ in range(3):
        gradient = torch.randn(4, 9, dtype=torch.float64)
        for param in (param for pair in params.values() for param in pair):
            param.data.zero_()
            param.grad = gradient.clone()
        for optimizer in optimizers:
            optimizer.step()
        for ours, matrices, others in (("omuon", "oftrl", "oftrl"), ("muon", "nesterov", "adamw")):
            torch.testing.assert_close(params[ours][0].data, 0.1 * 0.2 * 3 * quintic_by_svd(params[matrices][0].data))
            torch.testing.assert_close(params[ours][1], params[others][1])


@pytest.mark.parametrize(
    ("method", "extra"), [(0, set()), (18, set()), (1, {"hint"}), (16, {"update"}), (19, {"update"}), (20, {"update"})]
)
def test_only_the_state_that_a_hint_reads_is_kept(method, extra):
    weight = torch.nn.Parameter(torch.ones(2))
    weight.grad = torch.ones(2)
    optimizer = optim.OFTRL([weight], hint_method=method)
    optimizer.step()
    assert set(optimizer.state[weight]) == {"step", "momentum", "variance"} | extra


@pytest.mark.parametrize("hint", [hint for hint in HINTS if hint.formula], ids=str)
def test_hints_stay_finite_on_zero_and_extreme_gradients(hint):
    gradients = (0.0, 0.0, -5.0, 5.0, -1.0, 1e-30, 0.0)
    assert all(map(math.isfinite, updates(optim.OFTRL, gradients, hint_method=hint.name, eps=0.0)))


def test_hint_overflow_raises_an_error_that_names_the_hint():
    weight = torch.nn.Parameter(torch.ones(3))
    weight.grad = torch.ones(3)
    optimizer = optim.OFTRL([weight], hint_method=11)
    with pytest.raises(optim.HintOverflowError, match=r"hint 11 \(growing\)"):
        for _ in range(200):
            optimizer.step()
    assert optimizer.state[weight]["hint"].isfinite().all()


@pytest.mark.parametrize(("kind", "variance", "largest"), [("exponential", 1, math.inf), ("uniform", 1 / 3, 2)])
def test_random_scales_have_their_distribution_and_depend_on_seed_and_step_alone(kind, variance, largest):
    draws = torch.tensor([optim.random_scale(kind, 1, step) for step in range(20_000)])
    assert (draws.mean(), draws.var()) == (pytest.approx(1, abs=0.03), pytest.approx(variance, rel=0.06))
    assert 0 <= draws.min() <= draws.max() <= largest
    assert optim.random_scale(kind, 1, 5) == pytest.approx(draws[5].item()) != optim.random_scale(kind, 2, 5)


@pytest.mark.parametrize("name", ["OFTRL", "OMuon", "OOMD"])
def test_bucketed_updates_equal_per_tensor_updates(name):
    shapes = [(5, 7), (7,), (5, 7), (), (300, 70), *[(100, 90)] * 9]
    generator = torch.Generator().manual_seed(0)
    together = [torch.nn.Parameter(torch.randn(shape, generator=generator)) for shape in shapes]
    apart = [torch.nn.Parameter(param.detach().clone()) for param in together]
    options = dict(lr=0.1, weight_decay=0.1, hint_method="update_blend")
    optimizers = [getattr(optim, name)(params, **options) for params in (together, *([param] for param in apart))]
    for step in range(3):
        for index, (one, other) in enumerate(zip(together, apart, strict=True)):
            one.grad = other.grad = None if index == step else torch.randn(one.shape, generator=generator)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(together, apart)


def test_a_users_hint_sees_one_parameter_at_a_time():
    params, sizes = [torch.nn.Parameter(torch.ones(size)) for size in (3, 4)], []
    for param in params:
        param.grad = torch.ones_like(param)
    optim.OFTRL(params, hint_method=lambda grad: sizes.append(len(grad)) or grad).step()
    assert sizes == [3, 4]
