"""What a release stored or offered must keep working. Nothing in stored/ is ever rewritten; new versions add to it."""

import json
import re
import shutil
from pathlib import Path

import litgpt
import pytest
import torch
import yaml
from conftest import ROOT, assert_same_run, claim_version, losses, metrics, records, sentences, weights, write_jsonl
from helpers import ONE_STEP, under_torchrun

import optim
from args import DataArgs, UsageError
from optimist.checkpoint import manager
from optimist.cli.main import COMMANDS
from optimist.config.sources import presets
from optimist.data.sources import find_files
from optimist.data.token_cache import TokenCache, tokenize
from optimist.data.tokenizer import Tokenizer
from optimist.study.report import write_report
from optimist.study.runs import load_result

STORED = Path(__file__).with_name("stored")
INTERFACE = yaml.safe_load((STORED / "interface.yaml").read_text())


@pytest.fixture
def version_1():
    shutil.copytree(STORED / "version-1", ".", dirs_exist_ok=True)
    return json.loads(Path("expected.json").read_text())


@pytest.mark.parametrize(
    ("recipe", "name", "flags"),
    [("pretrain", "whole", []), ("pretrain", "sharded", []), ("finetune", "adapter", ["--checkpoint_dir", "whole"])],
)
def test_a_checkpoint_of_version_1_resumes_as_it_would_have(optimist, version_1, recipe, name, flags):
    optimist(recipe, "--resume", name, "--out_dir", "run", *flags)
    assert losses("run", "step") == [3, 4, 5]
    assert losses("run") == pytest.approx(version_1[name][2:], abs=1e-4)


@pytest.mark.parametrize("base", ["by-Gemma", "Mixtral-8x7B-v0.1", "Qwen3-0.6B"])
def test_an_adapter_of_version_1_keeps_the_reading_of_its_base_that_it_was_trained_on(optimist, monkeypatch, base):
    """The first took its norm from its name and lost its head. The others took litgpt's definitions, here shrunk."""
    small = dict(n_layer=1, n_embd=8, n_head=2, n_query_groups=1, head_size=4, intermediate_size=8)
    small |= dict(vocab_size=260, padded_vocab_size=264)
    known = litgpt.config.name_to_config
    monkeypatch.setitem(known, "Qwen3-0.6B", known["Qwen3-0.6B"] | small)
    shutil.copytree(STORED / "version-1-bases", ".", dirs_exist_ok=True)
    optimist("finetune", "--resume", f"{base}-adapter", "--out_dir", "run")
    assert losses("run") == pytest.approx(json.loads(Path("expected.json").read_text())[base], abs=1e-4)
    optimist("generate", f"{base}-adapter", "--base", base, "--max_new_tokens", 1)


def assert_ends_as_it_would_have(name, tolerance):
    """The stored runs are those of scripts/compare_with_release.py, which demands equal bits on one machine."""
    found, expected = metrics(f"unfinished/{name}", without=["val_bpb"]), records(f"expected/{name}.jsonl")
    assert len(found) == len(expected)
    for row, other in zip(found, expected, strict=True):
        for key, value in row.items():
            is_number = isinstance(other.get(key), float)
            assert value == (pytest.approx(other[key], tolerance, tolerance) if is_number else other.get(key)), name


@pytest.mark.parametrize(
    ("name", "state", "tolerance"),
    [
        ("fp16", "loss_scale", 2e-2),
        ("cheating", "diagnostics", 1e-4),
        ("rollback", "guard", 2e-3),
        ("mixture", "", 1e-4),
    ],
)
def test_an_unfinished_run_of_version_1_ends_as_it_would_have_and_needs_its_state(
    optimist, monkeypatch, name, state, tolerance
):
    shutil.copytree(STORED / "version-1-runs", ".", dirs_exist_ok=True)
    optimist("pretrain", "--resume", f"unfinished/{name}")
    assert_ends_as_it_would_have(name, tolerance)
    if state:
        shutil.rmtree("unfinished")
        shutil.copytree(STORED / "version-1-runs/unfinished", "unfinished")
        load = manager.load_states
        monkeypatch.setattr(manager, "load_states", lambda *a: {k: v for k, v in load(*a).items() if k != state})
        with pytest.raises(AssertionError):
            optimist("pretrain", "--resume", f"unfinished/{name}")
            assert_ends_as_it_would_have(name, tolerance)


@pytest.mark.slow
def test_unfinished_runs_of_version_1_on_two_ranks_end_as_they_would_have():
    shutil.copytree(STORED / "version-1-runs", ".", dirs_exist_ok=True)
    Path("pretrain.yaml").write_text("resume: true")
    Path("finetune.yaml").write_text("resume: true")
    runs = {"ddp": "pretrain.yaml", "fsdp-lora": "finetune.yaml --strategy fsdp", "federated": "finetune.yaml"}
    under_torchrun(2, None, [(f"unfinished/{name}", f"--config {flags}") for name, flags in runs.items()])
    for name in runs:
        assert_ends_as_it_would_have(name, 1e-4)


