"""Runs that look after themselves: spikes, stalls, memory, and samples to pass over."""

import random
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from conftest import assert_same_run, finish, losses, metrics, records, sentences, start, weights, write_jsonl
from helpers import NOISY, ONE_STEP, assert_agree, assert_same_curve, on_ranks

import optimist.checkpoint.format
from args import GuardArgs
from optimist.callbacks.spike_guard import SpikeGuard
from optimist.interfaces import GradStats

POISONED = (
    "--data.path poisoned.jsonl --data.val_path clean.jsonl --data.shuffle false --model_config.vocab_size 257 "
    "--train.max_steps 70 --train.save_interval 10 --train.keep_checkpoints null --optim.schedule constant"
)
GUARDED = f"{POISONED} --guard.enabled --guard.window 10 --guard.patience 3"


def poison(steps):
    """Noise from a little after step 55. A step takes 160 bytes."""
    rng = random.Random(0)
    noise = "".join(rng.choices("0123456789#%&QXZ", k=160 * steps))
    write_jsonl("poisoned.jsonl", [" ".join(sentences(99)).encode()[:8850].decode(), noise, *sentences(99, seed=1)])
    write_jsonl("clean.jsonl", sentences(20, seed=2))


def events(folder, name):
    return [event for event in records(f"{folder}/events.jsonl") if event["event"] == name]


def test_a_spike_is_measured_against_the_recent_median_and_deviation():
    def skip_reason(loss, norm):
        guard = SpikeGuard(GuardArgs())
        assert not any(
            guard.should_skip_step(None, GradStats(2 * 1.1 ** (step % 3 - 1), 1, 1, 1)) for step in range(30)
        )
        return guard.should_skip_step(None, GradStats(loss, norm, 1, 1))

    # 2 x 1.1^(6 x 1.4826) is 4.669, and e^(6 x 0.2) is 3.320.
    assert [skip_reason(4.66, 3.31), skip_reason(1e-3, 1e-3)] == [None, None]
    assert [skip_reason(4.68, 1), skip_reason(2, 3.33)] == ["spike in the loss", "spike in the gradient norm"]


def test_a_healthy_run_is_left_alone(run, tune):
    for recipe, flags in ((run, NOISY), (tune, "--lora.r 2")):
        recipe(f"plain {flags}", f"{flags} --train.max_steps 40")
        recipe(f"guarded {flags}", f"{flags} --train.max_steps 40 --guard.enabled")
        assert_same_run(f"plain {flags}", f"guarded {flags}")


def test_a_short_spike_is_skipped_and_changes_no_weight(run):
    poison(1)
    run("run", f"{GUARDED} --train.save_interval 1")
    assert [event["step"] for event in events("run", "skip")] == [56, 57] and not events("run", "rollback")
    torch.testing.assert_close(weights("run", "step-00000055"), weights("run", "step-00000057"), rtol=0, atol=0)


@pytest.mark.slow
def test_poisoned_data_causes_a_rollback_and_is_skipped_under_any_strategy(run, tiny):
    poison(8)
    flags = f"{GUARDED} --guard.lr_factor 0.5 --train.max_steps 64 --logger_name tensorboard"
    run("unguarded", f"{POISONED} --train.max_steps 64")
    assert "Rolled back to step 50" in run("guarded", flags)
    first, *_, last = events("guarded", "rollback")
    assert (first["step"], first["to_step"], first["passed_over"]) == (58, 50, [500, 580])
    assert losses("guarded", "step") == list(range(1, 65)) and metrics("guarded")[:50] == metrics("unguarded")[:50]
    assert losses("guarded", "lr")[-1] == 0.01 * last["rate_factor"] == 0.01 * 0.5 ** len(events("guarded", "rollback"))
    assert losses("guarded", "val_loss")[-1] < losses("unguarded", "val_loss")[-1] - 0.5

    flags += " --train.keep_checkpoints 1"
    run("parts", f"{flags} --train.max_steps 54")
    for _ in range(6):  # through the spikes and the first rollback
        run("parts", f"{flags} --resume true {ONE_STEP}", status=75)
    run("parts", f"{flags} --resume true")
    assert_same_run("guarded", "parts")

    on_ranks(2, tiny, [(name, f"{flags} --strategy {name}") for name in ("ddp", "fsdp")])
    for name in ("ddp", "fsdp"):
        assert_agree(name, "guarded")


