"""A longer context, in a branch or from a checkpoint's weights."""

import json
import re
from pathlib import Path

import pytest
import tiny_models
import torch
import transformers
import yaml
from conftest import assert_same_run, losses, sentences, write_jsonl
from helpers import ONE_STEP

import optimist as api
from optimist.model.loading.long_context import scaled_base

SHORT = "--train.max_seq_length 32 --train.global_batch_size 8 --optim.schedule wsd --optim.min_lr 0"
LONG = "--train.max_seq_length 128"


@pytest.fixture
def extend(optimist):
    def call(source, out_dir, flags="", status=0):
        return optimist("pretrain", "--resume", source, "--out_dir", out_dir, *f"{LONG} {flags}".split(), status=status)

    return call


def test_the_slowest_pair_that_turned_once_still_does():
    base = scaled_base(10_000, 4096, 32_768)
    share = torch.tensor(4096 / (2 * torch.pi)).log() / torch.tensor(10_000.0).log()  # of the way along the pairs
    assert base == 192_000 and 2 * torch.pi * base**share == pytest.approx(32_768, rel=0.01)


@pytest.mark.parametrize("backend", ["native", "transformers"])
@pytest.mark.parametrize("method", ["base", "yarn", "none"])
@pytest.mark.newest
def test_transformers_agrees_with_the_export_beyond_the_old_length(run, extend, optimist, backend, method):
    run("short", f"{SHORT} --model_backend {backend}")
    extend("short", "long", f"--rope_scaling {method}")
    optimist("export", "long", "exported")
    theirs, ids = transformers.AutoModelForCausalLM.from_pretrained("exported"), torch.arange(128)[None]
    rope = {"rope_type": "default", "rope_theta": scaled_base(1e4, 32, 128) if method == "base" else 1e4}
    rope |= dict(rope_type="yarn", factor=4, original_max_position_embeddings=32) if method == "yarn" else {}
    assert theirs.config.rope_parameters.items() >= rope.items() and theirs.config.max_position_embeddings == 128
    torch.testing.assert_close(api.load("long").module()(ids), theirs(ids).logits, atol=1e-4, rtol=0)


def test_a_finished_run_gets_a_short_decay_at_the_same_tokens_in_a_step(run, extend):
    run("short", f"{SHORT} --train.max_steps 60 --data.split_by position")
    output = extend("short", "long")
    assert losses("long", "step") == [61, 62, 63] and losses("long", "tokens") == [256 * step for step in (61, 62, 63)]
    assert (
        losses("long", "lr") == pytest.approx([0.001 * 2 / 3, 0.001 / 3, 0]) and losses("long", "batch_size") == [2] * 3
    )
    assert "extended from 32 to 128 tokens" in output and "about 100% of the tokens to come" in output
    extend("short", "longer", "--train.max_tokens 17920")
    assert losses("longer", "step") == list(range(61, 71)) and losses("longer", "lr")[0] == pytest.approx(0.0009)


def test_it_keeps_the_optimizer_state_and_says_what_was_seen(run, extend):
    run("short", f"{SHORT} --train.save_interval 4")
    output = extend("short/step-00000004", "long")
    extend("short/step-00000004", "fresh", "--fresh_optimizer true")
    assert losses("long", "lr") == losses("short", "lr")[4:]
    assert losses("long")[0] == losses("fresh")[0] and losses("long")[1] != losses("fresh")[1]
    tokens = len(api.prepare(api.load_config("pretrain", "short/config.yaml")).training_samples(1))
    assert int(re.search(r"about (\d+)% of the tokens", output)[1]) == pytest.approx(100 * 4 * 256 / tokens, abs=1)


@pytest.mark.parametrize("backend", ["native", "transformers"])
def test_an_extended_run_resumes_with_the_options_that_it_began_with(run, optimist, backend):
    short = f"{SHORT} --model_backend {backend} --model_config.rope_base 5000"
    run("short", f"{short} --train.max_steps 2")
    run("whole", f"{short} {LONG} --resume short")
    run("parts", f"{short} {LONG} --resume short {ONE_STEP}", status=75)
    run("parts", f"{short} {LONG} --resume true {ONE_STEP}", status=75)
    optimist("pretrain", "--out_dir=parts", "--resume=true")
    assert_same_run("whole", "parts")


def test_a_second_extension_goes_on_with_yarn_and_a_given_base_is_used(run, extend):
    run("short", SHORT)
    extend("short", "yarn", "--rope_scaling yarn")
    assert "YaRN by a factor of 8" in extend("yarn", "again", "--train.max_seq_length 256")
    extend("short", "given", "--model_config.rope_base 777")
    assert yaml.safe_load(Path("given/final/model_config.yaml").read_text())["rope_base"] == 777


def test_a_published_model_is_extended_from_its_weights(optimist, tune):
    tiny_models.build("llama", "model")
    before = json.loads(Path("model/config.json").read_text())["max_position_embeddings"]
    flags = f"--initial_checkpoint_dir model --data.path {write_jsonl('a.jsonl', sentences(900))} --logger_name none"
    flags += f" --train.max_seq_length {2 * before} --train.max_steps 1 --train.global_batch_size 1 --eval.max_iters 1"
    assert "RoPE base raised" in optimist("plan", *flags.split())
    assert "RoPE base raised" in optimist("pretrain", *flags.split(), "--out_dir=run", "--eval.max_new_tokens=0")
    assert api.load("run").module().context_length() == 2 * before
    assert "--rope_scaling base" in tune("refused", "--train.max_seq_length 512", status=2)
    assert "YaRN" in tune("tuned", "--train.max_seq_length 512 --rope_scaling yarn --lora.r 2")


def test_each_refusal_names_a_way_that_works(run, extend, optimist, tune):
    run("short", f"{SHORT} {ONE_STEP}", status=75)
    advice = re.search(r"branch with (.*) NEW_FOLDER", extend("true", "short", status=2))[1]
    optimist("pretrain", *advice.split(), "long", *LONG.split())
    assert "model_config" not in optimist("evaluate", "long", "--train.max_seq_length=999", status=2)
    assert "n_layer" in extend("short", "deeper", "--model_config.n_layer 3", status=2)
    assert "stays within" in tune("tuned", "--rope_scaling yarn", status=2)
    run("learned", f"{SHORT} --model_config.learned_positions true")
    assert "learned positions" in extend("learned", "no", status=2)
