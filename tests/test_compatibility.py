"""What a release stored or offered must go on working. Nothing in stored/ is ever rewritten; new versions add to it."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from conftest import ROOT, claim_version, losses, weights

import optim
from args import DataArgs, UsageError
from optimist.cli.main import COMMANDS
from optimist.config.sources import presets
from optimist.data.sources import find_files
from optimist.data.token_cache import TokenCache, tokenize
from optimist.data.tokenizer import Tokenizer
from optimist.study.report import write_report
from optimist.study.runs import load_result

STORED = Path(__file__).with_name("stored")


@pytest.fixture
def version_1():
    shutil.copytree(STORED / "version-1", ".", dirs_exist_ok=True)
    return json.loads(Path("expected.json").read_text())


@pytest.mark.parametrize(
    ("recipe", "name", "flags"),
    [("pretrain", "whole", []), ("pretrain", "sharded", []), ("finetune", "adapter", ["--checkpoint_dir", "whole"])],
)
def test_a_checkpoint_of_version_1_goes_on_as_it_did(optimist, version_1, recipe, name, flags):
    optimist(recipe, "--resume", name, "--out_dir", "run", *flags)
    assert losses("run", "step") == [3, 4, 5]
    assert losses("run") == pytest.approx(version_1[name][2:], abs=1e-4)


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
    Path("new.yaml").write_text("format_version: 2")
    for words in (["generate", "whole"], ["pretrain", "--config", "new.yaml"]):
        assert "Upgrade it" in optimist(*words, status=2)


def test_no_option_preset_or_optimizer_goes_and_none_comes_unlisted(optimist):
    offered = {
        command: re.findall(r"^  (?:-h, )?(--[\w.]+)", optimist(command, "--help"), re.MULTILINE)
        for command in COMMANDS
    }
    offered |= {"preset names": list(presets()), "optim": list(optim.__all__)}
    listed = yaml.safe_load((STORED / "interface.yaml").read_text())
    assert {name: sorted(names) for name, names in offered.items()} == {
        name: sorted(names) for name, names in listed.items()
    }
