"""What a release stored or offered must keep working. Nothing in stored/ is ever rewritten; new versions add to it."""

import json
import re
import shutil
from pathlib import Path

import litgpt
import pytest
import torch
import yaml
from conftest import ROOT, claim_version, losses, metrics, records, sentences, weights, write_jsonl
from helpers import ONE_STEP, on_ranks, written

import optim
from args import DataArgs, UsageError
from optimist.checkpoint import manager
from optimist.config.sources import presets
from optimist.data.pretrain.token_cache import tokenize
from optimist.data.sources import READING_VERSION, find_files
from optimist.data.tokenizer import Tokenizer
from optimist.migrations.study import upgrade_results
from optimist.migrations.token_cache import WholeCorpusCache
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
    on_ranks(2, None, [(f"unfinished/{name}", f"--config {flags}") for name, flags in runs.items()])
    for name in runs:
        assert_ends_as_it_would_have(name, 1e-4)


def events(run):
    return [event["event"] for event in records(Path(run, "events.jsonl"))]


def test_a_third_party_optimizer_of_version_1_keeps_its_betas_and_coupled_decay(optimist):
    shutil.copytree(STORED / "fc39351", ".", dirs_exist_ok=True)
    resume = ["pretrain", "--resume", "third-party", "--optim.name", "pytorch_optimizer.AdaMax"]
    optimist(*resume, *ONE_STEP.split(), status=75)
    optimist(*resume)
    assert losses("third-party") == pytest.approx(
        json.loads(Path("expected.json").read_text())["third-party"], abs=1e-6
    )
    assert "reading_changed" not in events("third-party")


def test_a_run_of_version_1_that_read_a_linked_folder_twice_goes_on_with_it_once(optimist):
    shutil.copytree(STORED / "fc39351", ".", dirs_exist_ok=True)
    Path("data/latest").symlink_to("v1")
    assert "corpus has changed" in optimist(
        "pretrain", "--resume", "linked", "--data.path", "data/v1/a.jsonl", status=2
    )
    said = optimist("pretrain", "--resume", "linked", *ONE_STEP.split(), status=75)
    assert (
        "99 documents" in said and "has corrected" in said and "the best val_loss and eval.patience are reset" in said
    )
    assert "has corrected" not in optimist("pretrain", "--resume", "linked")
    assert losses("linked", "step") == [1, 2, 3, 4, 5] and events("linked").count("reading_changed") == 1


@pytest.mark.parametrize("name", ["earlier-turns", "tool-list", "reasoning-twice", "folder-of-splits", "unchanged"])
def test_a_run_of_version_1_goes_on_with_its_examples_as_they_are_read_today(optimist, name):
    shutil.copytree(STORED / "version-1-examples", ".", dirs_exist_ok=True)
    said = optimist("finetune", "--resume", f"{name}-run", "--out_dir", "run", *ONE_STEP.split(), status=75)
    assert ("has corrected" in said) == (name != "unchanged")
    optimist("finetune", "--resume", "true", "--out_dir", "run")
    expected = json.loads(Path("expected.json").read_text())[name]
    assert (losses("run") == pytest.approx(expected["loss"][-3:], abs=1e-4)) == (name == "unchanged")


def test_a_run_of_version_1_is_refused_other_examples(optimist):
    shutil.copytree(STORED / "version-1-examples", ".", dirs_exist_ok=True)
    words = ["finetune", "--resume", "unchanged-run", "--out_dir", "run", "--data.path", "earlier-turns.jsonl"]
    assert "corpus" in optimist(*words, status=2)
    assert "0 plus 1?" in optimist(*words, "--reset_data_position", "true")


@pytest.mark.parametrize("is_edited", [False, True])
def test_a_later_correction_of_the_reading_is_told_from_an_edit(run, monkeypatch, is_edited):
    """The later version here reads one file less."""
    for seed, name in enumerate(["data/a.jsonl", "data/b.jsonl"]):
        write_jsonl(written(name, ""), sentences(100, seed))
    run("run", f"--data.path data {ONE_STEP}", status=75)
    Path("data").rename("moved")
    if is_edited:
        write_jsonl("moved/a.jsonl", sentences(99))
    monkeypatch.setattr("optimist.data.sources._select_files", lambda paths, _: paths[:1])
    assert "corpus has changed" in run("run", "--data.path moved --resume true", status=2)
    monkeypatch.setattr("optimist.train.resumed_data.READING_VERSION", READING_VERSION + 1)
    said = run("run", "--data.path moved --resume true", status=2 if is_edited else 0)
    assert ("corpus has changed" if is_edited else "has corrected") in said


def test_a_config_of_version_1_is_the_same_run(optimist, version_1):
    optimist("pretrain", "--config", "whole/config.yaml", "--out_dir", "run", "--train.save_interval", 2)
    assert losses("run") == pytest.approx(version_1["whole"], abs=1e-4)
    stored, found = weights(".", "whole"), weights("run", "step-00000002")
    torch.testing.assert_close(found, stored, atol=1e-4, rtol=0)


def test_a_token_cache_of_version_1_holds_the_same_tokens(version_1):
    stored = WholeCorpusCache(Path("tokens"))
    fresh = tokenize(find_files("corpus.jsonl", DataArgs(), ""), Tokenizer(Path("whole")), Path("cache"))
    assert stored.tokens.tolist() == fresh.tokens.tolist() and stored.digest == fresh.digest
    assert stored.document_ends.tolist() == fresh.document_ends.tolist()


def test_a_study_result_of_version_1_opens(version_1):
    assert load_result(Path("study-run")).loss == json.loads(Path("study-run/result.json").read_text())["loss"]


def test_a_studys_results_of_version_1_make_a_report():
    results = json.loads((ROOT / "tests/stored/version-1/study-results.json").read_text())
    assert (
        results["format_version"] == 1 and "3.3252 ± 0.0" in write_report(upgrade_results(results), Path()).read_text()
    )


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
    for read, folder in ((WholeCorpusCache, "tokens"), (load_result, "study-run")):
        with pytest.raises(UsageError, match="has format 2, and this Optimist reads up to 1"):
            read(Path(folder))
    Path("new.yaml").write_text("format_version: 4")
    for words in (["generate", "whole"], ["pretrain", "--config", "new.yaml"]):
        assert "Upgrade it" in optimist(*words, status=2)


@pytest.mark.parametrize("name", INTERFACE)
def test_no_released_option_preset_or_optimizer_goes(optimist, name):
    offered = {"preset names": presets(), "optim": optim.__all__}.get(name)
    if offered is None:
        text = optimist(name, "--help_all" if name in ("pretrain", "finetune", "prepare") else "--help")
        offered = re.findall(r"^  (?:-h, )?(--[\w.]+)", text, re.MULTILINE)
    assert set(INTERFACE[name]) <= set(offered)
