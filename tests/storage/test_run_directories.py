"""A run changes only what it wrote, keeps what it finished, and resumes where the user means."""

import contextlib
import json
import os
import shutil
import threading
from pathlib import Path

import pytest
import torch
from conftest import assert_same_run, losses, metrics, records, sentences, weights, write_jsonl
from helpers import ONE_STEP, contents, names_in, run_id, written

import optimist as api
from optimist.storage.ownership import Owner

OFTEN = "--train.save_interval 1 --train.keep_checkpoints 1"


@pytest.mark.parametrize(
    "name",
    [
        "best/notes.txt",
        "final/lit_model.pth",
        "final",
        "step-00000003/notes.txt",
        "config.yaml",
        "metrics.jsonl",
        "events.jsonl",
        "provenance.jsonl",
        "loss.png",
        "owner.json",
        "model.safetensors",
        "discarded",
    ],
)
@pytest.mark.parametrize("resume", ["false", "auto"])
def test_a_folder_with_a_file_in_the_way_is_refused_and_unchanged(run, name, resume):
    written(f"mine/{name}", "mine")
    assert f"mine/{name}" in run("mine", f"--resume {resume}", status=2)
    assert contents("mine") == {name: b"mine"}


def test_the_users_files_outlast_pruning_replacing_and_going_back(run):
    mine = ["notes.txt", "code/train.py", "discarded/idea.txt", ".step-notes/a.txt", "step-by-step/a.txt"]
    for name in mine:
        written(f"run/{name}", name)
    flags = "--train.save_interval 1 --train.keep_checkpoints 2 --eval.interval 1 --eval.keep_best val_loss"
    run("run", f"{flags} --train.max_steps 3")
    later = ["final/README.md", "best/why.txt", "step-00000002/plots/a.png", "step-00000003/note.txt"]
    for name in later:
        written(f"run/{name}", name)
    run("run", f"{flags} --resume true --train.max_steps 7")
    run("run", f"{flags} --resume run/step-00000006 --train.max_steps 8")
    assert all(Path("run", name).read_text() == name for name in mine + later)
    assert names_in("run/step-00000003") == ["note.txt"]
    assert losses("run", "step") == list(range(1, 9))


def test_a_checkpoint_that_the_user_has_edited_is_not_pruned(run):
    run("run", f"{OFTEN} {ONE_STEP}", status=75)
    run("run", f"--resume true --train.keep_checkpoints 2 {ONE_STEP}", status=75)
    edited = Path("run/step-00000001/tokenizer_config.json")
    edited.write_text("{}")
    os.utime(edited, ns=(2**62, 2**62))
    run("run", "--resume true")
    assert edited.read_text() == "{}" and not Path("run/step-00000002").exists()


def test_a_link_in_the_way_is_not_followed(run):
    written("elsewhere/lit_model.pth", "mine")
    Path("run").mkdir()
    Path("run/final").symlink_to("../elsewhere")
    assert "run/final" in run("run", status=2)
    assert contents("elsewhere") == {"lit_model.pth": b"mine"}


def test_each_model_that_was_final_stays(run):
    finished = {}
    for steps in (2, 5, 9):
        said = run("run", f"{OFTEN} --resume auto --train.max_steps {steps}")
        finished[steps] = Path("run/final/lit_model.pth").read_bytes()
    assert "kept in run/final-00000005" in said
    run("run", "--resume true --train.max_steps 9")
    assert names_in("run", "[fs]*") == ["final", "final-00000002", "final-00000005", "step-00000009"]
    for steps in (2, 5):
        assert Path(f"run/final-{steps:08d}/lit_model.pth").read_bytes() == finished[steps]
        api.load(f"run/final-{steps:08d}").generate("the", max_new_tokens=1)


def test_a_base_models_folder_is_no_out_dir(tune, base):
    shutil.copytree(base, "model")
    before = contents("model")
    assert "holds a model" in tune("model", "--checkpoint_dir model --lora.r 2", status=2)
    assert contents("model") == before


