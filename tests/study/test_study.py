"""`optimist compare`: its search, its statistics, and whole studies."""

import html
import json
import math
import re
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import yaml
from conftest import finish, losses, start
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from args import UsageError
from optimist.config.parse import split_words
from optimist.config.sources import presets
from optimist.study.design import rescaled, with_rate
from optimist.study.results import paired_difference
from optimist.study.runs import run_name
from optimist.study.search import Search, steps_to_reach
from optimist.study.spec import read_study


def searched(loss, fields=None, at_least=0):
    search = Search(fields or {})
    while len(search.results) < max(1, at_least) or not search.is_settled:
        trial = search.next_trial()
        assert trial not in [tried for tried, _ in search.results]
        search.results.append((trial, loss(trial.level, **trial.settings)))
    return search


@given(st.floats(-5, 6), st.floats(1.1, 9))
def test_the_grid_extends_until_the_best_is_inside_it(optimum, diverges_from):
    search = searched(lambda level: math.inf if level > optimum + diverges_from else (level - optimum) ** 2)
    levels = [trial.level for trial, _ in search.results]
    assert min(levels) < search.best.level < max(levels) and abs(search.best.level - optimum) <= 1


def test_spare_trials_refine_the_grid():
    assert searched(lambda level: abs(level - 0.3), at_least=8).best.level == pytest.approx(0.3, abs=0.13)


def test_a_better_setting_has_its_rate_searched_again():
    search = searched(lambda level, beta=0: (level - 3 * beta) ** 2 / 100 - beta, {"beta": [-1, 1]})
    assert (search.best.level, search.best.settings) == (3, {"beta": 1})


def test_an_arm_that_always_diverges_is_given_up():
    search = searched(lambda level: math.inf)
    assert search.all_diverged and len(search.results) == 5


def test_the_interval_is_scipys_paired_one():
    arm, baseline = [3.1, 3.4, 2.9, 3.3, 3.0], [3.3, 3.5, 3.2, 3.35, 3.25]
    for family_size, verdict in ((1, "better"), (10, "no detectable difference")):
        found = paired_difference(arm, baseline, family_size)
        expected = stats.ttest_rel(arm, baseline).confidence_interval(1 - 0.05 / family_size)
        assert (found.low, found.high) == pytest.approx(tuple(expected)) and found.verdict == verdict
    assert paired_difference(baseline, arm).verdict == "worse"
    assert paired_difference(arm, arm).verdict == "no detectable difference"


def test_the_smallest_detectable_difference_is_detected_four_times_in_five():
    sample = np.array([-1, 1, 0, -1, 1.0])  # its deviation is 1
    detectable = paired_difference(list(sample), [0.0] * 5, family_size=3).detectable
    draws = np.random.default_rng(0).normal(detectable, 1, (20_000, 5))
    assert (stats.ttest_1samp(draws, 0, axis=1).pvalue < 0.05 / 3).mean() == pytest.approx(0.8, abs=0.01)


def test_matching_a_loss_finds_the_crossing():
    match = steps_to_reach(-math.log(300), 1000, lambda steps: -math.log(steps))
    assert match.too_few < 300 <= match.enough < 1.25 * match.too_few and match.steps == pytest.approx(300)
    assert steps_to_reach(1.0, 1000, lambda steps: 2.0) is None
    assert steps_to_reach(1.0, 1000, lambda steps: 0.0).enough == 1


def study_from(text, flags=""):
    Path("study.yaml").write_text(text)
    return read_study(["study.yaml"], split_words(flags.split()).flags)


TWO_ARMS = "arms:\n  adamw: {optim.name: adamw}\n  lr 0.1: {optim: {name: oftrl}}\n"


