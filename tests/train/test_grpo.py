"""GRPO against TRL, against transformers' logits, and against one process."""

import json
from pathlib import Path

import pytest
import torch
from conftest import assert_same_run, instructions, losses, metrics, records, write_rows
from helpers import ONE_STEP, assert_agree, on_ranks, written
from model_helpers import build, loaded

import optimist as api
from optimist.data.finetune.prompts import PromptRow
from optimist.model.decoding import Completion, Decoder
from optimist.model.native import naming
from optimist.objectives import rewards

REWARDS = """
import asyncio

def vowels(completions, **columns):
    return [sum(map(text.count, "aeiou")) / (1 + len(text)) for text in completions]

async def late(completions, level, log_metric, **columns):
    await asyncio.sleep(0)
    log_metric("level", level[0])
    return [len(text) / 10 if own else None for text, own in zip(completions, level)]

def same(completions, **columns):
    return [1.0] * len(completions)

def raising(completions, level, trainer_state, **columns):
    if trainer_state.global_step == 3 and 2 in level:
        raise KeyError("no such level")
    return vowels(completions)

def fading(completions, trainer_state, **columns):
    return [place * (trainer_state.global_step < 12) for place in range(len(completions))]

def infinite(completions, **columns):
    return [float("inf")] * len(completions)

def chat(prompts, completions, completion_ids, **columns):
    assert prompts[0][0]["role"] == "user" and completions[0][0]["role"] == "assistant"
    return [len(completion[0]["content"]) + len(ids) for completion, ids in zip(completions, completion_ids)]

def tool_results(completions, **columns):
    return [sum(message["role"] == "tool" for message in each) + place for place, each in enumerate(completions)]
"""
TOOLS = '''
def divide(a: int, b: int) -> float:
    """Divides.

    Args:
        a: What is divided.
        b: By what.
    """
    return a / b

def undocumented(a):
    return a
'''
GRPO = "--objective.name grpo --data.path prompts.jsonl --objective.max_new_tokens 6 --objective.group_size 4"
GRPO += " --objective.mask_truncated false --objective.rewards rewards.py:vowels"
PROMPTS = [{"prompt": text, "level": level} for level, text in enumerate(["2+5=", "Owls ", "Which gas? "])]


@pytest.fixture(autouse=True)
def prompts():
    written("rewards.py", REWARDS), written("tools.py", TOOLS)
    rows = [{"prompt": row["instruction"], "level": index % 3} for index, row in enumerate(instructions(30))]
    write_rows("prompts.jsonl", rows)


def options_for(model, rows, **objective):
    options = {"checkpoint_dir": model, "data": {"path": str(write_rows("own.jsonl", rows)), "split": "1,0"}}
    options |= {"objective": {"name": "grpo", "group_size": 4, **objective}, "out_dir": "run", "logger_name": "none"}
    return options | {"train": {"max_steps": 3, "global_batch_size": len(rows), "micro_batch_size": 2}}


class Record(api.Callback):
    def on_before_optimizer_step(self, trainer, metrics):
        self.groups, self.metrics = trainer.objective.groups, metrics
        self.weights, self.grads = (
            naming.to_transformers(
                "llama", trainer.model.config, {key: value_of(each).clone() for key, each in trainer.parameters.items()}
            )
            for value_of in (torch.detach, lambda param: param.grad)
        )


