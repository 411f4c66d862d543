"""Every strategy against one process."""

import json
import os
import pickle
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import ROOT, assert_same_run, finish, losses, sentences, start, write_jsonl
from helpers import NOISY, ONE_STEP, SPLIT_PRESETS, Trap, assert_agree, flip_a_bit, on_ranks, shrunk

from args import UsageError
from optimist.checkpoint.sharded import ShardFiles

# No number of ranks here divides the batch. The model has grouped queries unless a case says otherwise.
BASE = "--train.global_batch_size 11 --train.micro_batch_size 2 --train.max_steps 10 --eval.interval 5"
CASES = {
    "adamw": "--optim.name adamw --train.tie_embeddings --optim.random_scaling uniform --gradient_predivide 32",
    "oftrl": "--optim.hint_method 19 --log.diagnostics_interval 5 --train.activation_checkpointing",
    "cheating": "--optim.hint_method cheating --model_name opt-125m --model_config.n_head 4 --model_config.dropout 0 "
    "--model_config.attention_dropout 0 --model_config.lm_head_bias true --optim.eps 1e-5",
    "omuon": "--optim.name omuon --optim.hint_method 16 --train.tie_embeddings --train.batch_ramp [1,5,10] "
    "--data.val_path one.txt --model_config.final_logit_softcapping 9",
    "osoap": "--optim.name osoap --optim.init_args.block_size 16",
}


def on_layouts(layouts):
    return [(f"{name}-{case}", f"{BASE} {flags} {CASES[case]}") for name, flags in layouts.items() for case in CASES]


@pytest.fixture
def references(run):
    Path("one.txt").write_text("the cat")
    for case, flags in CASES.items():
        run(case, f"{BASE} {flags}")


@pytest.mark.slow
def test_two_ranks(run, tiny, optimist, references):
    layouts = {"ddp": "--strategy ddp", "fsdp": "--strategy fsdp", "tensor": "--tensor_parallel 2"}
    moving = f"{BASE} {CASES['oftrl']} --resume auto"
    run("moved", f"{moving} {ONE_STEP}", status=75)
    hops = [("moved", f"{moving} {ONE_STEP} {layouts[name]}") for name in ("tensor", "fsdp", "ddp", "fsdp", "tensor")]
    soap = f"{BASE} {CASES['osoap']} --resume auto"
    run("moved-osoap", f"{soap} {ONE_STEP}", status=75)
    hops += [("moved-osoap", f"{soap} {ONE_STEP} {layouts[name]}") for name in ("tensor", "fsdp")]
    exact = {
        "noisy": f"{NOISY} --model_config.attention_dropout 0.1 --tensor_parallel 2 --optim.name adamw "
        "--log.diagnostics_interval 2",
        "8bit": "--strategy fsdp --optim.state_bits 8",
        "bnb": "--strategy fsdp --optim.name adamw8bit --precision bf16-mixed",
        "fp16": "--strategy fsdp --precision 16-mixed --loss_scale.initial 1e6 --optim.hint_method cheating",
        "bf16": "--tensor_parallel 2 --precision bf16-true --optim.name muon",
    }
    stops = [
        each
        for name, flags in exact.items()
        for each in (
            (name, flags),
            (f"{name}-parts", f"{flags} {ONE_STEP}"),
            (f"{name}-parts", f"{flags} --resume true"),
        )
    ]
    refused = [
        ("adafactor", "--strategy fsdp --optim.name torch.optim.Adafactor"),
        ("heads", "--tensor_parallel 2 --model_config.n_query_groups 1"),
        ("overflow", "--strategy fsdp --optim.hint_method 11 --train.max_steps 200"),
    ]
    output = on_ranks(2, tiny, [*on_layouts(layouts), *hops, *stops, *refused], errors=3)
    run("moved", moving)
    run("moved-osoap", soap)

    for name in layouts:
        for case in CASES:
            assert_agree(f"{name}-{case}", case)
    assert_agree("moved", "oftrl")
    assert_agree("moved-osoap", "osoap")
    for name in exact:
        assert_same_run(name, f"{name}-parts")
    for message in ("silently wrong", "does not divide n_query_groups", "hint 11 (growing) overflowed"):
        assert message in output
    assert "--fresh_optimizer" in run("8bit", "--resume true --train.max_steps 9", status=2)

    # Each rank wrote the state that it held, and any of it loads without the others.
    whole = sum(Path("oftrl/final", name).stat().st_size for name in ("lit_model.pth", "training_state.pt"))
    index = ShardFiles(Path("fsdp-oftrl/final")).entries
    assert {len(entry.chunks) for entry in index.values()} == {2}
    assert 0.8 < sum(entry.size.numel() * 4 for entry in index.values()) / whole < 1.01
    sample = ["--prompt=the", "--temperature=0", "--max_new_tokens=9"]
    assert optimist("generate", "tensor-omuon/step-00000010", *sample) == optimist("generate", "omuon", *sample)
    flip_a_bit(Path("fsdp-adamw/final/lit_model.pth"))
    assert "lit_model.pth is damaged" in optimist("generate", "fsdp-adamw", status=2)


