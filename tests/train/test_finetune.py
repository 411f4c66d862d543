"""Finetuning on one process, against plain torch and litgpt's LoRA."""

import dataclasses
import json
import shutil
from pathlib import Path

import litgpt.lora
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import yaml
from conftest import assert_same_run, instructions, losses, metrics, questions, records, weights, write_rows
from helpers import (
    ARCHITECTURES,
    EVERYWHERE,
    IDS,
    LORA,
    ONE_STEP,
    QLORA,
    SMALL,
    as_if_killed_after,
    as_trained,
    build_model,
    fused_loss,
    mean_loss,
    reply_losses,
    whole,
)
from hypothesis import given
from hypothesis import strategies as st
from model_helpers import first_and_last

from args import LORA_BLOCK_TARGETS, LoraArgs, OptimArgs, TrainArgs
from optimist.config.sources import presets
from optimist.data.tokenizer import Tokenizer
from optimist.model.adapters.lora import add_adapters
from optimist.model.loading.checkpoints import open_weights
from optimist.model.native.catalog import named_fields
from optimist.model.native.config import make_config, saved_fields
from optimist.model.packing import Packing
from optimist.planning.schedule import Epochs, TrainingSchedule
from optimist.utils.ranges import split_evenly


@pytest.mark.parametrize("micro_batch_size", [1, 2])
def test_a_run_is_the_textbook_loop_with_a_short_last_step_at_full_weight(tune, base, micro_batch_size):
    rows = instructions(5)
    flags = "--data.split 1,0 --data.shuffle false --train.global_batch_size 2 --train.max_steps null --train.epochs 2"
    flags += " --optim.name sgd --optim.schedule constant --optim.weight_decay 0 --optim.max_norm null"
    tune("run", f"{flags} --data.path {write_rows('a.jsonl', rows)} --train.micro_batch_size {micro_batch_size}")
    model, expected = whole(base), []
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for batch in [rows[:2], rows[2:4], rows[4:]] * 2:
        expected.append(mean_loss(model, Tokenizer(base), batch))
        expected[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses("run") == pytest.approx(torch.stack(expected).tolist(), abs=1e-5)
    assert losses("run", "batch_size") == [2, 2, 1] * 2
    torch.testing.assert_close(weights("run"), model.state_dict(), atol=1e-6, rtol=1e-5)


def test_fewer_samples_than_a_batch_take_one_step(tune):
    write_rows("a.jsonl", instructions(3))
    tune("run", "--data.path a.jsonl --data.split 95,5 --train.global_batch_size 8 --train.max_steps null")
    assert losses("run", "batch_size") == [3]


def test_max_tokens_is_never_exceeded(tune):
    tune("long")
    limit = losses("long", "tokens")[4]
    tune("exact", f"--train.max_tokens {limit}")
    tune("short", f"--train.max_tokens {limit - 1}")
    assert [losses(name, "step")[-1] for name in ("exact", "short")] == [4, 3]


@given(st.lists(st.integers(1, 30), min_size=1, max_size=4), st.integers(4, 12), st.integers(1, 3))
def test_each_sample_is_used_once_an_epoch_and_the_plan_knows_it(sizes, batch, passes):
    epochs, taken = Epochs(sizes), [[] for _ in sizes]
    plan = TrainingSchedule(
        TrainArgs(global_batch_size=batch, epochs=passes), OptimArgs(learning_rate=1.0), 8, sum(sizes), epochs=epochs
    )
    cursor = 0
    for step in range(plan.total_steps):
        assert plan.samples_after(step) == cursor
        for own, part, share in zip(
            taken, epochs.positions(cursor, batch), split_evenly(range(batch), len(sizes)), strict=True
        ):
            assert len(part) <= len(share)
            own += part
            cursor += len(part)
    assert taken == [list(range(passes * size)) for size in sizes]


@pytest.mark.parametrize("band", [512, 1])
@pytest.mark.parametrize("name", [*ARCHITECTURES])
def test_packing_changes_no_gradient(name, band, monkeypatch):
    model = build_model(make_config(named_fields(name) | SMALL | ARCHITECTURES[name]), 24, seed=0).eval()
    ids = torch.randint(96, (1, 40), generator=torch.Generator().manual_seed(0))
    sequences = [np.arange(3), np.arange(3, 24), np.r_[3:10, 24:33], np.arange(33, 40)]  # the third shares a start
    with monkeypatch.context() as patch:
        patch.setattr("optimist.model.attention.QUERIES_IN_A_BAND", band)
        packed = model.hidden_states(ids, Packing.from_sequences(sequences, ids.device))
    apart = [model.hidden_states(ids[:, columns]) for columns in sequences]
    apart = torch.cat([apart[0], apart[1], apart[2][:, 7:], apart[3]], dim=1)
    torch.testing.assert_close(packed, apart, atol=1e-5, rtol=1e-5)
    blocks = list(model.transformer.h.parameters())
    gradients = [torch.autograd.grad(hidden.sin().sum(), blocks, allow_unused=True) for hidden in (packed, apart)]
    torch.testing.assert_close(*gradients, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("flags", [LORA, EVERYWHERE])
def test_an_adapter_is_litgpts_and_merges_to_the_same_logits(tune, base, flags):
    tune("run", flags)
    adapter = weights("run")
    assert all("lora_" in name for name in adapter) and all(tensor.any() for tensor in adapter.values())
    lora = yaml.safe_load(Path("run/final/adapter.yaml").read_text())["lora"]
    fields = yaml.safe_load((base / "model_config.yaml").read_text())
    theirs = litgpt.lora.GPT(litgpt.lora.Config(**fields, **{f"lora_{name}": value for name, value in lora.items()}))
    theirs.load_state_dict(weights(base.parent) | adapter)
    for ours in (as_trained("run/final"), whole("run/final")):
        torch.testing.assert_close(ours(IDS), theirs(IDS), atol=1e-5, rtol=1e-5)
    assert (theirs(IDS) - whole(base)(IDS)).abs().max() > 0.1


def test_adapting_queries_and_values_leaves_the_keys(tune, base):
    tune("run", f"{LORA} --lora.query --lora.value")
    name, rows = "transformer.h.1.attn.qkv.weight", make_config(saved_fields(base)).qkv_rows()
    change = open_weights(Path("run/final")).read(name) - weights(base.parent)[name]
    assert rows == (32, 16, 16) and [bool(part.any(1).all()) for part in change.split(rows)] == [True, False, True]
    assert not change[32:48].any()


def test_the_fused_loss_trains_an_adapted_head(base):
    model = whole(base)
    add_adapters(model, LoraArgs(r=2, alpha=16, query=True, value=True, head=True))
    adapters = [param for param in model.parameters() if param.requires_grad]
    for param in adapters:
        param.data.normal_(std=0.1, generator=torch.Generator().manual_seed(0))
    fused, plain = fused_loss(model, IDS, IDS + 1), F.cross_entropy(model(IDS)[0], IDS[0] + 1, reduction="sum")
    torch.testing.assert_close(*(torch.autograd.grad(loss, adapters) for loss in (fused, plain)), atol=1e-4, rtol=1e-4)


def test_qlora_trains_on_real_4_bit_layers(tune, base):
    import bitsandbytes

    tune("run", f"{QLORA} --optim.learning_rate 0.003 --train.max_steps 20")
    model = as_trained("run/final")
    layers = [module for module in model.transformer.h.modules() if isinstance(module, torch.nn.Linear)]
    assert len(layers) == 10 and all(isinstance(layer, bitsandbytes.nn.Linear4bit) for layer in layers)
    assert all(layer.weight.nbytes * 2 == layer.in_features * layer.out_features for layer in layers)
    tune("plain", LORA)
    before, after, unquantized = *first_and_last("run"), first_and_last("plain")[0]
    assert after < before - 0.02 and 0 < abs(before - unquantized) < 0.1
    torch.testing.assert_close(whole("run/final")(IDS), model(IDS), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("flags", ["--model_config.dropout 0.1", f"{EVERYWHERE} --lora.dropout 0.1", QLORA])
def test_stopping_after_every_step_changes_nothing(tune, optimist, flags):
    flags += " --optim.random_scaling exponential --train.micro_batch_size 2 --train.goldfish_k 3 --resume auto"
    tune("whole", flags)
    for _ in range(6):  # an epoch has five
        tune("parts", f"{flags} {ONE_STEP}", status=75)
    optimist("finetune", "--out_dir", "parts", "--resume", "true")
    assert_same_run("whole", "parts")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--lora.r 2", "the method has changed (lora.r from 4 to 2)"),
        ("--quantize bnb.nf4", "quantize from None to bnb.nf4"),
        ("--data.mask_prompt false", "the corpus has changed"),
        ("--checkpoint_dir other/final", "the base model has changed"),
    ],
)
def test_a_change_that_makes_it_another_run_is_refused(tune, flags, message):
    tune("other")
    tune("run", f"{LORA} {ONE_STEP}", status=75)
    assert message in tune("run", f"{LORA} --resume true {flags}", status=2)


def test_a_moved_base_is_asked_for_and_another_refused(tune, optimist, base):
    shutil.copytree(base, "here")
    tune("other")
    tune("run", f"{LORA} --checkpoint_dir here")
    expected = optimist("generate", "run/final", "--max_new_tokens", 5)
    shutil.move("here", "there")
    assert "--base" in optimist("generate", "run/final", status=2)
    assert optimist("generate", "run/final", "--max_new_tokens", 5, "--base", "there") == expected
    assert "for other weights" in optimist("generate", "run/final", "--base", "other", status=2)


def test_an_adapter_works_as_a_starting_point_in_both_recipes(tune, optimist, tiny):
    tune("first", EVERYWHERE)
    tune("second", f"--checkpoint_dir first {LORA}")
    assert losses("second", "val_loss")[0] == pytest.approx(losses("first", "val_loss")[-1], abs=1e-5)
    optimist("generate", "second", "--max_new_tokens", 2)
    data = ["--data.path", tiny.with_name("corpus.jsonl"), "--train.max_steps", 1, "--train.global_batch_size", 2]
    optimist("pretrain", "--initial_checkpoint_dir", "second", *data, "--out_dir", "third", "--eval.max_new_tokens", 0)
    assert "is a run of `optimist finetune`" in optimist("pretrain", "--resume", "second", status=2)


OVERFIT = (
    "--train.max_steps 60 --optim.learning_rate 0.005 --optim.schedule constant --eval.interval 2 --eval.patience 2"
)


def test_the_best_checkpoint_is_kept_and_the_run_stops_early(tune, optimist):
    assert "The best val_loss was" in tune("whole", f"{OVERFIT} --train.save_interval 1 --train.keep_checkpoints null")
    curve = losses("whole", "val_loss")
    assert 3 < len(curve) < 30 and np.argmin(curve) == len(curve) - 3
    last = losses("whole", "step")[-1]
    torch.testing.assert_close(weights("whole", "best"), weights("whole", f"step-{last - 4:08d}"), rtol=0, atol=0)
    assert "no steps left" in tune("whole", f"{OVERFIT} --resume true")
    for step in (last - 4, last - 1, last):
        shutil.copytree("whole", folder := f"killed-{step}")
        as_if_killed_after(folder, step)
        if step == last - 4:
            shutil.rmtree(f"{folder}/best")
        tune(folder, f"{OVERFIT} --resume true")
        assert_same_run("whole", folder)
        torch.testing.assert_close(weights("whole", "best"), weights(folder, "best"), rtol=0, atol=0)
    optimist("generate", "whole/best", "--max_new_tokens", 1)
    tune("whole", "--resume whole/step-00000001 --train.max_steps 2")
    assert (
        Path("whole/discarded/best-1").exists()
        and json.loads(Path("whole/best/checkpoint.json").read_text())["progress"]["step"] == 2
    )
    assert "computes only val_loss" in tune("other", "--eval.keep_best val_accuracy", status=2)


def test_accuracy_is_logged_and_evaluate_agrees_with_scoring_each_option_alone(tune, optimist):
    rows = questions(60)
    write_rows("quiz.jsonl", rows)
    flags = "--data.path quiz.jsonl --data.split 2,1 --data.split_by position"
    tune("run", f"{flags} --eval.keep_best val_accuracy --eval.interval 4")
    model, tokenizer, expected = whole("run/final"), Tokenizer(Path("run/final")), np.zeros((4, 4), int)
    for row in rows[40:]:
        options = [f"{letter}. {text}" for letter, text in zip("ABCD", row["choices"], strict=True)]
        prompt = tokenizer.encode("\n".join([row["question"], *options, "Answer:"]))
        means = [reply_losses(model, prompt, tokenizer.encode(f" {option}")).mean().item() for option in options]
        expected["ABCD".index(row["answer"]), np.argmin(means)] += 1

    words = ["evaluate", "run/final", "--data.path", "quiz.jsonl", "--data.split", "2,1"]
    figures = json.JSONDecoder().raw_decode(optimist(*words, "--json"))[0]
    assert figures["confusion"] == expected.tolist() and (figures["examples"], figures["chance"]) == (20, 0.25)
    assert figures["accuracy"] == expected.trace() / 20 == metrics("run")[-1]["val_accuracy"]
    assert figures["loss"] == pytest.approx(metrics("run")[-1]["val_loss"], abs=1e-6)
    assert figures["perplexity"] == pytest.approx(np.exp(figures["loss"]))
    p, spread = figures["accuracy"], 1.96**2 / 20  # Wilson's interval
    half = np.sqrt(spread * p * (1 - p) + spread**2 / 4)
    assert figures["accuracy_interval"] == pytest.approx(
        np.array([-half, half]) / (1 + spread) + (p + spread / 2) / (1 + spread), abs=1e-4
    )
    assert "right \\ chosen" in optimist(*words)


def test_generate_uses_the_style_that_the_run_trained_with(tune, optimist):
    write_rows("a.jsonl", [{"instruction": "the cat", "output": "sees a dog"}])
    flags = "--data.path a.jsonl --data.split 1,0 --train.max_steps 25 --eval.max_new_tokens 20"
    for style in ("alpaca", "chat"):
        before, after = tune(style, f"{flags} --data.prompt_style {style}").split("The reply after:")
        assert "sees a dog" in after and "sees a dog" not in before.split("The reply before:")[1]
        assert optimist("generate", style, "--prompt", "the cat", "--temperature", 0) == "sees a dog\n"


def test_each_schema_keeps_its_style_on_resuming_evaluating_and_exporting(tune, optimist):
    Path("mixed").mkdir()
    turns = [{"role": "user", "content": "the cat"}, {"role": "assistant", "content": "a dog"}]
    write_rows("mixed/chats.jsonl", [{"messages": turns}] * 9)
    write_rows("mixed/instructions.jsonl", instructions(8))
    flags = "--data.path mixed --resume auto"
    tune("run", f"{flags} {ONE_STEP}", status=75)
    tune("run", flags)
    optimist("export", "run", "exported")
    for model in ("run", "exported"):
        output = optimist("evaluate", model, "--data.path", "mixed", "--data.split", "23,7")
        assert f"{losses('run', 'val_loss')[-1]:.4f}" in output


def test_new_data_gets_full_epochs_after_a_reset(tune):
    flags = "--train.max_steps null --train.epochs 1 --resume auto"
    tune("run", f"{flags} {ONE_STEP}", status=75)
    flags += f" --reset_data_position --data.split 1,0 --data.path {write_rows('new.jsonl', instructions(12, seed=1))}"
    tune("run", f"{flags} {ONE_STEP}", status=75)
    tune("run", flags)
    assert losses("run", "batch_size")[1:] == [5, 5, 5, 2]


def test_an_adapter_trains_and_replies_under_mixed_precision(tune):
    tune("plain", LORA)
    assert "A sample" in tune("run", f"{LORA} --precision bf16-mixed --eval.max_new_tokens 3")
    assert losses("run", "val_loss") == pytest.approx(losses("plain", "val_loss"), abs=0.05)


def test_a_mixture_of_schemas_trains_with_the_cheating_hint_and_diagnostics(tune, tiny_finetune):
    mixture = [{"path": write_rows("quiz.jsonl", questions(20)), "weight": 1}]
    mixture.append({"path": str(tiny_finetune.with_name("instructions.jsonl")), "weight": 2})
    flags = f"{LORA} --optim.name omuon --optim.hint_method cheating --log.diagnostics_interval 7"
    tune("run", f"{flags} --train.activation_checkpointing --data.path {json.dumps(mixture, separators=',:')}")
    first, *_, last = metrics("run")
    assert last["val_loss"] < first["val_loss"] and {"val_accuracy/quiz.jsonl", "diagnostics/token_accuracy"} <= set(
        last
    )


@pytest.mark.parametrize(
    "name", [name for name in presets() if name.startswith("finetune/") and "federated" not in name]
)
def test_each_preset_trains(optimist, base, name):
    data = ["--data.path", write_rows("quiz.jsonl", questions(20))] if "default" not in name else []
    sizes = ["--train.max_seq_length", 256, "--train.max_steps", 6, "--eval.max_new_tokens", 2]
    optimist("finetune", "--config", name, "--checkpoint_dir", base, *data, *sizes, "--out_dir", "run")
    before, *_, after = losses("run", "val_loss")
    assert after < before and records("run/events.jsonl")[-1]["event"] == "checkpoint"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--quantize bnb.nf4", "needs an adapter"),
        ("--lora.alpha 4", "--lora.alpha cannot apply: lora.r is 0"),
        (f"{QLORA} --strategy fsdp", "must be ddp or federated"),
        ("--lora.r 2 " + " ".join(f"--lora.{name} false" for name in LORA_BLOCK_TARGETS), "nothing to adapt"),
        ("--initial_checkpoint_dir x", "It belongs to `optimist pretrain`. Here it is checkpoint_dir"),
        ("--data.prompt_style alpacca", "Did you mean alpaca?"),
        ("--data.columns.reply x", "must be a mapping from roles"),
        ("--train.round_steps 2", "strategy is not federated"),
    ],
)
def test_bad_input_is_refused_and_leaves_no_folder(tune, flags, message):
    assert message in tune("run", flags, status=2) and not Path("run").exists()


def test_litgpts_spellings(optimist):
    Path("lora.yaml").write_text(
        "checkpoint_dir: checkpoints/org/model\nquantize: bnb.nf4\nlora_r: 32\nlora_alpha: 16\nlora_key: true\n"
        "data:\n  class_path: litgpt.data.Alpaca2k\n  init_args: {mask_prompt: false, val_split_fraction: 0.25, "
        "prompt_style: alpaca, ignore_index: -100}\ntrain: {lr_warmup_steps: 10, min_lr: 6.0e-5}\n"
        "optimizer: {class_path: torch.optim.AdamW, init_args: {lr: 0.0002}}\n"
    )
    assert "--data.path" in optimist("finetune", "--config", "lora.yaml", status=2)
    printed = optimist(
        "finetune", "--config", "lora.yaml", "--data.json_path", "a.json", "--lora_mlp", "--print_config"
    )
    args = yaml.safe_load(printed.partition("warning")[0])
    assert args["lora"] == dataclasses.asdict(LoraArgs(32, 16, 0, True, True, True, False, True))
    assert (args["data"]["split"], args["data"]["mask_prompt"], args["optim"]["learning_rate"]) == (
        [0.75, 0.25],
        False,
        2e-4,
    )
