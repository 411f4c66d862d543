"""`data.special_tokens`, and the warning about an end marker that cannot be learned."""

from pathlib import Path

import peft
import pytest
import torch
import transformers
from conftest import assert_same_run
from helpers import LORA, ONE_STEP
from model_helpers import amend, build, first_and_last, loaded, loss_of

import optimist as api

ROWS = [{"prompt": f"Call it <call>{n}", "completion": f"<result>{n * 'x'}<call>"} for n in range(1, 4)]
TOKENS = '--data.special_tokens ["<call>","<result>"]'
BACKENDS = ["native", "transformers"]


def save_variant(rows, tied):
    """259 rows are all that the tokenizer needs, so any new token needs a new row."""
    model = loaded(build("llama", rows=ROWS))
    model.resize_token_embeddings(rows)
    if tied:
        model.config.tie_word_embeddings = True
        model.lm_head.weight = model.get_input_embeddings().weight
    model.save_pretrained("model")


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("rows", "tied", "method"), [(259, False, LORA), (320, True, LORA), (259, True, "")])
def test_new_tokens_are_trained_resumed_and_exported(finetune, optimist, backend, rows, tied, method):
    save_variant(rows, tied)
    flags = f"{TOKENS} {method} --model_backend {backend}"
    finetune("run", flags)
    finetune("parts", f"{flags} {ONE_STEP}", status=75)
    optimist("finetune", "--out_dir", "parts", "--resume", "true")
    assert_same_run("run", "parts")

    optimist("export", "run", "out")
    tokenizer, base, model = transformers.AutoTokenizer.from_pretrained("out"), loaded("model"), loaded("out")
    assert tokenizer.encode("<call><result>") == [259, 260]
    assert tokenizer.decode([259, 2], skip_special_tokens=True) == "<call>"
    assert model.config.vocab_size == max(rows, 261) and first_and_last("run")[1] == loss_of(model, "out", ROWS)
    pieces = transformers.AutoTokenizer.from_pretrained("model").encode("<call>")
    for table in ("get_input_embeddings", "get_output_embeddings"):
        before, after = getattr(base, table)().weight, getattr(model, table)().weight
        assert 1e-3 < (after[259] - before[pieces].mean(0)).abs().max() < 0.031  # three steps of Adam at 0.01
        assert after[:259].equal(before[:259]) == bool(method)
    if method:
        optimist("export", "run", "adapter", "--format", "peft")
        adapted = peft.AutoPeftModelForCausalLM.from_pretrained("adapter").eval()
        assert first_and_last("run")[1] == loss_of(adapted, "out", ROWS)
    assert api.load("run").evaluate("rows.jsonl")["loss"] == loss_of(model, "out", ROWS)


def test_both_backends_start_from_the_same_new_rows_and_pretraining_takes_tokens_too(finetune, run):
    save_variant(259, False)
    for backend in BACKENDS:
        finetune(backend, f"{TOKENS} {LORA} --lora.head --model_backend {backend}")
    assert first_and_last("native")[0] == pytest.approx(first_and_last("transformers")[0], abs=1e-5)
    assert "a vocabulary of 302" in run("pretrained", TOKENS)


def test_brackets_that_yaml_would_eat_and_blank_tokens_are_refused(finetune):
    build("llama")
    finetune("run", '--data.special_tokens ["[END]"]')
    assert """give '["[END]"]'""" in finetune("more", "--data.special_tokens [END]", "run", status=2)
    assert "not blank" in finetune("more", '--data.special_tokens [""]', status=2)


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_adapter_also_trains_an_end_marker_that_its_base_never_learned(finetune, optimist, backend):
    chat = [{"role": "user", "content": "Knock"}, {"role": "assistant", "content": "Come in."}]
    model = loaded(build("llama", rows=[{"messages": chat}] * 3, tie_word_embeddings=False))
    template = "{% for m in messages %}{{ m.content }}<pad>{% endfor %}"
    amend("model/tokenizer_config.json", chat_template=template)
    assert "never learned" not in finetune("healthy", f"{LORA} --model_backend {backend}")

    head = model.lm_head.weight.data
    head[[0, *range(259, 320)]] = head.mean(0) + 1e-4 * torch.randn(62, 64)
    model.save_pretrained("model")
    flags = f"{LORA} --lora.mlp --model_backend {backend} --train.max_steps 40 --optim.learning_rate 0.02"
    assert "also trains the rows of <pad>" in finetune("fixed", f"{flags} --train.max_time 1e-9", status=75)
    finetune("fixed", f"{flags} --resume true")
    assert optimist("generate", "fixed", "--prompt", "Knock", "--temperature", 0).strip() == "Come in."
    assert Path("fixed/final/lit_model.pth.lora").stat().st_size < Path("model/model.safetensors").stat().st_size / 4
