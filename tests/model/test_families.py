"""The native model against transformers' eager attention, for every family that it claims."""

import copy
import inspect
import json
import re
import warnings

import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import transformers

from args import LoraArgs, UsageError
from optimist.model.adapters import lora
from optimist.model.hf.fused_layers import fuse_layers
from optimist.model.loading.state_dict import as_lazy
from optimist.model.native import families, naming
from optimist.model.native.catalog import named_fields
from optimist.model.native.config import make_config
from optimist.model.native.gpt import GPT
from optimist.model.native.peft_export import save_for_peft
from optimist.model.spec import Origin

IDS = torch.randint(48, (2, 14), generator=torch.Generator().manual_seed(0))
SIZES = dict(vocab_size=48, hidden_size=32, num_hidden_layers=2, num_attention_heads=4, max_position_embeddings=32)
SIZES |= dict(pad_token_id=None, bos_token_id=None, eos_token_id=None)
GROUPED = dict(intermediate_size=24, num_key_value_heads=2)
WIDE = GROUPED | dict(head_dim=12)
WINDOW = dict(sliding_window=5)
QWEN_WINDOW = WINDOW | dict(use_sliding_window=True, max_window_layers=1)
GEMMA = WIDE | WINDOW | dict(query_pre_attn_scalar=7)
LINEAR = dict(rope_type="linear", factor=8.0)
LLAMA3 = dict(rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)
LLAMA3 |= dict(original_max_position_embeddings=16)
MODELS = {
    "llama": WIDE,
    "llama, as 3.2": WIDE | dict(rope_scaling=LLAMA3, rope_theta=500.0, tie_word_embeddings=True),
    "llama, linear": GROUPED | dict(rope_scaling=dict(type="linear", factor=2.0), attention_bias=True, mlp_bias=True),
    "llama, fractional": GROUPED | dict(rope_scaling=LINEAR | dict(factor=2.5), hidden_act="gelu"),
    "mistral": WIDE | WINDOW,
    "qwen2": GROUPED | QWEN_WINDOW,
    "qwen3": WIDE | QWEN_WINDOW,
    "gemma": WIDE | dict(num_key_value_heads=1),
    "gemma2": GEMMA | dict(attn_logit_softcapping=2.0, final_logit_softcapping=3.0),
    "gemma3_text": GEMMA | dict(sliding_window_pattern=2, rope_scaling=LINEAR, rope_local_base_freq=100.0),
    "gemma3_text, only local": GEMMA,
    "phi3": GROUPED | WINDOW | dict(partial_rotary_factor=0.75),
    "olmo2": GROUPED,
    "olmo": GROUPED,
    "phi": GROUPED,
    "stablelm": GROUPED | dict(use_qkv_bias=True),
    "gpt_neox": dict(intermediate_size=24, rotary_emb_base=100),
    "gpt2": {},
    "opt": dict(ffn_dim=24),
    "falcon": {},
    "falcon, as 40B": dict(new_decoder_architecture=True, num_kv_heads=2),
    "falcon, as 11B": dict(new_decoder_architecture=True, num_kv_heads=2, num_ln_in_parallel_attn=1),
    "falcon, sequential": dict(multi_query=False, parallel_attn=False, bias=True),
    "mixtral": WIDE | WINDOW | dict(num_local_experts=4),
    "qwen3_moe": WIDE | dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16, norm_topk_prob=True),
}
VISION = dict(
    hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1, image_size=8, patch_size=2
)
NOISE = torch.randn(2**14, generator=torch.Generator().manual_seed(1))


def source_of(model, **changes):
    return {"model_type": model.partition(",")[0], **SIZES, **MODELS[model], **changes}


def randomize(parameters):
    """Large enough for positions, norms and soft caps to matter."""
    for index, weight in enumerate(parameters):
        weight.data.copy_(NOISE[97 * index :][: weight.numel()].view_as(weight) * 0.2 + float(weight.ndim == 1))


