"""Which graphs a run compiles. Dynamo traces them as usual, and they then run eagerly, which takes far less time."""

import re

import pytest
import torch
from conftest import losses
from helpers import LORA, ONE_STEP

import optimist as api
from optimist.config.parse import parse
from optimist.kernels import loss

pytestmark = pytest.mark.slow


@pytest.fixture
def graphs(monkeypatch):
    """Returns those since it was last called, each as its operations and its inputs' shapes."""
    found = []

    def backend(graph, inputs):
        shapes = [
            re.sub(r"s\d+", "any", str(each.meta["example_value"].shape))
            for each in graph.graph.nodes
            if each.op == "placeholder" and torch.is_tensor(each.meta["example_value"])
        ]
        found.append((len(graph.graph.nodes), *shapes))
        return graph.forward

    def take():
        torch.compiler.reset()
        loss._compiled_softmax.cache_clear()
        taken, found[:] = found[:], []
        return taken

    compile_ = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda function, dynamic, **_: compile_(function, dynamic=dynamic, backend=backend)
    )
    take()
    yield take
    take()


SHARED = "--optim.name adamw --train.micro_batch_size 5 --eval.interval 2 --eval.max_new_tokens 3"


@pytest.mark.parametrize(("flags", "count"), [("", 1), ("--data.mask_documents true", 2)])
def test_pretraining_compiles_its_blocks_once_and_the_same_after_resuming(run, graphs, flags, count):
    """With masks, attention runs between the two halves of a block."""
    flags = f"{SHARED} --model_config.n_layer 3 {flags}"
    run("whole", f"{flags} --compile true")
    whole = graphs()
    run("parts", f"{flags} --compile true {ONE_STEP}", status=75)
    first = graphs()
    run("parts", f"{flags} --compile true --resume true")
    assert whole == first == graphs() and len(set(whole)) == len(whole) and count <= len(whole) <= 2 * count
    run("plain", flags)
    assert losses("parts") == losses("whole") == pytest.approx(losses("plain"), abs=1e-5)


@pytest.mark.parametrize("flags", ["", f"{LORA} --model_backend transformers"])
def test_finetuning_compiles_nothing_after_its_first_step(tune, graphs, flags):
    tune("first", f"{SHARED} {flags} --compile true {ONE_STEP}", status=75)
    first = graphs()
    tune("whole", f"{SHARED} {flags} --compile true")
    assert graphs() == first != []
    tune("plain", f"{SHARED} {flags}")
    assert losses("whole")[1:] == pytest.approx(losses("plain")[1:], abs=1e-4)


def test_auto_goes_on_where_compiling_fails_on_the_gpu(tiny, monkeypatch, capsys):
    from optimist.train import build

    monkeypatch.setattr(build, "why_compiling_fails", lambda device: "no Triton")
    with api.start_run(parse(["--config", str(tiny)]), "pretrain") as started:
        monkeypatch.setattr(type(started.fabric), "device", torch.device("cuda"))
        chosen = build.AutoSettings(None, "ddp", 1, 1, [], compile_blocks=True, fuse_optimizer=True)
        settings = build._without_failing_compiler(started, chosen)
        monkeypatch.undo()
    assert not (settings.compile_blocks or settings.fuse_optimizer) and "no Triton" in capsys.readouterr().err
