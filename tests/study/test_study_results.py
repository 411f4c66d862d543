"""The statistics of a study, against scipy and simulation, and its stored results."""

import json

import numpy as np
import pytest
from conftest import ROOT
from scipy import stats

from optimist.migrations.study import upgrade_results
from optimist.study.results import Difference, paired_difference
from optimist.study.tables import build_tables, time_share

STORED_RESULTS = json.loads((ROOT / "tests/stored/version-1/study-results.json").read_text())


def test_confidence_interval_matches_scipys_paired_t_test():
    arm, baseline = [3.1, 3.4, 2.9, 3.3, 3.0], [3.3, 3.5, 3.2, 3.35, 3.25]
    for family_size, verdict in ((1, "better"), (10, "no detectable difference")):
        found = paired_difference(arm, baseline, family_size)
        expected = stats.ttest_rel(arm, baseline).confidence_interval(1 - 0.05 / family_size)
        assert (found.low, found.high) == pytest.approx(tuple(expected)) and found.verdict == verdict
    assert paired_difference(baseline, arm).verdict == "worse"
    assert paired_difference(arm, arm).verdict == "no detectable difference"


def test_minimum_detectable_difference_has_80_percent_power():
    sample = np.array([-1, 1, 0, -1, 1.0])  # its deviation is 1
    detectable = paired_difference(list(sample), [0.0] * 5, family_size=3).detectable
    draws = np.random.default_rng(0).normal(detectable, 1, (20_000, 5))
    assert (stats.ttest_1samp(draws, 0, axis=1).pvalue < 0.05 / 3).mean() == pytest.approx(0.8, abs=0.01)


def test_stored_comparison_is_written_back_unchanged():
    stored = STORED_RESULTS["comparisons"][0]
    difference = Difference.from_dict(stored)
    assert difference.to_dict() == {key: stored[key] for key in ("mean", "low", "high", "detectable")}
    assert difference.verdict == stored["verdict"]


def test_report_lists_the_options_that_differ_between_arms():
    rows = build_tables(upgrade_results(STORED_RESULTS))[-1].rows
    assert ["optim.beta1", "0.6"] in [row[:2] for row in rows if "adamw" in row[3].split(", ")]
    assert "0.8" in [row[1] for row in rows if "omuon" in row[3].split(", ")]
    assert "seed" not in [row[0] for row in rows]


def test_the_time_to_the_baselines_loss_is_the_matched_tokens_at_the_arms_speed():
    arms = {"old": {"tokens": 1000, "seconds": 10.0}, "new": {"tokens": 2000, "seconds": 25.0}}
    results = {"baseline": "old", "arms": {name: {"equal_steps": arm} for name, arm in arms.items()}}
    assert time_share(results | {"matches": {"new": {"tokens": 600}}}, "new") == pytest.approx(0.75)