def test_flags_and_shared_settings_reach_the_arms_that_have_them(capsys):
    study = study_from(
        TWO_ARMS + "base: {optim.beta3: 0.5}\ntune: {fields: {optim.hint_method: [0, 1], optim.beta2: [0.9]}}",
        "--seeds 7 --train.max_steps 9",
    )
    adamw, oftrl = study.arms.values()
    assert (study.seeds, study.baseline, oftrl.name, oftrl.args.train.max_steps) == (7, "adamw", "lr 0.1", 9)
    assert (adamw.args.optim.beta3, oftrl.args.optim.beta3) == (None, 0.5) and not capsys.readouterr().err
    assert list(adamw.tuned_fields) == ["optim.beta2"] and len(oftrl.tuned_fields) == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("arms: {one: {}}", "at least two"),
        (TWO_ARMS + "sedes: 3", "line 4: sedes is not a field of a study. Did you mean seeds?"),
        (TWO_ARMS + "seeds: 1", "from 2"),
        (TWO_ARMS + "baseline: adam", "no arm"),
        (TWO_ARMS + "primary: [adamw]", "two different arms"),
        (TWO_ARMS + "  longer: {train.max_steps: 5000}", "differ in train.max_steps"),
        (TWO_ARMS + "  lucky: {seed: 1}", "differ in seed"),
        (TWO_ARMS + "  typo: {optim.nmae: ftrl}", "line 4: optim.nmae is not an option"),
        (TWO_ARMS + "  word: ftrl", "must be a mapping"),
        (TWO_ARMS + "tune: {fields: {optim.beta2: [2]}}", "below 1"),
        (TWO_ARMS + "tune: {fields: {seed: [1, 2]}}", "cannot be tuned"),
        (TWO_ARMS + "tune: {fields: {optim.cheat_batch: [same]}}", "no arm has such a setting"),
        (TWO_ARMS + "base: {out_dir: x}", "a study sets it"),
        ("extends: study.yaml", "extends itself"),
    ],
    ids=lambda value: value[-25:],
)
def test_a_bad_or_unfair_study_is_refused(text, message):
    with pytest.raises(UsageError) as caught:
        study_from(text)
    assert message in str(caught.value)


def test_a_flag_that_reaches_no_arm_is_refused_and_one_that_misses_some_is_remarked_on(capsys):
    for flags in ("--optim.name sgd", "--optim.decay_fraction 0.3"):
        with pytest.raises(UsageError, match="cannot apply"):
            study_from(TWO_ARMS, flags)
    study_from(TWO_ARMS, "--optim.beta3 0.3")
    assert "does not reach adamw" in capsys.readouterr().err


def test_a_study_does_not_train_on_its_held_out_files(optimist):
    Path("corpus").mkdir()
    for name in ("corpus/a.txt", "val.txt", "corpus/test.txt"):
        Path(name).write_text("some text")
    Path("study.yaml").write_text(
        TWO_ARMS + "base: {data: {path: corpus, val_path: val.txt}}\ntest_path: corpus/test.txt"
    )
    assert "test.txt is in two of" in optimist("compare", "--config", "study.yaml", status=2)


@pytest.mark.parametrize("name", [name for name in presets() if name.startswith("studies/") and name.endswith("-cpu")])
def test_each_shipped_study_comes_in_two_sizes(name):
    small, full = read_study([name], []), read_study([name.removesuffix("-cpu")], [])
    assert list(small.arms) == list(full.arms) and small.seeds == 5
    for arm, large in zip(small.arms.values(), full.arms.values(), strict=True):
        assert arm.args.model_config["vocab_size"] <= 2048 and large.args.train.max_steps == 50_000
        assert (arm.args.optim.name, arm.args.optim.hint_method) == (
            large.args.optim.name,
            large.args.optim.hint_method,
        )


def test_a_shorter_run_is_a_whole_schedule_and_the_floor_follows_the_rate():
    flags = "--train.max_steps 100 --train.lr_warmup_steps 20 --train.lr_decay_steps 80 --optim.min_lr 3e-4"
    args = study_from(TWO_ARMS, f"{flags} --optim.learning_rate 3e-3").arms["adamw"].args
    train = rescaled(args, 25).train
    assert (train.max_steps, train.lr_warmup_steps, train.lr_decay_steps) == (25, 5, 20)
    assert with_rate(args, 6e-3).optim.min_lr == pytest.approx(6e-4)


def test_a_run_is_reused_only_for_the_same_settings_data_and_code():
    def name(flags="", data="data"):
        return run_name(study_from(TWO_ARMS, f"--optim.hint_method h.py:f {flags}").arms["lr 0.1"].args, data)

    Path("h.py").write_text("def f(grad): return grad")
    first = name()
    assert name("--logger_name none") == first and len({first, name("--seed 1"), name(data="other")}) == 3
    Path("h.py").write_text("def f(grad): return -grad")
    assert name() != first


HOSTILE = "<script>alert(1)</script> $x^$"


