"""The files in examples/, one for each seam."""

import json
import math
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from conftest import ROOT, assert_same_run, finish, instructions, losses, metrics, questions, weights
from helpers import assert_same_curve

import optimist as api
from optimist.data.sampler import Sampler
from optimist.data.tokenizer import Tokenizer


def example(name):
    return runpy.run_path(ROOT / "examples" / f"{name}.py")


@pytest.fixture
def config(tiny):
    return lambda out_dir, **overrides: api.load_config("pretrain", tiny, overrides={"out_dir": out_dir, **overrides})


def test_the_callback_stops_at_its_target_and_resumes_its_average(config):
    settings = dict(resume="auto", eval={"interval": 1})
    example("callback")["main"](config("run", train={"max_time": 1e-9}, **settings))
    outcome = example("callback")["main"](config("run", **settings))
    *earlier, last = losses("run", "val_loss")
    assert last < 5 <= min(earlier) and outcome.stopped_by == "the target loss"
    first, second = losses("run")[:2]
    assert losses("run", "average_loss")[1] == pytest.approx(0.9 * first + 0.1 * second)


def test_the_objective_adds_its_term_whatever_the_micro_batch(run, config):
    run("plain")
    api.pretrain(config("weightless"), objective=example("objective")["ZLoss"](0))
    assert losses("weightless") == pytest.approx(losses("plain"), abs=1e-5)
    for size in (3, 10):
        example("objective")["main"](config(f"micro-{size}", train={"micro_batch_size": size}))
    assert_same_curve("micro-3", "micro-10")
    first = metrics("micro-3")[0]
    assert first["cross_entropy"] == pytest.approx(losses("plain")[0])
    assert first["loss"] == pytest.approx(first["cross_entropy"] + 1e-4 * first["z_loss"])
    assert first["z_loss"] == pytest.approx(math.log(320) ** 2, rel=0.15)


def test_the_model_trains_as_in_a_plain_loop_and_resumes_exactly(run, config):
    settings = dict(optim={"name": "sgd", "schedule": "constant", "weight_decay": 0, "max_norm": None}, resume="auto")
    example("model")["main"](config("whole", train={"lr_warmup_steps": 0}, **settings))
    torch.manual_seed(42)
    model = example("model")["TinyLM"]()
    corpus = api.prepare(config("unused", tokenizer_dir="whole/final"))
    optimizer, sampler = torch.optim.SGD(model.parameters(), 0.01), Sampler(corpus.training_samples(16), 42)
    for start in range(0, 60, 10):
        inputs, targets = map(torch.from_numpy, sampler.batch(range(start, start + 10))[:2])
        F.cross_entropy(model(inputs, lambda hidden, head: head(hidden)).mT, targets).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(weights("whole"), model.state_dict())

    for limit in (1e-9, None):
        train = {"lr_warmup_steps": 0, "max_time": limit, "activation_checkpointing": True}
        example("model")["main"](config("parts", train=train, **settings))
    torch.testing.assert_close(weights("parts"), weights("whole"), atol=0, rtol=0)
    assert "a model of your own, pass that as model= to resume it" in run("parts", "--resume true", status=2)


def test_the_model_is_finetuned_on_padded_batches(base):
    for size in (1, 4):
        torch.manual_seed(0)
        train = {"global_batch_size": 4, "micro_batch_size": size, "max_steps": 3}
        overrides = {"checkpoint_dir": None, "lora.r": 0, "tokenizer_dir": base, "out_dir": f"{size}", "train": train}
        model = example("model")["TinyLM"](Tokenizer(base).vocab_size, 256)
        args = api.load_config("finetune", overrides=overrides | {"optim.eps": 1e-3})
        api.finetune(args, model=model, dataset=instructions(9), val_dataset=questions(8))
    assert_same_curve("1", "4")
    assert len(losses("4", "val_accuracy")) == 3


def test_the_token_source_is_learned_down_to_its_entropy(config):
    train = {"max_steps": 60, "global_batch_size": 32, "micro_batch_size": 32}
    args = config("run", train=train, eval={"max_iters": 2})
    del args.model_config["vocab_size"]
    assert math.log(2) - 0.02 < example("token_source")["main"](args).val_loss < 1.0
    assert weights("run")["lm_head.weight"].size(0) == 128  # 100, padded


ON_TWO_RANKS = """
import json, os, runpy, sys, torch, optimist
root, tiny, runs = sys.argv[1:]
for name, out_dir, overrides in json.loads(runs):
    args = optimist.load_config("pretrain", tiny, overrides={"out_dir": out_dir, "devices": 2, **overrides})
    example = runpy.run_path(f"{root}/examples/{name}.py")
    if name == "model":  # only rank 0 has the weights of the reference
        torch.manual_seed(42 + int(os.environ.get("LOCAL_RANK", 0)))
        optimist.pretrain(args, model=example["TinyLM"]())
    else:
        example["main"](args)
"""


@pytest.mark.slow
@pytest.mark.thorough
def test_on_two_ranks_they_agree_with_one(run, config, tiny):
    ramp = {"train": {"batch_ramp": [1, 3, 20], "micro_batch_size": 2}, "optim": {"eps": 1e-4}}  # so a rank idles
    runs = [(name, f"{name}-{s}", {"strategy": s, **ramp}) for name in ("model", "objective") for s in ("ddp", "fsdp")]
    stopped = ramp | {"strategy": "fsdp", "resume": "auto"}
    runs += [("model", "parts", stopped | {"train.max_time": limit}) for limit in (1e-9, None)]
    Path("train.py").write_text(ON_TWO_RANKS)
    command = [sys.executable, "train.py", ROOT, tiny, json.dumps([*runs, ("strategy", "compressed", {})])]
    finish(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True))

    for name in ("model", "objective"):
        example(name)["main"](config(name, **ramp))
        assert_same_curve(f"{name}-ddp", name)
        assert_same_curve(f"{name}-fsdp", name)
    assert_same_run("parts", "model-fsdp")
    run("plain")
    gaps = [abs(one / other - 1) for one, other in zip(*(losses(n, "grad_norm") for n in ("compressed", "plain")))]  # noqa: B905
    assert 1e-6 < max(gaps) < 1e-2


def test_an_objective_is_set_up_once_a_launch_and_may_validate(config):
    class Counting(api.CrossEntropy):
        def setup(self, trainer, data):
            steps.append(trainer.state.step)

        def validate(self, strategy, read, positions):
            return {"val_loss": (7.0 * len(positions), len(positions))}

    steps = []
    api.pretrain(config("run", train={"max_time": 1e-9}), objective=Counting())
    outcome = api.pretrain(config("run", resume=True), objective=Counting())
    assert steps == [0, 1] and outcome.val_loss == 7
