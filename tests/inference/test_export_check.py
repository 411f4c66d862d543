"""An export appears only if its reader computes what was trained."""

import json
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from conftest import sentences
from helpers import LORA
from model_helpers import amend, build, first_and_last, loaded, loss_of
from safetensors.torch import save_file

from optimist.data.tokenizer import Tokenizer
from optimist.model.loading import mapped, weight_files
from optimist.model.loading.state_dict import load_tensors
from optimist.model.native import peft_export


def drop_a_tensor(tensors):
    del tensors["model.norm.weight"]


def swap_keys_and_values(tensors):
    key, value = (f"model.layers.0.self_attn.{name}_proj.weight" for name in "kv")
    tensors[key], tensors[value] = tensors[value], tensors[key]


def fill_the_disk(tensors):
    raise OSError(28, "No space left on device")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("fault", "message"),
    [(drop_a_tensor, "misses model.norm.weight"), (swap_keys_and_values, "logits differ"), (fill_the_disk, "No space")],
)
def test_a_fault_in_writing_fails_the_export_and_leaves_nothing(optimist, monkeypatch, fault, message, dtype):
    save = weight_files._write_safetensors
    monkeypatch.setattr(weight_files, "_write_safetensors", lambda tensors, path: (fault(tensors), save(tensors, path)))
    assert message in optimist("export", build("llama"), "exports/out", "--dtype", dtype, status=1)
    assert not list(Path("exports").iterdir())


def test_an_adapter_that_peft_would_read_otherwise_fails(finetune, optimist, monkeypatch):
    build("llama")
    finetune("run", LORA)
    convert = peft_export._convert
    monkeypatch.setattr(peft_export, "_convert", lambda *args: list(convert(*args))[1:])
    assert "in peft, its logits differ" in optimist("export", "run", "out", "--format", "peft", status=1)
    assert not Path("out").exists()


def test_a_tokenizer_that_transformers_would_rebuild_gives_the_trained_ids(finetune, optimist, monkeypatch):
    """Training marks the word after a special token with ▁. transformers' Llama class would not."""
    build("llama", rows=[{"messages": [{"role": "user", "content": "the"}, {"role": "assistant", "content": "a"}]}] * 3)
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    backend.normalizer = tokenizers.normalizers.Sequence(
        [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
    )
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=60, special_tokens=["<unk>", "<s>", "</s>"], show_progress=False
    )
    backend.train_from_iterator([*sentences(20), "User: Assistant: Word\n"], trainer)
    backend.save("model/tokenizer.json")
    settings = dict(tokenizer_class="LlamaTokenizerFast", legacy=False, add_bos_token=True, pad_token=None)
    amend("model/tokenizer_config.json", **settings)
    finetune("run")
    optimist("export", "run", "out")
    expected = [1, *backend.encode("the cat</s>the dog").ids]
    assert transformers.AutoTokenizer.from_pretrained("out").encode("the cat</s>the dog") == expected
    assert (
        transformers.AutoTokenizer.from_pretrained("model").encode("the cat</s>the dog")[-len(expected) + 1 :]
        != expected[1:]
    )

    save = Tokenizer.save
    monkeypatch.setattr(Tokenizer, "save", lambda self, folder, templates, *_: save(self, folder, templates))
    assert "gets other token ids" in optimist("export", "run", "rebuilt", status=1)


def test_a_chat_template_that_is_not_the_trained_one_fails(finetune, optimist, monkeypatch):
    build("llama")
    finetune("run", "--data.prompt_style chat")
    save = Tokenizer.save
    other = {"default": "{{ messages[0].content }}"}
    monkeypatch.setattr(Tokenizer, "save", lambda self, folder, _, *rest: save(self, folder, other, *rest))
    assert "for a chat, transformers gets other token ids" in optimist("export", "run", "out", status=1)


@pytest.mark.parametrize("backend", ["native", "transformers"])
def test_the_bases_generation_settings_survive_two_runs(finetune, optimist, backend):
    settings = dict(do_sample=True, temperature=0.65, repetition_penalty=1.15, eos_token_id=[9, 7], pad_token_id=0)
    Path(build("llama"), "generation_config.json").write_text(json.dumps(settings))
    finetune("first", f"--model_backend {backend}")
    finetune("second", LORA, "first")
    optimist("export", "second", "out")
    kept = transformers.GenerationConfig.from_pretrained("out").to_dict()
    assert {key: kept[key] for key in settings} == settings | {"eos_token_id": [9, 7, 2]}


@pytest.mark.parametrize("model_type", ["llama", "cohere", "mixtral"])
def test_a_model_that_is_treated_as_too_large_for_memory_is_written_in_shards_and_checked(
    finetune, optimist, monkeypatch, model_type
):
    build(model_type)
    finetune("run", LORA)
    monkeypatch.setattr(mapped, "SMALLEST_TENSOR_ON_DISK", 0)
    monkeypatch.setattr(mapped, "SMALLEST_TO_DROP", 0)
    monkeypatch.setattr(weight_files, "SHARD_BYTES", 200_000)
    assert "logit gap" in optimist("export", "run", "out")
    assert len(list(Path("out").glob("model-*.safetensors"))) > 1
    assert first_and_last("run")[1] == loss_of(loaded("out"))
    assert not [path for path in Path("out").iterdir() if path.name.startswith(("tmp", "shard"))]


def test_a_tensor_is_known_to_be_mapped_from_a_file():
    """Or a large model's weights would be copied to disk once more, or would stay in memory."""
    tensors = {"a": torch.ones(1 << 17)}
    torch.save(tensors, "a.pth")
    save_file(tensors, "a.safetensors")
    stored = [load_tensors(Path(name))["a"] for name in ("a.pth", "a.safetensors")]
    assert not any(map(mapped.is_computed, [*stored, mapped.on_disk(tensors["a"], Path())]))
    assert mapped.is_computed(stored[0].half())
