"""An export goes into its folder, beside whatever else is there, and is complete or absent after a kill."""

import itertools
import os
from pathlib import Path

import pytest
from command_sequences import KILLED, loss_of, run_command
from helpers import contents, names_in, written

from optimist.export import folder as export


@pytest.fixture
def export_to(optimist, base):
    return lambda target, status=0: optimist("export", base, target, "--format", "litgpt", status=status)


@pytest.fixture
def meanwhile(monkeypatch):
    """Has a function called once, when the export is written and not yet in its folder."""
    check = export.check_tokenizer

    def call_later(function):
        def call_first(*arguments):
            monkeypatch.setattr(export, "check_tokenizer", check)
            function()
            return check(*arguments)

        monkeypatch.setattr(export, "check_tokenizer", call_first)

    return call_later


@pytest.mark.parametrize("target", ["private", "link", "."])
def test_the_folder_stays_the_one_that_it_was(export_to, meanwhile, monkeypatch, base, target):
    folder = Path(written("private/README.md", "mine")).parent.resolve()
    folder.chmod(0o700)
    Path("link").symlink_to("private")
    before = folder.stat()
    monkeypatch.chdir(folder if target == "." else ".")
    meanwhile(lambda: written(folder / "arrived.txt", "mine"))
    export_to(target)
    assert (folder.stat().st_ino, folder.stat().st_mode) == (before.st_ino, before.st_mode)
    assert (folder / "README.md").read_text() == (folder / "arrived.txt").read_text() == "mine"
    assert loss_of(target) == pytest.approx(loss_of(base), abs=1e-6) and not names_in(folder, ".*")


def test_nothing_crosses_the_folders_edge_as_it_could_not_at_a_mount_point(export_to, monkeypatch):
    mount = Path("mount").resolve()
    mount.mkdir()

    def on_one_device(function):
        def call(source, target, **options):
            if (mount in Path(source).resolve().parents) != (mount in Path(target).resolve().parents):
                raise OSError(18, "Invalid cross-device link")
            assert mount not in (Path(source).resolve(), Path(target).resolve())
            return function(source, target, **options)

        return call

    for name in ("rename", "replace", "link"):
        monkeypatch.setattr(os, name, on_one_device(getattr(os, name)))
    export_to("mount")
    assert "lit_model.pth" in names_in("mount")


@pytest.mark.parametrize("name", ["tokenizer.json", "config.json", "model.safetensors"])
def test_a_folder_with_a_models_file_is_refused(export_to, name):
    written(f"out/{name}", "mine")
    assert f"out/{name} is in the way" in export_to("out", status=2)
    assert contents("out") == {name: b"mine"}


@pytest.mark.parametrize("exists", [False, True])
def test_a_file_that_arrives_during_the_export_is_not_replaced(export_to, meanwhile, exists):
    if exists:
        Path("out").mkdir()
    meanwhile(lambda: written("out/tokenizer.json", "mine"))
    assert "tokenizer.json has appeared" in export_to("out", status=2)
    assert contents("out") == {"tokenizer.json": b"mine"}


@pytest.mark.slow
def test_after_a_kill_at_any_change_it_is_complete_or_can_be_repeated(export_to, base):
    export_to(Path(written("whole/README.md", "mine")).parent)
    whole, states = contents("whole"), set()
    for change in itertools.count(1):
        folder = Path(written(f"out-{change}/README.md", "mine")).parent
        status, output = run_command(["export", str(base), str(folder), "--format", "litgpt"], kill_at=change)
        if status != KILLED:
            break
        is_complete = (folder / "lit_model.pth").exists()
        states.add(is_complete)
        if not is_complete:
            export_to(folder)
        assert {name: content for name, content in contents(folder).items() if name[0] != "."} == whole
    assert status == 0 and states == {False, True}, output
