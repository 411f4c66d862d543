"""Derived defaults: the rule's values, what overrides them, and what keeps them."""

from pathlib import Path

import pytest
import yaml
from conftest import assert_same_run, losses, weights
from helpers import ONE_STEP, written

import optimist as api
from optimist.config.parse import parse
from optimist.config.sources import presets
from optimist.planning import defaults

MODEL = "--model_name optimist-tiny --model_config.n_layer 1 --model_config.n_embd 32 --model_config.vocab_size 300"


@pytest.fixture
def flags(tiny):
    return (
        f"{MODEL} --data.path {tiny.with_name('corpus.jsonl')} --train.max_seq_length 32 --train.global_batch_size 8 "
        "--train.max_steps 6 --eval.max_new_tokens 0 --logger_name none"
    ).split()


def saved(folder):
    return yaml.safe_load(Path(folder, "final/config.yaml").read_text())


def derived(words):
    figures = api.plan(parse(words.split()), corpus_tokens=10**9).figures
    return {option.rpartition(".")[2]: each["value"] for option, each in figures["derived"].items()}


def test_the_rule_by_hand():
    # 0.026 x sqrt(96 / 384) x (300 / 2400)^(1/3) x sqrt(1.5 x 16384 / 17408), and 1 - 0.28 / sqrt(8)
    run = f"{MODEL} --model_config.n_embd 384 --train.max_steps 2400 --train.global_batch_size 64"
    assert derived(run) == dict(
        name="omuon",
        learning_rate=0.00772,
        embedding_lr_ratio=3,
        head_lr_ratio=1,
        weight_decay=0.0588,
        beta1=0.901,
        schedule="wsd",
        decay_fraction=0.75,
        min_lr=0,
        lr_warmup_fraction=0.03,
        init_std=0.0153,
    )
    # 0.005 x (96 / 384)^(3/4) x 1.188, and 14 x (96 / 384)^(-1/4) x (300 / 2400)^(1/3)
    adamw = {"learning_rate": 0.0021, "embedding_lr_ratio": 9.9, "beta1": 0.894}
    assert derived(f"{run} --optim.name adamw").items() >= adamw.items()
    assert derived(f"{run} --optim.name sgd") == dict(
        learning_rate=6e-4, weight_decay=0.1, schedule="cosine", lr_warmup_steps=100
    )


@pytest.mark.parametrize(
    ("words", "name"),
    [
        ("--size 100K", "osoap"),
        ("--size 1.5M", "omuon"),
        ("--size 1.5M --train.max_tokens 2000000 --train.global_batch_size 32", "osoap"),
        ("--size 1.5M --train.max_tokens 2000000 --train.global_batch_size 1", "omuon"),
        ("--size 30M --train.max_tokens 30000000", "omuon"),
    ],
)
def test_osoap_is_the_default_for_narrow_models_and_short_runs(words, name):
    assert derived(words)["name"] == name


def test_a_given_value_wins_and_the_others_are_still_derived():
    run = f"{MODEL} --train.max_steps 100"
    for given, left_out in {
        "--optim.learning_rate 1e-5": {"learning_rate"},
        "--optim.weight_decay 0 --optim.beta1 0": {"weight_decay", "beta1"},
        "--train.lr_warmup_steps 100": {"lr_warmup_fraction"},
        "--train.lr_warmup_steps 0": {"lr_warmup_fraction"},
        "--optim.schedule cosine": {"schedule", "decay_fraction", "min_lr"},
        "--optim.decay_fraction 0.1 --model_config.init_std 0.02": {"decay_fraction", "init_std"},
        "--train.tie_embeddings true": {"embedding_lr_ratio"},
    }.items():
        assert derived(f"{run} {given}") == {key: value for key, value in derived(run).items() if key not in left_out}


def test_the_run_uses_and_stores_what_plan_shows(optimist, flags):
    planned = api.plan(parse(flags), at=[1, 4]).figures
    assert "0.026 for osoap, x 1.73 for width 32" in optimist("plan", *flags)
    assert "name osoap, learning_rate" in optimist("pretrain", *flags, "--out_dir=run")
    for option, each in planned["derived"].items():
        group, name = option.split(".")
        assert saved("run")[group][name] == each["value"]
    assert [losses("run", "lr")[step - 1] for step in (1, 4)] == [planned["at"][step]["lr"] for step in "14"]

    stated = [f"--{option}={each['value']}" for option, each in planned["derived"].items()]
    optimist("pretrain", *flags, *stated, "--derive_defaults=false", "--out_dir=stated")
    assert_same_run("run", "stated")
    optimist("pretrain", *flags, "--optim.learning_rate=0", "--out_dir=initial")
    assert weights("initial")["lm_head.weight"].std().item() == pytest.approx(0.3 / 32**0.5, rel=0.03)


def test_a_resumed_run_keeps_its_values_when_the_rule_changes(optimist, flags, monkeypatch):
    optimist("pretrain", *flags, "--out_dir=whole")
    Path("printed.yaml").write_text(optimist("pretrain", *flags, "--print_config"))
    for folder in ("flags", "printed", "python"):
        optimist("pretrain", *flags, *ONE_STEP.split(), "--out_dir", folder, status=75)
    monkeypatch.setattr(defaults, "REFERENCE_WIDTH", 7)
    monkeypatch.setattr(defaults, "WIDEST_FOR_OSOAP_IN_SHORT_RUNS", 7)
    optimist("pretrain", *flags, "--out_dir=flags", "--resume=auto")
    optimist("pretrain", "--config=printed.yaml", "--out_dir=printed", "--resume=auto")
    args = parse(flags)
    args.out_dir, args.resume = "python", True
    api.pretrain(args)
    assert args.optim.learning_rate is None
    for folder in ("flags", "printed", "python"):
        assert_same_run("whole", folder)