def test_a_run_that_version_1_started_on_a_linked_folder_resumes_on_the_same_files(run, monkeypatch):
    Path("data/v1").mkdir(parents=True)
    write_jsonl("data/v1/a.jsonl", sentences(100))
    Path("data/latest").symlink_to("v1")
    assert "100 documents" in run("new", "--data.path data")
    with monkeypatch.context() as patch:
        patch.setattr("optimist.train.build.FILE_RULES_VERSION", 1)
        assert "200 documents" in run("whole", "--data.path data")
        run("parts", f"--data.path data {ONE_STEP}", status=75)
    path = Path("parts/step-00000001/checkpoint.json")
    path.write_text(json.dumps({k: v for k, v in json.loads(path.read_text()).items() if k != "file_rules"}))
    claim_version(path.parent, 1)
    run("parts", f"--data.path data --resume true {ONE_STEP}", status=75)
    assert "still reads them more than once" in run("parts", "--data.path data --resume true")
    assert_same_run("whole", "parts")


@pytest.mark.parametrize("name", ["earlier-turns", "tool-list", "reasoning-twice", "folder-of-splits", "unchanged"])
def test_a_run_of_version_1_ends_on_the_examples_as_it_read_them(optimist, name):
    shutil.copytree(STORED / "version-1-examples", ".", dirs_exist_ok=True)
    said = optimist("finetune", "--resume", f"{name}-run", "--out_dir", "run", *ONE_STEP.split(), status=75)
    assert ("A new run would read them differently" in said) == (name != "unchanged")
    optimist("finetune", "--resume", "true", "--out_dir", "run")
    expected = json.loads(Path("expected.json").read_text())[name]
    assert losses("run") == pytest.approx(expected["loss"][-3:], abs=1e-4)
    assert losses("run", "val_loss") == pytest.approx(expected["val_loss"], abs=1e-4)


def test_a_run_of_version_1_reads_other_examples_in_todays_way(optimist):
    shutil.copytree(STORED / "version-1-examples", ".", dirs_exist_ok=True)
    words = ["finetune", "--resume", "unchanged-run", "--out_dir", "run", "--data.path", "earlier-turns.jsonl"]
    assert "corpus" in optimist(*words, status=2)
    assert "0 plus 1?" in optimist(*words, "--reset_data_position", "true")


def test_a_config_of_version_1_is_the_same_run(optimist, version_1):
    optimist("pretrain", "--config", "whole/config.yaml", "--out_dir", "run", "--train.save_interval", 2)
    assert losses("run") == pytest.approx(version_1["whole"], abs=1e-4)
    stored, found = weights(".", "whole"), weights("run", "step-00000002")
    torch.testing.assert_close(found, stored, atol=1e-4, rtol=0)


def test_a_token_cache_of_version_1_holds_the_same_tokens(version_1):
    stored = TokenCache(Path("tokens"))
    fresh = tokenize(find_files("corpus.jsonl", DataArgs(), ""), Tokenizer(Path("whole")), Path("cache"))
    assert stored.tokens.tolist() == fresh.tokens.tolist() and stored.digest == fresh.digest
    assert stored.document_ends.tolist() == fresh.document_ends.tolist()


def test_a_study_result_of_version_1_opens(version_1):
    assert load_result(Path("study-run")).loss == json.loads(Path("study-run/result.json").read_text())["loss"]


def test_a_studys_results_of_version_1_make_a_report():
    results = json.loads((ROOT / "studies/results/5-confirm-small.json").read_text())
    assert results["format_version"] == 1 and "3.3252 ± 0.0" in write_report(results, Path()).read_text()


@pytest.mark.parametrize(
    ("flags", "stored"),
    [
        ("--optim.name adam", "adamw"),
        ("--optim.name omuon", "omuon with hint 0 (gradient)"),
        ("--optim.hint_method 3 --optim.state_bits 8", "oftrl with hint 1 (ema) and 8-bit state"),
    ],
)
def test_checkpoints_name_their_optimizer_as_version_1_does(run, flags, stored):
    run("run", flags)
    assert json.loads(Path("run/final/checkpoint.json").read_text())["identity"]["optimizer"] == stored


def test_newer_versions_are_refused(optimist, version_1):
    for path in map(Path, ("tokens/manifest.json", "study-run/result.json")):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 2}))
    claim_version("whole", 2)
    for read, folder in ((TokenCache, "tokens"), (load_result, "study-run")):
        with pytest.raises(UsageError, match="has format 2, and this Optimist reads up to 1"):
            read(Path(folder))
    Path("new.yaml").write_text("format_version: 3")
    for words in (["generate", "whole"], ["pretrain", "--config", "new.yaml"]):
        assert "Upgrade it" in optimist(*words, status=2)


def test_no_option_preset_or_optimizer_goes_and_none_comes_unlisted(optimist):
    offered = {
        command: re.findall(r"^  (?:-h, )?(--[\w.]+)", optimist(command, "--help"), re.MULTILINE)
        for command in COMMANDS
    }
    offered |= {"preset names": list(presets()), "optim": list(optim.__all__)}
    listed = {name: names for name, names in INTERFACE.items() if name != "python"}
    assert {name: sorted(names) for name, names in offered.items()} == {
        name: sorted(names) for name, names in listed.items()
    }
