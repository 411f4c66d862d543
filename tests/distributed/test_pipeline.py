"""Pipelines against one process."""

from pathlib import Path

import pytest
from conftest import assert_same_run, losses, records, write_jsonl
from helpers import NOISY, ONE_STEP, assert_agree, on_ranks, shrunk
from hypothesis import given
from hypothesis import strategies as st

from optimist.causal_lm import Footprint
from optimist.distributed.stages import divide_blocks

# Five layers divide into neither two nor four stages, and nothing divides the batch.
BASE = "--model_config.n_layer 5 --train.global_batch_size 11 --train.micro_batch_size 2 --eval.interval 3"
CASES = {
    "adamw": "--optim.name adamw --train.tie_embeddings --optim.max_norm 0.5 --gradient_predivide 32 "
    "--train.batch_ramp [1,5,10] --data.val_path one.txt",
    "hint": "--optim.hint_method 19 --log.diagnostics_interval 3 --log.diagnostics_per_layer "
    "--train.activation_checkpointing --optim.groups.embeddings.hint_method 19 --optim.groups.embeddings.lr_ratio 2",
    "cheating": "--optim.hint_method cheating --model_name opt-125m --model_config.n_head 4 --model_config.dropout 0 "
    "--model_config.attention_dropout 0 --optim.eps 1e-5",
    "osoap": "--optim.name osoap --train.tie_embeddings",
}
PIPELINE = "--pipeline_parallel 2"
INTERLEAVED = f"{PIPELINE} --pipeline_schedule interleaved"


@pytest.fixture
def references(run):
    Path("one.txt").write_text("the cat")

    def train(*cases):
        for case in cases:
            run(case, f"{BASE} {CASES[case]}")

    return train


@pytest.mark.slow
def test_two_stages(run, tiny, optimist, references):
    references(*CASES)
    layouts = {"1f1b": PIPELINE, "interleaved": INTERLEAVED}
    runs = [(f"{name}-{case}", f"{BASE} {flags} {CASES[case]}") for name, flags in layouts.items() for case in CASES]
    moving = {case: f"{BASE} {CASES[case]} --resume auto" for case in ("hint", "osoap")}
    for case, flags in moving.items():
        run(f"moved-{case}", f"{flags} {ONE_STEP}", status=75)
        runs += [(f"moved-{case}", f"{flags} {ONE_STEP} {hop}") for hop in (PIPELINE, "--strategy fsdp", INTERLEAVED)]
    exact = {
        "noisy": f"{NOISY} {INTERLEAVED} --train.tie_embeddings --optim.name omuon",
        "fp16": f"{PIPELINE} --precision 16-mixed --loss_scale.initial 1e6 --optim.hint_method cheating",
        "8bit": f"{PIPELINE} --optim.state_bits 8 --precision bf16-true",
        "modes": f"{PIPELINE} --optim.name schedulefree.AdamWScheduleFree --train.tie_embeddings",
    }
    for name, flags in exact.items():
        runs += [(name, f"{BASE} {flags}")]
        runs += [(f"{name}-parts", f"{BASE} {flags} {more}") for more in (ONE_STEP, "--resume true")]
    write_jsonl("poisoned.jsonl", ["the cat sees a dog " * 90, "0123456789" * 30, "the cat sees a dog " * 200])
    guarded = "--data.path poisoned.jsonl --data.shuffle false --model_config.vocab_size 257 --train.max_steps 22 "
    guarded += "--train.global_batch_size 7 --guard.enabled --guard.window 5 --guard.patience 2 --train.save_interval 3"
    run("guarded", guarded)
    runs += [("guarded-stages", f"{guarded} {PIPELINE}"), ("shallow", INTERLEAVED)]
    output = on_ranks(2, tiny, runs, errors=1)

    for case in CASES:
        for name in layouts:
            assert_agree(f"{name}-{case}", case)
    for case, flags in moving.items():
        run(f"moved-{case}", flags)
        assert_agree(f"moved-{case}", case)
    for name in exact:
        assert_same_run(name, f"{name}-parts")
    assert "overflow" in losses("fp16", "skipped") and losses("fp16")[-1] is not None
    assert_agree("guarded-stages", "guarded")
    assert "rollback" in [event["event"] for event in records("guarded-stages/events.jsonl")]
    assert "has 4 stages, but the model has only 2 layers" in output
    sample = ["--prompt=the", "--temperature=0", "--max_new_tokens=9"]
    assert optimist("generate", "1f1b-adamw/step-00000006", *sample) == optimist("generate", "adamw", *sample)


@pytest.mark.slow
@pytest.mark.thorough
def test_eight_ranks(optimist, tiny, references):
    references("adamw", "osoap")
    all_three = "--tensor_parallel 2 --strategy fsdp"
    runs = {
        "all-adamw": f"{PIPELINE} {all_three}",
        "all-osoap": f"{INTERLEAVED} {all_three}",
        "replicas-adamw": "--pipeline_parallel 4 --strategy ddp",
    }
    preset = f"{shrunk('pretrain/bigscience-tr10-pipeline', tiny)} --model_config.n_layer 6 --devices 8"
    lines = [(name, f"{BASE} {CASES[name.partition('-')[2]]} {flags}") for name, flags in runs.items()]
    output = on_ranks(8, tiny, [*lines, ("preset", preset)])
    for name in runs:
        assert_agree(name, name.partition("-")[2])
    assert "1 replica, each layer split over 2 devices, in a pipeline of 4 devices" in output
    optimist(
        "pretrain", *preset.split(), "--devices=1", "--tensor_parallel=1", "--pipeline_parallel=1", "--out_dir=one"
    )
    assert_agree("preset", "one")


def footprint(blocks, head_in_blocks):
    return Footprint(0, 0, 0, 100, 0, blocks, 100, head_in_blocks, 0, 0)


def test_the_head_counts_as_blocks():
    assert [len(stage) for stage in divide_blocks(footprint(40, 4), 4, "1f1b")] == [11, 11, 11, 7]
    assert [len(stage) for stage in divide_blocks(footprint(7, 0), 2, "interleaved")] == [1, 2, 2, 2]


@given(st.integers(2, 8), st.integers(0, 40), st.integers(0, 50))
def test_every_block_is_in_one_stage_and_no_stage_is_empty(ranks, more, head):
    stages = divide_blocks(footprint(ranks + more, head), ranks, "1f1b")
    assert [block for stage in stages for block in stage] == list(range(ranks + more))
    assert len(stages) == ranks and all(stages)


def test_what_a_pipeline_cannot_do_is_refused(run, tune):
    assert "must divide devices x num_nodes (3)" in run("run", f"{PIPELINE} --devices 3", status=2)
    assert "1 in finetuning" in tune("run", PIPELINE, status=2)
    assert "pipeline_parallel is 1" in run("run", "--pipeline_schedule interleaved", status=2)
