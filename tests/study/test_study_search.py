"""The search over learning rates and options, and the search for the steps that match a loss."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from optimist.study.search import Search, next_wave, steps_to_reach


def run_search(loss, fields=None, at_least=0):
    search = Search(fields or {})
    while len(search.results) < max(1, at_least) or not search.is_finished:
        trial = search.next_trial()
        assert trial not in [tried for tried, _ in search.results]
        search.results.append((trial, loss(trial.level, **trial.settings)))
    return search


@given(st.floats(-5, 6), st.floats(1.1, 9))
def test_grid_extends_until_the_best_trial_is_inside_it(optimum, diverges_from):
    search = run_search(lambda level: math.inf if level > optimum + diverges_from else (level - optimum) ** 2)
    levels = [trial.level for trial, _ in search.results]
    assert min(levels) < search.best.level < max(levels) and abs(search.best.level - optimum) <= 1


def test_spare_trials_refine_the_grid():
    assert run_search(lambda level: abs(level - 0.3), at_least=8).best.level == pytest.approx(0.3, abs=0.13)


def test_learning_rate_is_searched_again_after_an_option_improves():
    search = run_search(lambda level, beta=0: (level - 3 * beta) ** 2 / 100 - beta, {"beta": [-1, 1]})
    assert (search.best.level, search.best.settings) == (3, {"beta": 1})


def test_search_stops_when_every_trial_diverges():
    search = run_search(lambda level: math.inf)
    assert search.all_diverged and len(search.results) == 5


def test_steps_to_reach_interpolates_the_crossing():
    match = steps_to_reach(-math.log(300), 1000, lambda steps: -math.log(steps))
    assert match.too_few < 300 <= match.enough < 1.25 * match.too_few and match.steps == pytest.approx(300)
    assert steps_to_reach(1.0, 1000, lambda steps: 2.0) is None
    assert steps_to_reach(1.0, 1000, lambda steps: 0.0).enough == 1


@pytest.mark.parametrize(("min_trials", "max_trials", "expected"), [(3, 12, 6), (8, 12, 8), (3, 4, 4), (1, 1, 1)])
def test_waves_fill_the_workers_and_give_the_trials_that_one_worker_would(min_trials, max_trials, expected):
    optima = [0, 3, -1, 0, 1]  # the farthest needs the levels 0, -1, 1, 2, 3 and 4

    def run(workers):
        searches, sizes = [Search({}) for _ in optima], []
        while wave := next_wave(searches, min_trials, max_trials, workers):
            sizes.append(len(wave))
            for index in wave:
                trial = searches[index].next_trial()
                searches[index].results.append((trial, abs(trial.level - optima[index])))
        return [search.results for search in searches], sum(math.ceil(size / workers) for size in sizes)

    results, turns = run(2)
    assert results == run(1)[0] and {len(each) for each in results} == {expected}
    assert turns == math.ceil(len(optima) * expected / 2)
