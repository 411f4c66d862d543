"""Stopping, resuming and branching."""

import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from conftest import (
    assert_same_run,
    claim_version,
    finish,
    full_disk,
    losses,
    metrics,
    records,
    sentences,
    start,
    weights,
    write_jsonl,
)
from helpers import NOISY, ONE_STEP, Trap, as_if_killed_after, flip_a_bit, wait_for_steps
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from optimist.checkpoint.format import Checkpoint, write_checkpoint


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--optim.name adamw --train.tie_embeddings true",
        "--optim.name omuon --optim.hint_method cheating --train.batch_ramp [2,4,20]",
        "--optim.hint_method 19 --log.diagnostics_interval 2 --eval.interval 2 --eval.initial_validation",
        "--optim.state_bits 8",
        "--precision bf16-true --optim.name adamw",
        "--precision 16-mixed --loss_scale.initial 262144 --loss_scale.window 2",
    ],
)
def test_stopping_after_every_step_changes_nothing(run, optimist, flags):
    run("whole", f"{NOISY} {flags}")
    assert "--resume true" in run("parts", f"{NOISY} {flags} {ONE_STEP} --resume auto", status=75)
    for _ in range(3):
        run("parts", f"{NOISY} {flags} {ONE_STEP} --resume auto", status=75)
    optimist("pretrain", "--out_dir", "parts", "--resume", "true")
    assert_same_run("whole", "parts")


@pytest.mark.parametrize("step", [2, 3, 4])
def test_resuming_around_an_epochs_edge(run, tiny, step):
    Path("a.txt").write_text("x" * (30 * 16))  # with its EOS, 30 samples
    flags = f"{NOISY} --data.path a.txt --data.split 1,0 --model_config.vocab_size 257 --train.save_interval 1"
    assert "2.00 epochs" in run("whole", flags)
    shutil.copytree("whole", "parts")
    as_if_killed_after("parts", step)
    run("parts", f"{flags} --resume true")
    assert_same_run("whole", "parts")


def test_curves_do_not_double_back(run):
    flags = "--train.save_interval 2 --logger_name tensorboard"
    run("run", flags)
    as_if_killed_after("run", 2)
    run("run", f"{flags} --resume true --optim.learning_rate 0.02")
    board = EventAccumulator("run/tensorboard").Reload().Scalars("lr")
    assert [point.step for point in board] == losses("run", "step") == [1, 2, 3, 4, 5, 6]
    assert [point.value for point in board] == pytest.approx(losses("run", "lr"))


@pytest.mark.parametrize("step", [4, 6])
def test_a_kill_between_saving_and_logging_loses_no_line(run, step):
    flags = "--train.save_interval 2 --eval.interval 4"
    run("whole", flags)
    shutil.copytree("whole", "parts")
    as_if_killed_after("parts", step)
    lines = Path("parts/metrics.jsonl").read_text().splitlines(keepends=True)
    Path("parts/metrics.jsonl").write_text("".join(lines[: step - 1]) + lines[step - 1][:40])
    run("parts", f"{flags} --resume auto")
    assert_same_run("whole", "parts")


def test_a_changed_schedule_or_length_applies_and_is_printed(run):
    run("run")
    output = run("run", "--resume true --train.max_steps 8 --optim.learning_rate 0.02 --optim.schedule constant")
    assert "optim.learning_rate from 0.01 to 0.02" in output and "train.max_steps from 6 to 8" in output
    assert losses("run", "lr")[6:] == [0.02, 0.02]
    torch.testing.assert_close(weights("run"), weights("run", "step-00000008"), rtol=0, atol=0)


