"""Splitting a corpus, and sampling windows from it."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from optimist.data.pretrain.splitting import split_bounds
from optimist.data.pretrain.windows import Windows
from optimist.data.sampler import Sampler, permute
from optimist.interfaces import IGNORE_INDEX


def test_split_is_by_documents_unless_there_are_too_few():
    assert split_bounds(np.cumsum([5] * 19 + [500]), (950, 50, 0)) == ([0, 95, 595, 595], True)
    assert split_bounds(np.array([600, 1000]), (90, 5, 5)) == ([0, 900, 950, 1000], False)


@given(st.integers(1, 300), st.integers(0, 2**32))
def test_each_epoch_visits_every_sample_once(size, seed):
    sampler = Sampler(Windows(np.arange(size + 1), 1), seed)
    first, second = ([sampler.index(epoch * size + offset) for offset in range(size)] for epoch in (0, 1))
    assert sorted(first) == sorted(second) == list(range(size))
    assert size < 20 or first not in (second, sorted(first))


def test_shuffle_is_uncorrelated():
    order = [permute(index, 5000, "key") for index in range(5000)]
    assert abs(np.corrcoef(order, range(5000))[0, 1]) < 0.05 and abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.05


def test_windows_cover_each_target_once():
    batch = Windows(np.arange(10), 4, keep_tail=True).batch(range(3))
    assert batch.targets.tolist() == [[1, 2, 3, 4], [5, 6, 7, 8], [9, *[IGNORE_INDEX] * 3]]
    assert batch.inputs[1].tolist() == [4, 5, 6, 7] and batch.tokens == batch.target_count() == 9
    assert len(Windows(np.arange(10), 4)) == 2
