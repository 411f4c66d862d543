"""`export --format gguf`, run by the real llama.cpp."""

import json
import math
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import httpx
import pytest
import tokenizers
import torch
import transformers
from conftest import ROOT, from_the_hub, sentences
from model_helpers import amend, build
from tokenizers import decoders, normalizers, pre_tokenizers
from torch.nn.modules.module import register_module_forward_pre_hook

import optimist as api
from optimist.export.gguf import writer

SERVER = shutil.which("llama-server", path=f"{sys.prefix}/llama.cpp/bin{os.pathsep}{os.environ['PATH']}")
needs_llama_cpp = pytest.mark.skipif(not SERVER, reason="`make test` installs llama.cpp if there is micromamba")
TEXTS = [
    "In 2024, 1234567 + 89 = 1,234,656.0; it's DON'T we'll",
    "  two  spaces,   three\tand a tab \n\n\n  end  ",
    "def f(x):\n    if x >= 10:\n        return {'a': [x ** 2]}  # note\r\n",
    "naïve café, Straße, Привет мир, 東京タワー, مرحبا, नमस्ते 🙂👍🏽",
]
TEXT = " ".join(sentences(40, seed=3))
GPT4 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def llama(program, *words):
    result = subprocess.run([Path(SERVER).with_name(program), *map(str, words)], capture_output=True, timeout=300)
    assert result.returncode == 0, result.stderr.decode(errors="replace")[-2000:]
    return (result.stdout + result.stderr).decode(errors="replace")


def assert_same_ids(file, tokenizer):
    Path("text.txt").write_bytes((text := "".join(TEXTS)).encode())
    output = llama("llama-tokenize", "-m", file, "-f", "text.txt", "--ids", "--no-escape", "--log-disable")
    assert json.loads(output[output.index("[") : output.index("]") + 1]) == tokenizer.prefix + tokenizer.encode(text)


