"""The loop on one process, against a loop written out by hand."""

import math
import shlex
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from conftest import assert_same_run, losses, metrics, records, sentences, weights, write_jsonl
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import optim
from optimist.config.parse import parse
from optimist.data.sampler import Sampler
from pretrain import load_model_and_data


class ByHand:
    """A run's model and data, with full logits and torch's own loss and clipping."""

    def __init__(self, tiny, flags=""):
        self.model, self.data = load_model_and_data(parse(["--config", str(tiny), *flags.split()]), None)
        self.model.materialize(42, torch.device("cpu"), torch.float32)
        self.params = list(self.model.parameters())
        decayed, others = ([p for p in self.params if (p.ndim > 1) == wanted] for wanted in (True, False))
        self.groups = [{"params": decayed, "weight_decay": 0.1}, {"params": others, "weight_decay": 0.0}]

    def batch(self, step, name="train"):
        return Sampler(self.data.train, 42, name).batch(range(10 * step - 10, 10 * step))

    def loss(self, batch):
        return F.cross_entropy(self.model(torch.from_numpy(batch.inputs)).mT, torch.from_numpy(batch.targets))

    def backward(self, batch):
        loss = self.loss(batch)
        loss.backward()
        return loss.item(), torch.nn.utils.clip_grad_norm_(self.params, 1.0).item()

    def set_rate(self, optimizer, step):
        for group in optimizer.param_groups:
            group["lr"] = 0.005 * step if step <= 2 else 0.001 + 0.0045 * (1 + math.cos(math.pi * (step - 2) / 4))


def test_a_run_is_the_textbook_loop(run, tiny):
    run("run", "--optim.name adamw --train.micro_batch_size 3")
    hand = ByHand(tiny)
    optimizer = torch.optim.AdamW(hand.groups, betas=(0.9, 0.95))
    for step, row in enumerate(metrics("run"), start=1):
        hand.set_rate(optimizer, step)
        assert (row["loss"], row["grad_norm"]) == pytest.approx(hand.backward(hand.batch(step)), rel=1e-5)
        assert row["lr"] == pytest.approx(optimizer.param_groups[0]["lr"])
        counts = [row[name] for name in ("step", "samples", "tokens", "grad_evals", "batch_size")]
        assert counts == [step, 10 * step, 160 * step, 10 * step, 10]
        optimizer.step()
        optimizer.zero_grad()
    validation = hand.data.validation[""]
    assert (step, row["val_loss"]) == (
        6,
        pytest.approx(hand.loss(validation.batch(range(len(validation)))).item(), rel=1e-5),
    )
    assert max(losses("run", "grad_norm")) > 1


@pytest.mark.parametrize("second", ["next", "fresh", "same"])
def test_cheating_takes_its_second_batch_and_does_not_shift_the_data(run, tiny, second):
    flags = "--optim.hint_method cheating --train.micro_batch_size 3 --optim.random_scaling exponential"
    run("run", f"{flags} --optim.cheat_batch {second}")
    hand = ByHand(tiny)
    optimizer = optim.OFTRL(hand.groups, betas=(0.9, 0.95), hint_method="cheating")
    for step, row in enumerate(metrics("run"), start=1):
        hand.set_rate(optimizer, step)
        assert row["loss"] == pytest.approx(hand.backward(hand.batch(step))[0], rel=1e-5)
        assert (row["samples"], row["tokens"], row["grad_evals"]) == (10 * step, 160 * step, 20 * step)
        with optimizer.lookahead():
            hand.backward(
                {"next": hand.batch(step + 1), "fresh": hand.batch(step, "hint"), "same": hand.batch(step)}[second]
            )
        optimizer.step(scale=optim.random_scale("exponential", 42, step))
        optimizer.zero_grad()
    torch.testing.assert_close(weights("run"), hand.model.state_dict(), atol=2e-4, rtol=0)


