"""A run knows its code, explains its divergence, and can cool down."""

import hashlib
import subprocess
import sys
from pathlib import Path

import matplotlib.image
import pytest
import torch
from conftest import assert_same_run, losses, metrics, records, weights
from helpers import ONE_STEP, written

import optimist

HINT = "def hint(grad, last_grad): return 2 * grad - last_grad\n"
FLAGS = "--optim.hint_method h.py:hint"


def test_a_run_keeps_its_code_and_resumes_with_edited_code_only_on_request(run):
    written("h.py", HINT)
    git = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com", "-c", "commit.gpgsign=false"]
    for words in ("init -q", "add h.py", "commit -qm first"):
        subprocess.run([*git, *words.split()], check=True)
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip()
    run("out", f"{FLAGS} {ONE_STEP}", status=75)
    written("h.py", edited := HINT.replace("2 *", "3 *"))
    assert "--allow_code_change true" in run("out", f"{FLAGS} --resume true", status=2)
    assert "h.py" in run("branch", f"{FLAGS} --resume out", status=2)
    run("fresh", f"{FLAGS} --resume out --fresh_optimizer")
    run("out", f"{FLAGS} --resume true --allow_code_change {ONE_STEP}", status=75)
    run("out", f"{FLAGS} --resume true")

    first, second, _ = records("out/provenance.jsonl")
    assert first["packages"]["torch"] == torch.__version__ and second["step"] == 1
    for line, source, dirty in ((first, HINT, False), (second, edited, True)):
        (file,) = line["code"]["optim.hint_method"]
        assert Path("out", file["copy"]).read_text() == source and file["git"] == {"commit": commit, "dirty": dirty}
        assert file["sha256"] == hashlib.sha256(source.encode()).hexdigest()
    changes = [event["changes"] for event in records("out/events.jsonl") if event["event"] == "resume"]
    assert ["the code of optim.hint_method" in "".join(each) for each in changes] == [True, False]
    written("h.py", HINT)
    run("out", f"{FLAGS} --resume true --train.max_steps 7", status=2)  # the permission was for one launch


def test_a_groups_code_and_the_modules_that_it_imports_count_too(run, monkeypatch):
    written("lib/hint_helpers.py", "FACTOR = 2\n")
    written("h.py", "from hint_helpers import FACTOR\ndef hint(grad): return FACTOR * grad\n")
    monkeypatch.syspath_prepend(Path("lib").resolve())
    flags = "--optim.groups.head.hint_method h.py:hint"
    assert flags in run("out", f"{flags} {ONE_STEP}", status=75)
    assert "name it again with --optim.groups.head.hint_method" in run("out", "--resume true", status=2)
    written("lib/hint_helpers.py", "FACTOR = 3\n")
    assert "hint_helpers.py) has changed" in run("out", f"{flags} --resume true", status=2)
    del sys.modules["hint_helpers"]


BROKEN = """
import torch
from optim import OFTRL

def is_head(x): return len(x) >= 300 and bool(x.abs().sum(1)[:300].all())

def hint(grad, step): return grad.where(step != 3, torch.nan) if is_head(grad) else grad

class Update(OFTRL):
    @staticmethod
    def update(g, h, s, c):
        return OFTRL.update(g, h, s, c).where((c.step != 3) | (not is_head(g)), torch.nan)

class State(OFTRL):
    @staticmethod
    def update(g, h, s, c):
        s.momentum = s.momentum.where((c.step != 3) | (not is_head(g)), torch.inf)
        return OFTRL.update(g, h, s, c)

class Stuck(OFTRL):
    @staticmethod
    def update(g, h, s, c):
        s.variance = s.variance.where((c.step != 3) | (not is_head(g)), torch.inf)
        return OFTRL.update(g, h, s, c)
"""


def findings(folder):
    found = [event for event in records(f"{folder}/events.jsonl") if event["event"] == "non_finite"]
    return [(event["step"], event["value"], event["parameter"]) for event in found]


@pytest.mark.parametrize(
    ("flags", "value", "words"),
    [
        ("--optim.name b.py:Update", "update", "the update"),
        ("--optim.name b.py:State", "state", "the optimizer's state `momentum`"),
        ("--optim.hint_method b.py:hint", "hint", "the hint b.py:hint"),
        ("--optim.name b.py:Update --guard.enabled", "update", "the update"),
    ],
)
def test_a_divergence_names_its_step_kind_and_parameter(run, flags, value, words):
    written("b.py", BROKEN)
    error = run("out", f"{flags} --train.max_steps 20 --train.log_interval 10", status=1).partition("error: ")[2]
    assert error.startswith(f"at step 3, {words} of lm_head.weight was not finite") and "beta3" not in error
    assert set(findings("out")) == {(3, value, "lm_head.weight")}  # the guard meets it again after each rollback


def test_state_that_is_not_finite_is_reported_once_even_if_training_goes_on(run):
    written("b.py", BROKEN)
    assert run("out", "--optim.name b.py:Stuck").count("state `variance` of lm_head.weight was not finite") == 1
    assert findings("out") == [(3, "state", "lm_head.weight")]


