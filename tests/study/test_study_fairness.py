"""A study says how its arms differ, survives a failing trial, and writes what a paper needs."""

import csv
import json
import math
import warnings
from pathlib import Path

import numpy as np
import pytest
from conftest import ROOT, losses
from helpers import written
from study_helpers import study_from

from args import UsageError
from optimist.study import exports, figures
from optimist.study.candidates import StudyContext
from optimist.study.design import with_learning_rate
from optimist.study.results import _describe_match, match_interval
from optimist.study.search import Match, steps_to_reach
from optimist.study.tables import Table

CODE = """
import torch
from optim import Optimistic

class Sign(Optimistic):
    slots = ("momentum",)

    def __init__(self, params, lr=1e-3, beta1=0.8, hint_method=0, weight_decay=0.0, **options):
        super().__init__(params, dict(lr=lr, beta1=beta1, weight_decay=weight_decay), hint_method, **options)

    @staticmethod
    def update(g, h, s, c):
        s.momentum = c.beta1 * s.momentum + (1 - c.beta1) * g
        return -c.lr * (s.momentum + 0.1 * h).sign()

class Fragile(torch.optim.SGD):
    def step(self):
        torch.linalg.cholesky(torch.eye(2) * (0.3 - self.param_groups[0]["lr"]))
        super().step()

def scaled(grad, gamma=0.5): return gamma * grad
"""


@pytest.fixture
def context_of(tiny):
    written("c.py", CODE)
    return lambda text, flags="": StudyContext(study_from(f"config: {tiny}\n{text}", f"--data.split 80,10,10 {flags}"))


def test_each_difference_is_listed_with_where_it_came_from(tiny):
    written("c.py", CODE)
    text = (
        "config: pretrain/default\narms:\n  omuon: {}\n  adamw: {optim.name: adamw}\n  sign: {optim.name: 'c.py:Sign'}"
    )
    study = study_from(text, f"--data.path {tiny.with_name('corpus.jsonl')} --data.split 80,10,10")
    rows = StudyContext(study).differences(is_tuned=False)
    found = {(row["setting"], arm): (row["value"], row["origin"]) for row in rows for arm in row["arms"]}
    assert {row["setting"] for row in rows} == {
        f"optim.{n}" for n in ("name", "beta1", "beta2", "eps", "eps_root", "hint_method")
    }
    assert found["optim.beta1", "omuon"] == (0.8, "the defaults")
    assert found["optim.beta1", "adamw"] == (0.9, "the optimizer's default")
    assert found["optim.beta1", "sign"] == (0.8, "the optimizer's default")
    assert found["optim.name", "adamw"] == ("adamw", "study.yaml, line 4") and found["optim.beta2", "sign"][0] is None


def test_a_group_is_listed_without_the_settings_that_it_inherits(context_of):
    group = "optim.groups.blocks: {params: matrices, hint_method: 'c.py:scaled'}"
    rows = context_of(f"arms: {{a: {{}}, b: {{{group}}}}}").differences(is_tuned=False)
    names = ("params", "hint_method", "hint_args.gamma")
    assert {row["setting"] for row in rows} == {f"optim.groups.blocks.{name}" for name in names}


def test_a_groups_learning_rate_is_tuned_with_the_arms():
    arm = study_from("arms: {a: {optim.learning_rate: 0.01, optim.groups.head.learning_rate: 0.1}, b: {}}").arms["a"]
    assert with_learning_rate(arm.args, 0.02).optim.groups == {"head": {"learning_rate": 0.2}}


def test_any_presets_betas_are_its_own_optimizers():
    arms = study_from("config: trainit/gpt2-tiny\narms: {adam: {optim.name: adam}, muon: {optim.name: muon}}").arms
    assert (arms["adam"].args.optim.beta2, arms["muon"].args.optim.beta2) == (0.999, None)