def test_diagnostics_are_right_reach_tensorboard_and_change_nothing(run, tiny):
    flags = "--optim.random_scaling uniform"
    run("plain", flags)
    run("run", f"{flags} --log.diagnostics_interval 3 --logger_name tensorboard")
    torch.testing.assert_close(weights("run"), weights("plain"), rtol=0, atol=0)

    hand, gradients, updates = ByHand(tiny), [], []
    optimizer = optim.OFTRL(hand.groups, betas=(0.9, 0.95))
    optimizer.slots = (*optimizer.slots, "update")
    for step in (1, 2, 3):
        hand.set_rate(optimizer, step)
        loss, _ = hand.backward(hand.batch(step))
        gradients.append(torch.cat([param.grad.flatten() for param in hand.params]))
        theta, batch = torch.cat([param.data.flatten() for param in hand.params]), hand.batch(3)
        accuracy = (hand.model(torch.from_numpy(batch.inputs)).argmax(-1).numpy() == batch.targets).mean()
        if step == 2:
            loss_at_last_weights = hand.loss(batch).item()
        optimizer.step(scale=optim.random_scale("uniform", 42, step))
        optimizer.zero_grad()
        updates.append(torch.cat([optimizer.state[param]["update"].flatten() for param in hand.params]))
    first, hint, g = gradients
    expected = {
        "hint_cosine": F.cosine_similarity(g, hint, 0),
        "hint_distance": (g - hint).norm(),
        "hint_inner_product": g @ hint,
        "hint_relative_error": (g - hint).norm() / g.norm(),
        "cosine_last_gradient": F.cosine_similarity(g, hint, 0),
        "cosine_gradient_sum": F.cosine_similarity(g, first + hint, 0),
        "gradient_dot_last_update": g @ updates[1],
        "gradient_dot_last_update_sum": g @ updates[1] + hint @ updates[0],
        "loss_change": loss - loss_at_last_weights,
        "token_accuracy": accuracy,
        "gradient_norm": g.norm(),
        "weight_norm": theta.norm(),
        "update_norm": updates[2].norm(),
        "random_scale": optim.random_scale("uniform", 42, 3),
    }
    board = EventAccumulator("run/tensorboard").Reload()
    for name, value in expected.items():
        points = board.Scalars(f"diagnostics/{name}")
        assert [point.step for point in points] == [3, 6] and points[0].value == pytest.approx(
            float(value), rel=2e-3
        ), name


def test_a_run_repeats_and_its_config_takes_it_back(run, optimist):
    run("one", "--model_config.dropout 0.1")
    optimist("pretrain", "--config", "one/config.yaml", "--out_dir", "two")
    assert_same_run("one", "two")
    run("three", "--model_config.dropout 0.1 --seed 1")
    assert losses("three") != losses("one")


@pytest.mark.plots
def test_what_a_run_prints_and_writes(optimist, tiny):
    flags = "--train.micro_batch_size 4 --eval.max_new_tokens 5 --logger_name tensorboard --train.save_interval 4"
    output = optimist("pretrain", "--config", tiny, *flags.split(), "--train.log_interval=4")
    (folder,) = Path("out").glob("*/*")
    for expected in (
        "10 samples of 16 tokens = 160 tokens per step",
        "3 micro-batches of 4 or 3",
        "step 6/6, loss",
        "A sample",
    ):
        assert expected in output
    assert f"Validation loss {losses(folder, 'val_loss')[0]:.4f}" in output and str(folder) in output
    files = {"config.yaml", "events.jsonl", "metrics.jsonl", "provenance.jsonl", "tensorboard", "loss.png", "final"}
    assert {path.name for path in folder.glob("[!.]*")} == files | {"owner.json", "step-00000004", "step-00000006"}
    rows = records(folder / "metrics.jsonl")
    assert [row["step"] for row in rows] == [4, 6] and min(rows[0]["tokens_per_s"], rows[0]["memory_gb"]) > 0


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "16-mixed"])
def test_low_precision_follows_fp32(run, precision):
    run("fp32")
    output = run("low", f"--precision {precision}" + " --loss_scale.initial 256" * (precision == "16-mixed"))
    assert losses("low") == pytest.approx(losses("fp32"), rel=0.01) and losses("low") != losses("fp32")
    assert losses("low", "grad_norm") == pytest.approx(losses("fp32", "grad_norm"), rel=0.05)
    assert (
        ("is lost" in output)
        == (weights("low")["lm_head.weight"].dtype == torch.bfloat16)
        == (precision == "bf16-true")
    )