def assert_same_perplexity(file, model, text=TEXT, length=64, tolerance=0.01):
    """llama.cpp scores the second half of each chunk."""
    Path("text.txt").write_text(text)
    words = ["-m", file, "-f", "text.txt", "-c", length, "-b", length, "--chunks", 6, "-t", 1]
    outputs = (llama("llama-perplexity", *words) for _ in range(20))  # it may exit before its log is written
    found = next(filter(None, (re.search(r"\[3\]([\d.]+),", output) for output in outputs)))
    ids = torch.tensor((model.tokenizer.prefix + model.tokenizer.encode(text))[: 3 * length]).view(3, length)
    ids[:, : len(model.tokenizer.prefix)] = torch.tensor(model.tokenizer.prefix)
    with torch.no_grad():
        logits = model.module(length)(ids)[:, length // 2 : -1]
    expected = math.exp(torch.nn.functional.cross_entropy(logits.mT, ids[:, length // 2 + 1 :]))
    assert float(found[1]) == pytest.approx(expected, rel=tolerance)


@contextmanager
def served(file):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [
        SERVER,
        "-m",
        file,
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "--jinja",
        "-t",
        "1",
        "-c",
        "256",
        "-np",
        "1",
    ]
    with (
        open("server.log", "w") as log,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=120) as client,
    ):
        process = subprocess.Popen(command, stdout=log, stderr=log)
        try:
            while (
                "listening" not in (said := Path("server.log").read_text(errors="replace"))
                or client.get("/health").is_error
            ):
                assert process.poll() is None, said[-2000:]
                time.sleep(0.1)
            yield client
        finally:
            process.kill()


def assert_same_replies(file, model, turns, count=12):
    chat, messages = model.chat(temperature=0, max_new_tokens=count), []
    with served(file) as client:
        for turn in turns:
            messages.append({"role": "user", "content": turn})
            answer = client.post("/v1/chat/completions", json=dict(messages=messages, temperature=0, max_tokens=count))
            choice = answer.json()["choices"][0]
            assert choice["message"]["content"].strip() == chat.send(turn).strip() != ""
            messages.append({"role": "assistant", "content": chat.messages[-1].content})
    return choice["finish_reason"]


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize("method", ["base", "yarn"])
def test_an_extended_model_with_qk_norm_beyond_its_old_length(run, optimist, method):
    Path("corpus.txt").write_text(TEXT * 20)
    flags = "--data.path corpus.txt --model_config.norm_qk true --model_config.n_embd 64 --train.max_seq_length 32"
    run("short", f"{flags} --train.max_steps 100")
    run("long", f"{flags} --resume short --train.max_steps 102 --train.max_seq_length 256 --rope_scaling {method}")
    optimist("export", "long", "long.gguf", "--format=gguf", "--dtype=f32")
    assert_same_perplexity("long.gguf", api.load("long"), TEXT * 3, length=256, tolerance=0.002)
    unscaled = api.load("long")
    unscaled.saved.spec.fields.update(rope_base=10000, yarn_factor=None, yarn_context=None)
    with pytest.raises(AssertionError):
        assert_same_perplexity("long.gguf", unscaled, TEXT * 3, length=256, tolerance=0.002)


@pytest.mark.slow
@needs_llama_cpp
def test_a_model_that_was_trained_here(run, finetune, optimist):
    from conftest import instructions, write_rows

    Path("corpus.txt").write_text(TEXT * 3 + "".join(TEXTS) * 20 + (ROOT / "args.py").read_text())
    run(
        "base",
        "--data.path corpus.txt --model_config.vocab_size 900 --model_config.block_size 256 "
        "--model_config.intermediate_size 64",
    )
    write_rows("rows.jsonl", [row | {"output": "the cat"} for row in instructions(30)])
    finetune(
        "tuned",
        "--data.chat_template chatml --lora.r 8 --lora.alpha 8 --lora.mlp true --lora.head true --train.max_steps 40",
        model="base/final",
    )
    model = api.load("tuned")
    for dtype in ("f16", "bf16", "q8_0"):
        optimist("export", "tuned", f"{dtype}.gguf", "--format=gguf", *([] if dtype == "f16" else ["--dtype", dtype]))
        assert_same_perplexity(f"{dtype}.gguf", model, tolerance=0.01 if dtype == "f16" else 0.03)
    assert Path("q8_0.gguf").stat().st_size < 0.7 * Path("f16.gguf").stat().st_size
    assert_same_ids("f16.gguf", model.tokenizer)
    assert assert_same_replies("f16.gguf", model, ["a dog sees", "and then"]) == "stop"
    assert "exists" in optimist("export", "tuned", "f16.gguf", "--format=gguf", status=2)


LLAMA_3 = dict(rope_type="llama3", rope_theta=100.0, factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)
NO_WINDOW = dict(use_sliding_window=False, layer_types=["full_attention"] * 2)
FAMILIES = [
    ("llama", dict(rope_parameters=LLAMA_3 | dict(original_max_position_embeddings=16)), "native"),
    ("qwen2", NO_WINDOW, "native"),
    ("qwen3", NO_WINDOW, "transformers"),
    ("gpt_neox", {}, "native"),
    ("gpt_neox", dict(use_parallel_residual=False), "native"),
    ("gpt2", {}, "native"),
]


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize(("model_type", "changes", "backend"), FAMILIES)
def test_each_family(model_type, changes, backend):
    model = api.load(build(model_type, **changes), model_backend=backend)
    assert_same_perplexity(model.export("model.gguf", "gguf"), model, length=32)


def tokenizer_of(kind):
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE(byte_fallback=kind == "sentencepiece", ignore_merges=kind == "llama3")
    )
    byte_level, alphabet = (
        pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=kind == "smollm"),
        pre_tokenizers.ByteLevel.alphabet(),
    )
    if kind == "sentencepiece":
        tokenizer.pre_tokenizer, alphabet = pre_tokenizers.Metaspace(), []
    else:
        pattern = tokenizers.Regex(GPT4 % ("" if kind == "qwen2" else "{1,3}"))
        first = pre_tokenizers.Digits(True) if kind == "smollm" else pre_tokenizers.Split(pattern, "isolated")
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([first, byte_level]), decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=600, special_tokens=["<s>", "</s>"], initial_alphabet=alphabet)
    tokenizer.train_from_iterator([*TEXTS[:3] * 9, TEXT, "0123456789 " * 9], trainer)
    if kind != "sentencepiece":
        return tokenizer
    tokenizer.pre_tokenizer, tokenizer.normalizer = (
        None,
        normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]),
    )
    definition = json.loads(tokenizer.to_str())
    vocabulary = definition["model"]["vocab"]
    vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)}
    return tokenizers.Tokenizer.from_str(json.dumps(definition))


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize("kind", ["smollm", "qwen2", "llama3", "gpt4", "sentencepiece"])
def test_each_way_to_split_text(run, kind):
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer_of(kind), eos_token="</s>").save_pretrained(
        "tokenizer"
    )
    run("run", "--tokenizer_dir tokenizer --model_config.vocab_size 900 --train.max_steps 1")
    model = api.load("run")
    assert_same_ids(model.export("model.gguf", "gguf"), model.tokenizer)


