"""What a run from trained weights derives: the learning rate, LoRA's settings and the validation interval."""

import json
import re
from pathlib import Path

import pytest
import torch
import yaml
from conftest import assert_same_run, instructions, losses, metrics, weights, write_rows
from helpers import ONE_STEP, written
from model_helpers import build, loaded

import optimist as api

QUIET = ["--logger_name", "none", "--eval.max_new_tokens", 0]


def saved(folder):
    return yaml.safe_load(Path(folder, "config.yaml").read_text())


@pytest.fixture
def rate(optimist):
    """The peak of a plan, for a published Llama of that shape whose weights are not here."""

    def call(width, layers, *flags, steps=100):
        shape = dict(hidden_size=width, intermediate_size=4 * width, num_hidden_layers=layers, num_attention_heads=8)
        written("llama/config.json", json.dumps(shape | {"model_type": "llama", "vocab_size": 1000}))
        words = ["--checkpoint_dir", "llama", "--train.max_steps", steps, "--train.lr_warmup_steps", 1, *flags]
        return json.JSONDecoder().raw_decode(optimist("plan", *words, "--at", 1, "--json"))[0]["at"]["1"]["lr"]

    return call


def test_large_models_take_the_published_rates(rate):
    assert rate(4096, 32) == rate(2048, 16, steps=10_000) == 1e-5
    assert rate(4096, 32, "--lora.r", 8) == rate(4096, 32, "--lora.r", 64) == pytest.approx(3.2e-4)
    assert rate(4096, 32, "--objective.name", "dpo") == pytest.approx(1e-6)
    assert rate(4096, 32, "--objective.name", "dpo", "--lora.r", 8) == pytest.approx(1.1e-5)


def test_the_rate_falls_with_width_length_and_loras_scale(rate):
    assert rate(512, 4) > rate(1024, 4) > rate(1536, 4) > 1e-5
    assert rate(512, 4, steps=3200) == pytest.approx(rate(512, 4) / 2)
    assert rate(512, 4, "--lora.r", 8, "--lora.alpha", 128) == pytest.approx(rate(512, 4, "--lora.r", 8) / 2, rel=0.05)


@pytest.mark.parametrize("backend", ["native", "transformers"])
def test_a_published_models_rate_follows_its_weights_in_the_run_and_the_plan(optimist, backend):
    build("llama")
    matrices = [param for param in loaded("model").model.layers.parameters() if param.ndim == 2]
    expected = 4e-3 * torch.cat([param.flatten() for param in matrices]).abs().mean().item()
    words = ["--checkpoint_dir", "model", "--data.path", "rows.jsonl", "--model_backend", backend, *QUIET]
    optimist("finetune", *words, "--out_dir", "run")
    used = saved("run")["optim"]["learning_rate"]
    assert used == pytest.approx(expected, rel=0.05) and f"{used:g}" in optimist("plan", *words)


@pytest.mark.parametrize("flags", [[], ["--lora.r", 8]])
def test_a_model_pretrained_here_learns_with_no_settings_and_so_does_its_finetuned_form(optimist, base, flags):
    data = ["--data.path", write_rows("rows.jsonl", instructions(200)), *QUIET]
    optimist("finetune", base, *data, *flags, "--out_dir", "run")
    first, *_, last = losses("run", "val_loss")
    assert last < first - 0.1
    optimist("finetune", "run", *data, *flags, "--out_dir", "again")
    assert saved("again")["optim"]["learning_rate"] == saved("run")["optim"]["learning_rate"] > 1e-3


@pytest.mark.parametrize("backend", ["native", "transformers"])
@pytest.mark.parametrize(
    ("flags", "adapted"),
    [("", "q k v o gate up down"), ("--lora.mlp false", "q k v o"), ("--lora.key true", "q k v")],
)
def test_lora_adapts_every_block_matrix_unless_targets_are_given(finetune, optimist, backend, flags, adapted):
    build("llama")
    finetune("run", f"--lora.r 2 --model_backend {backend} {flags}")
    optimist("export", "run", "merged")
    before, after = loaded("model").state_dict(), loaded("merged").state_dict()
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert sorted(re.search(r"(\w+)_proj", name)[1] for name in changed) == sorted(adapted.split() * 2)


def test_the_validation_interval_follows_the_length(tune):
    tune("run", "--train.max_steps 30")
    assert [row["step"] for row in metrics("run") if "val_loss" in row] == list(range(0, 31, 3))


@pytest.fixture
def continued(optimist, base, tiny):
    def call(out_dir, *flags, status=0):
        data = ["--data.path", tiny.with_name("corpus.jsonl"), "--train.max_seq_length", 16, *QUIET]
        length = ["--train.global_batch_size", 8, "--train.max_steps", 6, "--out_dir", out_dir]
        return optimist("pretrain", "--initial_checkpoint_dir", base, *data, *length, *flags, status=status)

    return call


def test_continued_pretraining_takes_finetunings_defaults_and_names_its_start(continued, base):
    assert re.search(rf"^Start +{re.escape(str(base))}$", continued("run"), re.MULTILINE)
    assert saved("run")["optim"]["name"] == "adamw" and losses("run", "step")[0] == 0


def test_continued_pretraining_with_lora_resumes_and_merges(continued, optimist, base):
    continued("whole", "--lora.r", 2)
    continued("parts", "--lora.r", 2, *ONE_STEP.split(), status=75)
    optimist("pretrain", "--resume", "parts")
    assert_same_run("whole", "parts")
    assert all("lora" in name for name in weights("whole"))
    optimist("export", "whole", "merged")
    ids = torch.arange(20)[None]
    torch.testing.assert_close(loaded("merged")(ids).logits, api.load("whole").module()(ids), atol=1e-4, rtol=1e-4)
    assert not torch.allclose(api.load(base).module()(ids), api.load("whole").module()(ids), atol=1e-3)


def test_lora_needs_weights_to_adapt(run):
    assert "--initial_checkpoint_dir" in run("run", "--lora.r 2", status=2)


def test_a_releases_config_keeps_its_split_and_its_adapter(optimist, base):
    config = {"checkpoint_dir": str(base), "lora": {"r": 2}, "data": {"path": None}, "train": {"max_steps": 1}}
    for version in (2, 3):
        written(f"{version}.yaml", yaml.safe_dump(config | {"format_version": version}))
    optimist("finetune", "--config", "2.yaml", *QUIET, "--out_dir", "run")
    found = saved("run")
    assert found["data"]["split_by"] == "position" and found["eval"]["weight_by"] == "tokens"
    assert [found["lora"][key] for key in ("alpha", "query", "key", "value", "mlp")] == [16, True, False, True, False]
    assert "data.path is not set" in optimist("finetune", "--config", "3.yaml", "--out_dir", "new", status=2)
