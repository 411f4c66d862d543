"""One process against several."""

import signal
from pathlib import Path

import psutil
import pytest
import torch
import torch.nn.functional as F
from conftest import assert_same_run, finish, metrics, records, start, weights
from helpers import NOISY, ONE_STEP, assert_same_curve, on_ranks, wait_for_steps
from several_runs import Uneven, uneven_gradient, uneven_model


def token_weighted_gradient(samples):
    model, batch = uneven_model(), Uneven().batch(range(samples))
    loss = F.cross_entropy(model(torch.from_numpy(batch.inputs)).mT, torch.from_numpy(batch.targets))
    return list(torch.autograd.grad(loss, list(model.parameters())))


@pytest.mark.parametrize("micro_batch_size", [1, 2])
def test_samples_count_by_their_targets(micro_batch_size):
    found, _ = uneven_gradient(2, micro_batch_size)
    torch.testing.assert_close(found, token_weighted_gradient(2), atol=1e-6, rtol=1e-5)


@pytest.mark.slow
def test_one_loss_curve_on_every_topology(run, tiny):
    Path("one.txt").write_text("the cat")
    others = {
        "cheating": "--optim.hint_method cheating --optim.random_scaling exponential --log.diagnostics_interval 2",
        "omuon": "--optim.name omuon --optim.hint_method cheating --optim.cheat_batch fresh --train.tie_embeddings",
        "idle": "--train.batch_ramp [1,3,20] --data.val_path one.txt --optim.hint_method cheating",
    }
    sizes = {f"micro-{size}": f"--train.micro_batch_size {size} --eval.interval 2" for size in (1, 3, 10)}
    for name, flags in (sizes | others).items():
        run(f"1-{name}", flags)
    run("moved", f"--eval.interval 2 {ONE_STEP}", status=75)
    runs = [(f"2-{name}", f"--train.micro_batch_size 2 {flags}") for name, flags in (sizes | others).items()]
    output = on_ranks(2, tiny, [*runs, ("moved", f"--resume true {ONE_STEP}")], then=["uneven"])
    run("moved", "--resume true")

    for folder in [*(f"{processes}-{name}" for processes in (1, 2) for name in sizes), "moved"]:
        assert_same_curve(folder, "1-micro-10")
    for name in others:
        assert_same_curve(f"2-{name}", f"1-{name}")
    assert weights("2-omuon")["lm_head.weight"].equal(weights("2-omuon")["transformer.wte.weight"])
    assert output.count("some will idle") == 1
    for samples, (gradient, reductions) in torch.load("uneven.pt").items():
        torch.testing.assert_close(gradient, token_weighted_gradient(samples), atol=1e-6, rtol=1e-5)
        assert reductions == 1
    assert torch.load("finite.pt") == [False, False]


@pytest.mark.slow
def test_three_ranks_agree_with_one_and_resume_bit_for_bit(run, tiny):
    run("one")
    stops = [("parts", f"{NOISY} --resume auto {ONE_STEP}")] * 2
    output = on_ranks(3, tiny, [("three", ""), ("whole", NOISY), *stops, ("parts", "--resume true")])
    assert "1 CPU process takes 4 (64 tokens) in 1 micro-batch of 4; 2 CPU processes each take 3" in output
    assert_same_curve("three", "one")
    assert_same_run("whole", "parts")


@pytest.mark.slow
@pytest.mark.parametrize(("number", "status"), [(signal.SIGUSR1, 75), (signal.SIGKILL, None)])
def test_a_signal_to_one_rank_ends_all(tiny, number, status):
    process = start(
        "pretrain",
        "--config",
        tiny,
        "--out_dir",
        "run",
        "--devices=2",
        "--strategy=fsdp",
        "--train.max_steps=1e6",
        "--compile=false",
    )
    try:
        wait_for_steps(process, "run", 3)
        (second_rank,) = (child for child in psutil.Process(process.pid).children() if "pretrain" in child.cmdline())
        second_rank.send_signal(number)
        process.communicate(timeout=100)
    finally:
        process.kill()
    if status is None:
        assert process.returncode not in (0, 75)
    else:
        assert process.returncode == status
        assert [event["event"] for event in records("run/events.jsonl")] == ["start", "checkpoint", "stop"]
        assert Path(f"run/step-{len(metrics('run')):08d}").is_dir()


@pytest.mark.slow
def test_bad_input_on_several_ranks_is_one_message(tiny):
    Path("bad.jsonl").write_text("{")
    output = finish(start("pretrain", "--config", tiny, "--devices", 2, "--data.path", "bad.jsonl"), status=2)
    assert output.count("bad.jsonl, line 1") == 1 and "Traceback" not in output
