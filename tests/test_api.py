"""The Python API, against the command line."""

import csv
import json
import logging
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import ROOT, assert_same_run, finish, instructions, losses, metrics, sentences, weights, write_rows
from helpers import assert_same_curve

import optimist as api
from args import DataArgs, EvalArgs, FinetuneArgs, OptimArgs, PretrainArgs, TrainArgs
from optimist.config.parse import parse
from optimist.data.pretrain.windows import Windows
from optimist.utils import console

QUICK = dict(train=TrainArgs(max_steps=2, global_batch_size=2, max_seq_length=8), eval=EvalArgs(max_new_tokens=0))


def python(*words):
    options = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return subprocess.Popen([sys.executable, *map(str, words)], **options)


def test_load_config_gives_the_command_lines_arguments(tiny):
    flags = "--train.max_tokens 3e9 --model_config.n_layer 1 --data.val_path.web w --out_dir 007 --optim.beta1 0.5"
    overrides = {"train.max_tokens": 3e9, "model_config": {"n_layer": np.int64(1)}, "out_dir": Path("007")}
    overrides |= {"data": {"val_path": {"web": "w"}}, "optim": {"beta1": 0.5}}
    assert api.load_config("pretrain", tiny, overrides=overrides) == parse(["--config", str(tiny), *flags.split()])
    assert api.load_config("pretrain").train.max_steps == 600 and api.load_config("finetune").lora.r


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: api.load_config("pretrain/default"), "Configs come after it"),
        (lambda: api.load_config("pretrain", {"seed": 1}), "as overrides="),
        (lambda: api.load_config("pretrain", overrides={"train.max_step": 1}), "Did you mean train.max_steps"),
        (lambda: api.load_config("pretrain", overrides={"optim.hint_method": abs}), "file.py:name"),
        (lambda: api.pretrain(PretrainArgs(optim=OptimArgs(schedule="cosin"))), "must be cosine or linear"),
        (lambda: api.pretrain(PretrainArgs(optim=OptimArgs(name="adamww"))), "Did you mean 'adamw'"),
        (lambda: api.pretrain(PretrainArgs(precision="32")), "must be 32-true"),
        (lambda: api.pretrain(PretrainArgs(train=TrainArgs(max_steps=1.5))), "train.max_steps is 1.5"),
        (lambda: api.pretrain(PretrainArgs(train={"max_steps": 1})), "train must be a TrainArgs"),
        (lambda: api.pretrain(FinetuneArgs()), "takes a PretrainArgs"),
        (lambda: api.pretrain(PretrainArgs(), model=torch.nn.Linear(1, 1)), "subclass of optimist.CausalLM"),
        (lambda: api.pretrain(PretrainArgs(), strategy="fsdp"), "subclass of optimist.Strategy"),
        (lambda: api.pretrain(PretrainArgs(), callbacks=[api.Callback]), "must be an instance"),
        (lambda: api.pretrain(PretrainArgs(), dataset="books/"), "as data.path"),
        (lambda: api.pretrain(PretrainArgs(), dataset={"text": ["a"]}), "dataset is a dict"),
        (lambda: api.pretrain(PretrainArgs(), dataset=[[1, 2, 3]]), "dataset[0] is a list"),
        (lambda: api.pretrain(PretrainArgs(), dataset=Windows(np.arange(999), 8)), "Set model_config.vocab_size"),
        (lambda: api.plan(PretrainArgs(), gpu="h1000"), "gpu must be one of"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_raises_before_any_run_exists(call, message):
    with pytest.raises(api.UsageError) as caught:
        call()
    assert message in str(caught.value) and not list(Path().glob("out/*/*"))


def test_arguments_built_directly_get_the_default_model_and_a_warning_for_what_is_unused(tiny, capsys):
    args = PretrainArgs(
        data=DataArgs(tiny.with_name("corpus.jsonl")), optim=OptimArgs(schedule="cosine", decay_fraction=0.5), **QUICK
    )
    outcome = api.pretrain(args)
    output = capsys.readouterr()
    assert "optimist-tiny" in output.out and "optim.decay_fraction (the schedule is not wsd)" in output.err
    assert (outcome.step, outcome.checkpoint) == (2, outcome.out_dir / "final") and args.optim.decay_fraction == 0.5
    args.train.max_steps = 0  # after the dataclass's own checks
    with pytest.raises(api.UsageError, match="at least 1"):
        api.pretrain(args)


def test_every_command_gives_the_same_from_python(run, optimist, tiny):
    run("command")
    args = api.load_config("pretrain", tiny, overrides={"out_dir": "python"})
    outcome = api.pretrain(args)
    assert_same_run("command", "python")
    assert outcome.val_loss == losses("command", "val_loss")[-1]

    model, corpus = api.load(outcome.checkpoint), tiny.with_name("corpus.jsonl")
    for length in (9, 3):
        printed = optimist("generate", "command", "--prompt=the", f"--max_new_tokens={length}")
        assert console.printable(model.generate("the", max_new_tokens=length)) + "\n" == printed
    printed = optimist("evaluate", "command", "--data.path", corpus, "--data.split", "9,1", "--json")
    assert model.evaluate(corpus, split="9,1") == json.JSONDecoder().raw_decode(printed)[0]
    optimist("export", "command", "one")
    assert (model.export("two") / "model.safetensors").read_bytes() == Path("one/model.safetensors").read_bytes()
    assert model.module()(torch.zeros(1, 32, dtype=torch.long)).shape == (1, 32, 320)

    assert api.plan(args).figures == json.JSONDecoder().raw_decode(optimist("plan", "--config", tiny, "--json"))[0]
    assert api.prepare(args).description in optimist("prepare", "--config", tiny)
    assert list(api.presets()) == [line.split()[0] for line in optimist("presets").splitlines()]
    for bad in (dict(temperature=-1), dict(top_p=2), dict(max_new_tokens=0)):
        with pytest.raises(api.UsageError, match=next(iter(bad))):
            model.generate(**bad)


@pytest.mark.slow
def test_a_study_from_python(tiny):
    Path("study.yaml").write_text(f"config: {tiny}\narms: {{adamw: {{optim.name: adamw}}, oftrl: {{}}}}")
    overrides = {"seeds": 2, "tune": {"max_trials": 3}, "train.max_steps": 3}
    results = api.compare("study.yaml", overrides=overrides, out_dir="study", workers=1)
    assert results["arms"]["oftrl"]["equal_steps"]["steps"] == 3 and len(results["seeds"]) == 2
    assert json.loads(Path("study/results.json").read_text())["comparisons"] == results["comparisons"]


def process_state():
    return {
        "random": torch.get_rng_state().tolist(),
        "numpy": np.random.get_state()[1].tolist(),
        "torch": (torch.get_num_threads(), torch.are_deterministic_algorithms_enabled(), torch.is_grad_enabled()),
        "levels": [logging.getLogger(name).level for name in ("lightning.fabric", "lightning.pytorch")],
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)],
        "environment": dict(os.environ),
        "csv": csv.field_size_limit(),
    }


