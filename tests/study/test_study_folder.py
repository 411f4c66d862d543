"""A study replaces only its own results."""

import json
from pathlib import Path

import pytest
from helpers import contents, written

pytestmark = [pytest.mark.slow, pytest.mark.plots]

ARMS = "seeds: 3\ntune: {max_trials: 3}\narms:\n  adamw: {optim.name: adamw}\n  sgd: {optim.name: sgd}\n"


def test_a_folder_takes_only_the_study_that_wrote_it(optimist, run, tiny):
    def compare(flags, status=0):
        common = f"compare --config study.yaml --workers 1 --data.split 80,10,10 --train.max_steps 3 {flags}"
        return optimist(*common.split(), status=status)

    written("study.yaml", f"config: {tiny}\n{ARMS}")
    written("mine/report.html", "mine")
    assert "mine/report.html" in compare("--out_dir mine", status=2)
    assert Path("mine/report.html").read_text() == "mine"
    run("run")
    assert "holds a run" in compare("--out_dir run", status=2)

    compare("")
    (study,) = (path.parent for path in Path("out/studies").glob("*/results.json"))
    written(study / "notes.txt", "mine")
    before = contents(study)
    assert "train.max_steps 3, not 4" in compare(f"--out_dir {study} --train.max_steps 4", status=2)
    assert "holds a study" in run(study, status=2)
    assert "needs a folder of its own" in compare("--train.max_steps 4")
    assert contents(study) == before and Path(f"{study}-2/report.html").exists()

    written("study.yaml", f"config: {tiny}\n{ARMS.replace('seeds: 3', 'seeds: 4')}")
    compare("")
    results = json.loads((study / "results.json").read_text())
    assert len(results["arms"]["sgd"]["equal_steps"]["seeds"]) == 4 and (study / "notes.txt").exists()
