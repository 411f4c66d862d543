"""A mirror is one run's, in a folder and on a real S3 server, and status 0 means that it is complete."""

import shutil
from pathlib import Path

import pytest
from conftest import assert_same_run
from helpers import ONE_STEP, contents, names_in, run_id, written
from s3_server import Proxy

import optimist as api

OFTEN = "--train.save_interval 1 --train.keep_checkpoints 2"


class InAFolder:
    url = "mirror"

    def put(self, name):
        written(f"mirror/{name}", "mine")

    def contents(self):
        return contents("mirror")


class OnS3:
    url = "s3://data/mirror"

    def __init__(self, s3):
        self.s3 = s3

    def put(self, name):
        self.s3.pipe(f"data/mirror/{name}", b"mine")

    def contents(self):
        self.s3.invalidate_cache()
        paths = self.s3.find("data/mirror")
        return {path.removeprefix("data/mirror/"): self.s3.cat_file(path, max_concurrency=1) for path in paths}


@pytest.fixture(params=["folder", pytest.param("s3", marks=pytest.mark.slow)])
def mirror(request):
    return InAFolder() if request.param == "folder" else OnS3(request.getfixturevalue("s3"))


def test_another_runs_mirror_is_refused_even_if_that_run_has_the_same_options(run, mirror):
    run("one", f"{OFTEN} --mirror {mirror.url}")
    run("two", f"{OFTEN} {ONE_STEP}", status=75)
    shutil.copytree("one", "copy")
    before = mirror.contents(), contents("two"), contents("copy")
    for out_dir, flags in {"two": "--resume true", "copy": "--resume true", "new": ""}.items():
        assert "already holds a run" in run(out_dir, f"{flags} --mirror {mirror.url}", status=2)
    assert (mirror.contents(), contents("two"), contents("copy")) == before and not Path("new").exists()


@pytest.mark.parametrize("name", ["final/lit_model.pth", "step-00000002/notes.txt", "config.yaml"])
def test_a_mirror_with_a_file_in_the_way_is_refused(run, mirror, name):
    mirror.put(name)
    assert f"{mirror.url}/{name}" in run("run", f"--mirror {mirror.url} --resume auto", status=2)
    assert mirror.contents() == {name: b"mine"}


def test_a_mirror_keeps_the_users_files_and_each_finished_model_and_restores_them(run, optimist, mirror):
    mirror.put("notes.txt")
    run("run", f"{OFTEN} --mirror {mirror.url} --train.max_steps 2")
    finished, first_id = Path("run/final/lit_model.pth").read_bytes(), run_id("run")
    mirror.put("final/README.md")
    mirror.put("step-00000002/note.txt")
    Path("run").rename("moved")
    run("moved", f"--resume true --mirror {mirror.url}")
    stored = mirror.contents()
    mine = [name for name in stored if stored[name] == b"mine"]
    assert sorted(mine) == ["final/README.md", "notes.txt", "step-00000002/note.txt"]
    assert stored["final-00000002/lit_model.pth"] == finished and "step-00000002/lit_model.pth" not in stored

    optimist("pretrain", "--out_dir", "restored", "--mirror", mirror.url, "--resume", "true")
    assert run_id("restored") == first_id and Path("restored/final-00000002/lit_model.pth").read_bytes() == finished
    assert_same_run("moved", "restored")


def test_a_folder_that_its_mirror_has_left_behind_is_refused(run, mirror):
    run("old-machine", f"--mirror {mirror.url} {ONE_STEP}", status=75)
    run("new-machine", f"--mirror {mirror.url} --resume true")
    before = mirror.contents()
    assert "continued from another folder" in run("old-machine", f"--mirror {mirror.url} --resume true", status=2)
    assert mirror.contents() == before