class Meddle(api.Callback):
    def __init__(self, fails):
        self.fails = fails

    def on_step_end(self, trainer, metrics):
        torch.use_deterministic_algorithms(True)  # as `deterministic` does on a GPU
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":16:8"
        if self.fails:
            raise KeyError("from the callback")


def test_a_call_leaves_the_process_as_it_found_it(tiny, monkeypatch):
    monkeypatch.setattr("ctypes.CDLL", lambda name: pytest.fail("mallopt cannot be undone"))
    monkeypatch.setattr(logging.getLogger("lightning.fabric"), "level", logging.DEBUG)
    Path("a.csv").write_text("text\n" + "\n".join(sentences(200)))
    args = api.load_config("pretrain", tiny, overrides={"data.path": "a.csv", "eval.max_new_tokens": 3})
    before = process_state()
    model = api.load(api.pretrain(args, callbacks=[Meddle(fails=False)]).checkpoint)
    model.generate(max_new_tokens=3), model.evaluate("a.csv", max_samples=2), model.export("exported"), api.plan(args)
    with pytest.raises(KeyError, match="from the callback"):
        api.pretrain(args, callbacks=[Meddle(fails=True)])
    assert process_state() == before


def test_strings_and_rows_train_as_their_files_do(run, tune, tiny, tiny_finetune):
    run("file")
    args = api.load_config("pretrain", tiny, overrides={"out_dir": "strings", "data.path": None})
    api.pretrain(args, dataset=iter(sentences(200)))
    assert_same_run("file", "strings")

    tune("files", f"--data.val_path {write_rows('val.jsonl', instructions(4, seed=1))}")
    args = api.load_config("finetune", tiny_finetune, overrides={"out_dir": "rows"})
    api.finetune(args, dataset=instructions(30), val_dataset=instructions(4, seed=1))
    assert_same_run("files", "rows")
    assert f"⟦{instructions(1)[0]['output']}<|endoftext|>⟧" in api.preview(args, 30)


def test_a_token_source_and_a_dataset_train_as_the_corpus_does_and_are_not_resumed_on_other_data(run, tiny):
    run("file")
    args = api.load_config("pretrain", tiny, overrides={"resume": "auto", "out_dir": "source"})
    corpus = api.prepare(args)
    api.pretrain(args, dataset=corpus.caches[0])
    assert_same_run("file", "source", without=["val_bpb"])  # it has no tokenizer

    args.out_dir, validation = "dataset", corpus.validation_samples(16)[""]
    api.pretrain(args, dataset=corpus.training_samples(16), val_dataset=validation)
    assert_same_run("file", "dataset", without=["val_bpb"])
    with pytest.raises(api.UsageError, match="the corpus has changed"):
        api.pretrain(args, dataset=Windows(next(iter(corpus.train.values()))[:][::-1], 16))