def test_an_arm_skips_shared_settings_and_fields_that_it_lacks_and_its_own_defaults(context_of, capsys):
    context = context_of(
        "base: {optim.eps: 1e-6}\n"
        "arms: {a: {optim.hint_method: 'c.py:scaled'}, sign: {optim.name: 'c.py:Sign'}, sgd: {optim.name: sgd}}\n"
        "tune.fields: {optim.beta2: [0.95, 0.99], optim.beta1: [0.8, 0.9], optim.hint_args.gamma: [0.5, 1]}"
    )
    fields = {name: candidate.search.fields for name, candidate in context.at_equal_steps.items()}
    assert fields["a"] == {"optim.beta2": [0.99], "optim.beta1": [0.8], "optim.hint_args.gamma": [1]}
    assert (fields["sign"], fields["sgd"]) == ({"optim.beta1": [0.9]}, {})
    said = capsys.readouterr().err
    assert (
        "optim.beta2 is not tuned for sign, sgd" in said
        and "optim.eps (study.yaml, line 2) does not reach sign" in said
    )


@pytest.mark.parametrize(
    ("arm", "problem"),
    [
        ("optim.name: 'c.py:Sign', optim.beta2: 0.9", "takes no optim.beta2"),
        ("optim.name: 'c.py:Sign', tune: {optim.beta2: [0.9]}", "takes no optim.beta2"),
        ("optim.name: muon, tune: {optim.init_args.ns_steps: [3, 0]}", "ns_steps must be"),
        ("optim.groups.mlp.lr_ratio: 2", "matches no trained parameter"),
        ("optim.name: 'c.py:Missing'", "defines no 'Missing'"),
    ],
)
def test_an_arms_own_mistake_is_refused_before_any_run(context_of, arm, problem):
    with pytest.raises(UsageError, match=f"the arm b: .*{problem}"):
        context_of(f"arms: {{a: {{}}, b: {{{arm}}}}}")


def test_tokens_to_reach_the_baseline_are_rounded_against_the_arm(context_of):
    match = _describe_match(context_of("arms: {a: {}, b: {optim.name: adamw}}"), "b", Match(4.1, 5, 4))
    assert (match["too_few"], match["tokens"], match["multiplier"]) == (4 * 160, 5 * 160, 6 / 5)


def test_the_multipliers_interval_covers_the_truth_in_95_of_100_studies():
    rng, covered = np.random.default_rng(0), 0
    for _ in range(400):
        luck = rng.normal(0, 0.1, 5)  # a seed's, in every arm
        targets, found = luck - math.log(300) + rng.normal(0, 0.02, 5), {}

        def mean_loss(steps):
            found[steps] = luck - math.log(steps) + rng.normal(0, 0.02, 5)  # noqa: B023
            return found[steps].mean()  # noqa: B023

        low, high = match_interval(steps_to_reach(targets.mean(), 200, mean_loss, doublings=2), found, targets)
        covered += low <= 300 <= high
        assert high / low < 1.3
    assert 0.91 < covered / 400 < 0.99


def test_the_learning_rate_plot_labels_only_values_that_were_tried():
    results = json.loads((ROOT / "tests/stored/version-1/study-results.json").read_text())
    for axes, arm in zip(figures.rate_sensitivity(results).axes, results["arms"].values(), strict=True):
        labeled = {float(label.get_text()) for label in axes.get_xticklabels()}
        assert len(labeled) > 1 and labeled <= {trial["rate"] for trial in arm["equal_steps"]["trials"]}


def test_names_stay_text_in_csv_and_latex():
    exports.write_csv(Path("a.csv"), [{"arm": "=1+1", "loss": -1.5}])
    assert Path("a.csv").read_text() == "arm,loss\n'=1+1,-1.5\n"
    exports.write_latex(Path("a.tex"), [Table("50%", ["arm"], [[r"\input{x}_&"]])])
    assert r"\textbackslash{}input\{x\}\_\& \\" in Path("a.tex").read_text() and r"50\%" in Path("a.tex").read_text()


