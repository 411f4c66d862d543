"""The cheating hint: `lookahead()` in a plain training loop."""

import copy

import pytest
import torch

import optim

OPTIONS = dict(lr=0.05, weight_decay=0.1)


def loss(weight, target):
    return ((weight - target) ** 4).sum()


def gradient_at(point, target):
    return 4 * (point.detach() - target) ** 3


@pytest.fixture
def weight():
    return torch.nn.Parameter(torch.linspace(-1, 1, 6, dtype=torch.float64).view(2, 3))


def test_the_hint_is_the_gradient_at_adamws_next_point(weight):
    optimizer = optim.OFTRL([weight], hint_method="cheating", **OPTIONS)
    m = v = 0
    for t in range(1, 5):
        start, g = weight.detach().clone(), gradient_at(weight, 0.3 * t)
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2

        def moved(m, v, scale, t=t, start=start):
            return start - scale * 0.05 * (m / (1 - 0.9**t) / ((v / (1 - 0.999**t)).sqrt() + 1e-8) + 0.1 * start)

        loss(weight, 0.3 * t).backward()
        with optimizer.lookahead():
            assert weight.grad is None
            torch.testing.assert_close(weight.data, moved(m, v, scale=1))
            loss(weight, -0.2).backward()
        optimizer.step(scale=0.7)
        optimizer.zero_grad()
        h = gradient_at(moved(m, v, scale=1), -0.2)
        torch.testing.assert_close(weight.data, moved(0.9 * m + 0.1 * h, 0.999 * v + 0.001 * h**2, scale=0.7))


@pytest.mark.parametrize("name", ["OFTRL", "AOFTRL", "OOMD", "AOOMD", "OMuon"])
@pytest.mark.parametrize("fails", [False, True])
def test_lookahead_restores_weights_gradients_and_state_exactly(weight, name, fails):
    optimizer = getattr(optim, name)([weight], hint_method="cheating", **OPTIONS)
    for last in (False, False, True):
        optimizer.zero_grad()
        loss(weight, 0.3).backward()
        before = copy.deepcopy((weight.data, weight.grad, optimizer.state_dict()["state"]))
        try:
            with optimizer.lookahead():
                assert not weight.data.equal(before[0])
                loss(weight, 0.1).backward()
                if fails and last:
                    raise KeyError
        except KeyError:
            pass
        torch.testing.assert_close((weight.data, weight.grad, optimizer.state_dict()["state"]), before, rtol=0, atol=0)
        if fails and last:
            with pytest.raises(RuntimeError, match="needs a lookahead"):
                optimizer.step()
        else:
            optimizer.step()


def test_misuse_of_lookahead_raises(weight):
    loss(weight, 0).backward()
    with pytest.raises(RuntimeError, match="cheating"), optim.OFTRL([weight]).lookahead():
        pass
    optimizer = optim.OFTRL([weight], hint_method="cheating")
    with pytest.raises(RuntimeError, match="needs a lookahead"):
        optimizer.step()
    with pytest.raises(RuntimeError, match="call backward"), optimizer.lookahead():
        pass
    with optimizer.lookahead():
        loss(weight, 0).backward()
    optimizer.step()
    with pytest.raises(RuntimeError, match="needs a lookahead"):
        optimizer.step()
