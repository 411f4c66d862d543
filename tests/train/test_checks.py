"""A user's own model, objective, callbacks and data either work exactly, or are refused with the fix."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from conftest import ROOT, assert_same_run, losses, metrics
from helpers import assert_same_curve
from own_parts import TinyLM, WeightAverage, Weighted, WithSpare, train

import optimist as api


def subclass(base, **members):
    return type("Mine", (base,), members)()


def with_blocks_in_a_list():
    model = TinyLM()
    blocks = list(model.blocks)
    del model.blocks
    model.blocks = blocks
    return model


def model_with(forward):
    return subclass(TinyLM, forward=lambda self, ids, head_fn: forward(self.tokens(ids), self.output, head_fn))


def source_with(read):
    members = dict(fingerprint="a", max_token_id=9, document_ends=None, __len__=lambda self: 5000)
    return subclass(object, read=lambda self, start, stop: read(stop - start), **members)


def dataset_with(target):
    def batch(self, indices):
        return api.Batch(np.ones((len(indices), 8), int), np.full((len(indices), 8), target), 8 * len(indices))

    return subclass(object, __len__=lambda self: 20, batch=batch)


REFUSED = {
    "Use nn.ModuleList": lambda: dict(model=with_blocks_in_a_list()),
    "Keep that in a buffer": lambda: dict(model=subclass(TinyLM, get_extra_state=lambda self: 1)),
    "must return head_fn's result": lambda: dict(model=model_with(lambda x, layer, head_fn: layer(x))),
    "Add terms as Head.aux_loss": lambda: dict(model=model_with(lambda x, layer, fn: fn(x, api.Head(layer)) + 1)),
    "must wrap its output layer": lambda: dict(model=model_with(lambda x, layer, head_fn: head_fn(x, layer))),
    "must return a pair": lambda: dict(objective=subclass(api.Objective, loss=lambda self, x, *_: x.sum())),
    "one Batch for each": lambda: dict(objective=subclass(api.CrossEntropy, prepare=lambda *_: None)),
    "callbacks must be a list": lambda: dict(callbacks=api.Callback()),
    "state_key cannot be 'optimizer'": lambda: dict(callbacks=[subclass(api.Callback, state_key="optimizer")]),
    "16 integers, not int64 of shape (15,)": lambda: dict(dataset=source_with(lambda n: np.ones(n - 1, np.int64))),
    "16 integers, not float64": lambda: dict(dataset=source_with(np.ones)),
    "validation samples have no targets": lambda: dict(dataset=dataset_with(1), val_dataset=dataset_with(-100)),
    "Mine.on_step_ends is not a hook. Did you mean on_step_end?": lambda: dict(
        callbacks=[subclass(api.Callback, on_step_ends=print)]
    ),
    "own parameters would not be trained": lambda: dict(
        objective=subclass(
            api.CrossEntropy, __init__=lambda self: setattr(self, "t", torch.nn.Parameter(torch.ones(1)))
        )
    ),
}
WARNED = {
    "after the run's last checkpoint": lambda: dict(
        callbacks=[subclass(api.Callback, on_train_end=lambda self, trainer, _: trainer.request_checkpoint("late"))]
    ),
    "have no targets": lambda: dict(dataset=dataset_with(-100)),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_mistake_is_refused(tiny, message):
    with pytest.raises(api.UsageError) as caught:
        train(tiny, "run", **REFUSED[message]())
    assert message in str(caught.value)


@pytest.mark.parametrize("message", WARNED)
def test_what_has_no_effect_gets_a_warning(tiny, capsys, message):
    train(tiny, "run", **WARNED[message]())
    assert message in capsys.readouterr().err


def test_a_misspelled_attribute_of_the_arguments_is_refused(tiny):
    args = api.load_config("pretrain", tiny)
    args.train.max_step = 1
    with pytest.raises(api.UsageError, match=r"Did you mean train\.max_steps"):
        api.pretrain(args)


def test_callbacks_may_come_from_a_generator(tiny):
    train(tiny, "run", callbacks=(kind() for kind in [WeightAverage]))
    assert len(losses("run", "distance")) == 6


def test_a_fractional_count_gives_the_weighted_mean(tiny):
    train(tiny, "weighted", objective=Weighted())
    train(tiny, "plain", objective=subclass(api.CrossEntropy, prepare=Weighted.prepare))
    for key in ("loss", "grad_norm"):
        assert losses("weighted", key) == pytest.approx(losses("plain", key), rel=1e-4)


def test_an_objectives_state_is_resumed(tiny):
    class Growing(api.CrossEntropy):
        factor = 1

        def loss(self, hidden, head, batch, grad_scale):
            self.factor += 1
            return self.factor * super().loss(hidden, head, batch)[0], {}

        def state_dict(self):
            return {"factor": self.factor}

        def load_state_dict(self, state):
            self.factor = state["factor"]

    train(tiny, "uninterrupted", objective=Growing())
    for limit in (1e-9, None):
        train(tiny, "parts", {"resume": "auto", "train.max_time": limit}, objective=Growing())
    assert_same_run("uninterrupted", "parts")


@pytest.mark.slow
def test_two_ranks_agree_with_one_and_an_error_on_one_ends_both(tiny):
    command = [sys.executable, ROOT / "tests/own_parts.py", tiny]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert result.returncode != 0 and "error: on rank 1, DropsBatchesOnRank1.prepare must return" in result.stderr
    assert "callback MisplacedAverage differs between ranks" in result.stderr
    assert "callback WeightAverage differs" not in result.stderr

    train(tiny, "weighted", objective=Weighted())
    for name in ("weighted-ddp", "weighted-fsdp"):
        for row, expected in zip(metrics(name), metrics("weighted"), strict=True):
            assert row == pytest.approx(expected, rel=1e-4)
    assert len({key for row in metrics("weighted") for key in row if key.startswith("starts_")}) == 3

    train(tiny, "spare", model=WithSpare())
    assert_same_curve("spare", "spare-ddp")

    train(tiny, "average", callbacks=[WeightAverage()])
    train(tiny, "average-parts", {"resume": "auto", "devices": 1, "strategy": "auto"}, callbacks=[WeightAverage()])
    assert losses("average-parts", "distance") == pytest.approx(losses("average", "distance"), rel=1e-3)
