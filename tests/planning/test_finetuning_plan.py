"""`optimist plan` with finetune's arguments."""

import json
from pathlib import Path

import pytest
from conftest import instructions, metrics, write_rows
from helpers import LORA

QWEN_7B = dict(model_type="qwen2", hidden_size=3584, intermediate_size=18944, num_hidden_layers=28, vocab_size=152064)
QWEN_7B |= dict(num_attention_heads=28, num_key_value_heads=4, max_position_embeddings=32768)
BLOCK_MATRICES = 28 * 3584 * (2 * 3584 + 2 * 512 + 3 * 18944)
TABLES, VECTORS = 2 * 152064 * 3584, 28 * (3 * 3584 + 2 * 512) + 3584
ADAPTERS = 28 * 16 * (2 * (3584 + 3584) + 2 * (3584 + 512) + 3 * (3584 + 18944))


@pytest.fixture
def plan(optimist, capsys):
    def call(*words):
        output = optimist("plan", *words, "--json")
        return json.JSONDecoder().raw_decode(output)[0]

    return call


@pytest.mark.parametrize("backend", ["native", "transformers"])
def test_a_config_json_tells_whether_a_7b_model_fits_a_card(plan, optimist, backend):
    Path("qwen").mkdir()
    Path("qwen/config.json").write_text(json.dumps(QWEN_7B))
    model = ("--checkpoint_dir", "qwen", "--model_backend", backend)
    qlora = plan("--config", "finetune/qwen2.5-7b-instruct-qlora", *model, "--gpu", "l4")
    assert (qlora["parameters"], qlora["trainable_parameters"]) == (BLOCK_MATRICES + TABLES + VECTORS, ADAPTERS)
    expected = BLOCK_MATRICES * 4.5 / 8 + (TABLES + VECTORS + ADAPTERS) * 4
    assert qlora["memory_gb_by_part"]["weights"] == pytest.approx(expected / 1e9, rel=0.01)
    assert qlora["fits"] and qlora["backend"] == backend
    assert not plan("--config", "finetune/qwen2.5-7b-instruct-qlora", *model, "--gpu_memory", 8)["fits"]
    assert "It does not fit in the 24 GB of l4" in optimist("plan", "finetune", "qwen", "--gpu", "l4")


def test_the_steps_are_the_runs(plan, optimist, base):
    write_rows("rows.jsonl", instructions(33))
    words = ["--checkpoint_dir", base, "--data.path", "rows.jsonl", "--train.epochs", 2, *LORA.split()]
    words += ["--train.global_batch_size", 7, "--logger_name", "none", "--eval.max_new_tokens", 0]
    optimist("finetune", *words, "--out_dir", "run")
    steps = metrics("run")[1:]
    figures = plan(*words, "--at", ",".join(str(row["step"]) for row in steps))
    assert figures["total_steps"] == len(steps) == 10
    assert list(figures["at"].values()) == [{key: row[key] for key in ("lr", "batch_size")} for row in steps]


def test_without_the_hub_a_known_name_takes_its_built_in_definition(plan, optimist, monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert plan("--config", "finetune/qwen2.5-7b-instruct-lora")["trainable_parameters"] == ADAPTERS
    assert "someone/model" in optimist("plan", "--checkpoint_dir", "someone/model", status=2)
