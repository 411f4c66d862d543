"""A user's callbacks, and the built-in ones that have no file of tests of their own."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import assert_same_run, losses, metrics, records, sentences, weights, write_jsonl, write_rows

import optimist as api
from optimist.callbacks.throughput import Throughput


@pytest.fixture
def train(tiny):
    def call(out_dir, *callbacks, **overrides):
        args = api.load_config("pretrain", tiny, overrides={"out_dir": out_dir, "resume": "auto", **overrides})
        return api.pretrain(args, callbacks=callbacks)

    return call


def hooks(**functions):
    """A callback whose hooks are these functions, without `self`."""
    return type("Hooks", (api.Callback,), {name: staticmethod(hook) for name, hook in functions.items()})()


def test_the_hooks_come_in_order_and_change_nothing(train):
    calls = []
    names = [name for name in vars(api.Callback) if name.startswith(("on_", "should_", "close"))]
    spy = hooks(**{name: lambda *_, name=name: calls.append(name.removeprefix("on_")) for name in names})
    settings = dict(train={"max_steps": 2, "save_in_background": False})
    train("spied", spy, **settings)
    step = ["step_start", "should_skip_step", "before_optimizer_step", "step_end"]
    assert calls == [
        *("train_start", *step, "log", *step),
        *("checkpoint_saved", "checkpoint_saved", "validation_end", "log", "train_end", "close"),
    ]
    train("plain", **settings)
    assert_same_run("plain", "spied")


def test_a_callback_sees_the_clipped_gradients_and_adds_metrics(train):
    def add_norm(trainer, metrics):
        metrics["own_norm"] = torch.cat([param.grad.flatten() for param in trainer.parameters.values()]).norm()

    def add_perplexity(trainer, metrics):
        metrics["val_perplexity"] = np.exp(metrics["val_loss"])

    outcome = train("run", hooks(on_before_optimizer_step=add_norm, on_validation_end=add_perplexity))
    assert losses("run", "own_norm") == pytest.approx([min(1, norm) for norm in losses("run", "grad_norm")], rel=1e-5)
    assert losses("run", "val_perplexity") == [outcome.validation["val_perplexity"]] == [np.exp(outcome.val_loss)]
    with pytest.raises(api.UsageError, match="'many' is a list"):
        train("bad", hooks(on_step_end=lambda trainer, metrics: metrics.update(many=[1, 2])))


class Count(api.Callback):
    def __init__(self, increment, stop_after=None):
        self.increment, self.stop_after, self.counts = increment, stop_after, {"steps": 0, "validations": 0}

    def on_step_end(self, trainer, metrics):
        self.counts["steps"] += self.increment
        metrics[f"steps_{self.increment}"] = self.counts["steps"]

    def on_validation_end(self, trainer, metrics):
        self.counts["validations"] += self.increment
        metrics[f"validations_{self.increment}"] = self.counts["validations"]
        if trainer.state.step == self.stop_after:
            trainer.request_stop("enough")

    def state_dict(self):
        return self.counts

    def load_state_dict(self, state):
        self.counts = state


def test_state_resumes_exactly_whether_it_was_saved_before_a_validation_or_after(train):
    train("whole", Count(1), Count(10), eval={"interval": 2})
    outcome = train("parts", Count(1, stop_after=2), Count(10), eval={"interval": 2})
    assert (outcome.step, outcome.stopped_by, outcome.checkpoint) == (2, "enough", Path("parts/step-00000002"))
    assert outcome.checkpoint.is_dir() and not Path("parts/final").exists()
    for _ in range(4):
        train("parts", Count(1), Count(10), eval={"interval": 2}, train={"max_time": 1e-9})
    assert_same_run("whole", "parts")
    assert losses("parts", "validations_10") == [10, 20, 30] and losses("parts", "steps_1") == [1, 2, 3, 4, 5, 6]


def test_state_that_could_not_be_loaded_is_refused_at_once_and_state_that_nobody_takes_is_reported(train, capsys):
    with pytest.raises(api.UsageError, match="callback Hooks holds a float64"):
        train("bad", hooks(state_dict=lambda: {"best": [np.float64(1)]}))
    assert not metrics("bad")
    train("run", Count(1), train={"max_time": 1e-9})
    train("run")
    assert "holds the state of callback Count, which this run does not have" in capsys.readouterr().err


def test_a_callback_skips_saves_and_finishes(train):
    def steer(trainer, metrics):
        if metrics["step"] in (1, 2):
            trainer.request_checkpoint(f"after-{metrics['step']}")
        if metrics["step"] == 3:
            trainer.request_stop("done", finished=True)

    outcome = train("run", hooks(on_step_end=steer, should_skip_step=lambda t, _: "no" if t.state.step == 2 else None))
    assert [row.get("skipped") for row in metrics("run")] == [None, "no", None]
    torch.testing.assert_close(weights("run", "after-1"), weights("run", "after-2"), rtol=0, atol=0)
    assert (outcome.step, outcome.stopped_by, outcome.checkpoint) == (3, None, Path("run/final")) and outcome.val_loss
    for name in ("final", "../other", "step-1"):
        with pytest.raises(api.UsageError, match="cannot be called"):
            train(f"bad{len(name)}", hooks(on_train_start=lambda trainer, name=name: trainer.request_checkpoint(name)))


def test_a_callback_rolls_back_and_its_state_with_it(train):
    def roll_back_once(trainer, metrics):
        if metrics["step"] == 5 and not trainer.state.rollbacks:
            trainer.request_rollback(3, "the test asked", lr_factor=0.5)

    settings = dict(optim={"schedule": "constant"}, train={"save_interval": 2})
    train("run", Count(1), hooks(on_step_end=roll_back_once), **settings)
    (event,) = (event for event in records("run/events.jsonl") if event["event"] == "rollback")
    assert (event["step"], event["to_step"], event["passed_over"]) == (5, 2, [20, 50])
    assert losses("run", "steps_1") == [1, 2, 3, 4, 5, 6] and losses("run", "lr")[1:] == [0.01, *[0.005] * 4]


@pytest.mark.parametrize("metric", ["val_loss/web", "val_loss/web/"])
def test_keep_best_takes_a_folders_name_with_or_without_its_slash(run, metric):
    for seed, name in enumerate(("web", "books")):
        Path(name).mkdir()
        write_jsonl(f"{name}/a.jsonl", sentences(100, seed))
    mixture = json.dumps([{"path": f"{name}/", "weight": 1} for name in ("web", "books")], separators=",:")
    run("run", f"--data.path {mixture} --eval.interval 2 --eval.keep_best {metric}")
    best = json.loads(Path("run/best/checkpoint.json").read_text())["progress"]["best"]
    assert (best["metric"], best["value"]) == ("val_loss/web/", min(losses("run", "val_loss/web/")))


@pytest.mark.parametrize(("resumed_step", "best_is_kept"), [(5, True), (4, True), (3, False)])
def test_resuming_from_an_earlier_checkpoint_discards_only_a_later_best(run, resumed_step, best_is_kept):
    run("run", "--train.save_interval 1 --eval.interval 4 --eval.final_validation false --eval.keep_best val_loss")
    expected = weights("run", "best")
    assert "at step 4 of 6" in run("run", f"--resume run/step-0000000{resumed_step}")
    assert Path("run/discarded/best-1").exists() != best_is_kept
    torch.testing.assert_close(weights("run", "best"), expected, rtol=0, atol=0)


def test_mfu_counts_each_examples_own_length_and_only_the_targets_at_the_head(tiny_finetune, monkeypatch):
    """Each x and y is one token. The model has 2 layers of width 32, and a head of 320 rows."""
    monkeypatch.setattr(Throughput, "peak_flops", 1e9)
    rows = [{"prompt": "x" * prompt, "completion": "y" * 3} for prompt in (5, 9, 200)]
    data = {"path": write_rows("a.jsonl", rows), "split": "1,0", "shuffle": False}
    overrides = {"out_dir": "run", "data": data, "train": {"global_batch_size": 2, "max_steps": 1}}
    api.finetune(api.load_config("finetune", tiny_finetune, overrides=overrides))
    in_blocks = sum(math.prod(tensor.shape) for name, tensor in weights("run").items() if ".h." in name)
    flops = 6 * in_blocks * (8 + 12) + 12 * 2 * 32 * (8**2 + 12**2) + 6 * 320 * 32 * (4 + 4)
    (row,) = records("run/metrics.jsonl")
    assert row["mfu"] * row["step_time_s"] * 1e9 == pytest.approx(flops)


@pytest.mark.parametrize("rolls_back", [False, True])
def test_weights_that_are_not_finite_end_the_run_unless_a_callback_rolls_back(train, rolls_back):
    def spoil(trainer, metrics):
        if trainer.state.step == 3 and not trainer.state.rollbacks:
            next(iter(trainer.parameters.values())).data[0] = math.nan

    def react(trainer, metrics):
        if rolls_back and trainer.state.step == 3 and not trainer.state.rollbacks:
            trainer.request_rollback(2, "not finite")

    callback = hooks(on_before_optimizer_step=spoil, on_step_end=react)
    if rolls_back:
        train("run", callback, train={"save_interval": 1})
        assert all(tensor.isfinite().all() for tensor in weights("run").values())
    else:
        with pytest.raises(api.RunError, match="at step 3, the update of"):
            train("run", callback, train={"save_interval": 1})
        assert not Path("run/step-00000003").exists()
