"""An export is the whole model: its templates, its added tokens, its dtype, its other towers and its card."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
import yaml
from conftest import instructions, losses, write_rows
from helpers import LORA
from model_helpers import amend, build, first_and_last, loaded, loss_of
from safetensors.torch import load_file

import optimist as api

BACKENDS = ["native", "transformers"]


def dtypes(folder):
    return {tensor.dtype for tensor in load_file(f"{folder}/model.safetensors").values()}


@pytest.mark.parametrize("style", ["alpaca", "plain", "llama3"])
def test_the_trained_style_becomes_the_chat_template(tune, optimist, style):
    write_rows("a.jsonl", [{"instruction": "the cat", "output": "sees a dog"}])
    tune("run", f"--data.path a.jsonl --data.split 1,0 --train.max_steps 40 --data.prompt_style {style}")
    optimist("export", "run", "out")
    pipeline = transformers.pipeline("text-generation", "out", device="cpu")
    (found,) = pipeline([{"role": "user", "content": "the cat"}], do_sample=False, max_new_tokens=20)
    assert found["generated_text"][-1]["content"].strip() == "sees a dog"


def test_a_pretrained_model_gets_no_template_and_named_ones_are_kept(optimist, base):
    optimist("export", base, "pretrained")
    assert transformers.AutoTokenizer.from_pretrained("pretrained").chat_template is None

    templates = {
        "default": "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}",
        "tool_use": "{{ tools | tojson }}{% for m in messages %}{{ m.content }}</s>{% endfor %}",
    }
    tokenizer = transformers.AutoTokenizer.from_pretrained(build("llama"))
    tokenizer.chat_template = templates
    tokenizer.save_pretrained("model")
    optimist("export", "model", "out")
    assert transformers.AutoTokenizer.from_pretrained("out").chat_template == templates


@pytest.mark.parametrize("backend", BACKENDS)
def test_it_has_the_dtype_of_its_source(finetune, optimist, backend):
    loaded(build("llama")).bfloat16().save_pretrained("model")
    finetune("run", f"--model_backend {backend}")
    optimist("export", "run", "out")
    optimist("export", "run", "wide", "--dtype", "float32")
    assert (dtypes("out"), dtypes("wide")) == ({torch.bfloat16}, {torch.float32})
    assert transformers.AutoModelForCausalLM.from_pretrained("out").dtype == torch.bfloat16


@pytest.mark.parametrize(("backend", "flags"), [("native", ""), ("transformers", LORA)])
def test_a_multimodal_model_keeps_its_vision_tower(finetune, optimist, backend, flags):
    build("gemma3")
    finetune("run", f"--model_backend {backend} {flags}")
    optimist("export", "run", "out")
    before, after = (transformers.AutoModelForImageTextToText.from_pretrained(name) for name in ("model", "out"))
    for part in ("vision_tower", "multi_modal_projector"):
        tensors = [getattr(each.model, part).state_dict() for each in (before, after)]
        torch.testing.assert_close(*tensors, rtol=0, atol=0)
    assert first_and_last("run")[1] == loss_of(after)

    if not flags:
        shutil.move("model", "elsewhere")
        assert "--text_only" in optimist("export", "run", "without", status=2)
        optimist("export", "run", "without", "--text_only")
        assert first_and_last("run")[1] == loss_of(loaded("without"), "without")


def test_a_decoder_that_transformers_saves_under_its_part_s_names_keeps_its_towers(optimist):
    optimist("export", build("qwen3_5"), "out")
    torch.testing.assert_close(load_file("out/model.safetensors"), load_file("model/model.safetensors"))


@pytest.mark.parametrize("backend", BACKENDS)
def test_stacked_adapters_become_one_on_the_first_base(finetune, optimist, backend):
    build("llama")
    finetune("first", f"--lora.r 4 --lora.mlp false --model_backend {backend}")
    finetune("second", "--lora.r 2 --lora.alpha 7", "first")
    assert "sum of 2 adapters" in optimist("export", "second", "out", "--format", "peft")
    for run in ("first", "second"):
        shutil.move(run, f"{run}-moved")
    assert peft.PeftConfig.from_pretrained("out").base_model_name_or_path == str(Path("model").resolve())
    assert first_and_last("second-moved")[1] == loss_of(peft.AutoPeftModelForCausalLM.from_pretrained("out").eval())


def test_an_adapter_of_pefts_is_merged_into_a_base_that_has_moved(finetune, optimist):
    build("llama")
    finetune("run", LORA)
    optimist("export", "run", "adapter", "--format", "peft")
    shutil.move("model", "elsewhere")
    optimist("export", "adapter", "out", "--base", "elsewhere")
    assert first_and_last("run")[1] == loss_of(loaded("out"), "out")


def test_a_qwen2_with_another_tokenizer_keeps_it_in_any_transformers(run, optimist):
    run("run", "--model_config.attn_bias true")
    assert api.load("run").saved.spec.transformers_config()["model_type"] == "qwen2"
    assert "as a Llama" in optimist("export", "run", "out")
    model, ids = loaded("out"), torch.arange(16)[None]
    assert model.config.model_type == "llama"
    torch.testing.assert_close(model(ids).logits, api.load("run").module()(ids), atol=1e-4, rtol=0)

    optimist("export", build("qwen2"), "bytes")  # without merges, the way of splitting makes no difference
    assert loaded("bytes").config.model_type == "qwen2"


def test_the_card_has_the_runs_facts_and_nothing_private(tune, optimist, base, tmp_path):
    rows = instructions(30)
    write_rows("secret-project.jsonl", [row | {"instruction": f"Confidential {row['instruction']}"} for row in rows])
    tune("run", "--data.path secret-project.jsonl --lora.r 4 --eval.max_new_tokens 5")
    Path("out").mkdir()
    Path("out/README.md").write_text("My notes")
    optimist("export", "run", "out")
    optimist("export", "run", "model.gguf", "--format", "gguf")
    assert Path("out/README.md").read_text() == "My notes"
    before, after = first_and_last("run")
    for card in (Path("out/MODEL_CARD.md").read_text(), Path("model.gguf.README.md").read_text()):
        assert yaml.safe_load(card.split("---")[1])["pipeline_tag"] == "text-generation"
        for fact in ("1. Pretraining", "2. Supervised finetuning with LoRA", "| `lora.r` | 4 |", "for 7 steps"):
            assert fact in card
        assert f"| Validation loss | {before:.4f} | {after:.4f} |" in card
    for path in (*Path("out").iterdir(), *Path().glob("model.gguf*")):
        for private in ("secret", "Confidential", str(tmp_path), str(base.parent)):
            assert private.encode() not in path.read_bytes(), path


def test_each_stage_in_the_card_has_its_own_results(tune, optimist):
    tune("first")
    tune("second", "--checkpoint_dir first --lora.r 4")
    grpo = "--objective.name grpo --objective.rewards pattern --objective.pattern e --objective.max_new_tokens 4"
    tune("third", f"--checkpoint_dir second --lora.r 2 {grpo} --objective.mask_truncated false")
    optimist("export", "third", "out")
    stages = Path("out/README.md").read_text().split("\n## ")[-3:]
    for run, stage in zip(("first", "second"), stages, strict=False):
        assert "| Validation loss | {:.4f} | {:.4f} |".format(*first_and_last(run)) in stage
    rewards = losses("third", "val_reward")
    assert f"| Reward | {rewards[0]:.4f} | {rewards[-1]:.4f} |" in stages[2]


def test_a_model_from_a_folder_is_exported_without_its_path(finetune, optimist, tmp_path):
    amend(Path(build("cohere"), "config.json"), _name_or_path=str(tmp_path))
    finetune("run")
    optimist("export", "run", "out")
    assert not [path for path in Path("out").iterdir() if str(tmp_path).encode() in path.read_bytes()]
    assert json.loads(Path("out/config.json").read_text())["model_type"] == "cohere"
