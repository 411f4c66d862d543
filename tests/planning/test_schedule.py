"""The batch arithmetic and the schedules."""

import itertools
import math
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from args import OptimArgs, TrainArgs, UsageError
from optimist.interfaces import TrainState
from optimist.planning.schedule import TrainingSchedule
from optimist.utils.ranges import micro_batches


@given(batch=st.integers(1, 3000), ranks=st.integers(1, 130), micro=st.integers(1, 40), first=st.integers(0, 10**9))
def test_every_sample_is_taken_once_in_the_fewest_most_even_micro_batches(batch, ranks, micro, first):
    samples = range(first, first + batch)
    shares = [micro_batches(samples, rank, ranks, micro) for rank in range(ranks)]
    assert [index for share in shares for part in share for index in part] == list(samples)
    for share in shares:
        sizes = [len(part) for part in share]
        assert sum(sizes) in (batch // ranks, math.ceil(batch / ranks))
        assert len(sizes) == math.ceil(sum(sizes) / micro)
        assert all(max(1, max(sizes) - 1) <= size <= micro for size in sizes)
    train = TrainArgs(global_batch_size=batch, micro_batch_size=micro)
    if batch < ranks:
        with pytest.raises(ValueError, match="less than one sample"):
            train.gradient_accumulation_iters(ranks)
    else:
        assert train.batch_size(ranks) == max(sum(map(len, share)) for share in shares)
        assert train.gradient_accumulation_iters(ranks) == max(map(len, shares))


@pytest.mark.parametrize(
    ("batch", "devices", "nodes", "micro", "per_rank", "accumulation"),
    [(64, 8, 1, 4, 8, 2), (10, 4, 1, 2, 3, 2), (1024, 124, 1, 8, 9, 2), (64, 4, 2, 2, 8, 4)],
)
def test_worked_topologies(batch, devices, nodes, micro, per_rank, accumulation):
    train = TrainArgs(global_batch_size=batch, micro_batch_size=micro)
    assert (train.batch_size(devices, nodes), train.gradient_accumulation_iters(devices, nodes)) == (
        per_rank,
        accumulation,
    )


def test_an_unresolved_micro_batch_has_no_accumulation():
    with pytest.raises(ValueError, match="auto"):
        TrainArgs(micro_batch_size="auto").gradient_accumulation_iters(1)


def rates(optim=None, **train):
    plan = TrainingSchedule(
        TrainArgs(**train), OptimArgs(**{"learning_rate": 1.0, "schedule": "cosine"} | (optim or {})), 8, 10**6
    )
    return [plan.learning_rate(step, plan.samples_after(step)) for step in range(1, plan.total_steps + 1)]


@pytest.mark.parametrize(
    ("optim", "expected"),
    [
        ({}, [0.5, 1, 0.1 + 0.45 * (1 + 0.5**0.5), 0.55, 0.1 + 0.45 * (1 - 0.5**0.5), 0.1]),
        (dict(schedule="linear", min_lr=0), [0.5, 1, 0.75, 0.5, 0.25, 0]),
        (dict(schedule="polynomial", min_lr=0, decay_power=2), [0.5, 1, 9 / 16, 1 / 4, 1 / 16, 0]),
        (dict(schedule="wsd", min_lr=0.2, decay_fraction=0.5), [0.5, 1, 1, 1, 0.6, 0.2]),
        (dict(schedule="constant"), [0.5, 1, 1, 1, 1, 1]),
        (dict(schedule="linear", lr_scaling="linear", reference_batch_size=16), [2, 4, 3.1, 2.2, 1.3, 0.4]),
        (dict(schedule="linear", lr_scaling="sqrt", reference_batch_size=16), [1, 2, 1.55, 1.1, 0.65, 0.2]),
    ],
)
@pytest.mark.parametrize(
    "warmup", [dict(lr_warmup_steps=2), dict(lr_warmup_samples=128), dict(lr_warmup_fraction=0.3)], ids=str
)
def test_schedules_by_hand(optim, expected, warmup):
    assert rates(optim, max_steps=6, **warmup) == pytest.approx(expected)


def test_the_edges_of_a_schedule():
    assert rates(max_steps=4, lr_warmup_steps=4, micro_batch_size=1) == [0.25, 0.5, 0.75, 1]
    assert rates(max_steps=1, lr_warmup_steps=0) == pytest.approx([0.1])
    assert rates(max_steps=2, lr_warmup_steps=100) == [0.01, 0.02]
    assert rates(max_steps=4, lr_warmup_steps=0, lr_decay_steps=2) == pytest.approx([0.55, 0.1, 0.1, 0.1])
    assert rates(dict(schedule="wsd", min_lr=0), max_steps=10, lr_warmup_steps=0)[-3:] == pytest.approx([1, 0.5, 0])
    assert rates(max_steps=100, lr_warmup_fraction=0.07).index(1) == 6  # 0.07 * 100 is above 7 in floats


@given(st.integers(1, 20), st.integers(1, 9), st.integers(0, 50), st.integers(1, 900), st.integers(70, 3000))
def test_a_ramp_and_a_limit_agree_with_counting_step_by_step(start, increment, growth, ramp_samples, limit):
    full, consumed = start + growth, [0]
    while consumed[-1] <= limit:
        stages = math.floor(consumed[-1] * Fraction(growth, increment) / ramp_samples)
        consumed.append(consumed[-1] + min(full, start + increment * stages))
    train = TrainArgs(global_batch_size=full, batch_ramp=[start, increment, ramp_samples], max_samples=limit)
    plan = TrainingSchedule(train, OptimArgs(learning_rate=1.0), 8, 10**6)
    assert plan.total_steps == len(consumed) - 2
    assert [plan.samples_after(step) for step in range(len(consumed))] == consumed


def test_bigscience_tr10s_published_stages():
    stages = dict(lr_warmup_samples=216_320, lr_decay_samples=126_953_125, max_samples=300_000_000)
    train = TrainArgs(global_batch_size=2048, batch_ramp=[16, 16, 6_000_000], **stages)
    plan = TrainingSchedule(train, OptimArgs(learning_rate=1.0), 2048, 10**9)
    assert (plan.warmup_steps, plan.decay_steps, plan.total_steps) == (6494, 75_081, 159_576)
    sizes = [b - a for a, b in itertools.pairwise(map(plan.samples_after, (6493, 6494, 16_021, 16_022, 16_023)))]
    assert (sizes[0], sizes[2], sizes[3]) == (80, 2032, 2048)


def test_the_first_limit_ends_the_run_and_none_is_exceeded():
    def steps(**limits):
        return TrainingSchedule(
            TrainArgs(global_batch_size=10, **limits), OptimArgs(learning_rate=1.0), length=8, epoch_samples=95
        ).total_steps

    assert [steps(), steps(epochs=2), steps(max_tokens=799), steps(max_tokens=800)] == [9, 19, 9, 10]
    assert steps(max_steps=7, max_samples=69, max_tokens=10**6) == 6
    with pytest.raises(UsageError, match=r"train\.max_tokens allows 9 samples"):
        steps(max_tokens=79)


def test_a_batch_changed_on_resume_still_ends_within_the_limit():
    plan = TrainingSchedule(
        TrainArgs(global_batch_size=20, max_samples=100),
        OptimArgs(learning_rate=1.0),
        8,
        10**6,
        TrainState(step=3, samples=30),
    )
    assert (plan.total_steps, plan.total_samples) == (6, 90)