def test_changed_hyperparameters_apply(run):
    for name, flags in (("same", ""), ("changed", "--optim.weight_decay 5")):
        run(name, f"--optim.name adamw {ONE_STEP}", status=75)
        run(name, f"--optim.name adamw --resume true {flags}")
    assert weights("changed")["lm_head.weight"].norm() < 0.95 * weights("same")["lm_head.weight"].norm()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model_config.n_layer 3", "the model has changed (n_layer from 2 to 3)"),
        ("--optim.name ftrl", "--fresh_optimizer true"),
        ("--optim.hint_method 1", "the optimizer has changed"),
        ("--data.path other.jsonl", "the corpus has changed"),
        ("--data.split 1,1", "the corpus has changed"),
        ("--tokenizer_dir other/final", "the tokenizer has changed"),
        ("--train.max_seq_length 8", "max_seq_length has changed"),
        ("--seed 1", "the seed has changed"),
    ],
)
def test_a_change_that_makes_it_another_run_is_refused_and_touches_nothing(run, flags, message):
    write_jsonl(Path("other.jsonl"), sentences(100, seed=3))
    run("other", "--data.path other.jsonl --model_config.vocab_size 280")
    run("run", ONE_STEP, status=75)
    before = {path: path.read_bytes() for path in Path("run").rglob("[!.]*") if path.is_file()}
    assert message in run("run", f"--resume true {flags}", status=2)
    assert before == {path: path.read_bytes() for path in Path("run").rglob("[!.]*") if path.is_file()}


def test_a_moved_corpus_is_the_same_corpus(run):
    write_jsonl(Path("a.jsonl"), sentences(200))
    run("whole", "--data.path a.jsonl")
    run("parts", f"--data.path a.jsonl {ONE_STEP}", status=75)
    os.rename("a.jsonl", "b.jsonl")
    run("parts", "--data.path b.jsonl --resume true")
    assert_same_run("whole", "parts")


@pytest.mark.parametrize("damage", [lambda path: os.truncate(path, 100), flip_a_bit, Path.unlink])
@pytest.mark.parametrize("name", ["lit_model.pth", "checkpoint.json"])
def test_a_broken_checkpoint_is_skipped_and_all_broken_is_an_error(run, damage, name):
    run("whole", "--train.save_interval 2")
    shutil.copytree("whole", "parts")
    as_if_killed_after("parts", 4)
    damage(Path("parts/step-00000004", name))
    shutil.copytree("parts", "hopeless")
    output = run("parts", "--resume auto")
    assert "damaged checkpoint parts/step-00000004" in output and "after step 2" in output
    assert_same_run("whole", "parts")
    damage(Path("hopeless/step-00000002", name))
    assert "no valid checkpoint" in run("hopeless", "--resume auto", status=2)


def test_auto_starts_afresh_only_if_nothing_was_ever_saved(run):
    run("run")
    as_if_killed_after("run", 0)
    assert "they are gone" in run("run", "--resume auto", status=2)
    Path("run/events.jsonl").write_text('{"event": "start", "step": 0}\n')
    run("run", "--resume auto")
    assert losses("run", "step") == [1, 2, 3, 4, 5, 6]


def test_a_run_is_never_overwritten_and_a_finished_one_resumes_to_nothing(run):
    assert "holds no checkpoint" in run("run", "--resume true", status=2)
    run("run")
    before = Path("run/metrics.jsonl").read_bytes()
    assert "already holds a run" in run("run", status=2)
    assert "no steps left" in run("run", "--resume true")
    assert Path("run/metrics.jsonl").read_bytes() == before


def test_an_unwritable_folder_fails_before_the_first_step(run):
    Path("file").touch()
    assert "cannot write" in run("file/run", status=2)


def test_a_newer_format_is_refused(run):
    run("run", ONE_STEP, status=75)
    claim_version("run/step-00000001", 2)
    assert "Upgrade" in run("run", "--resume true", status=2)


def test_a_requeued_run_takes_its_own_checkpoint_over_the_initial_weights(run):
    run("base")
    run("whole", "--initial_checkpoint_dir base/final")
    run("parts", f"--initial_checkpoint_dir base/final --resume auto {ONE_STEP}", status=75)
    shutil.rmtree("base")
    run("parts", "--initial_checkpoint_dir base/final --resume auto")
    assert_same_run("whole", "parts")


