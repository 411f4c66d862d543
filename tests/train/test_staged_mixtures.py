"""Mixtures that change, judged by the samples that reach the objective."""

import collections
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from conftest import assert_same_run, records
from hypothesis import given
from hypothesis import strategies as st

import optimist as api
from optimist.config.parse import parse
from optimist.data.stages import Stage, continued

SAMPLES = 60  # in each corpus


@pytest.fixture(autouse=True)
def corpora(own_folder):
    """Each has a range of ids to itself."""
    for place, name in enumerate("abc"):
        np.save(f"{name}.npy", 100 * place + np.random.default_rng(place).integers(0, 100, 16 * SAMPLES + 1))
    np.save("held.npy", np.arange(100))


def mixture(**weights):
    return "--data.path=" + json.dumps([{"path": f"{name}.npy", "weight": weight} for name, weight in weights.items()])


@pytest.fixture
def train(tiny):
    """Returns each step's samples, as pairs of a corpus and its ids."""

    def call(out_dir, *flags, stop_after=None, callbacks=()):
        steps = []

        class Recording(api.CrossEntropy):
            def prepare(self, model, batches, step):
                steps.append([("abc"[row[0] // 100], tuple(row)) for batch in batches for row in batch.inputs])
                return batches

        class Stopping(api.Callback):
            def on_step_end(self, trainer, metrics):
                if trainer.state.step == stop_after:
                    trainer.request_stop("the test")

        words = [
            "--config",
            str(tiny),
            "--out_dir",
            out_dir,
            "--data.val_path=held.npy",
            "--train.max_steps=10",
            *flags,
        ]
        api.pretrain(parse(words), objective=Recording(), callbacks=[Stopping(), *callbacks])
        return steps

    return call


def shares(steps):
    return [dict(collections.Counter(name for name, _ in step)) for step in steps]


def assert_no_early_repeats(steps):
    for name in "abc":
        taken = [ids for step in steps for corpus, ids in step if corpus == name]
        for start in range(0, len(taken), SAMPLES):
            assert len(set(epoch := taken[start : start + SAMPLES])) == len(epoch), name


SCHEDULE = mixture(a={0: 4, 0.5: 1}, b={0: 1, 0.8: 0}, c={0.5: 3})


def test_a_schedule_changes_the_weights_and_repeats_nothing(train):
    steps = train("run", SCHEDULE)
    assert shares(steps)[:8] == [{"a": 8, "b": 2}] * 5 + [{"a": 2, "b": 2, "c": 6}] * 3
    assert shares([steps[8] + steps[9]]) == [{"a": 5, "c": 15}]
    assert_no_early_repeats(steps)
    assert steps[:5] == train("fixed", mixture(a=4, b=1))[:5]


@pytest.mark.parametrize("stop", [4, 5, 6])
def test_it_resumes_exactly_around_a_change(train, stop):
    whole = train("whole", SCHEDULE)
    assert train("parts", SCHEDULE, stop_after=stop) + train("parts", SCHEDULE, "--resume=true") == whole
    assert_same_run("whole", "parts")


def test_extending_a_run_keeps_the_stages_that_have_begun(train):
    steps = train("run", SCHEDULE, stop_after=7) + train("run", SCHEDULE, "--resume=true", "--train.max_steps=20")
    assert shares(steps)[5:16] == [{"a": 2, "b": 2, "c": 6}] * 11 and "b" not in shares(steps)[16]
    assert_no_early_repeats(steps)


def test_branches_add_drop_and_move_corpora(train):
    steps = train("first", "--data.path=a.npy", "--train.max_steps=3")
    steps += train("second", mixture(b=1, a=1), "--resume=first", "--train.max_steps=6")
    steps += train("third", "--data.path=c.npy", "--resume=second", "--train.max_steps=8")
    Path("moved").mkdir()
    shutil.move("a.npy", "moved")
    last = json.dumps([{"path": path, "weight": 1} for path in ("c.npy", "moved/a.npy")])
    steps += train("fourth", f"--data.path={last}", "--resume=third", "--train.max_steps=14")
    assert shares(steps) == [{"a": 10}] * 3 + [{"a": 5, "b": 5}] * 3 + [{"c": 10}] * 2 + [{"a": 5, "c": 5}] * 6
    assert_no_early_repeats(steps)


def test_a_branch_follows_its_parent_until_its_weights_differ(train):
    parent = train("parent", mixture(a=2, b=1), "--train.save_interval=4")
    branch = train("branch", mixture(a={0: 2, 0.7: 0}, b=1), "--resume=parent/step-00000004")
    assert branch[:3] == parent[4:7] and shares(branch[3:]) == [{"b": 10}] * 3


def test_a_rollback_across_a_change_repeats_nothing(train):
    class Once(api.Callback):
        def on_step_end(self, trainer, metrics):
            if trainer.state.step == 6 and not trainer.state.rollbacks:
                trainer.request_rollback(4, "the test")

    steps = train("run", SCHEDULE, "--train.save_interval=4", callbacks=[Once()])
    assert [each.get("b", 0) for each in shares(steps)] == [2] * 10 + [0] * 2
    assert_no_early_repeats(steps)


def test_a_checkpoint_without_a_history_can_be_branched(train):
    from optimist.utils.files import fingerprint

    steps = train("old", mixture(a=3, b=2), "--train.max_steps=4")
    manifest = json.loads(Path("old/final/checkpoint.json").read_text())
    del manifest["checksum"], manifest["data_history"]
    Path("old/final/checkpoint.json").unlink()
    Path("old/final/checkpoint.json").write_text(json.dumps(manifest | {"checksum": fingerprint(manifest)}))
    assert_no_early_repeats(steps + train("new", mixture(b=4, a=1), "--resume=old/final"))


def test_what_would_replay_samples_is_refused(train, tune):
    train("run", mixture(a=1, b=1), stop_after=2)
    with pytest.raises(api.UsageError, match="For another mixture of the same corpora, branch with --resume"):
        train("run", mixture(a=1, b=2), "--resume=true")
    with pytest.raises(api.UsageError, match="corpus has changed"):
        train("unshuffled", mixture(a=1, b=2), "--resume=run", "--data.shuffle=false")
    np.save("b.npy", np.load("b.npy")[:-20])
    with pytest.raises(api.UsageError, match="corpus has changed"):
        train("edited", mixture(a=1, b=2), "--resume=run")
    assert "only pretraining" in tune("tuned", SCHEDULE.replace(" ", ""), status=2)
    assert records("run/events.jsonl")[-1]["event"] == "stop"


@pytest.mark.parametrize("weight", [{1: 1}, {"late": 1}, {0: -1}, {0: 0}, {}, {0: "1"}, {0.5: 1}, 0])
def test_a_malformed_schedule_is_refused(weight):
    with pytest.raises(api.UsageError, match=r"data\.path"):
        parse([mixture(a=weight)])


def test_plan_shows_each_corpus_by_stage(tiny):
    found = api.plan(parse(["--config", str(tiny), SCHEDULE, "--data.val_path=held.npy", "--train.max_steps=10"]))
    tokens = [{each["name"]: each["tokens"] // 16 for each in stage["corpora"]} for stage in found.figures["stages"]]
    assert tokens == [{"a.npy": 40, "b.npy": 10}, {"a.npy": 6, "b.npy": 6, "c.npy": 18}, {"a.npy": 5, "c.npy": 15}]
    assert "a.npy: 80%, 640 tokens = 0.67 epochs" in found.lines["Stage 1"] and "epochs" not in found.lines["Length"]


WEIGHTS = st.dictionaries(st.sampled_from("abcd"), st.sampled_from([0.05, 0.3, 1, 7]), min_size=1)


@given(st.lists(st.tuples(st.integers(0, 60), WEIGHTS), max_size=4), WEIGHTS)
def test_each_corpus_is_counted_through_without_a_gap(changes, first):
    planned = [Stage(start, weights) for start, weights in [(0, first), *sorted(changes, key=lambda each: each[0])]]
    stages, taken = continued([], planned, 0), collections.defaultdict(list)
    for position in range(80):
        key, before = [stage for stage in stages if stage.start <= position][-1].locate(position)
        taken[key].append(before)
    assert all(indices == list(range(len(indices))) for indices in taken.values())