def train_and_save_as(tiny, name):
    class Save(api.Callback):
        def on_step_end(self, trainer, metrics):
            trainer.request_checkpoint(name)

    api.pretrain(api.load_config("pretrain", tiny, overrides={"out_dir": "run"}), callbacks=[Save()])


@pytest.mark.parametrize("name", ["code", "final", "final-00000003", "discarded", "step-3", "base-0123abcd", "../a"])
def test_a_callback_cannot_take_a_name_of_the_run_directory(tiny, name):
    with pytest.raises(api.UsageError, match="a checkpoint cannot be called"):
        train_and_save_as(tiny, name)


def test_a_named_checkpoint_does_not_replace_the_users_folder(tiny):
    written("run/mine/lit_model.pth", "mine")
    with pytest.raises(api.RunError, match=r"run/mine/lit_model\.pth would be overwritten"):
        train_and_save_as(tiny, "mine")
    assert contents("run/mine") == {"lit_model.pth": b"mine"}


@pytest.mark.parametrize("name", ["../mine", "{cwd}/mine"])
def test_a_record_cannot_reach_outside_its_folder(run, name):
    run("run")
    written("mine/a.txt", "mine")
    record = json.loads(Path("run/owner.json").read_text())
    written("run/owner.json", json.dumps(record | {"moves": [[name.format(cwd=Path.cwd()), None, ["a.txt"]]]}))
    assert "owner.json is damaged" in run("run", "--resume true", status=2)
    assert Path("mine/a.txt").exists()


@pytest.mark.parametrize("way", ["--config copy/config.yaml --resume true", "--resume copy"])
def test_a_copy_trains_by_itself_under_a_new_id_and_a_move_keeps_its_id(run, optimist, way):
    run("whole")
    run("first", ONE_STEP, status=75)
    before = contents("first")
    shutil.copytree("first", "copy")
    assert "is a copy of" in optimist("pretrain", *way.split(), "--train.max_time", "null")
    assert contents("first") == before and run_id("copy") != run_id("first")
    assert_same_run("whole", "copy")

    Path("first").rename("moved")
    optimist("pretrain", *way.replace("copy", "moved").split(), "--train.max_time", "null")
    assert run_id("moved") == json.loads(before["owner.json"])["id"] and not Path("first").exists()
    assert_same_run("whole", "moved")


@pytest.mark.parametrize(
    "path", ["a.jsonl", "*.jsonl", '[{"path":"a.jsonl","weight":1},{"path":"b.jsonl","weight":2}]']
)
@pytest.mark.parametrize("is_moved", [False, True])
def test_relative_paths_resume_from_another_working_directory(run, optimist, monkeypatch, path, is_moved):
    home = Path.cwd()
    for seed, name in enumerate(["project/a.jsonl", "project/b.jsonl", "elsewhere/a.jsonl"]):
        write_jsonl(written(name, ""), sentences(100, seed))
    monkeypatch.chdir("project")
    run(home / "whole", f"--data.path {path}")
    run("out/run", f"--data.path {path} {ONE_STEP}", status=75)
    monkeypatch.chdir(home / "elsewhere")
    project = (home / "project").rename(home / "renamed") if is_moved else home / "project"
    optimist("pretrain", "--resume", project / "out/run")
    assert_same_run(home / "whole", project / "out/run")


def test_changed_validation_data_resets_the_best_value(run):
    write_jsonl("val.jsonl", sentences(30, seed=1))
    flags = "--data.val_path val.jsonl --eval.interval 1 --eval.keep_best val_loss --eval.patience 2"
    run("run", f"{flags} --train.max_steps 4")
    assert "the validation samples" not in run("run", "--resume true --train.max_steps 5")
    earlier = Path("run/best/lit_model.pth").read_bytes()

    write_jsonl("val.jsonl", ["QXZ#@ 0917 ~~ KJWQ ||" * 9] * 5)
    assert "the best val_loss and eval.patience are reset" in run("run", "--resume true --train.max_steps 6")
    best = json.loads(Path("run/best/checkpoint.json").read_text())["progress"]
    assert best["step"] >= 5 and losses("run", "val_loss")[-1] > losses("run", "val_loss")[0]
    assert Path("run/discarded/best-1/lit_model.pth").read_bytes() == earlier
    assert [event["step"] for event in records("run/events.jsonl") if event["event"] == "validation_changed"] == [5]