def test_symbols_become_latex_and_other_scripts_name_their_engine():
    exports.write_latex(Path("a.tex"), [Table("", ["arm"], [["ρ≈β₁ é"]])])
    assert (
        r"$\rho$$\approx$$\beta$$_1$ é \\" in Path("a.tex").read_text() and "XeLaTeX" not in Path("a.tex").read_text()
    )
    exports.write_latex(Path("a.tex"), [Table("", ["arm"], [["乐观"]])])
    assert "XeLaTeX" in Path("a.tex").read_text()


def test_a_figure_has_a_font_or_a_spelling_for_every_character():
    from matplotlib.figure import Figure

    from optimist.utils.fonts import fonts_for

    text = "乐观 ρ ⌘ \U000f0000"
    fonts, figure = fonts_for(text), Figure()
    figure.suptitle(text.translate(fonts.spellings), family=fonts.families)
    with warnings.catch_warnings(action="error"):
        figure.savefig("a.png")
    assert ord("ρ") not in fonts.spellings and fonts.spellings[0xF0000] == "<F0000>"


def rows_of(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


@pytest.mark.slow
def test_a_failing_trial_is_counted_and_the_results_are_exported(optimist, tiny):
    written("c.py", CODE)
    written(
        "study.yaml",
        f"config: {tiny}\nseeds: 2\ntune.max_trials: 5\nbase: {{data.split: '80,10,10', optim.schedule: constant}}\n"
        "arms:\n  adamw: {optim.name: adamw}\n  sign: {optim.name: 'c.py:Sign', tune: {optim.beta1: [0.5]}}\n"
        "  fragile: {optim.name: 'c.py:Fragile', optim.learning_rate: 0.2}\npairs: [[sign, fragile]]\n",
    )
    said = optimist("compare", "--config", "study.yaml", "--out_dir", "out", "--workers", 1)
    assert said.index("Options that differ between arms") < said.index("Timing each arm") and "Traceback" not in said

    trials = rows_of("out/trials.csv")
    failed = [row for row in trials if row["status"] == "failed"]
    assert len(trials) == 15 and failed and all(float(row["learning_rate"]) >= 0.3 for row in failed)
    log = Path("out/runs", failed[0]["run"], "error.log")
    assert "fragile at 0.4 failed" in said and str(log) in said and "cholesky" in log.read_text()
    assert {row["optim.beta1"] for row in trials if row["arm"] == "sign"} == {"0.8", "0.5"}

    seed = rows_of("out/seeds.csv")[2]
    curve = [row for row in rows_of("out/curves.csv") if (row["arm"], row["seed"]) == (seed["arm"], seed["seed"])]
    assert [float(row["loss"]) for row in curve] == losses(f"out/runs/{seed['run']}", "val_loss")
    assert [(int(row["tokens"]), int(row["grad_evals"])) for row in curve] == [(160 * n, 10 * n) for n in range(1, 7)]
    assert float(curve[-1]["seconds"]) == pytest.approx(float(seed["seconds"]))
    (pair, _) = (row for row in rows_of("out/comparisons.csv") if row["reference"] == "fragile")
    means = {
        arm: np.mean([float(r["loss"]) for r in rows_of("out/seeds.csv") if r["arm"] == arm])
        for arm in ("sign", "fragile")
    }
    assert float(pair["mean"]) == pytest.approx(means["sign"] - means["fragile"]) and pair["primary"] == "False"
    assert f"{means['sign']:.4f} $\\pm$" in Path("out/table.tex").read_text()
    for name in (
        "loss_curves",
        "loss_by_cost",
        "pair_differences",
        "rate_sensitivity",
        "field_sensitivity",
        "hint_quality",
    ):
        assert Path(f"out/figures/{name}.pdf").read_bytes().startswith(b"%PDF")
        assert Path(f"out/figures/{name}.png").read_bytes().startswith(b"\x89PNG")