@pytest.mark.slow
@pytest.mark.parametrize(("beta", "temperature"), [(0.0, 1.0), (0.5, 0.8)])
def test_losses_and_gradients_are_trls(finetune, optimist, beta, temperature):
    """At the third step, when the model has left its reference. TRL scores the same completions by itself."""
    import datasets
    import transformers
    import trl

    from optim import plugins

    build("llama", rows=[{"prompt": row["prompt"], "completion": text} for row in PROMPTS for text in ("a", "bed")])
    finetune("stops", "--train.max_steps 12 --optim.learning_rate 3e-3")
    optimist("export", "stops", "start")
    functions = ["rewards.py:vowels", "rewards.py:late"]
    settings = dict(rewards=functions, reward_weights=[1, 0.5], max_new_tokens=4, beta=beta, temperature=temperature)
    options = options_for("start", PROMPTS, **settings) | {"optim": {"learning_rate": 3e-4, "max_norm": None}}
    api.finetune(api.load_config("finetune", overrides=options), callbacks=[seen := Record()])
    episodes = [each for group in seen.groups for each in group.episodes]
    assert 0 < sum(each.is_truncated for each in episodes) < len(episodes)

    config = dict(output_dir="trl", use_cpu=True, bf16=False, gradient_checkpointing=False, report_to=[])
    config |= dict(num_generations=4, per_device_train_batch_size=12, mask_truncated_completions=True)
    config |= dict(beta=beta, temperature=temperature, reward_weights=[1, 0.5])
    trainer = trl.GRPOTrainer(
        "start",
        list(map(plugins.load, functions)),
        trl.GRPOConfig(**config, model_init_kwargs={"dtype": "float32"}),
        datasets.Dataset.from_list(PROMPTS),
        processing_class=transformers.AutoTokenizer.from_pretrained("start", padding_side="left"),
    )
    trainer.model.train().load_state_dict(seen.weights, strict=False)
    trainer._generate_single_turn = lambda *_, **__: ([each.ids for each in episodes], None, None)
    trainer.current_gradient_accumulation_steps = 1
    rows = [group.row.columns for group in seen.groups for _ in group.episodes]
    loss = trainer.compute_loss(trainer.model, trainer._generate_and_score_completions(rows))
    loss.backward()
    grads, theirs = {key: each.grad for key, each in trainer.model.named_parameters()}, trainer._metrics["train"]
    assert seen.metrics["loss"] == pytest.approx(loss.item(), abs=1e-4) and seen.metrics["grad_norm"] > 0.1
    torch.testing.assert_close(seen.grads, grads, atol=1e-4, rtol=0)
    logged = metrics("run")[-1]
    for ours, key in {"reward": "reward", "reward/late": "rewards/late/mean", **({"kl": "kl"} if beta else {})}.items():
        assert logged[ours] == pytest.approx(theirs[key][0], abs=1e-4) and logged[ours] > 1e-3


METHODS = {
    "full": "--model_config.dropout 0.2 --objective.beta 0.01",
    "lora": "--lora.r 2 --lora.head true --objective.beta 0.01",
    "qlora": "--lora.r 2 --quantize bnb.nf4 --precision bf16-mixed",
    "transformers": "--lora.r 2 --model_backend transformers --objective.beta 0.01",
}


@pytest.mark.parametrize("flags", METHODS.values(), ids=METHODS)
def test_it_resumes_bit_for_bit(tune, flags):
    output = tune("whole", f"{GRPO} {flags}")
    assert "23 prompts to train on" in output and "Held-out reward" in output and "7 prompts; 95% interval" in output
    if "beta" in flags:
        assert losses("whole", "kl")[0] == pytest.approx(0, abs=1e-6) and losses("whole", "kl")[-1] > 1e-5
    assert "--objective.rewards rewards.py:vowels" in tune("parts", f"{GRPO} {flags} {ONE_STEP}", status=75)
    tune("parts", f"{GRPO} {flags} --resume true")
    assert_same_run("whole", "parts")
    assert records("whole/completions.jsonl") == records("parts/completions.jsonl")
    assert len(records("whole/completions.jsonl")) == 7 * 4


@pytest.mark.plots
def test_it_learns_and_keeps_the_best_reward(tune):
    tune("run", f"{GRPO} --train.max_steps 30 --eval.patience 9 --eval.interval 10")
    found, last = losses("run", "reward"), metrics("run")[-1]
    assert sum(found[-5:]) > 1.5 * sum(found[:5]) and last["val_reward"] > losses("run", "val_reward")[0]
    assert last["val_reward_low"] <= last["val_reward"] <= last["val_reward_high"]
    assert last["completion_length"] <= 6 and 0 < last["entropy"] < losses("run", "entropy")[0]
    best = json.loads(Path("run/best/checkpoint.json").read_text())["progress"]["step"]
    assert metrics("run")[best]["val_reward"] == max(losses("run", "val_reward")) and Path("run/loss.png").exists()


@pytest.mark.parametrize("model_type", ["mamba", "gemma2"])
def test_completions_have_transformers_log_probabilities(model_type):
    """The loss's gradient is that of −advantage × log p, for each completion alone."""
    build(model_type)
    options = options_for("model", PROMPTS, rewards="rewards.py:vowels", max_new_tokens=9, mask_truncated=False)
    options |= {"train.max_steps": 1, "model_backend": "transformers", "optim.max_norm": None}
    seen = []

    class Keep(api.Callback):
        def on_before_optimizer_step(self, trainer, metrics):
            seen.extend(trainer.objective.groups)

    api.finetune(api.load_config("finetune", overrides=options), callbacks=[Keep()])
    model, loss, tokens = loaded("model"), 0, 0
    for group in seen:
        for episode, advantage in zip(group.episodes, group.advantages, strict=True):
            logits = model(torch.tensor([group.row.ids + episode.ids[:-1]])).logits[0, -len(episode.ids) :]
            loss += advantage * torch.nn.functional.cross_entropy(logits, torch.tensor(episode.ids), reduction="sum")
            tokens += len(episode.ids)
    norm = torch.nn.utils.get_total_norm(torch.autograd.grad(loss / tokens, list(model.parameters())))
    assert losses("run", "grad_norm")[-1] == pytest.approx(norm.item(), rel=1e-3)