@pytest.mark.parametrize("method", ["", "--lora.r 2"])
def test_another_base_model_is_refused_and_a_moved_one_is_not(run, tune, base, method):
    shutil.copytree(base, "model")
    run("other", "--model_config.block_size 256 --train.tie_embeddings --train.max_steps 1")
    tune("whole", f"--checkpoint_dir model {method}")
    tune("run", f"--checkpoint_dir model {method} {ONE_STEP}", status=75)
    before = contents("run")
    assert "base model" in tune("run", f"--checkpoint_dir other/final {method} --resume true", status=2)
    assert contents("run") == before
    Path("model").rename("moved")
    tune("run", f"--checkpoint_dir moved {method} --resume true")
    assert metrics("run") == metrics("whole")


def test_a_save_needs_no_new_thread_and_a_run_without_any_says_so(run, tiny, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    class RunOutOfThreads(api.Callback):
        def on_step_end(self, trainer, metrics):
            monkeypatch.setattr(threading.Thread, "start", refuse)

    run("whole")
    api.pretrain(api.load_config("pretrain", tiny, overrides={"out_dir": "run"}), callbacks=[RunOutOfThreads()])
    assert_same_run("whole", "run")
    assert "cannot start the checkpoint thread" in run("other", status=1)


def test_a_snapshot_of_hard_links_and_its_original_keep_their_own_logs(run):
    run("run", ONE_STEP, status=75)
    shutil.copytree("run", "snapshot", copy_function=os.link)
    before = contents("snapshot")
    run("run", "--resume true")
    assert contents("snapshot") == before
    run("snapshot", f"--resume true {ONE_STEP}", status=75)
    assert losses("run", "step") == [1, 2, 3, 4, 5, 6]


def test_a_project_may_move_after_it_was_resumed_from_outside(run, optimist, monkeypatch):
    write_jsonl(written("project/a.jsonl", ""), sentences(100))
    with contextlib.chdir("project"):
        run("../whole", "--data.path a.jsonl")
        run("out/run", f"--data.path a.jsonl {ONE_STEP}", status=75)
    optimist("pretrain", "--resume", "project/out/run", *ONE_STEP.split(), status=75)
    Path("project").rename("renamed")
    optimist("pretrain", "--resume", "renamed/out/run")
    assert_same_run("whole", "renamed/out/run")


def test_a_run_resumes_once_its_tokenizers_folder_is_gone(run, optimist, base):
    shutil.copytree(base, "other/final")
    run("whole", "--tokenizer_dir other/final")
    run("run", f"--tokenizer_dir other/final {ONE_STEP}", status=75)
    shutil.rmtree("other")
    optimist("pretrain", "--resume", "run")
    assert_same_run("whole", "run")


def test_a_loaded_model_stays_the_same_when_its_run_goes_on(run):
    run("run", "--train.save_interval 1 --train.keep_checkpoints 2 --train.max_steps 2")
    expected, model, step = weights("run"), api.load("run"), api.load("run/step-00000001")
    run("run", "--resume true")
    torch.testing.assert_close(model.module().state_dict(), expected, atol=0, rtol=0)
    with pytest.raises(api.UsageError, match="replaced or deleted since it was loaded"):
        step.module()


def test_a_step_that_a_killed_run_was_about_to_prune_can_still_be_resumed(run, monkeypatch):
    def kill_before_pruning(owner, source, target, names):
        if target is None:
            raise KeyboardInterrupt
        move(owner, source, target, names)

    move = Owner._move
    with monkeypatch.context() as patch:
        patch.setattr(Owner, "_move", kill_before_pruning)
        run("run", f"{OFTEN} --train.save_in_background false", status=130)
    assert names_in("run", "step-*") == ["step-00000001", "step-00000002"]
    run("run", "--resume run/step-00000001")
    assert names_in("run", "step-*") == ["step-00000006"]
