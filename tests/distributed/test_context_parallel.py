"""Context parallelism, document masks, staged mixtures and the stabilizers on several ranks, against one process."""

import json
from pathlib import Path

import pytest
from conftest import assert_same_run, instructions, sentences, write_jsonl, write_rows
from helpers import LORA, ONE_STEP, assert_agree, on_ranks

import optimist as api
from optimist.config.parse import parse

STAGED = json.dumps(
    [{"path": "a.jsonl", "weight": {0: 3, 0.5: 1}}, {"path": "b.jsonl", "weight": {0.3: 2}}], separators=",:"
)
BASE = "--train.global_batch_size 5 --train.micro_batch_size 2 --train.max_seq_length 31 --train.z_loss 0.01"
CASES = {
    "masked": f"{BASE} --data.mask_documents true --data.path {STAGED} --model_config.norm_qk true --optim.name omuon",
    "rows": f"{BASE} --model_config.norm_qk true --model_config.norm_qk_type olmo2 --train.activation_checkpointing "
    "--model_config.sliding_window_size 9 --train.tie_embeddings --optim.embedding_weight_decay 0",
    "experts": f"{BASE} --model_config.n_expert 4 --model_config.n_query_groups 1 --optim.name adamw",
}
SPLIT = "--context_parallel 2"


@pytest.fixture
def references(run):
    for seed, name in enumerate("ab"):
        write_jsonl(f"{name}.jsonl", [text[:50] for text in sentences(90, seed)])
    for case, flags in CASES.items():
        run(case, flags)


@pytest.mark.slow
def test_two_ranks(run, tune, tiny, tiny_finetune, references):
    runs = [
        (f"{name}-{case}", f"{flags} {SPLIT} --strategy {name}")
        for name in ("ddp", "fsdp")
        for case, flags in CASES.items()
    ]
    others = {
        "data": "--strategy ddp",
        "shards": "--strategy fsdp",
        "tensor": "--tensor_parallel 2",
        "pipeline": "--pipeline_parallel 2",
    }
    runs += [(f"{name}-masked", f"{CASES['masked']} {flags}") for name, flags in others.items()]
    runs += [("tensor-rows", f"{CASES['rows']} {others['tensor']}"), ("data-experts", CASES["experts"])]
    write_rows(
        "pairs.jsonl",
        [dict(prompt=row["instruction"], chosen=row["output"], rejected="No.") for row in instructions(30)],
    )
    tuning = {
        "full": "",
        "lora": LORA,
        "dpo": "--data.path pairs.jsonl --objective.name dpo --optim.learning_rate 1e-3",
    }
    for case, flags in tuning.items():
        tune(case, flags)
        runs += [
            (f"{name}-{case}", f"--config {tiny_finetune} {flags} {SPLIT} --strategy {name}")
            for name in ("ddp", "fsdp")
        ]

    moving = f"{CASES['masked']} --resume auto"
    run("moved-masked", f"{moving} {ONE_STEP}", status=75)
    hops = [
        ("moved-masked", f"{moving} {ONE_STEP} {flags}")
        for flags in (f"{SPLIT} --strategy fsdp", others["tensor"], SPLIT)
    ]
    hops += [("parts", f"{moving} {SPLIT} --strategy ddp {flags}") for flags in (ONE_STEP, "")]
    refused = [
        ("heads", f"{SPLIT} --model_config.n_head 1 --model_config.n_query_groups 1"),
        ("other", f"{SPLIT} --model_backend transformers"),
    ]
    output = on_ranks(2, tiny, [*runs, *hops, *refused], errors=2)
    run("moved-masked", moving)
    for name in (*(name for name, _ in runs), "moved-masked"):
        assert_agree(name, name.partition("-")[2])
    assert_same_run("parts", "ddp-masked")
    assert "must divide the model's 1 heads" in output and "needs the native backend" in output
    assert not Path("heads/final").exists()


@pytest.mark.slow
@pytest.mark.thorough
def test_four_ranks(tiny, references):
    layouts = {
        "ddp": f"{SPLIT} --strategy ddp",
        "hsdp": f"{SPLIT} --strategy hsdp --shard_size 2",
        "four": "--context_parallel 4",
    }
    layouts["tensor"] = f"{SPLIT} --tensor_parallel 2"
    runs = [(name, f"{CASES['masked']} {flags}") for name, flags in layouts.items()]
    on_ranks(4, tiny, runs)
    for name in layouts:
        assert_agree(name, "masked")


@pytest.mark.slow
def test_a_simulation_finds_half_the_activations():
    def peak(length, flags=""):
        words = "--size 3M --train.global_batch_size 2 --train.micro_batch_size 2 --accelerator cpu --precision 32-true"
        words += f" --optim.name adamw --train.max_seq_length {length} {flags}"
        return api.plan(parse(words.split()), simulate=True).figures["simulated_memory_gb"]

    alone, split = (peak(8192, flags) - peak(4096, flags) for flags in ("", f"--devices 2 {SPLIT}"))
    assert 0.45 < split / alone < 0.6