@pytest.mark.slow
@needs_llama_cpp
def test_a_published_chat_model():
    model = api.load(from_the_hub("HuggingFaceTB/SmolLM2-135M-Instruct"))
    file = model.export("model.gguf", "gguf")
    assert_same_ids(file, model.tokenizer)
    assert_same_perplexity(file, model, (ROOT / "README.md").read_text())
    assert_same_replies(file, model, ["What is the capital of France?", "And of Spain?"])


TURNS = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}"
TURNS += "{% if add_generation_prompt %}a:{% endif %}"
TEMPLATES = {"with BOS": "{{ bos_token }}" + TURNS, "without BOS": TURNS, "none, so Alpaca's style": None}


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("bos", ["added", "not added", "undefined"])
@pytest.mark.parametrize("reply", ["Done.", "<act>bell</act>"])
def test_the_served_prompt_and_reply_are_the_trained_ones(finetune, bos, template, reply):
    build("llama", rows=[{"instruction": "Ring.", "output": reply}] * 3, max_position_embeddings=256)
    settings = dict(add_bos_token=bos == "added", bos_token=None if bos == "undefined" else "<s>")
    amend("model/tokenizer_config.json", **settings, chat_template=TEMPLATES[template])
    if bos == "undefined":
        amend("model/config.json", bos_token_id=None)
        Path("model/generation_config.json").unlink()
    tokens = '--data.special_tokens ["<act>","</act>"]' if "<" in reply else ""
    trained = []
    with register_module_forward_pre_hook(partial(note_ids, trained)):
        finetune("run", f"--train.max_steps 30 --train.global_batch_size 1 {tokens}")
    model, messages = api.load("run"), [{"role": "user", "content": "Ring."}]
    reply_ids = model.tokenizer.encode(reply)
    prompt = trained[-1][
        : next(at for at in range(len(trained[-1])) if trained[-1][at:][: len(reply_ids)] == reply_ids)
    ]

    pipeline = transformers.pipeline("text-generation", str(model.export("out")), device="cpu")
    assert pipeline.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False) == prompt
    assert pipeline(messages, do_sample=False)[0]["generated_text"][-1]["content"] == reply
    with served(model.export("model.gguf", "gguf")) as client:
        text = client.post("/apply-template", json=dict(messages=messages)).json()["prompt"]
        assert client.post("/tokenize", json=dict(content=text, add_special=True)).json()["tokens"] == prompt
        answer = client.post("/v1/chat/completions", json=dict(messages=messages, temperature=0, max_tokens=20)).json()
    assert (answer["usage"]["prompt_tokens"], answer["choices"][0]["message"]["content"]) == (len(prompt), reply)


def note_ids(found, module, inputs):
    if isinstance(module, torch.nn.Embedding) and torch.is_grad_enabled():
        found.append(inputs[0][0].tolist())


def without_the_permutation(tensors):
    return lambda weights, config, architecture: tensors(weights, config, "qwen2")


def without_a_norm(tensors):
    return lambda *arguments: (pair for pair in tensors(*arguments) if pair[0] != "blk.1.ffn_norm.weight")


@pytest.mark.parametrize("dtype", ["f16", "q8_0"])
@pytest.mark.parametrize(("fault", "message"), [(without_the_permutation, "differ"), (without_a_norm, "ffn_norm")])
def test_a_fault_in_writing_is_found_in_reading_back(optimist, monkeypatch, fault, message, dtype):
    monkeypatch.setattr(writer, "_tensors", fault(writer._tensors))
    assert message in optimist("export", build("llama"), "model.gguf", "--format=gguf", "--dtype", dtype, status=1)
    assert not any(Path().glob("*gguf*"))


@pytest.mark.parametrize("model_type", ["gemma2", "mamba", "qwen2"])
def test_another_family_is_sent_to_llama_cpps_converter(optimist, model_type):
    assert "convert_hf_to_gguf.py" in optimist("export", build(model_type), "model.gguf", "--format=gguf", status=2)
    assert not any(Path().glob("*gguf*"))


def test_a_dtype_of_gguf_is_refused_for_a_folder(optimist, base):
    assert "is for --format gguf" in optimist("export", base, "exported", "--dtype=q8_0", status=2)