def build(source):
    settings = transformers.AutoConfig.for_model(**copy.deepcopy(source))
    model = transformers.AutoModelForCausalLM.from_config(settings, attn_implementation="eager")
    randomize(model.parameters())
    return model.eval()


def convert(source, theirs):
    ours = GPT(make_config(families.from_transformers(source)))
    ours.load_state_dict(dict(naming.from_transformers(source["model_type"], ours.config, theirs.state_dict())))
    return ours.eval()


def export_and_load(ours, source, folder):
    weights = {k: v for k, v in ours.state_dict().items() if k != "lm_head.weight" or not ours.config.tie_embeddings}
    converted = naming.to_transformers(source["model_type"], ours.config, weights)
    safetensors.torch.save_file({k: v.contiguous().clone() for k, v in converted.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(source))
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values())
    return model


def assert_close(found, expected, label=""):
    torch.testing.assert_close(found, expected, atol=5e-5, rtol=1e-4, msg=lambda message: f"{label} {message}")


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def test_every_family_is_tested_and_exportable():
    assert set(families.FAMILIES) == set(naming.EXPORTABLE) == {name for name in MODELS if "," not in name}


@pytest.mark.parametrize("model", MODELS)
def test_the_logits_are_transformers_whole_packed_and_cached(model):
    theirs = build(source_of(model))
    ours, expected = convert(source_of(model), theirs), theirs(IDS).logits
    assert_close(ours(IDS), expected)
    packed = ours(torch.cat([IDS[0, :9], IDS[1]])[None], sequences=[np.arange(9), np.arange(9, 23)])
    assert_close(packed[0], torch.cat([expected[0, :9], expected[1]]))
    ours.set_kv_cache(batch_size=2)
    steps = [ours(IDS[:, positions], positions) for positions in torch.arange(14).split([8, 1, 1, 4])]
    assert_close(torch.cat(steps, dim=1), expected)


@pytest.mark.parametrize("model", MODELS)
def test_fused_layers_give_the_gradients_of_transformers_own_on_both_backends(model):
    source, weights = source_of(model), NOISE[: 23 * 48].view(23, 48)
    theirs, fused = build(source), build(source)
    ours = convert(source, theirs)
    ours.fuse_layers()
    fuse_layers(fused)
    with torch.enable_grad():
        for network in (theirs, fused):
            logits = torch.cat([network(IDS[:1, :9]).logits[0], network(IDS[1:]).logits[0]])
            (logits * weights).mean().backward()
        packed = ours(torch.cat([IDS[0, :9], IDS[1]])[None], sequences=[np.arange(9), np.arange(9, 23)])
        (packed[0] * weights).mean().backward()
    assert_close(packed[0], logits)

    def gradients(network):
        return {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in network.named_parameters()}

    torch.testing.assert_close(gradients(fused), gradients(theirs), atol=2e-6, rtol=1e-3)
    expected = dict(naming.from_transformers(source["model_type"], ours.config, gradients(theirs)))
    torch.testing.assert_close(gradients(ours), {n: expected[n] for n in gradients(ours)}, atol=2e-6, rtol=1e-3)
    if model == "qwen3":
        assert sum("forward" in vars(module) for module in fused.modules()) == 2 * 6 + 1
        assert sum(type(module).__name__.startswith("Fused") for module in ours.modules()) == 2 * 6 + 1


@pytest.mark.parametrize("model", MODELS)
def test_an_export_loads_whole_and_converts_back(model, tmp_path):
    source, original = source_of(model), build(source_of(model))
    ours = convert(source, original)
    written = families.to_transformers(ours.config, prefer=source["model_type"])
    assert written["model_type"] == source["model_type"]
    loaded = export_and_load(ours, written, tmp_path)
    assert_close(loaded(IDS).logits, original(IDS).logits)
    weights = dict(naming.from_transformers(source["model_type"], ours.config, loaded.state_dict()))
    torch.testing.assert_close(weights, dict(ours.state_dict()), atol=0, rtol=0)
    assert (weights["lm_head.weight"] is weights["transformer.wte.weight"]) == ours.config.tie_embeddings


