"""An adapter outlasts whatever happens to the run that it started from."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from conftest import metrics
from helpers import IDS, ONE_STEP, names_in

import optimist as api

BACKENDS = ["auto", pytest.param("transformers", marks=pytest.mark.slow)]


def logits(folder):
    with torch.no_grad():
        return api.load(folder).module(IDS.size(1))(IDS)


@pytest.fixture
def pretrained(base):
    return shutil.copytree(base.parent, "pretrained")


@pytest.mark.parametrize("backend", BACKENDS)
def test_extending_or_deleting_the_bases_run_changes_nothing(pretrained, tune, optimist, backend):
    flags = f"--checkpoint_dir pretrained --lora.r 2 --model_backend {backend}"
    assert "as hard links" in tune("whole", flags)
    (kept,) = Path("whole").glob("base-*")
    assert (kept / "lit_model.pth").stat().st_nlink > 1 and not names_in(kept, "*.pt")
    tune("parts", f"{flags} {ONE_STEP}", status=75)
    expected = logits("whole")

    optimist("pretrain", "--resume", "pretrained", "--train.max_steps", 22)
    assert torch.equal(logits("whole"), expected)
    tune("parts", f"{flags} --resume true {ONE_STEP}", status=75)
    shutil.rmtree("pretrained")
    tune("parts", f"{flags} --resume true")
    Path("whole").rename("moved")
    assert metrics("parts") == metrics("moved")
    assert torch.equal(logits("parts"), expected) and torch.equal(logits("moved"), expected)


def test_an_adapter_on_an_adapter_needs_neither_earlier_run_nor_its_own_machine(pretrained, tune, optimist):
    tune("first", "--checkpoint_dir pretrained --lora.r 2")
    tune("second", "--checkpoint_dir first --lora.r 4 --mirror mirror")
    expected = logits("second")
    for folder in ("pretrained", "first", "second"):
        shutil.rmtree(folder)
    optimist("finetune", "--out_dir", "restored", "--mirror", "mirror", "--resume", "true")
    assert torch.equal(logits("restored"), expected)


def test_a_branch_of_an_adapters_run_has_its_own_base(pretrained, tune, optimist):
    tune("first", "--checkpoint_dir pretrained --lora.r 2")
    shutil.rmtree("pretrained")
    optimist("finetune", "--resume", "first/final", "--out_dir", "branch", "--train.max_steps", 8)
    expected = logits("branch")
    shutil.rmtree("first")
    assert torch.equal(logits("branch"), expected)


def test_a_copy_is_announced_where_links_are_impossible(pretrained, tune, monkeypatch):
    def cross_device(*_, **__):
        raise OSError(18, "Invalid cross-device link")

    monkeypatch.setattr(os, "link", cross_device)
    assert "as a copy of" in tune("run", "--checkpoint_dir pretrained --lora.r 2")
    expected = logits("run")
    shutil.rmtree("pretrained")
    assert torch.equal(logits("run"), expected)


def test_a_users_own_folder_is_only_referred_to(base, tune):
    shutil.copytree(base, "model")
    tune("run", "--checkpoint_dir model --lora.r 2")
    assert not names_in("run", "base-*")


@pytest.mark.slow
def test_peft_loads_an_exported_adapter_once_both_runs_are_gone(pretrained, tune, optimist):
    import peft

    tune("run", "--checkpoint_dir pretrained --lora.r 2")
    expected = logits("run")
    optimist("export", "run", "exported", "--format", "peft")
    shutil.rmtree("pretrained")
    shutil.rmtree("run")
    found = peft.AutoPeftModelForCausalLM.from_pretrained("exported")(IDS).logits
    torch.testing.assert_close(found, expected[..., : found.size(-1)], atol=1e-4, rtol=0)


def test_a_checkpoint_that_was_fetched_alone_is_kept_too(base, tune, optimist):
    shutil.copytree(base.with_name("step-00000020"), "fetched/step-00000020")
    shutil.copy(base / "config.yaml", "fetched")
    tune("run", "--checkpoint_dir fetched/step-00000020 --lora.r 2")
    expected = logits("run")
    optimist(
        "pretrain", "--resume", "true", "--out_dir", "fetched", "--train.max_steps=21", "--train.keep_checkpoints=1"
    )
    assert not Path("fetched/step-00000020").exists() and torch.equal(logits("run"), expected)
