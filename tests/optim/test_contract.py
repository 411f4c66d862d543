"""What every optimizer must do. One that is added to the catalog is tested here without further ado."""

import copy
import warnings

import pytest
import torch
from torch import nn

import optim
from args import OptimArgs
from optim.catalog import OPTIMIZERS
from optim.hints import HINTS
from optimist.optimizers import contract

OURS = [name for name, entry in OPTIMIZERS.items() if entry.class_path.startswith("optim.")]
CASES = {
    **{name: dict(name=name) for name in (*OPTIMIZERS, "torch.optim.RMSprop", "torch.optim.Adafactor")},
    **{f"{name}-8bit": dict(name=name, state_bits=8) for name in ("ftrl", "oftrl")},
    **{f"hint-{method}": dict(name="oftrl", hint_method=method) for method in (1, 5, 16, 19, "cheating")},
    "omuon-cheating": dict(name="omuon", hint_method="cheating"),
    "osoap-cheating": dict(name="osoap", hint_method="cheating"),
    "omuon-hint-20": dict(name="omuon", hint_method=20),
    "aoftrl-correlation": dict(name="aoftrl", init_args={"correlation": True}),
}
every_optimizer = pytest.mark.parametrize("case", CASES)


def make_problem(case, dtype=torch.float32, fused=False, **settings):
    args = OptimArgs(**{"learning_rate": 0.01, "weight_decay": 0.02, **CASES.get(case, {"name": case}), **settings})
    return contract.Problem(args, dtype, fused)


def assert_equal(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0)


@every_optimizer
def test_it_descends(case):
    problem = make_problem(case)
    before = problem.loss().item()
    assert problem.train(60).loss().item() < 0.5 * before


@every_optimizer
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_resumes_exactly_and_keeps_its_dtypes(case, dtype):
    first = make_problem(case, dtype).train(3)
    second = first.resumed_as(make_problem(case, dtype))
    assert_equal(second.optimizer.state_dict()["state"], first.optimizer.state_dict()["state"])
    twice = second.train(2).resumed_as(make_problem(case, dtype))
    assert_equal(twice.train(2).weights(), make_problem(case, dtype).train(7).weights())
    assert {param.dtype for param in twice.model.parameters()} == {dtype}


@pytest.mark.parametrize("name", [*OURS, "adamw"])
@pytest.mark.parametrize(("dtype", "state_dtype"), [(torch.bfloat16, torch.float32), (torch.float64, torch.float64)])
def test_state_is_at_least_fp32(name, dtype, state_dtype):
    optimizer = make_problem(name, dtype).train(1).optimizer.inner
    optimizer.load_state_dict(optimizer.state_dict())
    tensors = [value for state in optimizer.state.values() for key, value in state.items() if key != "step"]
    assert {tensor.dtype for tensor in tensors} == {state_dtype}


@every_optimizer
def test_it_honors_each_groups_learning_rate(case):
    full, mixed = make_problem(case), make_problem(case)
    start = mixed.weights()
    mixed.optimizer.inner.param_groups[1]["lr"] = 0.0
    full, mixed = full.train(1).weights(), mixed.train(1).weights()
    assert mixed["2.weight"].equal(start["2.weight"]) and not full["2.weight"].equal(start["2.weight"])
    assert not mixed["0.weight"].equal(start["0.weight"])


@every_optimizer
def test_only_matrices_decay(case):
    start = make_problem(case).weights()
    plain, decayed = (make_problem(case, weight_decay=decay).train(1).weights() for decay in (0.0, 0.5))
    assert not decayed["0.weight"].equal(plain["0.weight"]) and not decayed["2.weight"].equal(plain["2.weight"])
    if "cheating" not in case:  # where the decay moves the point at which the hint is taken
        assert decayed["0.bias"].equal(plain["0.bias"])
        torch.testing.assert_close(decayed["0.weight"], plain["0.weight"] - 0.01 * 0.5 * start["0.weight"])


@every_optimizer
def test_frozen_parameters_and_missing_gradients_leave_weights_alone(case):
    problem = make_problem(case).train(2)
    problem.model[0].bias.requires_grad_(False)
    before = problem.weights()
    after = problem.train(2, without=problem.model[2].weight).weights()
    assert [name for name in after if after[name].equal(before[name])] == ["0.bias", "2.weight"]
    assert not problem.train(1).weights()["2.weight"].equal(before["2.weight"])


@every_optimizer
def test_random_scaling_scales_the_move_and_not_the_state(case):
    plain, scaled = make_problem(case).train(2), make_problem(case).train(2)
    start = plain.weights()
    plain, scaled = plain.train(1), scaled.train(1, scale=2.5)
    for name, weight in scaled.weights().items():
        torch.testing.assert_close(
            weight - start[name], 2.5 * (plain.weights()[name] - start[name]), atol=2e-7, rtol=1e-4
        )
    assert_equal(scaled.optimizer.state_dict()["state"], plain.optimizer.state_dict()["state"])


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*unfused")
@pytest.mark.parametrize("case", [*OURS, *(case for case in CASES if "-" in case and "8bit" not in case), "oftrl-8bit"])
def test_fused_and_plain_forms_agree(case):
    steps = 1 if "8bit" in case else 4
    fused, plain = (make_problem(case, torch.float32, fused).train(steps) for fused in (True, False))
    assert fused.optimizer.inner.fused and not plain.optimizer.inner.fused
    torch.testing.assert_close(fused.weights(), plain.weights(), rtol=0, atol=2e-5)


@pytest.mark.filterwarnings("error:.*unfused")
@pytest.mark.parametrize("hint", [hint.name for hint in HINTS if hint.formula and hint.numbers[0] in (6, 7, 10, 15)])
def test_hints_that_branch_or_are_checked_fuse_too(hint):
    fused, plain = (make_problem("oftrl", torch.float64, fused, hint_method=hint).train(4) for fused in (True, False))
    torch.testing.assert_close(fused.weights(), plain.weights())


def test_without_a_compiler_it_runs_and_says_so(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    weights = [nn.Parameter(torch.ones(5)) for _ in range(2)]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for weight, fused in zip(weights, (True, False), strict=True):
            weight.grad = torch.arange(5.0)
            optim.OFTRL([weight], hint_method=lambda grad: 2 * grad, fused=fused).step()
    assert ["slower" in str(warning.message) for warning in caught] == [True]
    assert weights[0].equal(weights[1]) and weights[0][1] < 1


@pytest.mark.parametrize("name", ["ftrl", "oftrl"])
def test_8_bit_state_is_under_three_tenths_of_fp32s(name):
    def size(case):
        states = make_problem(case).train(1).optimizer.inner.state.values()
        return sum(value.nbytes for state in states for value in state.values() if torch.is_tensor(value))

    assert size(f"{name}-8bit") < 0.3 * size(name)


def test_they_are_ordinary_torch_optimizers():
    weight = nn.Parameter(torch.ones(3, 4).T)  # not contiguous
    optimizer = optim.OFTRL([weight], lr=0.1, hint_method=1, fused=True)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)

    def closure():
        loss = weight.square().sum()
        loss.backward()
        return loss

    assert optimizer.step(closure) == 12
    scheduler.step()
    twin = copy.deepcopy(optimizer)
    assert (twin.param_groups[0]["lr"], twin.hint.name) == (0.05, "ema") and (weight < 1).all()


@pytest.mark.parametrize("options", [dict(lr=-1), dict(betas=(1, 0.9)), dict(hint_method=21), dict(state_bits=4)])
def test_bad_hyperparameters_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options)).removesuffix("_method")):
        optim.OFTRL([nn.Parameter(torch.ones(1))], **options)