def test_an_fp16_overflow_skips_the_step_and_halves_the_scale_once(run):
    run("run", "--precision 16-mixed --loss_scale.initial 4194304 --optim.hint_method cheating --train.max_steps 12")
    rows = metrics("run")
    skipped = [row for row in rows if "skipped" in row]
    assert 1 < len(skipped) < 12 and {(row["skipped"], row["grad_norm"]) for row in skipped[:1]} == {("overflow", None)}
    for row, following in zip(rows, rows[1:], strict=False):  # noqa: RUF007
        assert following["loss_scale"] == row["loss_scale"] / (2 if "skipped" in row else 1)
    assert rows[-1]["samples"] == 120


def test_a_ramp_grows_the_batch(run):
    run("run", "--train.batch_ramp [2,4,12] --train.micro_batch_size auto")
    assert losses("run", "batch_size") == [2, 2, 2, 6, 10, 10]


def test_named_validation_sets_are_reported_apart_and_weighted_by_tokens(run):
    write_jsonl(Path("short.jsonl"), ["zzz"])
    write_jsonl(Path("long.jsonl"), sentences(30, seed=5))
    run("run", "--data.val_path.short short.jsonl --data.val_path.long long.jsonl --eval.interval 3")
    row = metrics("run")[2]
    assert row["val_loss/long"] < row["val_loss"] < 0.95 * row["val_loss/long"] + 0.05 * row["val_loss/short"]


def test_what_is_odd_is_said(run, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    output = run("run", "--data.split 1,0 --train.lr_warmup_steps 100 --compile true")
    for warning in ("no validation data", "warmup of 100 steps is longer", "no C++ compiler", "slower"):
        assert warning in output
    assert not losses("run", "val_loss")


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*unfused")
def test_the_compiled_run_is_the_plain_one(run):
    flags = "--model_config.final_logit_softcapping 5.0"  # which takes the loss that a GPU compiles
    run("plain", flags)
    output = run("compiled", f"{flags} --compile true")
    assert "compiled blocks" in output and "compiled optimizer" in output
    assert losses("compiled") == pytest.approx(losses("plain"), abs=1e-5)
    assert weights("compiled").keys() == weights("plain").keys()


def test_non_finite_gradients_are_skipped_and_too_many_end_the_run(run):
    flags = "--optim.name sgd --optim.learning_rate 1e25 --train.max_steps 20 --train.max_skipped_steps 3"
    output = run("run", f"{flags} --train.save_interval 1 --model_name pythia-14m --model_config.n_head 4", status=1)
    assert "not finite in 3 steps in a row" in output and not Path("run/final").exists()
    first, second, _ = (row for row in metrics("run") if row.get("skipped") == "non-finite gradient")
    assert (second["loss"], second["samples"]) == (None, 10 * second["step"])
    before, after = (weights("run", f"step-{step:08d}") for step in (first["step"] - 1, second["step"]))
    torch.testing.assert_close(before, after, rtol=0, atol=0)
    assert [event["event"] for event in records("run/events.jsonl")].count("skip") == 3


@pytest.mark.parametrize("steps", [2, 10])
def test_a_run_that_diverges_at_its_end_fails(optimist, steps):
    flags = ["--train.max_steps", steps, "--optim.learning_rate", 1e10, "--eval.max_iters", 1]
    assert "not finite" in optimist("pretrain", "--config", "trainit/gpt2-tiny", *flags, status=1)


def test_an_overflowing_hint_ends_the_run_by_name(run):
    output = run("run", "--optim.hint_method 11 --train.max_steps 200 --train.save_interval 20", status=1)
    saved = list(Path("run").glob("step-*"))
    assert "hint 11 (growing) overflowed" in output and saved
    assert all(tensor.isfinite().all() for folder in saved for tensor in weights("run", folder.name).values())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--optim.name pathlib.Path", "not a subclass"),
        ("--optim.name torch.optim.Nothing", "defines no 'Nothing'"),
        ("--optim.name torch.optim.LBFGS", "cannot step"),
        ("--optim.name torch.optim.Adagrad --optim.beta1 0.5", "takes no optim.beta1"),
        ("--optim.init_args.hint_method cheating", "has an option of its own"),
        ("--optim.init_args.nu 1", "'nu'"),
        ("--optim.name oomd --optim.hint_method 19", "keeps none"),
        ("--optim.hint_method missing.py:f", "cannot import missing.py"),
    ],
)
def test_a_bad_optimizer_is_refused_before_the_run(run, flags, message):
    assert message in run("run", flags, status=2) and not Path("run").exists()


