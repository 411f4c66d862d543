"""`optimist plan`, the presets, and what `auto` chooses."""

import collections
import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from conftest import losses, metrics, sentences, write_jsonl
from helpers import SPLIT_PRESETS, build_model, shrunk
from hypothesis import given
from hypothesis import strategies as st

from optimist.config.sources import presets
from optimist.data.pretrain.windows import Windows
from optimist.data.sampler import Mixture, Sampler
from optimist.model.native.catalog import named_fields
from optimist.model.native.config import make_config
from optimist.planning.probe import fastest_that_fits


@pytest.fixture
def plan(optimist):
    def call(flags):
        return json.JSONDecoder().raw_decode(optimist("plan", "--json", *flags.split()))[0]

    return call


@pytest.mark.parametrize(("nodes", "ranks", "accumulation"), [(128, 128, 1), (124, 124, 2)])
def test_opt_175b_keeps_its_batch_on_1024_and_992_gpus(plan, nodes, ranks, accumulation):
    found = plan(f"--config pretrain/opt-175b --num_nodes {nodes} --at 1,2000,143052 --gpu a100")
    expected = dict(data_parallel_size=ranks, global_batch_size=1024, tokens_per_step=2_097_152, total_steps=143_052)
    assert found.items() >= dict(expected, gradient_accumulation_iters=accumulation, warmup_steps=2000).items()
    assert found["parameters"] == pytest.approx(174.6e9, rel=5e-4) and 5 < found["memory_gb_per_device"] < 80
    assert [at["lr"] for at in found["at"].values()] == pytest.approx([3e-5 / 2000, 3e-5, 6e-6])
    assert found["flops"] == pytest.approx(6 * 174.6e9 * 300e9, rel=0.04)
    assert found["hours"] == pytest.approx(found["flops"] / (8 * nodes * 312e12 * 0.4) / 3600)
    assert [any(text in warning for warning in found["warnings"]) for text in ("wastes a pass", "idle")] == [
        nodes == 124
    ] * 2


def test_tr10s_stages(plan):
    found = plan("--config pretrain/bigscience-tr10 --devices 8 --num_nodes 4 --at 6494,16022,16023,75080,75081")
    assert (found["warmup_steps"], found["first_full_batch_step"], found["decay_steps"]) == (6494, 16_023, 75_081)
    assert found["total_steps"] == 159_576 and found["parameters"] == pytest.approx(13.4e9, rel=0.01)
    assert [at["batch_size"] for at in found["at"].values()] == [80, 2032, 2048, 2048, 2048]
    assert found["at"]["75080"]["lr"] > found["at"]["75081"]["lr"] == 6e-6
    assert any("head size is 160" in warning for warning in found["warnings"])


@pytest.mark.parametrize(
    ("name", "parameters", "tokens_per_step", "rate"),
    [
        ("opt-125m", 125_239_296, 2**19, 6e-4),
        ("opt-1.3b", 1_315_758_080, 2**20, 2e-4),
        ("opt-6.7b", 6_658_473_984, 2**21, 1.2e-4),
    ],
)
def test_the_smaller_opts(plan, name, parameters, tokens_per_step, rate):
    last = 300 * 10**9 // tokens_per_step
    found = plan(f"--config pretrain/{name} --at {last}")
    assert (found["parameters"], found["tokens_per_step"], found["total_steps"]) == (parameters, tokens_per_step, last)
    assert abs(found["warmup_steps"] - 375e6 / tokens_per_step) < 1
    assert found["at"][str(last)]["lr"] == pytest.approx(rate / 10)


def test_a_plan_is_what_the_run_then_does(plan, run, tiny):
    flags = "--train.batch_ramp [2,4,12] --train.lr_warmup_samples 5"
    found = plan(f"--config {tiny} {flags} --at 1,2,3,4,5,6 --plot plan.png")
    assert f"{found['parameters']:,} parameters" in run("run", flags) and Path("plan.png").stat().st_size
    assert list(found["at"].values()) == [{"lr": row["lr"], "batch_size": row["batch_size"]} for row in metrics("run")]