def test_a_loss_or_gradient_that_is_not_finite_is_told_apart(tiny, capsys):
    name = "transformer.h.1.mlp.proj.weight"

    class Poison(optimist.Callback):
        def on_train_start(self, trainer):
            trainer.parameters[name].register_hook(lambda grad: grad / (trainer.state.step != 2))
            trainer.model.transformer.ln_f.register_forward_hook(lambda *call: call[-1] / (trainer.state.step < 4))

    with pytest.raises(optimist.DivergedError, match=r"^at step 4, the loss was not finite\. Then .* up to step 6"):
        optimist.pretrain(optimist.load_config("pretrain", tiny, overrides={"out_dir": "out"}), callbacks=[Poison()])
    assert findings("out") == [(2, "gradient", name), (4, "loss", None)]
    assert f"at step 2, the gradient of {name} was not finite" in capsys.readouterr().err


@pytest.mark.plots
def test_the_plot_marks_the_divergence(run):
    def red_pixels(folder):
        red, green, blue, _ = matplotlib.image.imread(f"{folder}/loss.png").transpose(2, 0, 1)
        return ((red > 0.8) & (green < 0.25) & (blue < 0.25)).sum()

    written("b.py", BROKEN)
    run("broken", "--optim.name b.py:Update", status=1)
    run("healthy")
    assert red_pixels("broken") > 100 and red_pixels("healthy") == 0


PER_LAYER = "--log.diagnostics_per_layer"


def test_diagnostics_per_layer_are_those_of_plain_gradient_descent(run):
    flags = "--optim.name sgd --optim.weight_decay 0 --optim.schedule constant --train.lr_warmup_steps 0"
    run(
        "sgd",
        f"{flags} --log.diagnostics_interval 2 --log.diagnostics_per_layer --train.max_steps 2 --train.save_interval 1",
    )
    before, after, last = weights("sgd", "step-00000001"), weights("sgd"), metrics("sgd")[-1]
    for name in before:
        moved = (after[name] - before[name]).norm().item()
        assert last[f"diagnostics/update_ratio/{name}"] == pytest.approx(moved / before[name].norm().item(), 1e-3)
        assert last[f"diagnostics/gradient_norm/{name}"] == pytest.approx(moved / 0.01, 0.05)

    run(
        "hint",
        f"--optim.hint_method none --optim.groups.head.hint_method 0 --log.diagnostics_interval 3 {PER_LAYER}",
    )
    last = metrics("hint")[-1]
    assert [key for key in last if "hint_cosine/" in key] == ["diagnostics/hint_cosine/lm_head.weight"]
    for metric in ("diagnostics/hint_cosine", "diagnostics/hint_relative_error"):
        assert last[f"{metric}/lm_head.weight"] == pytest.approx(last[metric], 1e-4)


CONSTANT = "--optim.schedule constant --train.save_interval 3"
BRANCH = "--resume parent/step-00000003 --optim.min_lr 0.002"


@pytest.mark.parametrize(
    ("shape", "expected"), [("linear", [0.008, 0.006, 0.004, 0.002]), ("sqrt", [0.006, 0.0043431, 0.0030718, 0.002])]
)
def test_a_cooldown_decays_from_the_checkpoints_learning_rate_and_survives_a_requeue(run, optimist, shape, expected):
    run("parent", CONSTANT)
    flags = f"--optim.cooldown_steps 4 --optim.cooldown_shape {shape}"
    assert "warning" not in run("whole", f"{BRANCH} {flags}")
    assert losses("whole", "lr") == pytest.approx(expected, 1e-4) and losses("whole", "step") == [4, 5, 6, 7]
    run("parts", f"{BRANCH} {flags} {ONE_STEP}", status=75)
    run("parts", f"--resume auto {flags} {ONE_STEP}", status=75)
    optimist("pretrain", "--out_dir", "parts", "--resume", "true")
    assert_same_run("whole", "parts")
    assert "the cooldown ends the run at step 7" in run("parts", "--resume true --train.max_steps 9")
    assert "jumps from 0.002" in run("parts", "--resume true --train.max_steps 9 --optim.cooldown_steps 0")


def test_a_cooldown_starts_from_wherever_a_decay_had_come(run):
    run("parent", "--train.save_interval 4")
    run("cooled", "--resume parent/step-00000004 --optim.cooldown_steps 2 --optim.min_lr 0")
    assert losses("cooled", "lr") == pytest.approx([losses("parent", "lr")[3] / 2, 0])
    assert "nothing to decay" in run("new", "--resume parent --optim.cooldown_steps 2", status=2)
    assert "nothing is resumed" in run("new", "--optim.cooldown_steps 2", status=2)
    assert "needs a checkpoint" in run("new", "--optim.cooldown_steps 2 --resume auto", status=2)


def test_a_branch_whose_learning_rate_jumps_says_so(run):
    run("parent", CONSTANT)
    assert "jumps" not in run("same", "--resume parent/step-00000003")
    assert "jumps from 0.01 at step 3 to 0.006" in run("linear", f"{BRANCH} --optim.schedule linear")