def changes_to(key, value):
    """Other values for a config.json key."""
    special = {
        "head_dim": [4],
        "partial_rotary_factor": [0.5, 0.375],
        "rope_theta": [50.0, 50.5],
        "rope_scaling": [LINEAR, LLAMA3, dict(rope_type="dynamic", factor=2.0)],
        "rope_parameters": [dict(rope_type="default", rope_theta=50.0, partial_rotary_factor=0.5)],
        "layer_types": [["sliding_attention", "full_attention"], ["full_attention", "sliding_attention"]],
        "mlp_only_layers": [[0]],
        "is_causal": [False],
    }
    if key in special:
        return special[key]
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int):
        return [value // 2 or 2]
    if isinstance(value, float):
        return [0.5]
    return ["gelu", "relu"] if "act" in key else [2, True]


def keys_to_change(settings):
    """Those that the config class declares, and those that the model's code reads though it does not."""
    code = inspect.getsource(inspect.getmodule(transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(settings)]))
    keys = {*settings.to_dict(), *re.findall(r'config(?:\.|, ")([a-z]\w+)', code)}
    keys |= {"is_causal", "layer_types", "sliding_window", "rope_theta", "rope_scaling", "partial_rotary_factor"}
    if settings.model_type != "llama":  # every class has these
        keys -= {
            *transformers.PreTrainedConfig().to_dict(),
            "use_cache",
            "initializer_range",
            "bos_token_id",
            "eos_token_id",
        }
    return sorted(keys - {"model_type", "dtype", "_name_or_path"})


@pytest.mark.slow
@pytest.mark.parametrize("model", families.FAMILIES)
def test_a_change_to_any_key_is_refused_or_computed(model):
    settings, compared = build(source_of(model)).config, 0
    for key in keys_to_change(settings):
        for value in changes_to(key, getattr(settings, key, None)):
            source = source_of(model, **{key: value})
            try:
                families.from_transformers(source)
            except ValueError:
                continue
            try:
                theirs = build(source)
                expected = theirs(IDS, return_dict=True).logits
            except Exception:  # where transformers cannot run it, there is nothing to compare
                continue
            assert_close(convert(source, theirs)(IDS), expected, f"{key}={value}")
            compared += 1
    assert compared > 15


@pytest.mark.parametrize(
    ("model", "changes", "reason"),
    [
        ("llama", dict(model_type="granite"), "its model_type is granite"),
        ("llama", dict(rope_scaling=dict(rope_type="dynamic", factor=4.0)), "its rope_type is dynamic"),
        ("llama", dict(rope_scaling=dict(rope_type="yarn", factor=4.0, beta_fast=8)), "beta_fast"),
        ("llama", dict(quantization_config=dict(quant_method="awq")), "its quantization_config is set"),
        ("llama", dict(rope_scaling=LLAMA3, original_max_position_embeddings=8), "contradict"),
        ("llama", dict(num_key_value_heads=3), "must divide"),
        ("llama", dict(hidden_size="wide"), "hidden_size|n_embd|transformers refuses"),
        ("mistral", dict(layer_types=["sliding_attention"] * 2), "layer_types"),
        ("gpt_neox", dict(rotary_pct=0.375), "odd size, 3"),
        # These change only training, so no comparison of logits finds them.
        ("opt", dict(layerdrop=0.1), "its layerdrop is 0.1"),
        ("mixtral", dict(router_jitter_noise=0.1), "its router_jitter_noise is 0.1"),
        ("stablelm", dict(hidden_dropout=0.1), "its hidden_dropout is 0.1"),
        ("gemma2", dict(attention_dropout=0.1), "attention_dropout"),
    ],
)
def test_a_refusal_names_its_reason(model, changes, reason):
    with pytest.raises(ValueError, match=reason):
        families.from_transformers(source_of(model, **changes))


