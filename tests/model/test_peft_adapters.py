"""Adapters that peft wrote, as starting points."""

import shutil
from pathlib import Path

import peft
import pytest
import torch
from conftest import assert_same_run
from helpers import ONE_STEP
from model_helpers import amend, build, first_and_last, loaded, loss_of

SETTINGS = {
    "plain": dict(target_modules=["q_proj", "v_proj"]),
    "patterns": dict(
        target_modules="all-linear", use_rslora=True, rank_pattern={"k_proj": 2}, layers_to_transform=None
    ),
    "dora": dict(target_modules=["o_proj"], use_dora=True, layers_to_transform=[1]),
    "copies": dict(target_modules=["q_proj"], modules_to_save=["lm_head", "embed_tokens"]),
    "tables": dict(target_modules=["embed_tokens", "lm_head"]),
}


def save_adapter(model_type="llama", rows=None, **settings):
    base = loaded(build(model_type))
    if rows:
        base.resize_token_embeddings(rows, mean_resizing=False)
    torch.manual_seed(0)
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, lora_alpha=12, task_type="CAUSAL_LM", **settings))
    for param in (param for param in model.parameters() if param.requires_grad):
        param.data += 0.05 * torch.randn_like(param)
    model.save_pretrained("adapter")
    return loss_of(model.eval())


@pytest.mark.parametrize("kind", SETTINGS)
def test_an_adapter_is_trained_further_and_stays_an_adapter_of_its_base(finetune, optimist, kind):
    expected = save_adapter(**SETTINGS[kind])
    finetune("run", model="adapter")
    finetune("parts", ONE_STEP, "adapter", status=75)
    optimist("finetune", "--out_dir", "parts", "--resume", "true")
    assert_same_run("run", "parts")
    before, after = first_and_last("run")
    optimist("export", "run", "merged")
    optimist("export", "run", "next", "--format", "peft")
    assert before == expected and after < before - 0.05
    assert after == loss_of(loaded("merged")) and after == loss_of(loaded("model", "next"))


def test_an_adapter_brings_its_grown_embedding(finetune, optimist):
    expected = save_adapter(rows=325, **SETTINGS["plain"])
    finetune("run", model="adapter")
    optimist("export", "run", "merged")
    assert first_and_last("run") == (expected, loss_of(loaded("merged"))) and loaded("merged").config.vocab_size == 325


def test_an_adapter_is_merged_for_full_finetuning_and_takes_a_4_bit_base(finetune):
    expected = save_adapter("gpt2", target_modules=["c_attn"], fan_in_fan_out=True)
    assert "The adapter is merged" in finetune("full", "--lora.r 0", "adapter")
    assert first_and_last("full")[0] == expected
    assert "its blocks in bnb.nf4" in finetune("small", "--quantize bnb.nf4", "adapter")
    assert first_and_last("small")[0] == pytest.approx(first_and_last("full")[0], abs=0.2)


def test_what_cannot_be_continued_is_refused_with_the_fix(finetune):
    save_adapter(**SETTINGS["plain"])
    assert "has rank 4" in finetune("a", "--lora.r 8", "adapter", status=2)
    assert "needs the transformers backend" in finetune("a", "--model_backend native", "adapter", status=2)
    assert "keeps the layers that it adapts" in finetune("a", "--lora.mlp", "adapter", status=2)
    assert "which cannot change" in finetune("a", "--lora.alpha 3", "adapter", status=2)
    original = Path("adapter/adapter_config.json").read_text()
    for changes, message in [
        (dict(peft_type="IA3"), "not LoRA"),
        (dict(init_lora_weights="pissa"), "changes the base"),
        (dict(target_modules=["q_proj"]), "for which its base has no layer"),
        (dict(target_modules=["q_proj", "k_proj", "v_proj"]), "the adapter lacks"),
    ]:
        amend("adapter/adapter_config.json", **changes)
        assert message in finetune("a", model="adapter", status=2)
        Path("adapter/adapter_config.json").write_text(original)
    shutil.move("model", "moved")
    assert "correct base_model_name_or_path" in finetune("a", model="adapter", status=2)