@pytest.mark.parametrize(
    ("ids", "length", "message"), [(np.arange(999), 16, "token id"), (np.ones(999, int), 17, "a sample has 17 tokens")]
)
def test_a_dataset_that_does_not_fit_the_model_is_refused(tiny, ids, length, message):
    with pytest.raises(api.UsageError, match=message):
        api.pretrain(api.load_config("pretrain", tiny), dataset=Windows(ids, length))


SEVERAL_RUNS = """
import os, sys, torch, optimist

class OneRank(optimist.Callback):
    def should_skip_step(self, trainer, grads):
        return "rank 1 says so" if trainer.fabric.global_rank == 1 and trainer.state.step == 2 else None

    def on_step_end(self, trainer, metrics):
        if trainer.fabric.global_rank == 1 and trainer.state.step == 4:
            trainer.request_stop("rank 1")

def train(out_dir, callbacks=(), **overrides):
    overrides |= {"out_dir": out_dir, "devices": 2}
    return optimist.pretrain(optimist.load_config("pretrain", sys.argv[1], overrides=overrides), callbacks=callbacks)

torch.set_num_threads(2)
torch.randn(512, 512).exp() @ torch.randn(512, 512)  # a notebook has used its thread pools
optimist.pretrain
before = dict(os.environ)
train("two")
try:
    train("two")
except optimist.UsageError as error:
    assert "already holds a run" in str(error)
    outcome = train("steered", [OneRank()], strategy="fsdp")
assert not torch.distributed.is_initialized() and dict(os.environ) == before and torch.get_num_threads() == 2
print("ended at", outcome.step, "by", outcome.stopped_by)
"""


@pytest.mark.slow
@pytest.mark.parametrize("where", ["script", "notebook"])
def test_several_runs_on_two_devices(run, tiny, where):
    """The script runs once for each rank. Code with no file is forked for each run, and goes on alone."""
    Path("train.py").write_text(SEVERAL_RUNS)
    interactive = ["-c", "import sys; sys.ps1 = '>>> '\n" + SEVERAL_RUNS]
    output = finish(python(*(["train.py"] if where == "script" else interactive), tiny))
    assert output.count("ended at 4 by rank 1") == (2 if where == "script" else 1)
    run("one")
    assert_same_curve("two", "one")
    assert [row.get("skipped") for row in metrics("steered")] == [None, "rank 1 says so", None, None]


@pytest.mark.slow
def test_an_error_in_a_notebook_reaches_the_cell_and_leaves_no_process(tiny):
    code = """
import psutil, sys, optimist
class Fail(optimist.Callback):
    def on_step_end(self, trainer, metrics):
        assert not trainer.fabric.is_global_zero, "on rank 0"
try:
    optimist.pretrain(optimist.load_config("pretrain", sys.argv[1], overrides={"devices": 2}), callbacks=[Fail()])
except AssertionError as error:
    print("caught", error, psutil.Process().children())
"""
    assert "caught on rank 0 []" in finish(python("-c", code, tiny))


def test_importing_and_loading_a_config_do_not_import_torch():
    code = "import sys, optimist; optimist.load_config('pretrain'); optimist.UsageError; print('torch' in sys.modules)"
    assert finish(python("-c", code)) == "False\n"


@pytest.mark.parametrize("name", ["args.py", "finetune.py"])
def test_a_users_module_that_hides_ours_is_named(name):
    Path(name).write_text("import optimist\noptimist.finetune")
    assert f"{name} hides Optimist's own module" in finish(python(name), status=1)


def test_the_lazy_names_are_the_typed_ones():
    source = (ROOT / "optimist/__init__.py").read_text()
    typed = {line.split()[-1]: line.split()[1] for line in source.splitlines() if line.startswith("    from ")}
    assert typed == api._MODULES and all(getattr(api, name) is not None for name in api.__all__)


def test_a_resumed_run_must_have_the_same_objective(run, tiny):
    class Doubled(api.CrossEntropy):
        def loss(self, hidden, head, batch, grad_scale):
            return 2 * super().loss(hidden, head, batch, 2 * grad_scale)[0], {}

    args = api.load_config("pretrain", tiny, overrides={"out_dir": "run", "train.max_time": 1e-9})
    api.pretrain(args, objective=Doubled())
    assert "the objective has changed (from Doubled to None)" in run("run", "--resume true", status=2)
    assert weights("run", "step-00000001")