@pytest.mark.slow
def test_every_layout_gives_the_same_run(tune, tiny_finetune):
    """With a last batch of one prompt, so that a rank is idle, and with a reward that fails on one rank alone."""
    common = f"{GRPO} --optim.learning_rate 1e-3 --train.global_batch_size 11 --train.max_steps 4 --objective.beta 0.1"
    cases = {"full": common, "lora": f"{common} --lora.r 2"}
    runs = {f"{case}-{name}": f"{cases[case]} --strategy {name}" for case in cases for name in ("ddp", "fsdp")}
    runs["full-context"] = f"{common} --context_parallel 2"
    failing = {"failing": f"{GRPO} --objective.rewards rewards.py:raising --train.global_batch_size 2 --strategy fsdp"}
    failing["failing"] += " --data.shuffle false --data.split 1,0 --data.path ordered.jsonl"
    write_rows("ordered.jsonl", [{"prompt": "a", "level": 2 * (index == 7)} for index in range(20)])
    flags = f"--config {tiny_finetune} --train.micro_batch_size 2"
    output = on_ranks(2, None, [(name, f"{flags} {own}") for name, own in (runs | failing).items()], errors=1)
    assert "ordered.jsonl, line 8" in output and Path("failing/step-00000003").exists()
    for case, own in cases.items():
        tune(case, own)
    for name in runs:
        assert_agree(name, name.partition("-")[0])
        assert records(f"{name}/completions.jsonl") == records(f"{name.partition('-')[0]}/completions.jsonl")


def test_a_failing_reward_saves_the_run_and_names_the_row(tune):
    flags = f"{GRPO} --objective.rewards rewards.py:raising --eval.interval 100"
    write_rows("prompts.jsonl", [{"prompt": row["instruction"], "level": 2} for row in instructions(30)])
    output = tune("parts", flags, status=1)
    assert "the reward raising failed on prompts.jsonl, line" in output and "no such level" in output
    assert Path("parts/step-00000003").exists()
    written("rewards.py", REWARDS.replace("== 3", "== 300"))
    tune("whole", flags)
    tune("parts", f"{flags} --resume true --allow_code_change true")
    assert_same_run("whole", "parts")
    assert "the reward infinite returned [inf" in tune("inf", f"{GRPO} --objective.rewards rewards.py:infinite", 1)


def test_a_saved_config_runs_no_reward_that_is_not_named_again(tune, optimist):
    tune("run", f"{GRPO} {ONE_STEP}", status=75)
    assert "objective.rewards" in optimist("finetune", "--out_dir", "run", "--resume", "true", status=2)


def test_a_run_without_a_signal_stops_early(tune):
    flags = f"{GRPO} --train.max_steps 99 --train.global_batch_size 12 --objective.rewards rewards.py:same"
    output = tune("run", flags, status=1)
    assert "nearly no group has a signal" in output and "graded reward" in output and "were cut short" in output
    assert losses("run", "no_signal") == [1] * 10 and Path("run/step-00000010").exists()


def test_a_run_whose_signal_has_run_out_is_finished(tune):
    output = tune(
        "run", f"{GRPO} --train.max_steps 99 --train.global_batch_size 12 --objective.rewards rewards.py:fading"
    )
    assert "any more" in output and len(losses("run", "reward")) == 22 and Path("run/final").exists()


def test_a_chats_reward_gets_messages(tune):
    write_rows("prompts.jsonl", [{"prompt": [{"role": "user", "content": text}]} for text in "abcdef"])
    tune("run", f"{GRPO} --objective.rewards rewards.py:chat --data.chat_template chatml --train.max_steps 1")
    assert "assistant" in records("run/completions.jsonl")[0]["prompt"]


@pytest.mark.parametrize(
    ("reward", "answer", "text", "value"),
    [
        ("final_number", "So 3 + 4 = 7.\n#### 7", "It is 7.0.", 1),
        ("final_number", 1200, "First 5, then $1,200", 1),
        ("final_number", "-3", "5-3", 0),
        ("final_number", "-3", "it is −3", 1),
        ("final_number", "7", "7, or 8", 0),
        ("final_number", "7", "seven", 0),
        ("final_number", 1e-05, "0.00001", 1),
        ("final_number", "1.23E+03", "1,230", 1),
        ("exact_answer", "New  York", " new york.\n", 1),
        ("exact_answer", "York", "New York", 0),
    ],
)
def test_built_in_rewards(reward, answer, text, value):
    assert getattr(rewards, reward)(PromptRow("here", {"Answer": answer}, [], None), text) == value