@pytest.mark.parametrize(
    ("model", "key"),
    [("gpt_neox", "hidden_dropout"), ("opt", "dropout"), ("phi3", "resid_pdrop"), ("phi3", "embd_pdrop")]
    + [(model, key) for model in ("gpt2", "phi") for key in ("resid_pdrop", "embd_pdrop")],
)
def test_dropout_is_where_transformers_has_it(model, key, monkeypatch):
    source = source_of(model, **dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0) | {key: 0.5})
    theirs = build(source).train()
    monkeypatch.setattr(torch.nn.functional, "dropout", lambda x, p, *_, **__: x * (1 - p))
    assert_close(convert(source, theirs).train()(IDS), theirs(IDS).logits)


def test_keys_that_transformers_does_not_read_change_nothing():
    stray = {"is_llama_config": True, "rope_interleaved": False, "transformers.js_config": {}, "unsloth_version": "1"}
    stray |= dict(_name_or_path="taught-by-Gemma", torch_dtype="bfloat16", rope_scaling=None, sliding_window=None)
    assert families.from_transformers(source_of("llama", **stray)) == families.from_transformers(source_of("llama"))


def test_a_key_that_transformers_adds_later_is_accepted_only_at_its_default(monkeypatch):
    to_dict = transformers.LlamaConfig.to_dict
    monkeypatch.setattr(transformers.LlamaConfig, "to_dict", lambda self: {"logit_scale": 1.0} | to_dict(self))
    assert families.from_transformers(source_of("llama", logit_scale=1.0))
    with pytest.raises(ValueError, match="its logit_scale is 2"):
        families.from_transformers(source_of("llama", logit_scale=2.0))


def named_config(name, /, **changes):
    fields = named_fields(name) | dict(n_layer=2, n_embd=32, n_head=4, intermediate_size=24, block_size=32)
    fields |= dict(vocab_size=48, padded_vocab_size=64)
    small = dict(n_query_groups=2, head_size=8, sliding_window_size=5, n_expert=8, moe_intermediate_size=16)
    small |= dict(sliding_window_indices=[1, 0], rope_indices=[1, 0])
    return make_config(fields | {key: value for key, value in small.items() if fields.get(key)} | changes)


@pytest.mark.parametrize(
    ("name", "model_type"),
    [
        ("optimist-tiny", "llama"),
        ("Qwen2.5-0.5B", "qwen2"),
        ("Qwen3-0.6B", "qwen3"),
        ("Qwen3-30B-A3B", "qwen3_moe"),
        ("Gemma-2-2b", "gemma2"),
        ("Gemma-3-1b-it", "gemma3_text"),
        ("Gemma-3-4b-it", "gemma3_text"),
        ("OLMo-1B-hf", "olmo"),
        ("OLMo-2-1124-7B", "olmo2"),
        ("Mixtral-8x7B-v0.1", "mixtral"),
        ("falcon-7b", "falcon"),
    ],
)
def test_a_model_that_was_pretrained_by_name_exports(name, model_type, tmp_path):
    ours = GPT(named_config(name)).eval()
    randomize(ours.parameters())
    source = families.to_transformers(ours.config)
    assert source["model_type"] == model_type
    assert_close(export_and_load(ours, source, tmp_path)(IDS).logits, ours(IDS))


@pytest.mark.parametrize(
    "changes",
    [dict(name="taught-by-Gemma"), dict(rope_interleave=True), dict(parallel_residual=True), dict(lm_head_bias=True)],
)
def test_a_config_that_no_family_computes_is_not_exported(changes):
    assert families.to_transformers(named_config("optimist-tiny", **changes), prefer="llama") is None