@pytest.mark.parametrize(
    ("flags", "warning"),
    [
        ("--train.lr_decay_steps 1e9", "after the run"),
        ("--corpus_tokens 1e9", "repeats its data 3,000.0 times"),
        ("--train.micro_batch_size 512", "Try a smaller micro-batch"),
    ],
)
def test_it_warns(optimist, flags, warning):
    assert "warning" not in optimist("plan", "--config", "pretrain/tinyllama")
    assert warning in optimist("plan", "--config", "pretrain/tinyllama", *flags.split())


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--model_name pythia-14m", "--corpus_tokens"), ("--at 0", "steps from 1"), ("--at 9999", "past the run's last")],
)
def test_it_refuses(optimist, flags, message):
    assert message in optimist("plan", *flags.split(), status=2)


@pytest.mark.parametrize(("model", "strategy"), [("opt-125m", "ddp"), ("opt-6.7b", "hsdp"), ("opt-175b", "fsdp")])
def test_auto_shards_no_further_than_it_must(plan, model, strategy):
    found = plan(
        f"--model_name {model} --devices 8 --num_nodes 16 --train.global_batch_size 1024 --train.max_steps 999 "
        "--train.micro_batch_size auto --train.activation_checkpointing"
    )
    assert found["strategy"] == strategy and (model == "opt-175b" or found["memory_gb_per_device"] < 80)


@pytest.mark.parametrize(
    ("budget", "best_from", "expected"), [(1000, 64, 24), (100, 64, 8), (1000, 4, 4), (38, 64, 1), (1, 64, 1)]
)
def test_probing_takes_the_fastest_size_and_never_tries_one_that_would_not_fit(budget, best_from, expected):
    def measure(size):
        assert size == 1 or 20 + 10 * size <= budget
        return 1 + size * (1 if size <= best_from else 3), 20 + 10 * size

    assert fastest_that_fits(24, budget, 9, measure) == expected


def test_opts_logits_are_transformers():
    torch.manual_seed(0)
    sizes = dict(num_hidden_layers=2, hidden_size=32, num_attention_heads=4, ffn_dim=128, word_embed_proj_dim=32)
    theirs = transformers.OPTForCausalLM(transformers.OPTConfig(**sizes, max_position_embeddings=24, vocab_size=96))
    for param in theirs.parameters():
        param.data.add_(0.1 * torch.randn_like(param))
    decoder = theirs.eval().model.decoder
    modules = {"transformer.wte": [decoder.embed_tokens], "transformer.wpe": [decoder.embed_positions]}
    modules |= {"transformer.ln_f": [decoder.final_layer_norm], "lm_head": [theirs.lm_head]}
    for index, layer in enumerate(decoder.layers):
        attention = layer.self_attn
        parts = {"norm_1": [layer.self_attn_layer_norm], "norm_2": [layer.final_layer_norm], "mlp.fc": [layer.fc1]}
        parts |= {"attn.qkv": [attention.q_proj, attention.k_proj, attention.v_proj], "attn.proj": [attention.out_proj]}
        modules |= {
            f"transformer.h.{index}.{name}": found for name, found in {**parts, "mlp.proj": [layer.fc2]}.items()
        }
    small = dict(n_layer=2, n_embd=32, n_head=4, block_size=24, vocab_size=96)
    ours = build_model(make_config(named_fields("opt-125m") | small), 24, seed=0).eval()
    for name, param in ours.named_parameters():
        owner, _, kind = name.rpartition(".")
        param.data = torch.cat([getattr(module, kind).data for module in modules[owner]])
    ids = torch.randint(96, (3, 24))
    torch.testing.assert_close(ours(ids), theirs(ids).logits)


def test_opt_has_megatrons_initial_scales():
    block = build_model(make_config(named_fields("opt-125m") | dict(n_layer=2, vocab_size=16)), 8, 0).transformer.h[0]
    found = [module.weight.std().item() for module in (block.attn.qkv, block.attn.proj, block.mlp.fc, block.mlp.proj)]
    assert found == pytest.approx([0.006, 0.003, 0.006, 0.003], rel=0.01)


