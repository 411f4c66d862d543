"""`optimist compare` from end to end."""

import html
import json
import re
import shutil
import signal
import time
from pathlib import Path

import pytest
import yaml
from conftest import finish, losses, sentences, start, write_jsonl
from scipy import stats

from optimist import load_config, pretrain

HOSTILE = "<script>alert(1)</script> $x^$"


@pytest.mark.slow
def test_study_stops_resumes_and_reports(optimist, tiny):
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
    optimist(*command, "--match_baseline", "[twin]", "--runs_dir", "study/runs", "--out_dir", "twin")
    assert json.loads(Path("twin/results.json").read_text())["matches"] == {"twin": results["matches"]["twin"]}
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
    assert [source[:18] for source in re.findall(r'(?:src|href)="([^"]*)', page)] == ["data:image/svg+xml"] * 6

    shutil.rmtree("study/runs/" + steps["twin"]["seeds"][0]["run"])
    # Three trials and three seeds for each of five arms, and for the cheating arm at half the steps.
    assert "Estimate: 36 runs, or " in optimist(*command, "--estimate", "--tune.max_trials", 3)
    assert not Path("study/runs", steps["twin"]["seeds"][0]["run"]).exists()


@pytest.mark.slow
def test_a_single_arm_is_a_sweep_across_widths(optimist, tiny):
    sizes = {f"w{width}": {"model_config.n_embd": width} for width in (16, 32)}
    study = dict(config=str(tiny), base={"train.max_steps": 3}, arms={"adamw": {"optim.name": "adamw"}}, sizes=sizes)
    Path("sweep.yaml").write_text(yaml.safe_dump(study | {"seeds": 2, "tune": {"max_trials": 3}}))
    output = optimist("compare", "--config", "sweep.yaml", "--out_dir", "sweep", "--workers", 1)
    assert "multiplier" not in output and "0 primary" not in output
    for size in json.loads(Path("sweep/results.json").read_text())["sizes"].values():
        results = json.loads(Path("sweep", size["folder"], "results.json").read_text())
        arm = results["arms"]["adamw"]["equal_steps"]
        assert results["comparisons"] == [] and arm["best"]["loss"] == min(each["loss"] for each in arm["trials"])
        assert f"{arm['best']['loss']:.4f}" in Path("sweep/report.html").read_text()


@pytest.mark.slow
def test_one_trial_runs_each_arm_as_given_and_the_arms_take_turns(optimist, tiny):
    arms = {name: {"optim.name": name, "optim.learning_rate": rate} for name, rate in (("adamw", 0.01), ("sgd", 0.3))}
    study = dict(config=str(tiny), base={"train.max_steps": 3}, arms=arms, seeds=2, tune={"max_trials": 1})
    Path("study.yaml").write_text(yaml.safe_dump(study))
    output = optimist("compare", "--config", "study.yaml", "--out_dir", "study", "--workers", 1)
    assert "1 trial per arm" in output and "edge" not in output
    found = {
        name: arm["equal_steps"] for name, arm in json.loads(Path("study/results.json").read_text())["arms"].items()
    }
    assert [[trial["rate"] for trial in arm["trials"]] for arm in found.values()] == [[0.01], [0.3]]
    ends = [
        (Path("study/runs", seed["run"], "result.json").stat().st_mtime_ns, name)
        for name, arm in found.items()
        for seed in arm["seeds"]
    ]
    assert [name for _, name in sorted(ends)] == ["adamw", "sgd", "adamw", "sgd"]


@pytest.mark.slow
def test_fresh_seeds_train_on_a_second_corpus_and_the_tuning_is_reused(optimist, tiny):
    write_jsonl(Path("other.jsonl"), [each.upper() for each in sentences(150)])
    study = dict(config=str(tiny), base={"data.split": "80,10,10"}, arms={"oftrl": {}}, seeds=2, tune={"max_trials": 3})
    Path("study.yaml").write_text(yaml.safe_dump(study))
    command = ["compare", "--config", "study.yaml", "--runs_dir", "runs", "--workers", 1, "--out_dir"]
    optimist(*command, "same")
    shutil.copy(tiny.with_name("corpus.jsonl"), "copy.jsonl")
    assert "the same text as data.path" in optimist(*command, "copy", "--confirm_path", "copy.jsonl", status=2)
    output = optimist(*command, "other", "--confirm_path", "other.jsonl")
    assert "from trial 3: 0 runs, and 1 reused" in output and "They trained on other.jsonl" in output

    def second_seed():
        return json.loads(Path("other/results.json").read_text())["arms"]["oftrl"]["equal_steps"]["seeds"][1]

    results = json.loads(Path("other/results.json").read_text())
    rate = results["arms"]["oftrl"]["equal_steps"]["best"]["rate"]
    options = {"data.path": "other.jsonl", "data.split": "80,10,10", "eval.part": "test", "out_dir": "alone"}
    options |= {"seed": results["seeds"][1], "optim.learning_rate": rate, "kernel": "torch"}
    assert second_seed()["loss"] == pytest.approx(
        pretrain(load_config("pretrain", str(tiny), overrides=options)).val_loss
    )

    before = second_seed()["loss"]
    write_jsonl(Path("other.jsonl"), [each.title() for each in sentences(150)])
    assert "it ran on other data" in optimist(*command, "other", "--confirm_path", "other.jsonl", status=2)
    shutil.rmtree("other")
    assert "Fresh seeds: 2 runs" in optimist(*command, "other", "--confirm_path", "other.jsonl")
    assert second_seed()["loss"] != before