def test_a_branch_keeps_its_place_and_may_change_the_optimizer(run, optimist):
    run("trunk", "--train.save_interval 3 --optim.hint_method 1")
    optimist("pretrain", "--resume", "trunk/step-00000003", "--out_dir", "same")
    assert metrics("same") == metrics("trunk")[3:]
    other = ["--fresh_optimizer", "--optim.name", "adamw"]
    optimist("pretrain", "--resume", "trunk/step-00000003", "--out_dir", "other", *other)
    assert losses("other")[0] == losses("trunk")[3] and losses("other")[1] != losses("trunk")[4]
    assert "already holds" in run("other", "--resume trunk/step-00000003", status=2)


def test_going_back_keeps_the_later_checkpoints_aside(run):
    run("run", "--train.save_interval 2")
    run("run", "--resume run/step-00000002 --train.max_steps 3")
    assert losses("run", "step") == [1, 2, 3]
    assert sorted(path.name for path in Path("run/discarded").iterdir()) == [
        "final-1",
        "step-00000004-1",
        "step-00000006-1",
    ]


def test_a_checkpoint_imports_no_code_unless_it_is_named_again(run, optimist):
    Path("mine.py").write_text("open('imported', 'w').close()\ndef hint(grad): return grad")
    run("run", f"--optim.hint_method mine.py:hint {ONE_STEP}", status=75)
    Path("imported").unlink()
    Path("mine.py").write_text(Path("mine.py").read_text() + "\n")
    assert "name it again" in optimist("pretrain", "--resume", "run", status=2) and not Path("imported").exists()
    optimist("pretrain", "--resume", "run", "--optim.hint_method", "mine.py:hint", "--allow_code_change", "true")
    assert len(metrics("run")) == 6


def test_a_failed_save_keeps_the_last_checkpoint(run):
    flags = "--train.save_interval 1 --train.keep_checkpoints 1 --resume auto"
    run("run", f"{flags} {ONE_STEP}", status=75)
    with full_disk(200_000):
        output = run("run", flags, status=1)
    assert "cannot save run/step-00000002" in output and "too large" in output
    assert [path.name for path in Path("run").glob("*step-*")] == ["step-00000001"]
    run("run", flags)
    assert [path.name for path in Path("run").glob("*step-*")] == ["step-00000006"]


def test_the_final_weights_are_saved_before_the_last_validation(run, monkeypatch):
    run("whole")
    monkeypatch.setattr("optimist.train.trainer.validate", lambda *_: os.stat("a file that has gone"))
    run("failing", status=1)
    torch.testing.assert_close(weights("failing"), weights("whole"), rtol=0, atol=0)


def test_an_optimizers_state_that_would_run_code_is_refused(run):
    run("run")
    saved = Checkpoint.open(Path("run/final"))
    state = {"training_state.pt": Trap(), "lit_model.pth": weights("run")}
    write_checkpoint(
        Path("trap"),
        saved.manifest,
        state,
        lambda to: (
            shutil.copytree(saved.folder, to, ignore=shutil.ignore_patterns("checkpoint.json"), dirs_exist_ok=True)
            and {}
        ),
    )
    assert "only running code" in run("other", "--resume trap", status=2) and not Path("ran").exists()


def test_a_signal_during_start_up_asks_for_a_requeue(tiny):
    os.mkfifo("late.yaml")
    process = start("pretrain", "--config", "late.yaml")
    with open("late.yaml", "w"):
        process.send_signal(signal.SIGUSR1)
        assert "nothing to save" in finish(process, status=75)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_second_job_is_refused_and_the_lock_dies_with_the_first(run, tiny, number):
    flags = f"{NOISY} --train.max_steps 1e6 --train.lr_decay_steps 50 --train.save_interval 3 --resume auto"
    flags += " --compile false"  # auto would choose by the run's length, which differs here
    process = start("pretrain", "--config", tiny, "--out_dir", "parts", *flags.split())
    try:
        wait_for_steps(process, "parts", 5)
        assert "another run is writing" in run("parts", flags, status=2)
    finally:
        process.send_signal(number)
    finish(process, status=75 if number == signal.SIGINT else -number)
    last = max(event["step"] for event in records("parts/events.jsonl")) + 5
    for folder in ("parts", "whole"):
        run(folder, f"{flags} --train.max_steps {last}")
    assert_same_run("whole", "parts")
