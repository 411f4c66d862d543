"""What 212bcfb stored, as scripts/store_release_samples.py had it write it. It gave no place an id."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
from conftest import ROOT, claim_version, losses
from helpers import contents, names_in, run_id, written
from store_release_samples import STUDY_FLAGS, WORKSPACE

from optimist.data.finetune.cache import ExampleCache, is_intact
from optimist.data.pretrain.shard import Shard
from optimist.data.ranges import RangeReader

STORED = ROOT / "tests/stored/212bcfb"
EXPECTED = json.loads((STORED / "expected.json").read_text())
ADAPTERS = ["native-adapter", pytest.param("transformers-adapter", marks=pytest.mark.slow)]


@pytest.fixture(autouse=True)
def samples(monkeypatch):
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    monkeypatch.setenv("OPTIMIST_CACHE", "cache")


@pytest.fixture
def loss(optimist):
    def evaluate(*words):
        said = optimist("evaluate", *words, "--data.path", "text-1.jsonl", "--json")
        return json.JSONDecoder().raw_decode(said)[0]["loss"]

    return evaluate


def test_a_run_is_extended_and_keeps_its_finished_model_and_the_users_files(optimist, loss):
    assert loss("run") == pytest.approx(EXPECTED["run"], abs=1e-5)
    written("run/step-00000004/note.txt", "mine")
    optimist("pretrain", "--resume", "run", "--train.max_steps", 8)
    assert losses("run", "step")[-1] == 8 and names_in("run/step-00000004") == ["note.txt"] and run_id("run")
    assert loss("run/final-00000004") == pytest.approx(EXPECTED["run"], abs=1e-5)


def as_if_trained_here(run):
    """Only the absolute path of its base changes, with the checksums that cover it."""
    for path in Path(run).glob("*/adapter.yaml"):
        path.write_text(path.read_text().replace(str(WORKSPACE), str(Path.cwd())))
        manifest = json.loads(path.with_name("checkpoint.json").read_text())
        manifest["files"][path.name] = hashlib.sha256(path.read_bytes()).hexdigest()
        path.with_name("checkpoint.json").write_text(json.dumps(manifest))
        claim_version(path.parent, 1)


@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_finds_its_base_after_that_was_extended_and_keeps_it_once_it_trains(optimist, loss, name):
    assert loss(name, "--base", "run") == pytest.approx(EXPECTED[name], abs=1e-5)
    as_if_trained_here(name)
    optimist("pretrain", "--resume", "run", "--train.max_steps", 8)
    assert loss(name) == pytest.approx(EXPECTED[name], abs=1e-5)
    optimist("finetune", "--resume", name, "--train.max_steps", 6)
    shutil.rmtree("run")
    assert loss(f"{name}/final-00000004") == pytest.approx(EXPECTED[name], abs=1e-5)


def test_a_dpo_run_ends_as_it_would_have(optimist):
    optimist("finetune", "--resume", "dpo")
    assert losses("dpo")[1:] == pytest.approx(EXPECTED["dpo"], abs=1e-5)


@pytest.mark.parametrize("out_dir", ["mirrored", "new-machine"])
def test_a_mirror_goes_on_with_its_run_or_without_it(optimist, out_dir):
    optimist("pretrain", "--out_dir", out_dir, "--resume", "true", "--mirror", "mirror")
    assert losses(out_dir) == pytest.approx(EXPECTED["mirrored"], abs=1e-5)
    assert contents("mirror/final") == contents(f"{out_dir}/final") and run_id("mirror") == run_id(out_dir)


def test_a_mirror_is_refused_to_another_run(optimist):
    assert "already holds a run" in optimist("pretrain", "--resume", "run", "--mirror", "mirror", status=2)
    assert contents("mirror") == contents(STORED / "mirror") and contents("run") == contents(STORED / "run")


def test_both_caches_hold_what_is_made_today(optimist):
    """A cache's key has the files' paths and times, so a copy is never found again. Its content still compares."""
    optimist("pretrain", "--config", "run/config.yaml", "--out_dir", "again", "--data.cache_dir", "new")
    optimist("finetune", "--resume", "native-adapter", "--data.cache_dir", "new")

    def tokens(cache):
        (shard,) = map(Shard, Path(cache).glob("shards/*/*.tokens"))
        return shard.path.parent.name, shard.read(RangeReader(), 0, shard.data_bytes)

    def examples(cache):
        return {ExampleCache(folder).all_samples().digest() for folder in Path(cache).glob("examples/[!.]*")}

    assert tokens("cache") == tokens("new")
    assert all(map(is_intact, Path("cache/examples").iterdir())) and set() < examples("new") < examples("cache")


@pytest.mark.slow
@pytest.mark.plots
def test_a_study_reuses_its_runs_and_is_refused_to_another(optimist):
    command = ["compare", "--config", "study.yaml", "--out_dir", "study", "--workers", 1, *STUDY_FLAGS.split()]
    assert "another study's" in optimist(*command, "--train.max_steps", 3, status=2)
    assert contents("study") == contents(STORED / "study")
    optimist(*command)
    before, after = (json.loads((folder / "study/results.json").read_text()) for folder in (STORED, Path()))
    assert after["comparisons"] == before["comparisons"]
    assert contents("study/runs") == contents(STORED / "study/runs")
