"""Models from transformers, and back to it and to peft."""

import json
import shutil
from pathlib import Path

import litgpt
import peft
import pytest
import torch
import transformers
from conftest import from_the_hub, weights
from helpers import EVERYWHERE, IDS, LORA, QLORA, Trap, as_trained

from optimist.data.tokenizer import Tokenizer
from optimist.model.loading.backends import LoadOptions
from optimist.model.loading.checkpoints import find_model
from optimist.storage import hub

SIZES = dict(vocab_size=320, hidden_size=32, num_hidden_layers=2, num_attention_heads=4, max_position_embeddings=256)
GATED = dict(SIZES, intermediate_size=48, num_key_value_heads=2, initializer_range=0.2)
LLAMA3 = dict(rope_type="llama3", rope_theta=500.0, factor=4.0, low_freq_factor=1.0, high_freq_factor=4.0)
CONFIGS = {
    "gpt2": lambda: transformers.GPT2Config(**SIZES, initializer_range=0.2),
    "opt": lambda: transformers.OPTConfig(**SIZES, ffn_dim=48, word_embed_proj_dim=32, init_std=0.2),
    "neox": lambda: transformers.GPTNeoXConfig(**SIZES, intermediate_size=48, initializer_range=0.2),
    "llama": lambda: transformers.LlamaConfig(
        **GATED, tie_word_embeddings=True, rope_parameters=LLAMA3 | {"original_max_position_embeddings": 16}
    ),
    "Qwen2.5-tiny": lambda: transformers.Qwen2Config(**GATED, tie_word_embeddings=True, rms_norm_eps=1e-6),
}


@pytest.fixture
def saved(base, monkeypatch):
    """Saves a random model of transformers' with the tiny tokenizer. litgpt learns the name of a tiny Qwen."""
    sizes = dict(block_size=256, vocab_size=320, padded_vocab_size=320, n_layer=2, n_head=4, n_embd=32)
    qwen = litgpt.config.name_to_config["Qwen2.5-0.5B"] | sizes | dict(intermediate_size=48, name="Qwen2.5-tiny")
    monkeypatch.setitem(litgpt.config.name_to_config, "Qwen2.5-tiny", qwen)

    def save(name, **options):
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(CONFIGS[name]()).eval()
        for param in model.parameters():
            param.data += 0.1 * torch.randn_like(param) * (param.ndim == 1)
        model.save_pretrained(name, **options)
        Tokenizer(base).save(Path(name))
        return model

    return save


def assert_same_logits(ours, theirs, ids=IDS):
    with torch.no_grad():
        expected = theirs.eval()(ids).logits
        assert (ours(ids) - expected).abs().max() < 1e-4 * (expected.max() - expected.min())


