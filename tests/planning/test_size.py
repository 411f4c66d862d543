"""`--size`, with a number and with auto."""

import math
from pathlib import Path

import pytest
import torch
import transformers
import yaml
from conftest import assert_same_run, losses, sentences, weights, write_jsonl
from helpers import ONE_STEP

import optimist as api
from optimist.config.defaults import with_derived
from optimist.config.parse import parse
from optimist.model.loading.for_training import request_model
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
        ("--size 1B --model_config.n_expert 8", 1e9),
        ("--size 30M --model_config.n_expert 64 --model_config.n_expert_per_token 4", 3e7),
    ],
)
def test_transformers_counts_that_many_parameters(words, parameters):
    args = parse(words.split())
    fields = with_derived(args, size_recipe(args)).model_config
    config = transformers.AutoConfig.for_model(
        **request_model(with_derived(args, size_recipe(args))).spec.transformers_config()
    )
    with torch.device("meta"):
        counted = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    assert counted == count_parameters(fields, bool(args.train.tie_embeddings)) == pytest.approx(parameters, rel=0.15)
    assert fields.items() >= (args.model_config or {}).items()


def test_depth_grows_with_size_and_large_models_can_be_split():
    sizes = [round(1e5 * 1.35**power) for power in range(48)]
    shapes = [
        {key.removeprefix("model_config."): each.value for key, each in size_recipe(parse([f"--size={size}"])).items()}
        for size in sizes
    ]
    assert [each["n_layer"] for each in shapes] == sorted(each["n_layer"] for each in shapes)
    for size, shape in zip(sizes, shapes, strict=True):
        assert count_parameters(shape, False) == pytest.approx(size, rel=0.1)
        assert size < 1e8 or (shape["norm_qk"] and shape["n_query_groups"] < shape["n_head"])
        assert size < 1e9 or not any(shape[key] % 8 for key in ("n_head", "n_query_groups", "intermediate_size"))


def test_a_large_run_is_stabilized_and_bounded(optimist):
    found = api.plan(parse(["--size", "7B", "--devices", "8", "--tensor_parallel", "8", "--train.max_tokens", "2e12"]))
    derived = {option: each["value"] for option, each in found.figures["derived"].items()}
    assert (derived["train.z_loss"], derived["optim.embedding_weight_decay"], found.figures["warmup_steps"]) == (
        1e-4,
        0,
        2000,
    )
    assert 1e7 <= derived["eval.max_iters"] * found.figures["tokens_per_step"] < 1.5e7
    timescale = 1 / (derived["optim.learning_rate"] * derived["optim.weight_decay"] * found.figures["total_steps"])
    assert timescale == pytest.approx(1.084 * (2e12 / 7e9) ** -0.527, rel=0.02)
    assert "extrapolating" in found.lines["Caution"]
    assert "beta2 0.95, gradients clipped to a norm of 1" in found.lines["Optimizer"]
    assert "does not divide" in optimist(
        "plan", *["--size", "124M", "--devices", "8", "--tensor_parallel", "8"], status=2
    )
    experts = api.plan(parse(["--size", "1B", "--model_config.n_expert", "8"])).figures
    assert 0.3e9 < experts["active_parameters"] < 0.45e9 < 0.9e9 < experts["parameters"]


@pytest.mark.parametrize("tied", [False, True])
def test_embeddings_can_go_without_decay(run, tied):
    # With a gradient of nearly nothing, a step of SGD is only the decay.
    flags = f"--train.tie_embeddings {tied} --optim.name sgd --optim.max_norm 1e-12"
    flags += " --train.max_steps 1 --train.lr_warmup_steps 1"
    run("still", f"{flags} --optim.weight_decay 0")
    run("decayed", f"{flags} --optim.weight_decay 10 --optim.embedding_weight_decay 0")
    before, after = weights("still"), weights("decayed")
    names = ("transformer.wte.weight", "lm_head.weight", "transformer.h.0.attn.proj.weight")
    assert [float(after[name].norm() / before[name].norm()) for name in names] == pytest.approx(
        [1, 1 if tied else 0.9, 0.9]
    )


def test_a_releases_saved_config_gets_no_stabilizers():
    fields = dict(n_layer=11, n_embd=768, n_head=12, intermediate_size=2048, vocab_size=32768, block_size=1024)
    saved = dict(format_version=2, size="124M", derive_defaults=True, model_config=fields, eval={"max_iters": 100})
    Path("config.yaml").write_text(yaml.safe_dump(saved | {"optim": {"weight_decay": 0.08}}))
    args = api.plan(parse(["--config=config.yaml"])).run.args
    assert (args.train.z_loss, args.optim.embedding_weight_decay, args.eval.max_iters) == (0, 0.08, 100)
    assert not args.model_config["norm_qk"] and args.model_config["n_query_groups"] == 12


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
