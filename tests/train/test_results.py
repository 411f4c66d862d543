"""The report at the end of a run claims no more than it measured."""

import re

import pytest
from conftest import instructions, losses, metrics, questions, write_rows
from scipy.stats import binomtest

from optimist.utils.intervals import wilson_interval


@pytest.mark.parametrize(("right", "count"), [(0, 2), (2, 2), (7, 20), (900, 1000)])
def test_the_interval_is_scipys(right, count):
    expected = binomtest(right, count).proportion_ci(method="wilson")
    assert wilson_interval(right / count, count) == pytest.approx(tuple(expected), abs=1e-9)


def test_each_validation_set_has_a_line_with_its_start_and_its_count(tune):
    for seed, (name, count) in enumerate({"train": 30, "near": 8, "far": 5}.items()):
        write_rows(f"{name}.jsonl", questions(count, seed))
    sets = '{"near":"near.jsonl","far":"far.jsonl"}'
    said = tune("run", f"--data.path train.jsonl --data.split null --data.val_path {sets}")
    first, *_, last = metrics("run")
    for name, count in (("near", 8), ("far", 5)):
        loss, accuracy = f"val_loss/{name}", last[f"val_accuracy/{name}"]
        assert f"  {name}: {last[loss]:.4f}, from {first[loss]:.4f} at the start" in said
        assert f"  {name}: {accuracy:.1%} ({round(accuracy * count)} of {count} questions; 95% interval" in said


def test_dpo_starts_at_chance_and_says_how_few_pairs_it_scored(tune):
    rows = [{"prompt": row["instruction"], "chosen": row["output"], "rejected": "a stone"} for row in instructions(20)]
    said = tune("run", f"--objective.name dpo --data.path {write_rows('pairs.jsonl', rows)} --data.split 9,1")
    assert losses("run", "val_accuracy")[0] == 0.5
    assert re.search(r"of 2 pairs; 95% interval [\d.]+% to [\d.]+%\), from 50.0% at the start", said)


@pytest.mark.parametrize(("rate", "verdict"), [(1e-6, ["barely moved"]), (0.01, []), (3, ["made the model worse"])])
def test_a_run_that_did_not_help_says_so(tune, rate, verdict):
    assert re.findall("barely moved|made the model worse", tune("run", f"--optim.learning_rate {rate}")) == verdict


def test_validation_examples_that_are_trained_on_are_counted(tune):
    write_rows("train.jsonl", instructions(20))
    write_rows("val.jsonl", instructions(3) + instructions(4, seed=1))
    said = tune("run", "--data.path train.jsonl --data.val_path val.jsonl --data.split null")
    assert "These figures flatter the model, with 3 validation samples also in the training data." in said
