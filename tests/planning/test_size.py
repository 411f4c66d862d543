"""`--size`, with a number and with auto."""

import math
from pathlib import Path

import pytest
import torch
import transformers
import yaml
from conftest import assert_same_run, losses, sentences, write_jsonl
from helpers import ONE_STEP

import optimist as api
from optimist.config.defaults import with_derived
from optimist.config.parse import parse
from optimist.planning import time_budget
from optimist.planning.size import count_parameters, size_recipe
from optimist.utils import cpu

QUIET = ["--eval.max_new_tokens=0", "--logger_name=none"]


@pytest.fixture(autouse=True)
def cpu_without_bf16(monkeypatch):
    monkeypatch.setattr(cpu, "features", dict)


@pytest.mark.parametrize(
    ("words", "parameters"),
    [
        *((f"--size {size}", count) for size, count in {"60k": 6e4, "1M": 1e6, "30M": 3e7, "124M": 124e6}.items()),
        *((f"--size {size}", count) for size, count in {"1.3B": 1.3e9, "70B": 7e10, "5e6": 5e6}.items()),
        ("--size 30M --model_config.vocab_size 50257", 3e7),
        ("--size 30M --model_config.vocab_size 128256 --train.tie_embeddings true", 3e7),
        ("--size 124M --model_config.n_layer 30 --model_config.n_query_groups 2", 124e6),
    ],
)
def test_transformers_counts_that_many_parameters(words, parameters):
    args = parse(words.split())
    fields = with_derived(args, size_recipe(args)).model_config
    config = transformers.LlamaConfig(
        vocab_size=fields["vocab_size"],
        hidden_size=fields["n_embd"],
        intermediate_size=fields["intermediate_size"],
        num_hidden_layers=fields["n_layer"],
        num_attention_heads=fields["n_head"],
        num_key_value_heads=fields.get("n_query_groups"),
        tie_word_embeddings=bool(args.train.tie_embeddings),
    )
    with torch.device("meta"):
        assert transformers.LlamaForCausalLM(config).num_parameters() == pytest.approx(parameters, rel=0.15)
    assert fields.items() >= (args.model_config or {}).items()


def test_it_is_a_whole_recipe_that_yields_to_given_values():
    figures = api.plan(parse(["--size=124M"])).figures
    assert (figures["tokens_per_step"], figures["total_steps"]) == (2**19, 20 * 124_000_000 // 2**19)
    given = "--size 124M --train.global_batch_size 64 --train.max_steps 9 --train.max_seq_length 100"
    figures = api.plan(parse(given.split())).figures
    assert (figures["tokens_per_step"], figures["total_steps"]) == (6400, 9)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--size 12Q", "such as 124M"),
        ("--size 124", "from 50K"),
        ("--size 30M --model_name pythia-14m", "left out beside size"),
        ("--size 1M --model_config.vocab_size 50257", "with a vocabulary of 50,257 the nearest model has 3.2"),
        ("--size auto", "needs --train.max_time"),
        ("--size auto --train.max_time 60 --train.max_steps 5", "train.max_steps cannot apply"),
        ("--model_name pythia-14m --train.global_batch_size null", "must be at least 1"),
    ],
)
def test_what_cannot_be_met_is_refused(optimist, words, message):
    assert message in optimist("plan", *words.split(), status=2)


def test_a_run_resumes_and_exports(optimist, tiny):
    flags = ["--size=60K", "--train.max_steps=4", "--data.path", tiny.with_name("corpus.jsonl"), *QUIET]
    optimist("pretrain", *flags, "--out_dir=whole")
    optimist("pretrain", *flags, *ONE_STEP.split(), "--out_dir=parts", status=75)
    assert "another size" in optimist("pretrain", "--size=90K", "--out_dir=parts", "--resume=true", status=2)
    optimist("pretrain", "--out_dir=parts", "--resume=true")
    assert_same_run("whole", "parts")
    optimist("pretrain", "--config=whole/config.yaml", "--out_dir=again")
    assert_same_run("whole", "again")
    optimist("export", "whole", "exported")
    assert type(transformers.AutoModelForCausalLM.from_pretrained("exported")) is transformers.LlamaForCausalLM


def test_it_takes_bf16_where_the_cpu_has_it(monkeypatch):
    monkeypatch.setattr(cpu, "features", lambda: {"amx_bf16": True})
    for flags, precision in {"": "bf16-mixed", "--precision 32-true": "32-true"}.items():
        assert api.plan(parse(f"--size 1M --accelerator cpu {flags}".split())).lines["Model"].endswith(precision)


@pytest.mark.parametrize(("flops", "seconds"), [(5e10, 60), (5e10, 3600), (4e14, 600), (4e14, 86400)])
def test_auto_fills_the_time_of_a_machine_of_known_speed(flops, seconds):
    def step_seconds(args):
        return 6 * count_parameters(args.model_config, is_tied=True) * time_budget.step_tokens(args) / flops

    def chosen(data_tokens):
        budget = time_budget.Budget(lambda: 2.0, step_seconds, 1e10, data_tokens, validation_tokens=2e4)
        args = parse(["--size=auto", f"--train.max_time={seconds}"])
        args = with_derived(args, time_budget.choose_run(args, budget))
        return args, args.train.max_steps * time_budget.step_tokens(args), count_parameters(args.model_config, False)

    args, tokens, parameters = chosen(math.inf)
    assert 0.7 < args.train.max_steps * step_seconds(args) / seconds < 0.86 and 3 < tokens / parameters < 20
    _, fewer, smaller = chosen(tokens / 20)
    assert 0.18 * tokens < fewer <= 0.2 * tokens and smaller < parameters / 2


def test_auto_takes_no_shape_that_is_too_deep_for_its_width():
    budget = time_budget.Budget(lambda: 0.0, lambda args: 1e-6, largest_size=185_000)
    chosen = time_budget.choose_run(parse(["--size=auto", "--train.max_time=60"]), budget)
    # Three layers of width 48 are nearer, with 181,584 parameters.
    assert [chosen[f"model_config.{name}"].value for name in ("n_layer", "n_embd")] == [2, 48]


def test_auto_chooses_once_and_resumes_to_the_same_end(optimist):
    class StopEarly(api.Callback):
        def on_step_end(self, trainer, metrics):
            trainer.request_stop("the test")

    # So little text that the data, and not this machine's speed, limits the run.
    flags = ["--size=auto", "--train.max_time=600", f"--data.path={write_jsonl('a.jsonl', sentences(300))}", *QUIET]
    output = optimist("pretrain", *flags, "--out_dir=whole")
    steps = yaml.safe_load(Path("whole/config.yaml").read_text())["train"]["max_steps"]
    assert f"max_steps {steps}" in output and len(losses("whole")) == steps and losses("whole", "lr")[-1] == 0
    assert api.pretrain(parse([*flags, "--out_dir=parts"]), callbacks=[StopEarly()]).step == 1
    assert "Timing" not in optimist("pretrain", *flags, "--out_dir=parts", "--resume=auto")
    assert_same_run("whole", "parts")
    assert "too short" in optimist("pretrain", *flags, "--train.max_time=1", status=2)