def loaded(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, local_files_only=True, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai-community/gpt2", "EleutherAI/pythia-14m", "HuggingFaceTB/SmolLM2-135M"])
def test_the_hubs_models_have_transformers_logits_and_ids(name):
    folder, text = from_the_hub(name), "It is a truth universally acknowledged, that a single man"
    snapshot = hub.locate(name, ["*.json"], "name")  # the branch may have moved since it was cached
    ids = transformers.AutoTokenizer.from_pretrained(snapshot)(text)["input_ids"]
    assert Tokenizer(folder).prefix + Tokenizer(folder).encode(text) == ids
    theirs = transformers.AutoModelForCausalLM.from_pretrained(snapshot, dtype=torch.float32)
    assert_same_logits(as_trained(folder), theirs, torch.tensor([ids]))


@pytest.mark.parametrize("name", CONFIGS)
def test_a_model_comes_in_is_finetuned_and_goes_out(saved, tune, optimist, name):
    original = saved(name, max_shard_size="40KB")
    assert "Converting" in tune("whole", f"--checkpoint_dir {name}")
    assert_same_logits(as_trained(find_model(name, "", LoadOptions())), original)
    optimist("export", "whole", "whole-out")
    exported = loaded("whole-out")
    assert_same_logits(as_trained("whole/final"), exported)
    is_tied = exported.get_input_embeddings().weight is exported.get_output_embeddings().weight
    assert (
        is_tied
        == (name != "neox")
        == weights("whole")["lm_head.weight"].equal(weights("whole")["transformer.wte.weight"])
    )

    for run, flags in {"some": LORA, "all": EVERYWHERE}.items():
        assert "Converting" not in tune(run, f"--checkpoint_dir {name} {flags}")
        assert "logit gap" in optimist("export", run, f"{run}-merged")
        assert_same_logits(as_trained(f"{run}/final"), loaded(f"{run}-merged"))
        optimist("export", run, f"{run}-peft", "--format", "peft")
        assert_same_logits(as_trained(f"{run}/final"), peft.PeftModel.from_pretrained(loaded(name), f"{run}-peft"))


@pytest.mark.parametrize("model", ["optimist-tiny", "gpt2", "opt-125m", "pythia-14m"])
@pytest.mark.newest
def test_a_pretrained_model_exports_with_its_tokenizer(run, optimist, model):
    run("run", f"--model_name {model} --model_config.n_head 2 --model_config.block_size 256")
    optimist("export", "run/step-00000006", "out")
    assert_same_logits(as_trained("run/final"), loaded("out"))
    text = "the naïve  cat\n"
    assert transformers.AutoTokenizer.from_pretrained("out")(text)["input_ids"] == Tokenizer(Path("run/final")).encode(
        text
    )
    assert_same_logits(as_trained(find_model("out", "", LoadOptions())), loaded("out"))


def test_qlora_merges_in_32_or_16_bits_and_reports_its_gap(tune, optimist):
    tune("run", f"{QLORA} --data.prompt_style chat")
    gaps = [
        float(optimist("export", "run", dtype, "--dtype", dtype).split("gap is ")[1].split(",")[0])
        for dtype in ("float32", "bfloat16")
    ]
    assert gaps[0] < 1e-4 < gaps[1] < 0.1 and loaded("bfloat16").dtype == torch.bfloat16
    assert_same_logits(as_trained("run/final"), loaded("float32"))
    chat = transformers.AutoTokenizer.from_pretrained("float32").apply_chat_template
    assert (
        chat([{"role": "user", "content": "hi"}], add_generation_prompt=True, tokenize=False)
        == "User:\nhi\n\nAssistant:\n"
    )
    optimist("export", "run", "lit", "--format", "litgpt")
    theirs = litgpt.LLM.load("lit", distribute=None)
    theirs.distribute(accelerator="cpu", precision="32-true")
    torch.testing.assert_close(theirs.model(IDS), as_trained("run/final")(IDS), atol=1e-4, rtol=1e-4)


def test_what_cannot_be_exported_is_refused_and_nothing_is_overwritten(run, optimist, base):
    run("capped", "--model_config.final_logit_softcapping 5")
    assert "can be exported with --format litgpt" in optimist("export", "capped", "out", status=2)
    assert "needs an adapter" in optimist("export", base, "out", "--format", "peft", status=2)
    assert "holds a run" in optimist("export", base, "capped", status=2) and not Path("out").exists()


def test_opts_older_files_load_and_a_pickle_that_would_run_code_does_not(saved, optimist, base):
    original = saved("opt")
    Tokenizer(base).backend.model.save("opt")
    Path("opt/tokenizer.json").unlink()
    Path("opt/model.safetensors").unlink()
    settings = dict(add_bos_token=True, bos_token={"content": "<|endoftext|>"}, eos_token="<|endoftext|>")
    Path("opt/tokenizer_config.json").write_text(json.dumps(settings))
    torch.save(original.model.state_dict(), "opt/pytorch_model.bin", _use_new_zipfile_serialization=False)
    folder = find_model("opt", "", LoadOptions())
    assert_same_logits(as_trained(folder), original)
    tokenizer = Tokenizer(folder)
    assert tokenizer.prefix == [tokenizer.eos_id] and tokenizer.encode("the cat") == Tokenizer(base).encode("the cat")
    torch.save({"weight": Trap()}, "opt/pytorch_model.bin")
    assert "would run code" in optimist("generate", "opt", status=2)


@pytest.mark.newest
def test_a_type_that_transformers_lacks_is_refused_unless_litgpts_name_is_given(saved, optimist, tune):
    original = saved("Qwen2.5-tiny")
    shutil.move("Qwen2.5-tiny", "mine")
    Path("mine/config.json").write_text(Path("mine/config.json").read_text().replace('"qwen2"', '"qwen1"'))
    assert "does not know the model_type 'qwen1'" in optimist("generate", "mine", status=2)
    assert "litgpt's Qwen2.5-tiny, unchecked" in tune("run", f"--checkpoint_dir mine --model_name Qwen2.5-tiny {LORA}")
    assert_same_logits(as_trained(find_model("mine", "", LoadOptions(), model_name="Qwen2.5-tiny")), original)
    optimist("generate", "run", "--max_new_tokens", 1)