def test_a_mirrored_run_resumes_only_with_its_mirror_or_with_it_turned_off(run):
    run("run", f"--mirror mirror {ONE_STEP}", status=75)
    before = contents("mirror")
    assert "--mirror false" in run("run", "--resume true", status=2)
    run("run", f"--resume true --mirror false {ONE_STEP}", status=75)
    run("run", "--resume true")
    assert contents("mirror") == before
    run("run", "--resume true --mirror mirror")
    assert contents("mirror/final") == contents("run/final")


def test_a_restore_does_not_take_up_steps_that_the_run_went_back_from(run):
    run("run", "--train.save_interval 1 --train.save_in_background false --mirror mirror")
    finished = Path("run/final/lit_model.pth").read_bytes()
    run("run", f"--resume run/step-00000002 --optim.learning_rate 0.001 --mirror mirror {ONE_STEP}", status=75)
    assert names_in("mirror", "[fs]*")[-1] == "step-00000003" and not Path("mirror/final").exists()
    assert Path("mirror/discarded/final-1/lit_model.pth").read_bytes() == finished


def final_weights(s3):
    return s3.cat_file("data/mirror/final/lit_model.pth", max_concurrency=1)


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", ONE_STEP])
def test_a_failed_last_upload_fails_the_command_and_resuming_repeats_it(run, s3, flags):
    Proxy.fails = lambda method, path: method == "PUT" and "lit_model.pth" in path
    assert "its mirror is not up to date" in run("run", f"--mirror s3://data/mirror {flags}", status=1)
    Proxy.fails = None
    run("run", "--mirror s3://data/mirror --resume true")
    assert final_weights(s3) == Path("run/final/lit_model.pth").read_bytes()


@pytest.mark.slow
def test_an_outage_that_ends_before_the_run_does_costs_nothing(tiny, s3):
    class Outage(api.Callback):
        def on_step_end(self, trainer, metrics):
            Proxy.fails = (lambda *_: True) if trainer.state.step < 5 else None

    options = {"out_dir": "run", "mirror": "s3://data/mirror", "train.save_interval": 1}
    api.pretrain(api.load_config("pretrain", tiny, overrides=options), callbacks=[Outage()])
    assert final_weights(s3) == Path("run/final/lit_model.pth").read_bytes()


@pytest.mark.slow
def test_an_unreachable_mirror_is_not_taken_for_an_empty_one(run, s3):
    run("first", f"--mirror s3://data/mirror {ONE_STEP}", status=75)
    Proxy.fails = lambda *_: True
    assert "cannot reach s3://data/mirror" in run("second", "--mirror s3://data/mirror --resume auto", status=1)
    assert not Path("second").exists()


def test_a_runs_config_starts_another_run_without_its_mirror(run, optimist):
    run("one", "--mirror mirror --resume auto")
    before = contents("mirror")
    said = optimist("pretrain", "--config", "one/config.yaml", "--out_dir", "two", "--optim.learning_rate", 0.001)
    assert "step 1/6" in said and contents("mirror") == before and run_id("two") != run_id("one")


def test_a_damaged_copy_is_uploaded_again_but_never_from_a_damaged_original(run, mirror):
    run("run", f"--mirror {mirror.url}")
    good = Path("run/final/lit_model.pth").read_bytes()
    mirror.put("final/lit_model.pth")
    run("run", f"--mirror {mirror.url} --resume true")
    assert mirror.contents()["final/lit_model.pth"] == good
    written("run/final/tokenizer.json", "")
    run("run", f"--mirror {mirror.url} --resume true")
    assert mirror.contents()["final/tokenizer.json"] == Path("run/step-00000006/tokenizer.json").read_bytes()


def test_a_run_that_has_lost_its_record_keeps_its_mirror(run):
    run("run", f"--mirror mirror {ONE_STEP}", status=75)
    Path("run/owner.json").unlink()
    run("run", "--mirror mirror --resume true")
    assert contents("mirror/final") == contents("run/final")


@pytest.mark.parametrize("place", ["run", "run/final", "run/best/copy", "file"])
def test_a_mirror_that_cannot_work_is_refused_at_once(run, place):
    written("file", "mine")
    assert "the mirror" in run("run", f"--mirror {place}", status=2)