def test_in_version_1_null_is_the_fixed_default(optimist, flags):
    nulls = "optim: {name: omuon, beta1: null, min_lr: null, embedding_lr_ratio: null}\n"
    for name, text in {"1": f"format_version: 1\n{nulls}", "2": f"format_version: 2\n{nulls}"}.items():
        Path(f"{name}.yaml").write_text(text)
        optimist("pretrain", f"--config={name}.yaml", *flags, "--train.lr_warmup_steps=1", "--out_dir", name)
    fixed = (
        "--optim.learning_rate=6e-4 --optim.min_lr=6e-5 --optim.beta1=0.9 --optim.weight_decay=0.1 --optim.name=omuon"
    )
    fixed += " --data.split_by=position"
    optimist("pretrain", *flags, *fixed.split(), "--derive_defaults=false", "--train.lr_warmup_steps=1", "--out_dir=x")
    assert losses("1") == pytest.approx(losses("x"), abs=1e-6)
    assert saved("2")["optim"]["beta1"] == 0.65 and saved("2")["format_version"] == 3


def test_only_published_recipes_derive_nothing():
    ours = {"pretrain/default", "pretrain/pythia-14m", "pretrain/speedrun-optimizer-track"}
    for name in (name for name in presets() if name.startswith(("pretrain/", "trainit/"))):
        assert parse(["--config", name]).derive_defaults == (name in ours), name
    assert not parse(["pythia-14m", "optimizer=adamw"]).derive_defaults


def test_a_rate_that_is_given_for_adamw_applies_to_every_parameter():
    found = derived(f"{MODEL} --train.max_steps 100 --optim.name adamw --optim.learning_rate 6e-4")
    assert "beta1" in found and not {"embedding_lr_ratio", "head_lr_ratio"} & found.keys()


def test_a_new_optimizer_gets_its_own_rate_and_keeps_the_schedule(optimist, flags):
    optimist("pretrain", *flags, "--out_dir=run", *ONE_STEP.split(), status=75)
    optimist("pretrain", *flags, "--out_dir=adamw", "--optim.name=adamw")
    optimist("pretrain", "--resume=run/step-00000001", "--out_dir=branch", "--fresh_optimizer", "--optim.name=adamw")
    branch, fresh = saved("branch"), saved("adamw")
    assert (
        branch["optim"] == fresh["optim"] | {"decay_fraction": 0.75} and branch["train"]["lr_warmup_fraction"] == 0.03
    )


def test_a_preset_that_has_changed_does_not_override_a_resumed_run(optimist, flags, monkeypatch):
    monkeypatch.setattr("optimist.config.sources._PRESETS_DIR", Path("hub").resolve())
    written("hub/mine.yaml", "optim: {name: adamw, learning_rate: 0.01}")
    optimist("pretrain", "--config=mine", *flags, "--out_dir=whole")
    optimist("pretrain", "--config=mine", *flags, "--out_dir=run", *ONE_STEP.split(), status=75)
    written("hub/mine.yaml", "optim: {name: omuon, learning_rate: 0.5}")
    optimist("pretrain", "--config=mine", *flags, "--out_dir=run", "--resume=auto")
    assert_same_run("whole", "run")


def test_print_config_shows_the_values_that_the_run_takes(optimist, flags):
    printed = yaml.safe_load(optimist("pretrain", *flags, "--out_dir=run", "--print_config"))
    optimist("pretrain", *flags, "--out_dir=run")
    assert printed == saved("run") and printed["optim"]["learning_rate"] > 0


def test_a_script_may_name_an_optimizer_without_a_rule(flags):
    args = parse([*flags, "--out_dir=run"])
    args.optim.name = "sgd"
    api.pretrain(args)
    assert (saved("run")["optim"]["learning_rate"], saved("run")["train"]["lr_warmup_steps"]) == (6e-4, 1)


def test_a_study_names_its_runs_by_the_derived_values_and_the_kernel(flags, monkeypatch):
    from optimist.config.parse import split_words
    from optimist.study.candidates import StudyContext
    from optimist.study.runs import run_name
    from optimist.study.spec import read_study
    from optimist.utils import cpu

    Path("study.yaml").write_text("arms: {adamw: {optim.name: adamw}, osoap: {optim.name: osoap}}")

    def arms(*more):
        context = StudyContext(read_study(["study.yaml"], split_words([*flags, *more]).flags))
        return {name: candidate.args for name, candidate in context.at_equal_steps.items()}

    def names(*more):
        return {run_name(args, None) for args in arms(*more).values()}

    monkeypatch.setattr(cpu, "features", dict)
    assert {args.optim.learning_rate for args in arms().values()} == {6e-4}
    assert [args.optim.embedding_lr_ratio for args in arms("--derive_defaults").values()] == [16.9, 3]
    fixed, first = names(), names("--derive_defaults")
    monkeypatch.setattr(cpu, "features", lambda: {"avx512_f": True, "cpu_name": "AMD EPYC"})
    second = names("--derive_defaults")
    monkeypatch.setattr(defaults, "REFERENCE_WIDTH", 7)
    assert len(fixed | first | second | names("--derive_defaults")) == 8 and names() == fixed

    Path("study.yaml").write_text("arms: {adamw: {optim.name: adamw}, sgd: {optim.name: sgd}}")
    assert [args.kernel for args in arms("--derive_defaults").values()] == ["onednn", "onednn"]
