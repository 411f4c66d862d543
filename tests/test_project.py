"""The project as a whole: its wheel and its scripts."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from conftest import ROOT, instructions

from optimist.config.sources import presets

pytestmark = pytest.mark.slow


def test_the_wheel_runs_the_default_outside_the_checkout():
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", Path.cwd()]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    (wheel,) = Path().glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall("installed")
        assert {name.split("/")[0] for name in archive.namelist() if "dist-info" not in name} == {
            *("args.py", "pretrain.py", "finetune.py", "optim", "optimist", "config_hub"),
            *("args-stubs", "pretrain-stubs", "finetune-stubs"),
        }
    assert len(list(Path("installed/config_hub").rglob("*.yaml"))) == len(presets())
    for name in ("py.typed", "study/report.html.j2", "study/frozen_defaults.yaml"):
        assert Path("installed/optimist", name).exists()
    assert Path("installed/optimist/data/finetune/model-written-examples.jsonl").exists()
    assert Path("installed/args-stubs/__init__.pyi").read_text() == (ROOT / "args.py").read_text()
    command = [sys.executable, "-v", "installed/pretrain.py", "--train.max_steps", "3", "--eval.max_iters", "1"]
    result = subprocess.run(command, env=os.environ | {"HF_HUB_OFFLINE": "1"}, capture_output=True, text=True)
    assert result.returncode == 0 and "Python's standard library" in result.stdout, result.stdout
    assert "installed/config_hub" in result.stderr and f"{ROOT}/optimist/" not in result.stderr
    assert len(list(Path("out").glob("pretrain/*/loss.png"))) == 1


def test_the_gpu_check_passes_on_a_cpu():
    result = subprocess.run(
        [sys.executable, ROOT / "scripts/check_gpu.py", "--device=cpu"], capture_output=True, text=True
    )
    assert result.returncode == 0 and "\npassed" in result.stdout, result.stdout + result.stderr


@pytest.mark.thorough
def test_the_gpu_benchmark_passes_on_a_cpu():
    command = [sys.executable, ROOT / "scripts/bench_gpu.py", "--device=cpu"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0 and result.stdout.count("\npassed") >= 3, result.stdout + result.stderr


@pytest.mark.thorough
def test_broken_runs_end_bit_for_bit():
    command = [
        sys.executable,
        ROOT / "scripts/inject_faults.py",
        "--kills=4",
        "--others=1",
        "--layouts",
        "guarded",
        "ddp",
        "fsdp",
    ]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0 and result.stdout.count("bit for bit") == 3, result.stdout + result.stderr
    assert all(fault in result.stdout for fault in ("mid-step", "mid-save", "full disk", "flipped bit", "killed rank"))


def test_the_finetuning_recipe_runs_as_a_script(tiny_finetune):
    def script(*words):
        command = [sys.executable, "-X", "importtime", ROOT / "finetune.py", "--config", tiny_finetune, *words]
        return subprocess.run(command, capture_output=True, text=True)

    refused = script("--lora.r", "-1")
    assert refused.returncode == 2 and "error: lora.r is -1" in refused.stderr and " torch\n" not in refused.stderr
    assert f"⟦{instructions(1)[0]['output']}" in script("--preview", "--data.split", "1,0").stdout
    assert script("--train.max_time", "1e-9").returncode == 75