@pytest.mark.parametrize("answer", ["1/2", "2,5", "1\u00a0230", "1.234,5", "none"])
def test_an_answer_whose_last_digits_are_not_its_number_is_refused(answer):
    with pytest.raises(api.UsageError, match="ends in a number"):
        rewards.final_number(PromptRow("here", {"answer": answer}, [], None), "2")


def test_gsm8ks_layout_needs_no_options(tune, optimist, tiny_finetune):
    write_rows("prompts.jsonl", [{"question": f"{n} + 1?", "answer": f"Add.\n#### {n + 1}"} for n in range(9)])
    flags = f"{GRPO} --objective.rewards final_number,pattern --objective.pattern e --train.max_steps 2"
    tune("run", flags)
    last = metrics("run")[-1]
    assert last["reward"] == pytest.approx(last["reward/final_number"] + last["reward/pattern"]) and last["reward"] > 0
    shown = optimist("finetune", "--config", tiny_finetune, *flags.split(), "--preview")
    assert " + 1?" in shown and "Add." not in shown


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--objective.rewards exact_answer", "needs the right answer"),
        ("--objective.rewards exact", "exact_answer, final_number"),
        ("--objective.rewards rewards.py:absent", "absent"),
        ("--objective.reward_weights [1,2]", "one number for each"),
        ("--objective.rewards pattern --objective.pattern (", "a regular expression"),
        ("--objective.group_size 1", "at least 2"),
        ("--train.max_seq_length 8", "no room for a reply"),
        ("--objective.tools tools.py:undocumented", "needs type hints"),
        ("--objective.tools tools.py:divide", "chat template"),
        ("--objective.teacher x", "no such setting"),
    ],
)
def test_bad_settings_are_refused_before_training(tune, flags, message):
    assert message in tune("run", f"{GRPO} {flags}", status=2)
    assert not Path("run/metrics.jsonl").exists()


def test_tool_results_are_context_and_never_targets(monkeypatch):
    """The sampler is scripted, since a random model calls no tool. transformers renders the whole conversation."""
    import transformers

    build("llama", max_position_embeddings=2048)
    call = '<tool_call>\n{"name": "divide", "arguments": {"a": 6, "b": %s}}\n</tool_call>'
    scripts, seen = [[call % 3, "It is 2."], [call % 0, call % 2, "3"], [call % 1] * 3, ["No."]], []

    def complete(self, prompts, sampling):
        tokenizer = seen[0].data.tokenizer
        end = tokenizer.backend.token_to_id("<|im_end|>")
        for prompt in prompts:
            turn = len(prompt.seed) - 3
            places = [prompt.seed[3] - 1] if turn else range(4)
            texts = [[*tokenizer.backend.encode(scripts[place][turn]).ids, end] for place in places]
            yield [Completion(ids, [0.0] * len(ids), "stop") for ids in texts]

    class Keep(api.Callback):
        def on_train_start(self, trainer):
            seen.append(trainer)

    monkeypatch.setattr(Decoder, "complete", complete)
    settings = dict(rewards="rewards.py:tool_results", tools="tools.py:divide", max_turns=3, max_new_tokens=900)
    options = options_for("model", [{"prompt": "6 by 3?"}], **settings)
    options |= {"train.max_steps": 1, "data.chat_template": "chatml", "eval.max_new_tokens": 0}
    api.finetune(api.load_config("finetune", overrides=options), callbacks=[Keep()])

    (group,), tokenizer = seen[0].objective.groups, transformers.AutoTokenizer.from_pretrained("run/final")
    assert [each.is_truncated for each in group.episodes] == [False, False, True, False]
    assert group.rewards.tolist() == [1, 3, 4, 3] and "division by zero" in group.episodes[1].messages[1]["content"]
    for episode, script in zip(group.episodes, scripts, strict=True):
        sampled = [token for token, is_sampled in zip(episode.ids, episode.is_sampled, strict=True) if is_sampled]
        assert tokenizer.decode(sampled) == "".join(f"{text}<|im_end|>" for text in script)
        messages = [{"role": "user", "content": "6 by 3?"}, *episode.messages]
        whole = tokenizer.apply_chat_template(messages, seen[0].objective.tools.definitions, tokenize=False)
        assert tokenizer.decode(group.row.ids + episode.ids) == whole.removesuffix("\n")
