"""`plan --simulate` and `plan --layouts`."""

import json
import runpy
from pathlib import Path

import pytest
from conftest import ROOT

SMALL = (
    "--model_name pythia-14m --model_config.n_layer 2 --optim.name adamw --train.max_seq_length 64 --train.max_steps 9"
)
PARAMETERS = 2 * 50304 * 128 + 2 * (12 * 128 * 128 + 13 * 128) + 2 * 128


def plan(optimist, flags, status=0):
    output = optimist("plan", "--json", *flags.split(), status=status)
    return json.JSONDecoder().raw_decode(output)[0]


@pytest.mark.slow
@pytest.mark.thorough
def test_the_peak_is_that_of_real_processes():
    compare = runpy.run_path(ROOT / "scripts/benchmarks/simulation.py")["compare"]
    for layout, simulated, real in compare(Path.cwd(), ["--model_config.n_layer=4"]):
        assert simulated == pytest.approx(real, rel=0.15), layout


def test_the_bytes_of_each_collective(optimist):
    job = f"{SMALL} --simulate --devices 8 --num_nodes 2 --train.global_batch_size 48 --train.micro_batch_size 1"
    figures = plan(optimist, f"{job} --strategy fsdp")
    # Three micro-batches gather the weights in bf16 for both passes, and reduce the gradients in fp32.
    assert figures["simulated_collectives_gb"]["all-gather"] * 1e9 == pytest.approx(3 * 2 * 2 * PARAMETERS, rel=1e-3)
    assert figures["simulated_collectives_gb"]["reduce-scatter"] * 1e9 == pytest.approx(3 * 4 * PARAMETERS, rel=1e-3)
    assert figures["simulated_memory_gb_by_part"]["optimizer"] * 1e9 == pytest.approx(8 * PARAMETERS / 16, rel=1e-3)

    figures = plan(optimist, f"{job} --strategy fsdp --pipeline_parallel 2")
    assert figures["simulated_collectives_gb"]["send"] * 1e9 == pytest.approx(6 * 64 * 128 * 2)
    assert figures["simulated_collectives_gb"]["all-gather"] * 1e9 == pytest.approx(PARAMETERS, rel=1e-3)  # once
    assert set(figures["simulated_memory_gb_by_rank"]) == {"0", "8"}
    assert figures["simulated_memory_gb"] == max(figures["simulated_memory_gb_by_rank"].values())


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("--tensor_parallel 3", 2, "does not divide n_head"),
        ("--pipeline_parallel 3", 2, "has only 2 layers"),
        ("--devices 2 --strategy fsdp --optim.name torch.optim.Adafactor", 2, "silently wrong"),
        ("--devices 1 --train.global_batch_size 1025 --train.micro_batch_size 1", 2, "1,025 micro-batches through 2"),
        ("--gpu_memory 1 --train.global_batch_size 2048 --train.micro_batch_size 2048", 1, "would run out of memory"),
    ],
)
def test_it_fails_where_the_job_would(optimist, flags, status, message):
    assert message in optimist("plan", "--simulate", *f"{SMALL} {flags}".split(), status=status)


def test_a_slow_network_favors_a_pipeline(optimist):
    job = "--config pretrain/bigscience-tr10 --devices 4 --num_nodes 128 --gpu a100-40gb --layouts --network_gbps"
    slow, fast = (plan(optimist, f"{job} {speed}")["layouts"] for speed in (10, 3200))
    assert slow[0]["options"]["pipeline_parallel"] > fast[0]["options"]["pipeline_parallel"]
    assert (
        all(layout["memory_gb"] < 40 * 1.074 for layout in slow) and slow[0]["step_seconds"] < slow[-1]["step_seconds"]
    )
    layout = next(each for each in slow if each["options"].get("pipeline_schedule") == "1f1b")
    stages, tensor, micro = (
        layout["options"][n] for n in ("pipeline_parallel", "tensor_parallel", "train.micro_batch_size")
    )
    micro_batches = -(-2048 * stages * tensor // 512 // micro)
    seconds = layout["seconds_by_part"]
    assert seconds["bubble"] / seconds["compute"] == pytest.approx((stages - 1) / micro_batches)
