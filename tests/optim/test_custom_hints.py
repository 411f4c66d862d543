"""Hints with hyperparameters, state and more inputs, hints by group, and the checks of a user's code."""

import functools

import pytest
import torch
from torch import nn

from optim import OFTRL, ContractError, Muon, OMuon, Optimistic, hint_state
from optim.ftrl import FTRL


class Echo(Optimistic):
    """Its update is the hint, so that the weights show it."""

    slots = ("momentum", "variance")

    def __init__(self, params, hint_method=0, **options):
        super().__init__(params, dict(lr=0.5, weight_decay=0.0), hint_method, **options)

    @staticmethod
    def update(g, h, s, c):
        s.variance = s.variance + g * g
        return 0 * g if h is None else h


def updates(make, gradients=(2.0, 3.0, 5.0)):
    weight, found = nn.Parameter(torch.full((3,), 10.0)), []
    optimizer = make([weight])
    for gradient in gradients:
        before, weight.grad = weight[0].item(), torch.full((3,), gradient)
        optimizer.step()
        found.append(weight[0].item() - before)
    return found


def scaled(grad, gamma=0.5):
    return gamma * grad


@hint_state("newer", "older")
def two_steps_ago(grad, state):
    hint = state.older + 0
    state.older, state.newer = state.newer, grad
    return hint


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (dict(hint_method=scaled), [1, 1.5, 2.5]),
        (dict(hint_method=scaled, hint_args={"gamma": 2}), [4, 6, 10]),
        (dict(hint_method=functools.partial(scaled, gamma=3)), [6, 9, 15]),
        (dict(hint_method=functools.partial(lambda grad, beta3: beta3 * grad, beta3=2)), [4, 6, 10]),
        (dict(hint_method=two_steps_ago), [0, 0, 2]),
        (dict(hint_method=lambda variance: variance + 0), [0, 4, 13]),
        (dict(hint_method=lambda weights, lr: -lr * weights), [-5, -2.5, -1.25]),
    ],
)
def test_a_hint_gets_its_inputs_hyperparameters_and_state(options, expected):
    assert updates(functools.partial(Echo, **options)) == expected


@pytest.mark.slow
def test_state_and_weights_work_fused():
    @hint_state("total")
    def hint(grad, weights, state, gamma=0.5):
        state.total = state.total + grad
        return state.total - gamma * weights

    assert updates(functools.partial(Echo, hint_method=hint, fused=True)) == [-3, 1.5, 5.75]


def test_a_hint_sees_the_weights_of_an_orthogonalized_matrix_too():
    weight, seen = nn.Parameter(torch.eye(2) * 3), []
    weight.grad = torch.ones(2, 2)
    OMuon([weight], lr=0.1, hint_method=lambda weights: seen.append(weights.clone()) or weights).step()
    assert seen[0].tolist() == [[3, 0], [0, 3]] and not weight.equal(seen[0])


def test_a_default_that_an_input_would_replace_gets_a_warning():
    with pytest.warns(UserWarning, match="as `momentum`, and never its default"):
        Echo([nn.Parameter(torch.zeros(2))], hint_method=lambda grad, momentum=0.9: momentum * grad)


def test_each_group_has_its_own_hint():
    a, b, c = params = [nn.Parameter(torch.zeros(2)) for _ in range(3)]
    groups = [{"params": [a]}, {"params": [b], "hint_args": {"gamma": 4}}, {"params": [c], "hint_method": "cheating"}]
    optimizer = Echo(groups, hint_method=scaled)
    (2 * sum(params)).sum().backward()
    with optimizer.lookahead():
        (7 * sum(params)).sum().backward()
    optimizer.step()
    assert [param[0].item() for param in params] == [1, 8, 7]


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda p: OFTRL([{"params": p, "hint_method": "junk"}]), "unknown hint 'junk'"),
        (
            lambda p: OFTRL([nn.Parameter(torch.ones(1))]).add_param_group({"params": p, "hint_method": 99}),
            "unknown hint",
        ),
        (lambda p: FTRL([{"params": p, "hint_method": 0}]), "FTRL takes no hint"),
        (lambda p: Echo(p, hint_method=1), "needs beta3, but Echo has none"),
        (lambda p: Echo(p, hint_method=scaled, hint_args={"gama": 1}), "no hyperparameter 'gama'"),
        (lambda p: Echo(p, hint_method=lambda grad, gamma: grad), "unknown argument 'gamma'"),
        (lambda p: Echo(p, hint_method=lambda grad, state: grad), "hint_state"),
        (lambda p: Muon(p, ns_steps=0), "ns_steps"),
    ],
)
def test_what_cannot_work_is_refused_when_it_is_built(make, problem):
    with pytest.raises(ValueError, match=problem):
        make([nn.Parameter(torch.zeros(2))])


class Misspelled(Echo):
    @staticmethod
    def update(g, h, s, c):
        s.momentun = s.momentum + g
        return -g


@hint_state("average")
def misspelled(grad, state):
    state.averge = grad
    return grad


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (Misspelled, "assigns to the state `momentun`"),
        (functools.partial(Echo, hint_method=misspelled), "assigns to the state `averge`"),
        (functools.partial(Echo, hint_method=lambda grad: grad.mul_(2)), "modifies its input `grad`"),
        (functools.partial(Echo, hint_method=lambda momentum: momentum.mul_(2)), "modifies its input `momentum`"),
        (functools.partial(Echo, hint_method=lambda grad: None), "returns None"),
        (functools.partial(Echo, hint_method=lambda grad: 0.0), "returns 0.0"),
        (functools.partial(Echo, hint_method=lambda grad: grad.mean()), r"returns a tensor of shape \(\)"),
    ],
)
def test_a_slip_fails_on_the_first_step(make, problem, fused):
    with pytest.raises(ContractError, match=problem):
        updates(functools.partial(make, fused=fused), [1.0])


@pytest.mark.parametrize("steps", [1, 3])
def test_the_number_of_newton_schulz_steps_can_be_set(steps):
    weight, singular = nn.Parameter(torch.zeros(2, 2)), torch.tensor([0.6, 0.8])
    weight.grad = singular.diag()
    Muon([weight], lr=1.0, ns_steps=steps).step()
    for _ in range(steps):
        singular = 3.4445 * singular - 4.775 * singular**3 + 2.0315 * singular**5
    torch.testing.assert_close(weight.detach().diag(), -0.2 * 2**0.5 * singular)