TRAINIT_LINES = [
    "logging.wandb_project=P logging.wandb_name=N",
    "logging.wandb_project=P logging.wandb_name=N optimizer=ftrl",
    "optimizer=oftrl optimizer.beta3=0.5 optimizer.hint_method=0",
    "optimizer=oftrl train.use_cheat_hint=True",
    "optimizer=oftrl train.use_cheat_hints=True train.accumulate_gradients=True train.accumulation_steps=8 "
    "train.use_amp=False optimizer.lr_config.lr=0.0024",
    "optimizer=ftrl train.use_cheat_hints=False train.accumulate_gradients=True train.accumulation_steps=8 "
    "train.use_amp=False optimizer.lr_config.lr=0.0024",
]


@pytest.mark.parametrize("line", TRAINIT_LINES)
def test_trainits_command_lines_run(optimist, monkeypatch, line):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    shorter = ["train.max_steps=3", "eval.max_iters=1", "out_dir=run"]
    optimist("pretrain", "--config", "trainit/gpt2-tiny", *line.split(), *shorter)
    rows, batch = metrics("run"), 64 if "accumulation_steps" in line else 8
    assert rows[-1]["grad_evals"] == 3 * batch * (2 if "cheat_hint" in line and "=False train.acc" not in line else 1)
    assert EventAccumulator("run/tensorboard").Reload().Scalars("loss")[-1].value == pytest.approx(rows[-1]["loss"])
    if "wandb" in line:
        (log,) = Path("run/wandb").glob("offline-run-*/*.wandb")
        assert all(repr(row["loss"]).encode() in log.read_bytes() for row in rows)


def test_settings_without_effect_are_remarked_on(run):
    output = run("run", "--optim.beta3 0.5 --optim.embedding_lr_ratio 4 --train.tie_embeddings")
    assert "beta3 has no effect" in output and "embedding_lr_ratio has no effect" in output
    assert "no effect" not in run("other", "--optim.beta3 0.5 --optim.hint_method 1 --optim.embedding_lr_ratio 4")


def test_the_printed_command_resumes_a_run_with_a_users_hint(run, optimist):
    Path("my hint.py").write_text("def half(grad):\n    return grad / 2")
    Path("hint.yaml").write_text("optim.hint_method: my hint.py:half")
    command = run("run", "--config hint.yaml --train.max_time 1e-9", status=75).splitlines()[-1]
    optimist(*shlex.split(command)[1:])
    assert losses("run", "step")[-1] == 6


def test_a_final_that_the_run_has_gone_past_must_be_named(run, optimist):
    run("run")
    optimist("generate", "run", "--max_new_tokens", 1)
    run("run", "--resume true --train.max_steps 9 --train.max_time 1e-9", status=75)
    assert "The newest: run/step-00000007" in optimist("generate", "run", status=2)
    optimist("generate", "run/final", "--max_new_tokens", 1)


def test_the_printed_command_keeps_the_hardware_options_that_were_set(run):
    command = run("run", "--accelerator cpu --devices 1 --strategy ddp --train.max_time 1e-9", status=75)
    assert command.splitlines()[-1].endswith("--resume true --accelerator cpu --devices 1 --strategy ddp")


THREE_BETAS = """
import pathlib, torch

class Three(torch.optim.SGD):
    def __init__(self, params, lr, betas=(0.8, 0.99, 0.999)):
        first, second, third = betas
        pathlib.Path("betas.txt").write_text(repr(betas))
        super().__init__(params, lr)
"""


@pytest.mark.parametrize(
    ("flags", "betas"),
    [
        ("", (0.8, 0.99, 0.999)),
        ("--optim.beta2 0.7 --optim.beta3 0.5", (0.8, 0.7, 0.5)),
        ("--optim.init_args.betas [0.1,0.2,0.3]", (0.1, 0.2, 0.3)),
    ],
)
def test_an_optimizer_with_three_betas_gets_three(run, flags, betas):
    Path("three.py").write_text(THREE_BETAS)
    run("run", f"--optim.name three.py:Three {flags}")
    assert Path("betas.txt").read_text() == repr(betas)
    both = "--optim.name three.py:Three --optim.init_args.betas [0.1,0.2,0.3] --optim.beta3 0.5"
    assert "both set the betas" in run("both", both, status=2)
