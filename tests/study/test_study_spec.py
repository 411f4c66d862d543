"""Reading a study file into the arguments of its arms."""

import argparse
from pathlib import Path

import pytest
from study_helpers import TWO_ARMS, study_from

from args import UsageError
from optimist.config.sources import presets
from optimist.study.design import rescale_schedule, with_learning_rate
from optimist.study.spec import read_study
from pretrain import pretrain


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
        ("arms: {}", "it needs `arms`"),
        (TWO_ARMS + "sedes: 3", "line 4: sedes is not a field of a study. Did you mean seeds?"),
        (TWO_ARMS + "seeds: 1", "from 2"),
        (TWO_ARMS + "baseline: adam", "no arm"),
        (TWO_ARMS + "primary: [adamw]", "two different arms"),
        (TWO_ARMS + "match_baseline: [lion]", "match_baseline names 'lion'"),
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
def test_invalid_or_unfair_study_is_rejected(text, message):
    with pytest.raises(UsageError) as caught:
        study_from(text)
    assert message in str(caught.value)


def test_flag_is_rejected_if_no_arm_uses_it_and_warns_if_some_do_not(capsys):
    for flags in ("--optim.name sgd", "--optim.decay_fraction 0.3"):
        with pytest.raises(UsageError, match="cannot apply"):
            study_from(TWO_ARMS, flags)
    study_from(TWO_ARMS, "--optim.beta3 0.3")
    assert "does not reach adamw" in capsys.readouterr().err


def test_a_study_does_not_train_on_its_held_out_files(optimist):
    Path("corpus").mkdir()
    for name in ("corpus/a.txt", "val.txt", "corpus/b.txt"):
        Path(name).write_text("some text")
    Path("study.yaml").write_text(TWO_ARMS + "base: {data: {path: corpus, val_path: val.txt}}\ntest_path: corpus/b.txt")
    assert "b.txt is in both data.path and test_path" in optimist("compare", "--config", "study.yaml", status=2)


@pytest.mark.parametrize(
    "name", [name for name in presets() if name.startswith("studies/") and f"{name}-cpu" in presets()]
)
def test_each_shipped_study_comes_in_two_sizes(name):
    small, full = read_study([f"{name}-cpu"], []), read_study([name], [])
    assert list(small.arms) == list(full.arms) and small.seeds == 5
    for arm, large in zip(small.arms.values(), full.arms.values(), strict=True):
        assert arm.args.model_config["vocab_size"] <= 2048 and large.args.train.max_steps == 50_000
        assert (arm.args.optim.name, arm.args.optim.hint_method) == (
            large.args.optim.name,
            large.args.optim.hint_method,
        )


def test_schedule_scales_with_the_steps_and_min_lr_with_the_learning_rate():
    flags = "--train.max_steps 100 --train.lr_warmup_steps 20 --train.lr_decay_steps 80 --optim.min_lr 3e-4"
    args = study_from(TWO_ARMS, f"{flags} --optim.learning_rate 3e-3").arms["adamw"].args
    train = rescale_schedule(args, 25).train
    assert (train.max_steps, train.lr_warmup_steps, train.lr_decay_steps) == (25, 5, 20)
    assert with_learning_rate(args, 6e-3).optim.min_lr == pytest.approx(6e-4)


ADAMW_AND_OMUON = "arms: {adamw: {optim.name: adamw}, omuon: {optim.name: omuon}}\n"


def arm_args(text, flags=""):
    return [arm.args for arm in study_from(text, flags).arms.values()]


@pytest.mark.parametrize("flags", ["", "--train.max_steps 9", "--model_config.n_layer 1"])
def test_study_without_config_equals_one_with_the_default_preset(flags):
    expected = arm_args(ADAMW_AND_OMUON + "config: pretrain/default", flags)
    assert arm_args(ADAMW_AND_OMUON, flags) == expected
    Path("no_model.yaml").write_text("seed: 42")
    assert arm_args(ADAMW_AND_OMUON + "config: no_model.yaml", flags) == expected


def test_arms_on_the_example_start_alike_apart_from_omuons_beta1():
    adamw, omuon = arm_args(ADAMW_AND_OMUON)
    shared = dict(learning_rate=0.012, schedule="linear", min_lr=0, embedding_lr_ratio=4, beta1=None)
    assert adamw.train == omuon.train and vars(adamw.optim).items() >= shared.items()
    assert vars(omuon.optim) == vars(adamw.optim) | {"name": "omuon", "beta1": 0.8}


