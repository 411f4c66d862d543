"""The project as a whole: its layers, its wheel, its scripts, and the examples in its docs."""

import ast
import os
import re
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from conftest import ROOT, losses

from optim import plugins
from optimist.config import schema
from optimist.config.parse import parse
from optimist.config.sources import presets

LAYERS = [
    ["optimist.cli", "optimist.__main__"],
    ["optimist.study", "optimist.use"],
    ["pretrain", "finetune"],
    ["optimist.engine"],
    ["optimist.data", "optimist.model"],
    ["optimist", "config_hub"],
    ["args", "optim"],
]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def place(module):
    """The depth and the name of the part that holds a module."""
    parts = [
        (depth, part) for depth, layer in enumerate(LAYERS) for part in layer if f"{module}.".startswith(f"{part}.")
    ]
    return max(parts, key=lambda found: len(found[1]), default=None)


def imports(path):
    tree = ast.parse(path.read_text())
    if path in (ROOT / "pretrain.py", ROOT / "finetune.py"):  # run as a script, it hands over to the command line
        tree.body = [node for node in tree.body if not isinstance(node, ast.If)]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_down():
    sources = [*ROOT.glob("*.py"), *ROOT.glob("optim/*.py"), *ROOT.glob("optimist/**/*.py")]
    assert len(sources) > 50
    for path in sources:
        own = place(".".join(path.relative_to(ROOT).with_suffix("").parts))
        for other in filter(None, map(place, imports(path))):
            assert other == own or other[0] > own[0] or own[1] == "optimist.__main__", f"{path} imports {other[1]}"


def test_the_wheel_runs_the_default_outside_the_checkout():
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", Path.cwd()]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    (wheel,) = Path().glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall("installed")
        assert {name.split("/")[0] for name in archive.namelist() if "dist-info" not in name} == {
            *("args.py", "pretrain.py", "finetune.py", "optim", "optimist", "config_hub")
        }
    assert len(list(Path("installed/config_hub").rglob("*.yaml"))) == len(presets())
    assert Path("installed/optimist/study/report.html.j2").exists()
    assert Path("installed/optimist/data/model-written-examples.jsonl").exists()
    command = [sys.executable, "-v", "installed/pretrain.py", "--train.max_steps", "3", "--eval.max_iters", "1"]
    result = subprocess.run(command, env=os.environ | {"HF_HUB_OFFLINE": "1"}, capture_output=True, text=True)
    assert result.returncode == 0 and "Python's standard library" in result.stdout, result.stdout
    assert "installed/config_hub" in result.stderr and f"{ROOT}/optimist/" not in result.stderr
    assert len(list(Path("out").glob("pretrain/*/loss.png"))) == 1


def test_the_gpu_check_passes_on_a_cpu():
    result = subprocess.run(
        [sys.executable, ROOT / "scripts/check_gpu.py", "--device=cpu"], capture_output=True, text=True
    )
    assert result.returncode == 0 and result.stdout.count("\npassed") == 6, result.stdout + result.stderr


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


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def test_the_docs_own_hint_and_learner_train(run, optimist):
    hint, learner = blocks(ROOT / "docs/extending.md", "python")
    Path("my_hint.py").write_text(hint)
    Path("my_learner.py").write_text(learner)
    Path("args.py").write_text("raise SystemExit('the folder was put on the path')")
    path_before = list(sys.path)
    run("plain")
    run("hint", "--optim.hint_method my_hint.py:agreeing")
    run("learner", "--optim.name my_learner.py:OptimisticSign --optim.hint_method 1")
    assert losses("hint") != losses("plain") and sys.path == path_before
    assert all(losses(name)[-1] < losses(name)[0] - 0.5 for name in ("hint", "learner"))

    agreeing = plugins.load("my_hint.py:agreeing")
    assert agreeing(grad=torch.tensor([2.0, -3.0]), momentum=torch.tensor([1.0, 1.0])).tolist() == [2, 0]
    weight = torch.nn.Parameter(torch.zeros(2))
    weight.grad = torch.tensor([2.0, -3.0])
    plugins.load("my_learner.py:OptimisticSign")([weight], lr=0.5).step()
    assert weight.tolist() == [-0.5, 0.5]


def test_the_docs_loop_runs():
    scope = {}
    for block in blocks(ROOT / "docs/optimizers.md", "python"):
        exec(block, scope)
    assert scope["loss"]().item() < 0.01


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_docs_commands_options_and_links_exist(page):
    text = page.read_text()
    for block in blocks(page, "sh"):
        for command, line in re.findall(
            r"^optimist (pretrain|prepare|finetune) ?(.*)", block.replace("\\\n", " "), re.MULTILINE
        ):
            if "--print_config" not in line and ".yaml" not in line:
                words = [word for word in shlex.split(line, comments=True) if word != "--preview"]
                parse(words, schema=schema.FINETUNE if command == "finetune" else schema.PRETRAIN)
    named = set(
        re.findall(r"(?:`|--)((?:train|optim|data|eval|log|loss_scale|lora|guard|federated)\.[a-z_0-9]+)[` ]", text)
    )
    foreign = page.name == "other-tools.md"
    assert foreign or named <= {*schema.PRETRAIN.options, *schema.FINETUNE.options}
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists(), target