def test_rollbacks_are_bounded(run):
    poison(40)
    assert "after 2 rollbacks (guard.max_rollbacks)" in run("run", f"{GUARDED} --guard.max_rollbacks 2", status=1)
    assert len(events("run", "rollback")) == 2 and not Path("run/final").exists()


def test_listed_steps_are_skipped(run):
    flags = "--train.save_interval 1 --train.keep_checkpoints null --optim.learning_rate 0"
    run("all", flags)
    run("some", f"{flags} --train.skip_steps 2-3,5")
    assert losses("some") == [None if step in (2, 3, 5) else loss for step, loss in enumerate(losses("all"), 1)]
    run("trained", "--train.save_interval 1 --train.keep_checkpoints null --train.skip_steps 2-3")
    torch.testing.assert_close(weights("trained", "step-00000001"), weights("trained", "step-00000003"), rtol=0, atol=0)
    assert "ranges of them" in run("bad", "--train.skip_steps 3-2", status=2)


def test_the_data_position_is_reset_once_and_the_data_may_change(run):
    flags = "--optim.learning_rate 0 --resume auto"
    run("run", f"{flags} --train.max_steps 3")
    run("run", f"{flags} --reset_data_position {ONE_STEP}", status=75)
    run("run", f"{flags} --reset_data_position")
    assert losses("run")[3:] == losses("run")[:3] and losses("run", "samples")[-1] == 60
    write_jsonl("other.jsonl", sentences(100, seed=3))
    run("run", "--resume run/final --reset_data_position --data.path other.jsonl --train.max_steps 7")
    assert len(metrics("run")) == 7


def test_training_continues_during_a_save_and_does_not_change_it(run, monkeypatch):
    run("blocking", "--train.save_interval 3 --train.save_in_background false")
    save, logged = optimist.checkpoint.format.save_tensors, []

    def save_after_two_more_steps(content, path):
        for _ in range(1000):
            if len(Path("background/metrics.jsonl").read_text().splitlines()) < 5:
                threading.Event().wait(0.01)
        logged.append(len(metrics("background")))
        save(content, path)

    monkeypatch.setattr(optimist.checkpoint.format, "save_tensors", save_after_two_more_steps)
    run("background", "--train.save_interval 3")
    assert logged[0] == 5
    for name in ("lit_model.pth", "training_state.pt"):
        one, other = (torch.load(f"{run}/step-00000003/{name}") for run in ("blocking", "background"))
        torch.testing.assert_close(one, other, rtol=0, atol=0)


@pytest.mark.slow
def test_a_stalled_run_ends_and_can_be_resumed(run, tiny):
    Path("hint.py").write_text(
        "import os, time\n"
        "def hint(grad):\n"
        "    time.sleep(1000 * (os.path.exists('run/step-00000002') and not os.path.exists('go')))\n"
        "    return grad"
    )
    flags = "--optim.hint_method hint.py:hint --train.save_interval 2 --train.save_in_background false"
    process = start("pretrain", "--config", tiny, "--out_dir", "run", *flags.split(), "--train.stall_timeout", 3)
    output = finish(process, status=1)
    assert "the run has stalled" in output and "hint.py" in output and events("run", "stall")[0]["step"] == 3
    Path("go").touch()
    run("run", f"{flags} --resume auto")
    assert len(metrics("run")) == 6


WITH_LITTLE_MEMORY = """
import resource, sys, threading, psutil, pretrain
threading.stack_size(2**20)  # a stack takes addresses too
from optimist.cli.main import main
assert main([*sys.argv[1:], "--out_dir", "small", "--train.micro_batch_size", "8"]) == 0
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 300 * 2**20, -1))
assert main([*sys.argv[1:], "--out_dir", "auto", "--train.micro_batch_size", "auto"]) == 0
assert main([*sys.argv[1:], "--out_dir", "stated", "--train.micro_batch_size", "128"]) == 1
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it limits the address space")
def test_out_of_memory_shrinks_an_automatic_micro_batch_and_otherwise_advises(tiny):
    flags = "--train.global_batch_size 128 --train.max_steps 2 --model_config.intermediate_size 12000"
    command = [sys.executable, "-c", WITH_LITTLE_MEMORY, "pretrain", "--config", tiny, *flags.split()]
    output = finish(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True))
    assert events("auto", "out_of_memory") and "error: out of memory. Try a smaller --train.micro_batch_size" in output
    assert_same_curve("auto", "small")