@pytest.mark.parametrize(
    "name",
    [
        name
        for name in presets()
        if name.startswith(("pretrain", "trainit")) and name not in SPLIT_PRESETS and "pipeline" not in name
    ],
)
def test_each_preset_trains(optimist, tiny, name):
    optimist("pretrain", *shrunk(name, tiny).split(), "--out_dir", "run")
    initial, final = losses("run", "val_loss")
    assert losses("run", "step") == [0, 1, 2, 3, 4] and final < initial - 1e-3
    assert name != "pretrain/pythia-14m" or 3.5 < final < 4.5  # its learning rate is far above the others'


@given(st.lists(st.sampled_from([0.05, 0.3, 1, 2, 7]), min_size=2, max_size=5), st.integers(1, 400))
def test_every_start_of_a_mixture_is_in_proportion_and_skips_no_sample(weights, length):
    mixture = Sampler(Mixture({str(index): [None] for index in range(len(weights))}, weights), seed=0)
    taken = collections.defaultdict(list)
    for name, before in map(mixture.locate, range(length)):
        taken[name].append(before)
    for index, weight in enumerate(weights):
        assert taken[str(index)] == list(range(len(taken[str(index)])))
        assert abs(len(taken[str(index)]) - length * weight / sum(weights)) <= len(weights) / 2


def test_a_mixed_batch_holds_each_sources_own_samples():
    sources = {"low": Windows(np.arange(7), 1), "high": Windows(np.arange(100, 103), 1)}
    batch = Sampler(Mixture(sources, [3, 1]), seed=0).batch(range(8))
    assert sorted(batch.inputs.flatten()) == [0, 1, 2, 3, 4, 5, 100, 101] and batch.tokens == 8


def test_a_mixture_trains_by_its_weights_and_validates_each_corpus(run, optimist):
    write_jsonl(Path("prose.jsonl"), sentences(200))
    write_jsonl(Path("digits.jsonl"), [" ".join(map(str, range(start, start + 30))) for start in range(200)])
    for weight in (9, 0.1):
        Path("mix.yaml").write_text(
            f"data.path: [{{path: prose.jsonl, weight: {weight}}}, {{path: digits.jsonl, weight: 1}}]"
        )
        output = run(f"run-{weight}", "--config mix.yaml")
    assert "prose.jsonl (9%), digits.jsonl (91%)" in output
    prose, digits = (metrics(f"run-{weight}")[-1] for weight in (9, 0.1))
    assert prose["val_loss/prose.jsonl"] < digits["val_loss/prose.jsonl"]
    assert prose["val_loss/digits.jsonl"] > digits["val_loss/digits.jsonl"]
    assert "corpus has changed" in run("run-9", "--config mix.yaml --resume true", status=2)
    warnings = optimist("plan", "--config", "mix.yaml", "--train.max_tokens", 40_000)
    assert "repeats digits.jsonl" in warnings and "repeats prose.jsonl" not in warnings


def test_a_step_above_the_clip_norm_can_be_skipped(run):
    run("plain", "--optim.learning_rate 0")
    norms = losses("plain", "grad_norm")
    limit = sorted(norms)[4] * 1.0001
    run("run", f"--optim.learning_rate 0 --optim.max_norm {limit} --optim.skip_above_max_norm")
    assert [row.get("skipped") for row in metrics("run")] == [
        "gradient above max_norm" if n > limit else None for n in norms
    ]
    assert "above optim.max_norm" in run("never", "--optim.max_norm 1e-3 --optim.skip_above_max_norm", status=1)


def test_the_loss_scale_grows_after_its_window_and_stops_at_its_floor(run):
    run("fp32")
    run("grows", "--precision 16-mixed --loss_scale.initial 1 --loss_scale.window 2 --loss_scale.applies_to sum")
    assert losses("grows", "loss_scale") == [1, 1, 2, 2, 4, 4]
    assert losses("grows", "grad_norm") == pytest.approx(losses("fp32", "grad_norm"), rel=0.02)
    run("floor", "--precision 16-mixed --loss_scale.initial 4e12 --loss_scale.floor 1e12", status=1)
    assert losses("floor", "loss_scale") == [4e12, 2e12, 1e12, 1e12, 1e12, 1e12]


def test_recomputing_activations_changes_nothing_even_with_dropout(run):
    run("kept", "--model_config.dropout 0.2")
    run("recomputed", "--model_config.dropout 0.2 --train.activation_checkpointing")
    assert metrics("kept") == metrics("recomputed")