def test_conversion_copies_only_what_it_stacks_and_loses_nothing():
    config = make_config(families.from_transformers(source_of("llama")))
    state = build(source_of("llama")).state_dict()
    weights = dict(naming.from_transformers("llama", config, state))
    assert weights["transformer.h.1.mlp.fc_2.weight"] is state["model.layers.1.mlp.up_proj.weight"]
    with pytest.raises(ValueError, match=r"no place for model\.norm\.bias"):
        dict(naming.from_transformers("llama", config, state | {"model.norm.bias": torch.zeros(32)}))
    del state["lm_head.weight"]
    with pytest.raises(ValueError, match=r"has no lm_head\.weight"):
        dict(naming.from_transformers("llama", config, state))


def export_adapter(ours, source, folder, base_name="someone/base", **targets):
    args = LoraArgs(
        r=2, alpha=3, **dict.fromkeys(("query", "key", "value", "projection", "mlp", "head"), False) | targets
    )
    lora.add_adapters(ours, args)
    factors = {name: weight for name, weight in ours.eval().named_parameters() if lora.is_adapter(name)}
    randomize(factors.values())
    Origin(config=source).save(folder)
    stored = as_lazy(folder, {name: weight.detach() for name, weight in factors.items()})
    save_for_peft(ours.config, stored, folder, lora.Adapter(args, None, base_name, ""), base_name)


def assert_peft_computes(ours, base, folder):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(tie_word_embeddings|fan_in_fan_out)")
        model = peft.PeftModel.from_pretrained(base, folder)
    stored = safetensors.torch.load_file(folder / "adapter_model.safetensors")
    assert stored.keys() == peft.get_peft_model_state_dict(model, save_embedding_layers=False).keys()
    assert_close(model(IDS).logits[..., : ours.vocab_size], ours(IDS))


@pytest.mark.parametrize("model", families.FAMILIES)
@pytest.mark.parametrize("targets", ["query key value projection mlp head", "query value"])
def test_peft_loads_an_adapter_whole(model, targets, tmp_path):
    base = build(source_of(model))
    ours, targets = convert(source_of(model), base), dict.fromkeys(targets.split(), True)
    if ours.config.n_expert and targets.pop("mlp", False):
        with pytest.raises(UsageError, match="merged"):
            export_adapter(copy.deepcopy(ours), source_of(model), tmp_path, mlp=True)
    export_adapter(ours, source_of(model), tmp_path, **targets)
    assert_peft_computes(ours, base, tmp_path)


@pytest.mark.parametrize("rows", [48, 56])
def test_an_adapter_fits_the_text_tower_of_a_multimodal_base(rows, tmp_path):
    text = source_of("gemma3_text")
    source = dict(model_type="gemma3", text_config=text | dict(vocab_size=rows), vision_config=VISION)
    base = build(source | dict(mm_tokens_per_image=4))
    ours = convert(text, base)
    export_adapter(ours, source, tmp_path, "someone/base@1a2b3c", query=True, mlp=True, head=True)
    assert_peft_computes(ours, base, tmp_path)
    settings = peft.PeftConfig.from_pretrained(tmp_path)
    assert (settings.base_model_name_or_path, settings.revision) == ("someone/base", "1a2b3c")


@pytest.mark.parametrize("source", [None, dict(model_type="gemma3", text_config=source_of("gemma3_text"))])
def test_an_adapter_on_a_checkpoint_fits_that_checkpoints_export(source, tmp_path):
    ours, base = GPT(named_config("Gemma-3-1b-it")), tmp_path / "base@1"
    randomize(ours.parameters())
    base.mkdir()
    ours.config.save(base)
    Origin(config=source).save(base)
    exported = export_and_load(ours, families.to_transformers(ours.config), tmp_path)
    (tmp_path / "config.json").unlink()
    export_adapter(ours, source, tmp_path, str(base), key=True)
    assert_peft_computes(ours, exported, tmp_path)
    assert peft.PeftConfig.from_pretrained(tmp_path).base_model_name_or_path == str(base)