@pytest.mark.slow
@pytest.mark.thorough
def test_four_ranks(run, optimist, tiny, references):
    layouts = {"hsdp": "--strategy hsdp --shard_size 2", "both": "--strategy fsdp --tensor_parallel 2"}
    moving = f"{BASE} {CASES['omuon']} --resume auto"
    others = ["--strategy ddp --tensor_parallel 2", "--strategy fsdp"]
    hops = [("moved", f"{moving} {ONE_STEP} {flags}") for flags in (*layouts.values(), *others, layouts["both"])]
    odd = "--model_config.n_embd 36 --model_config.head_size 6 --model_config.intermediate_size 50 --optim.name omuon"
    run("odd", odd)
    # Five rows of positions leave the fourth rank an empty shard.
    empty = f"{CASES['cheating']} --model_config.block_size 3 --train.max_seq_length 3 --optim.hint_method 14"
    run("empty", empty)
    hops += [("fsdp-empty", f"{empty} --strategy fsdp --resume auto {flags}") for flags in (ONE_STEP, "")]
    no_dropout = "--model_config.dropout 0 --model_config.attention_dropout 0"  # it differs between topologies
    presets = [(name, f"{shrunk(name, tiny)} {no_dropout}") for name in SPLIT_PRESETS]
    output = on_ranks(4, tiny, [*on_layouts(layouts), *hops, ("both-odd", f"{odd} {layouts['both']}"), *presets])
    run("moved", moving)
    assert "hsdp: 2 replicas in 2 shards" in output
    for name in layouts:
        for case in CASES:
            assert_agree(f"{name}-{case}", case)
    assert_agree("moved", "omuon")
    assert_agree("both-odd", "odd")
    assert_agree("fsdp-empty", "empty")
    for name, flags in presets:
        optimist("pretrain", *flags.split(), "--devices=1", "--tensor_parallel=1", f"--out_dir=one/{name}")
        split, one = (losses(folder, "val_loss") for folder in (name, f"one/{name}"))
        assert split[1] < split[0] - 1e-3 and split[0] - split[1] == pytest.approx(one[0] - one[1], rel=0.03)
        assert losses(name)[1:] == pytest.approx(losses(f"one/{name}")[1:], abs=2e-4)
    assert (
        losses("pretrain/opt-175b", "loss_scale")[0] == 4 and losses("pretrain/bigscience-tr10", "batch_size")[1] == 2
    )


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.mark.slow
def test_two_torchrun_nodes(run, tiny):
    flags = f"{BASE} {CASES['cheating']}"
    run("one", flags)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
    command = ["-m", "optimist", "pretrain", "--config", tiny, "--out_dir=two", "--strategy=fsdp", *flags.split()]
    launcher.append(f"--master-port={free_port()}")
    options = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    nodes = [subprocess.Popen([*launcher, f"--node-rank={rank}", *command], **options) for rank in (0, 1)]
    try:
        assert "in 2 shards" in finish(nodes[0])
    finally:
        finish(nodes[1])
    assert_agree("two", "one")