def test_arms_share_a_preset_except_its_betas_and_eps():
    adamw, omuon = arm_args(ADAMW_AND_OMUON + "config: pretrain/opt-125m")
    assert (adamw.optim.beta2, adamw.optim.eps, adamw.optim.learning_rate) == (0.95, 1e-8, 6e-4)
    assert vars(omuon.optim) == vars(adamw.optim) | {"name": "omuon", "beta1": None, "beta2": None, "eps": None}


def test_betas_that_the_user_sets_reach_every_arm():
    Path("mine.yaml").write_text("optim: {name: omuon, beta1: 0.5}")
    for line in ("config: mine.yaml", "base: {optim.beta1: 0.5}"):
        assert [args.optim.beta1 for args in arm_args(ADAMW_AND_OMUON + line)] == [0.5, 0.5]


def test_optimizer_without_beta1_runs_under_the_default_preset(tiny):
    text = "config: pretrain/default\narms: {rmsprop: {optim.name: torch.optim.RMSprop}, omuon: {}}"
    flags = f"--data.path {tiny.with_name('corpus.jsonl')} --train.max_steps 1 --train.max_seq_length 8"
    args, _ = arm_args(text, f"{flags} --model_config.n_layer 1 --eval.max_new_tokens 0 --logger_name none")
    assert pretrain(args).step == 1


def test_study_that_names_a_model_does_not_get_the_default_preset():
    for args in arm_args(ADAMW_AND_OMUON + "base: {model_name: pythia-14m}"):
        assert (args.train.max_steps, args.optim.schedule, args.optim.beta1) == (None, "cosine", None)


def test_length_limit_replaces_that_of_the_default_preset():
    for args in arm_args(ADAMW_AND_OMUON + "base: {train.max_tokens: 1e9}"):
        assert (args.train.max_steps, args.train.max_tokens) == (None, 10**9)


@pytest.mark.parametrize(
    ("path", "problem"),
    [
        ("corpus/b.txt", "b.txt is in both data.path and confirm_path"),
        ("link.txt", "link.txt is in both"),
        ("missing.txt", "confirm_path: "),
    ],
)
def test_the_second_corpus_is_checked_before_any_run(optimist, path, problem):
    Path("corpus").mkdir()
    for name in ("corpus/a.txt", "corpus/b.txt"):
        Path(name).write_text("some text")
    Path("link.txt").hardlink_to("corpus/a.txt")
    Path("study.yaml").write_text(TWO_ARMS + f"base: {{data.path: corpus}}\nconfirm_path: {path}")
    assert problem in optimist("compare", "--config", "study.yaml", status=2)


def test_the_second_corpus_cannot_be_part_of_the_built_in_one(optimist):
    Path("study.yaml").write_text(TWO_ARMS + f"confirm_path: {argparse.__file__}")
    assert "argparse.py is in both data.path and confirm_path" in optimist("compare", "--config=study.yaml", status=2)


@pytest.mark.parametrize(
    ("fields", "matched"),
    [
        ("match_baseline: primary", True),
        ("match_baseline: primary\nprimary: [[c, b]]", ["c"]),
        ("match_baseline: [b]\nprimary: [c]", ["b"]),
    ],
)
def test_the_arms_to_match(fields, matched):
    arms = "arms: {a: {optim.name: adamw}, b: {optim.name: muon}, c: {optim.name: omuon}}\n"
    assert study_from(arms + fields).match_baseline == matched


def test_a_size_gives_an_arm_options_of_its_own():
    text = """
arms: {a: {optim.learning_rate: 0.5}, b: {}}
sizes:
  small: {optim.learning_rate: 0.1}
  large: {optim.learning_rate: 0.01, arms: {NAME: {optim.learning_rate: 0.05}}}
"""
    sizes = study_from(text.replace("NAME", "a")).sizes
    rates = {size: [arm.args.optim.learning_rate for arm in study.arms.values()] for size, study in sizes.items()}
    assert rates == {"small": [0.5, 0.1], "large": [0.05, 0.01]}
    with pytest.raises(UsageError, match=r"line 5.*The arms are: a, b"):
        study_from(text.replace("NAME", "c"))
