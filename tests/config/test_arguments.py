"""Flags, YAML files, presets, and aliases for other tools' options."""

import dataclasses
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from args import OptimArgs, TrainArgs, UsageError
from optimist.config import schema
from optimist.config.parse import parse
from optimist.config.sources import dump_config, presets


def parsed(flags="", *files):
    words = []
    for index, text in enumerate(files):
        Path(f"{index}.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        words += ["--config", f"{index}.yaml"]
    return parse([*words, *flags.split()])


def test_the_dataclasses_have_a_batch_size_and_leave_the_rest_to_be_derived():
    train, optim = TrainArgs(), OptimArgs()
    assert (train.log_interval, train.global_batch_size, train.micro_batch_size) == (1, 64, 4)
    assert (train.lr_warmup_steps, optim.learning_rate, optim.weight_decay, optim.name) == (None, None, None, "auto")


@pytest.mark.parametrize("recipe", [schema.PRETRAIN, schema.FINETUNE])
def test_help_documents_every_option(optimist, recipe):
    text = " ".join(optimist(recipe.recipe, "--help_all").split())
    for option in recipe.options:
        description = text.partition(f" --{option} ")[2].partition("(type:")[0]
        assert len(description.split()) > 3, option
    short = optimist(recipe.recipe, "--help")
    assert "--data.path" in short and "--help_all" in short and "--loss_scale" not in short


@pytest.mark.parametrize(
    "words", ["pretrain --help", "pretrain --optim.hint_method 21", "compare --config studies/ftrl --seeds 1"]
)
def test_help_and_argument_errors_do_not_import_torch(words):
    code = "import atexit, sys; atexit.register(lambda: print('torch' in sys.modules)); "
    code += "from optimist.cli.main import main; main()"
    result = subprocess.run([sys.executable, "-c", code, *words.split()], capture_output=True, text=True)
    assert result.stdout.endswith("False\n") and "Traceback" not in result.stderr


def test_scientific_underscored_and_zero_padded_numbers():
    from_file = parsed(
        "", "optim: {learning_rate: 1e-4}\ntrain: {max_tokens: 3e9, lr_decay_samples: 126_953_125}\nseed: 010"
    )
    flags = "--optim.learning_rate 1e-4 --train.max_tokens=3e9 --train.lr_decay_samples 126_953_125 --seed 010"
    for args in (from_file, parsed(flags)):
        assert (args.optim.learning_rate, args.train.lr_decay_samples, args.seed) == (1e-4, 126_953_125, 10)
        assert args.train.max_tokens == 3 * 10**9 and type(args.train.max_tokens) is int


@given(
    st.text(st.characters(exclude_categories=["Cs", "Cc"]), min_size=1)
    | st.sampled_from(["1e5", "007", "no", "1:30", "a #b"])
)
def test_text_stays_text_through_flags_and_the_saved_config(text):
    if text.startswith(("{", "[")) or text in ("null", "Null", "NULL", "~"):
        text = "x" + text
    args = parse(["--logger_name", "wandb", f"--log.run={text}"])
    assert args.log.run == text and parsed("", dump_config(args)) == args


def test_later_sources_win_and_change_only_what_they_name():
    first = "model_name: pythia-14m\nmodel_config: {n_layer: 2, n_head: 2}\ntrain: {max_steps: 5, save_interval: 7}"
    args = parsed(
        '--train.max_steps 9 --model_config {"n_embd":64}', first, "train.max_steps: 6\nmodel_config.n_head: 8"
    )
    assert (args.train.max_steps, args.train.save_interval) == (9, 7)
    assert args.model_config == {"n_layer": 2, "n_head": 8, "n_embd": 64}


def test_later_warmup_unit_replaces_the_earlier_one():
    train = parsed("--train.lr_warmup_samples 640", "train: {lr_warmup_steps: 7}").train
    assert (train.lr_warmup_steps, train.lr_warmup_samples, train.lr_warmup_fraction) == (None, 640, None)


def test_default_preset_applies_only_when_no_model_is_named():
    default = parsed()
    assert (default.model_name, default.train.max_steps, default.optim) == ("optimist-tiny", 600, OptimArgs())
    assert parsed("--optim.name adamw", "optim: {name: omuon, learning_rate: 0.5}").optim.learning_rate == 0.5
    assert parsed("--model_config.n_layer 1").model_name == "optimist-tiny"
    assert parsed("", "model_config: {n_layer: 1, n_head: 2, n_embd: 8}").model_name is None
    assert parsed("--model_name pythia-14m").train.max_steps is None
    assert parsed("--train.max_tokens 1e9").train.max_steps is None


@pytest.mark.parametrize(
    ("flags", "file", "message"),
    [
        ("--train.max_step 5", "", "Did you mean train.max_steps"),
        ("--learning_rate 1", "", "Did you mean optim.learning_rate"),
        (
            "",
            "seed: 1\ntrain:\n  max_stpes: 5",
            "0.yaml, line 3: train.max_stpes is not an option. Did you mean train.max_steps",
        ),
        ("--train.max_steps 1.5", "", "must be a whole number"),
        ("--train.max_steps true", "", "must be a whole number"),
        ("--train.max_steps", "", "needs a value"),
        ("--train.batch_ramp [1,2]", "", "start, increment, samples"),
        ("--optim.learning_rate nan", "", "learning_rate"),
        ("--precision 32", "", "must be 32-true or bf16-mixed"),
        ("--optim.learning_rate 1e-5", "optim:\n  min_lr: 4e-5", "0.yaml, line 2: optim.min_lr is 4e-05"),
        ("--train.lr_warmup_steps 1 --train.lr_warmup_samples 2", "", "Keep one"),
        ("--devices 4 --train.global_batch_size 3", "", "each of 4 ranks"),
        ("--optim.name adamw --optim.hint_method 1", "", "--optim.hint_method cannot apply: adamw has no such"),
        ("--optim.cheat_batch same", "", "cannot apply"),
        ("--log.project p", "", "logger_name is not wandb"),
        ("--optim.name oftlr", "", "Did you mean 'oftrl'"),
        ("--optim.hint_method cheat", "", "Did you mean 'cheating'"),
        ("--data.split 0,1", "", "first positive"),
        ("--data.path a.txt b.txt", "", "Quote a glob"),
        ("--resume auto", "", "needs --out_dir"),
        ("--config pretrain/defualt", "", "Did you mean pretrain/default"),
        ("", "seed: 1\nseed: 2", "line 2: seed is set twice"),
        ("", "train:\n\tmax_steps: 1", "line 2: not valid YAML"),
        ("", "- 1", "key: value"),
        ("", b"seed: 1\n# caf\xe9", "line 2: this is not UTF-8"),
        ("", "format_version: 4", "Upgrade"),
        ("", "seed: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("", "a: " + "[" * 5000, "nests more than"),
        (
            "",
            "a0: &a0 [1, 1]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 25)),
            "expands to more",
        ),
        ("optimizer=oftrl optimizer.hint_method=0 train.use_cheat_hint=True", "", "two hints"),
        ("train.accumulation_steps=2", "", "needs train.accumulate_gradients"),
        ("train.accumulate_gradients=True train.accumulation_steps=2 train.micro_batch_size=auto", "", "whole numbers"),
        ("--eval.evaluate_example 3", "", "cannot apply"),
        ("", "data: TinyStories", "--data.path"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_errors_name_the_location_and_the_fix(flags, file, message):
    with pytest.raises(UsageError) as caught:
        parsed(flags, file)
    assert message in str(caught.value)


def test_unused_options_of_a_file_are_listed_in_one_warning(capsys):
    args = parsed("--optim.name adamw", "optim:\n  hint_method: 3\n  eps_root: 1e-8")
    notice = capsys.readouterr().err
    assert args.optim.hint_method is None and notice.count("warning") == 1
    assert "optim.hint_method (0.yaml, line 2" in notice and "optim.eps_root" in notice


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_from_windows_reads_the_same(encoding):
    text = "out_dir: café\ntrain:\n  max_steps: 3\n"
    assert parsed("", text.replace("\n", "\r\n").encode(encoding)) == parsed("", text)


@pytest.mark.parametrize("name", [name for name in presets() if not name.startswith("studies/")])
def test_every_preset_is_listed_and_survives_print_config(optimist, name):
    assert any(line.startswith(name) and len(line.split()) > 5 for line in optimist("presets").splitlines())
    command = "finetune" if name.startswith("finetune/") else "pretrain"
    Path("printed.yaml").write_text(printed := optimist(command, "--config", name, "--print_config"))
    assert optimist(command, "--config", "printed.yaml", "--print_config") == printed and "warning" not in printed


def test_trainits_preset_has_the_originals_values():
    args = parsed("--config trainit/gpt2-124m")
    train, optim = args.train, args.optim
    assert (train.global_batch_size, train.max_steps, train.lr_warmup_steps, train.max_seq_length) == (
        4,
        50_000,
        5000,
        1024,
    )
    assert (optim.name, optim.schedule, optim.min_lr, optim.max_norm, optim.weight_decay) == (
        "adamw",
        "linear",
        0,
        10,
        0,
    )
    assert (optim.random_scaling, args.precision, args.seed) == ("exponential", "16-mixed", 42)


def test_trainit_aliases():
    args = parsed(
        "--config trainit/gpt2-124m optimizer.lr_config.lr=0.0024 optimizer=oftrl optimizer.beta3=0.5 random_seed=7 "
        "train.use_cheat_hints=True train.accumulate_gradients=True train.accumulation_steps=8 train.use_amp=False "
        "logging.wandb_project=P logging.wandb_name=N devices=6"
    )
    expected = dict(
        name="oftrl", learning_rate=0.0024, beta2=0.999, beta3=0.5, eps=0, eps_root=1e-8, hint_method="cheating"
    )
    assert dataclasses.asdict(args.optim).items() >= expected.items()
    assert (args.train.global_batch_size, args.precision, args.seed) == (8 * 4 * 6, "32-true", 7)
    assert (args.logger_name, args.log.project, args.log.run) == ("wandb", "P", "N")
    ftrl = parsed("--config trainit/gpt2-124m optimizer=ftrl train.use_cheat_hints=False").optim
    assert (ftrl.learning_rate, ftrl.beta1, ftrl.beta2, ftrl.hint_method) == (1e-3, 0.99, 0.9801, None)


LITGPT = """
model_name: pythia-14m
model_config:
data: {class_path: litgpt.data.TextFiles, init_args: {train_data_path: books, num_workers: 4}}
train: {global_batch_size: 125, epochs: , max_tokens: 1000000, max_norm: 0.5, min_lr: 6e-5, tie_embeddings: }
eval: {interval: 10, max_new_tokens: , evaluate_example: first}
optimizer:
  class_path: torch.optim.AdamW
  init_args: {lr: 6e-4, betas: [0.8, 0.9], amsgrad: true}
"""


def test_litgpt_aliases(capsys):
    args = parsed("", LITGPT)
    expected = dict(
        name="adamw", learning_rate=6e-4, min_lr=6e-5, beta1=0.8, beta2=0.9, max_norm=0.5, weight_decay=0.01
    )
    assert dataclasses.asdict(args.optim).items() >= {**expected, "init_args": {"amsgrad": True}}.items()
    assert args.data.path == "books" and "num_workers" in capsys.readouterr().err
    args = parsed("pythia-70m --data TextFiles --data.train_data_path x --train.learning_rate 0.5 --optimizer RMSprop")
    assert (args.model_name, args.data.path) == ("pythia-70m", "x")
    assert (args.optim.name, args.optim.learning_rate) == ("torch.optim.RMSprop", 0.5)
    assert (
        parsed("--data.path mine", "data: {class_path: litgpt.data.TinyLlama, init_args: {data_path: d}}").data.path
        == "mine"
    )


@pytest.mark.parametrize("pattern", ["[a-z]", "[0-9]+", '{"answer": 1}', "{a}"])
def test_text_that_looks_like_yaml_stays_text(pattern):
    flags = ["--objective.name=grpo", "--objective.rewards=[pattern]", "--objective.pattern", pattern]
    assert parse(flags, schema=schema.FINETUNE).objective.pattern == pattern