def srun(*commands):
    """One task a node, inside salloc."""
    job = dict(SLURM_NTASKS="2", SLURM_NNODES="2", SLURM_LOCALID="0", SLURM_JOB_NAME="interactive", SLURM_STEP_ID="0")
    job |= dict(os.environ, MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
    ranks = zip("01", commands, strict=True)
    return [start(*command, env=job | {"SLURM_PROCID": n, "SLURM_NODEID": n}) for n, command in ranks]


@pytest.mark.slow
def test_slurm_starts_the_ranks(run, tiny):
    run("one", BASE)
    tasks = srun(*[["pretrain", "--config", tiny, "--out_dir=two", *BASE.split()]] * 2)
    try:
        assert "ddp: 2 replicas (auto: unsharded it needs" in finish(tasks[0])
    finally:
        finish(tasks[1])
    assert_agree("two", "one")


@pytest.mark.slow
def test_nodes_with_different_files_are_refused(tiny):
    command = ["pretrain", "--config", tiny, "--out_dir=two"]
    tasks = srun(command, [*command, "--data.path", write_jsonl("other.jsonl", sentences(200, seed=1))])
    try:
        assert "rank 1 has another tokenizer and corpus than rank 0" in finish(tasks[0], status=2)
    finally:
        finish(tasks[1])


def test_a_batch_script_without_srun_is_one_process(run, optimist, monkeypatch):
    for name, value in dict(SLURM_NTASKS="4", SLURM_NNODES="1", SLURM_JOB_NAME="job", SLURM_PROCID="0").items():
        monkeypatch.setenv(name, value)
    assert "1 CPU process takes 10" in run("run")
    assert "perplexity" in optimist("evaluate", "run/final", "--data.path", write_jsonl("a.jsonl", ["a cat"])).lower()


@pytest.mark.parametrize("status", [0, 1, 75])
def test_the_slurm_template_requeues_only_a_run_that_stopped_and_saved(status):
    for name, body in {"srun": f'echo "$@" > launched; exit {status}', "scontrol": 'echo "$@" > requeued'}.items():
        Path(name).write_text(f"#!/bin/sh\n{body}\n")
        Path(name).chmod(0o755)
    job = dict(
        PATH=f"{Path.cwd()}:{os.environ['PATH']}", SLURM_JOB_ID="7", SLURM_NTASKS_PER_NODE="8", SLURM_JOB_NUM_NODES="2"
    )
    assert subprocess.run(["bash", ROOT / "scripts/slurm.sbatch", "--out_dir", "run"], env=job).returncode == status
    assert (
        "--out_dir run --resume auto --fresh_optimizer false --devices 8 --num_nodes 2" in Path("launched").read_text()
    )
    assert Path("requeued").exists() == (status == 75)
    for restarts in (0, 1):
        subprocess.run(
            ["bash", ROOT / "scripts/slurm.sbatch", "--resume", "trunk"],
            env=job | {"SLURM_RESTART_COUNT": str(restarts)},
        )
        assert Path("launched").read_text().count("--resume auto") == restarts


def test_an_index_that_would_run_code_is_refused():
    Path(".metadata").write_bytes(pickle.dumps(Trap()))
    with pytest.raises(UsageError, match="would run code"):
        ShardFiles(Path())
    assert not Path("ran").exists()


def test_what_auto_chose_is_kept_on_resume(run):
    run("run", f"--train.micro_batch_size auto {ONE_STEP}", status=75)
    assert json.loads(Path("run/step-00000001/checkpoint.json").read_text())["choices"]["micro_batch_size"] == 10
    flags = "--train.micro_batch_size auto --resume true --train.global_batch_size 20"
    assert "2 micro-batches of 10" in run("run", flags)
    run("stated", f"--train.micro_batch_size 2 {ONE_STEP}", status=75)
    assert "1 micro-batch of 20" in run("stated", flags)
