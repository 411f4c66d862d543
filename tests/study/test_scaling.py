"""The scaling law on generated runs, and a ladder's branches against runs that were trained alone."""

import csv
import itertools
import json
from pathlib import Path

import numpy as np
import pytest
import yaml
from conftest import losses, sentences, write_jsonl
from helpers import table, written

from optimist.study.scaling.report import add_multipliers

LAW = {"E": 1.8, "A": 480.0, "B": 2000.0, "alpha": 0.35, "beta": 0.37}


def loss(parameters, tokens):
    return LAW["E"] + LAW["A"] / parameters ** LAW["alpha"] + LAW["B"] / tokens ** LAW["beta"]


def generated(noise=0.0, sizes=(1e7, 3e7, 1e8, 3e8, 1e9, 3e9)):
    random = np.random.default_rng(0)
    runs = [(size, size * ratio) for size, ratio in itertools.product(sizes, (3, 10, 30, 100, 300))]
    return [[*run, loss(*run) * (1 + noise * random.normal())] for run in runs]


@pytest.fixture
def fit(capsys):
    from optimist.cli.main import main

    def call(rows, *flags, header=("parameters", "tokens", "loss")):
        assert main(["scaling", "--fit", written("runs.csv", table([header, *rows])), "--json", *flags]) == 0
        return json.loads(capsys.readouterr().out)

    return call


def test_it_finds_the_law_and_the_best_size_despite_an_outlier(fit):
    rows = generated()
    rows[7][2] += 1.5
    rows[0][:2], rows[3][2] = [f"{each:,.0f}" for each in rows[0][:2]], "NaN"  # as a spreadsheet shows them
    found = fit(rows, "--flops", "1e23")
    assert {name: found[name] for name in LAW} == pytest.approx(LAW, rel=0.02)
    sizes = np.geomspace(1e9, 1e12, 5000)
    best = sizes[loss(sizes, 1e23 / 6 / sizes).argmin()]
    assert found["budget"]["parameters"] == pytest.approx(best, rel=0.02)
    assert len(found["left_out"]) == 6 and all(abs(run["predicted"] - run["loss"]) < 0.01 for run in found["left_out"])


def test_it_finds_the_coupled_law_and_shows_that_it_predicts_better(fit):
    def kaplan(parameters, tokens):  # equation 1.5 and table 2 of Kaplan et al. (2020)
        return ((6.4e13 / parameters) ** (0.076 / 0.103) + 1.8e13 / tokens) ** 0.103

    rows = [[size, tokens, kaplan(size, tokens)] for size, tokens, _ in generated()]
    rows[7][2] += 1.5
    found = fit(rows, "--flops", "1e21")
    coupled = found["coupled"]
    assert (coupled["alpha"], coupled["beta"]) == pytest.approx((0.076 / 0.103, 0.103), rel=0.01)
    sizes = np.geomspace(1e8, 1e12, 5000)
    curve = kaplan(sizes, 1e21 / 6 / sizes)
    assert coupled["budget"]["parameters"] == pytest.approx(sizes[curve.argmin()], rel=0.02)
    assert coupled["budget"]["loss"] == pytest.approx(curve.min(), abs=0.005)
    ours, additive = (max(abs(run["predicted"] - run["loss"]) for run in each["left_out"]) for each in (coupled, found))
    assert ours < 0.005 and additive > 0.05


def test_the_intervals_hold_the_law_and_widen_with_the_noise(fit):
    quiet, noisy = (fit(generated(noise)) for noise in (0.002, 0.02))
    for name in ("E", "alpha", "beta"):
        low, high = quiet[f"{name}_interval"]
        assert low < LAW[name] < high and 3 * (high - low) < np.ptp(noisy[f"{name}_interval"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (table([["parameters", "tokens", "loss"], *generated()[:8]]), "at least 9 runs"),
        (table([["parameters", "tokens", "loss"], *generated(sizes=(1e7, 1e8))]), "at least 3 sizes"),
        (table([["parameters", "tokens", "loss"], *([n, 20 * n, 3] for n in 10.0 ** np.arange(9))]), "3 lengths"),
        ("parameters,tokens,loss\n1,2,3\n124M,2,3\n", "'124M', but must be a number"),
        ("size,tokens,loss\n1,2,3\n", "needs parameters, tokens, loss"),
    ],
    ids=["few runs", "two sizes", "one length", "no number", "no column"],
)
def test_a_table_that_supports_no_fit_is_refused(optimist, content, message):
    assert message in optimist("scaling", "--fit", written("runs.csv", content), status=2)


def test_a_multiplier_is_interpolated_and_never_extrapolated():
    points = [("base", 100, 4.0), ("base", 400, 3.0), ("new", 100, 3.5), ("new", 400, 2.9)]
    rows = [
        dict(arm=arm, size="1M", tokens=n, loss=value, seconds=n * (1 + (arm == "new"))) for arm, n, value in points
    ]
    add_multipliers(rows, "base")
    assert [rows[2]["tokens_multiplier"], rows[2]["seconds_multiplier"]] == pytest.approx([2, 1])
    assert rows[3]["tokens_multiplier"] is None


@pytest.mark.slow
def test_a_ladders_branch_is_the_run_of_that_length(optimist):
    write_jsonl("corpus.jsonl", sentences(3000))
    base = {
        "data.path": "corpus.jsonl",
        "train": {"global_batch_size": 8, "max_seq_length": 16},
        "eval.max_samples": 16,
    }
    base |= {"model_name": "optimist-tiny", "model_config": {"n_layer": 1, "vocab_size": 288}}
    sizes = {f"w{width}": {"model_config": {"n_embd": width, "intermediate_size": width}} for width in (8, 16, 32)}
    arms = {"adamw": {"optim.name": "adamw"}, "omuon": {"optim.name": "omuon"}}
    study = {"base": base | {"train.lr_warmup_steps": 2}, "sizes": sizes, "arms": arms}
    written("ladder.yaml", yaml.safe_dump(study | {"tokens_per_parameter": [0.5, 1, 2]}, sort_keys=False))
    command = ["scaling", "--config", "ladder.yaml", "--out_dir", "out", "--workers", "1"]
    assert "optimist scaling" in optimist("compare", *command[1:], status=2)
    assert "Estimate: 6 runs with 3 cooldowns each" in optimist(*command)
    rows = list(csv.DictReader(Path("out/runs.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert len(rows) == 18 and Path("out/figures/scaling_law.pdf").exists() and not list(Path().rglob("*.pth"))

    row = rows[1]
    assert int(row["parameters"]) == 320 * 8 + 7 * 8 * 8 + 3 * 8  # the padded head, the block's matrices and the norms
    steps = int(row["tokens"]) // (8 * 16)
    stable = ["--config", f"out/runs/{row['run']}/config.yaml", "--train.max_steps", steps - round(steps / 5)]
    optimist("pretrain", *stable, "--out_dir", "stable", "--eval.final_validation", "true")
    cooldown = ["--optim.cooldown_steps", round(steps / 5), "--optim.cooldown_shape", "sqrt"]
    optimist("pretrain", "--resume", "stable", "--out_dir", "alone", *cooldown)
    assert losses("alone", "val_loss")[-1] == pytest.approx(float(row["loss"]), abs=1e-5)

    before = {path: path.stat().st_mtime_ns for path in Path("out/runs").rglob("metrics.jsonl")}
    optimist(*command)
    assert before == {path: path.stat().st_mtime_ns for path in Path("out/runs").rglob("metrics.jsonl")}