def test_a_whole_study_stopped_and_resumed(optimist, tiny):
    Path("hints.py").write_text("def huge(grad): return grad * 1e30")
    arms = {
        "adamw": {"optim.name": "adamw"},
        "twin": {"optim.name": "adam"},
        "cheating": {"optim.hint_method": "cheating", "tune": {"optim.beta2": [0.5]}},
        HOSTILE: {"optim.name": "sgd", "optim.learning_rate": 1e-7},
        "huge": {"optim.hint_method": "hints.py:huge"},
    }
    base = {"train.max_steps": 8, "data.split": "80,10,10", "optim.learning_rate": 0.02}
    study = dict(title=HOSTILE, config=str(tiny), base=base, arms=arms, seeds=3, match_baseline=True)
    Path("study.yaml").write_text(
        yaml.safe_dump(study | {"tune": {"max_trials": 6}, "primary": ["cheating", HOSTILE]}, sort_keys=False)
    )
    command = ["compare", "--config", "study.yaml", "--out_dir", "study", "--workers", 2]

    process, deadline = start(*command), time.monotonic() + 200
    while len(list(Path("study").glob("runs/*/result.json"))) < 12:
        assert process.poll() is None and time.monotonic() < deadline, finish(process, status=None)
        time.sleep(0.02)
    assert "another study is writing" in optimist(*command, status=2)
    process.send_signal(signal.SIGTERM)
    assert "Estimate: " in finish(process, status=75)
    finished = {path: path.stat().st_mtime_ns for path in Path("study").glob("runs/*/result.json")}
    output = optimist(*command)
    assert finished == {path: path.stat().st_mtime_ns for path in finished} and "5 reused" in output

    results = json.loads(Path("study/results.json").read_text())
    steps, cost = (
        {name: arm[view] for name, arm in results["arms"].items()}
        for view in ("equal_steps", "equal_gradient_evaluations")
    )
    assert {len(arm["trials"]) for arm in (*steps.values(), *cost.values())} == {6}
    assert {arm["steps"] for arm in steps.values()} == {8} and {arm["grad_evals"] for arm in cost.values()} == {80}
    assert (steps["cheating"]["grad_evals"], cost["cheating"]["steps"]) == (160, 4)
    assert any(trial["settings"] == {"optim.beta2": 0.5} for trial in steps["cheating"]["trials"])
    assert steps[HOSTILE]["best"]["at_an_edge"] and not steps["adamw"]["best"]["at_an_edge"]
    assert steps["cheating"]["hint_quality"]["hint_cosine"] and not steps["adamw"]["hint_quality"]["hint_cosine"]

    verdicts = {row["arm"]: row for row in results["comparisons"] if row["view"] == "equal_steps"}
    assert [verdicts[name]["verdict"] for name in ("twin", HOSTILE, "huge")] == [
        *("no detectable difference", "worse", "diverged in every trial")
    ]
    ours, theirs = ([seed["loss"] for seed in steps[name]["seeds"]] for name in ("cheating", "adamw"))
    interval = stats.ttest_rel(ours, theirs).confidence_interval(1 - 0.05 / 3)  # cheating counts in both views
    assert (verdicts["cheating"]["low"], verdicts["cheating"]["high"]) == pytest.approx(tuple(interval))
    assert results["matches"][HOSTILE] is None and results["matches"]["twin"]["tokens"] == 8 * 160

    # Seeds are fresh and paired, and each run is an ordinary one on data that tuning did not see.
    folders = {
        name: [Path("study/runs", seed["run"]) for seed in steps[name]["seeds"]] for name in ("adamw", "cheating")
    }
    first_losses = [[losses(folder)[0] for folder in runs] for runs in folders.values()]
    trial = Path("study/runs", steps["adamw"]["best"]["run"])
    assert (
        first_losses[0] == pytest.approx(first_losses[1], abs=1e-6) and len({*first_losses[0], losses(trial)[0]}) == 4
    )
    for part in ("test", "val"):
        optimist("pretrain", "--config", folders["adamw"][0] / "config.yaml", "--out_dir", part, "--eval.part", part)
    assert losses("test", "val_loss")[-1] == pytest.approx(theirs[0], abs=1e-4)
    assert losses("val", "val_loss")[-1] != pytest.approx(theirs[0], abs=1e-4)
    assert yaml.safe_load((trial / "config.yaml").read_text())["eval"]["part"] == "val"

    page = Path("study/report.html").read_text()
    assert "<script" not in page and html.escape(HOSTILE) in page
    assert [source[:18] for source in re.findall(r'(?:src|href)="([^"]*)', page)] == ["data:image/svg+xml"] * 3

    shutil.rmtree("study/runs/" + steps["twin"]["seeds"][0]["run"])
    assert "Estimate" in optimist(*command, "--estimate")
    assert not Path("study/runs", steps["twin"]["seeds"][0]["run"]).exists()
