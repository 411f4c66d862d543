"""Federated rounds, and adapters on several ranks."""

import shutil
from pathlib import Path

import pytest
import torch
from conftest import assert_same_run, instructions, losses, questions, sentences, weights, write_jsonl, write_rows
from helpers import (
    EVERYWHERE,
    LORA,
    NOISY,
    ONE_STEP,
    QLORA,
    as_if_killed_after,
    assert_same_curve,
    mean_loss,
    on_ranks,
    whole,
)

from args import DataArgs, UsageError
from optimist.data.sources import rank_data
from optimist.data.tokenizer import Tokenizer

SGD = (
    "--optim.name sgd --optim.schedule constant --optim.weight_decay 0 --optim.max_norm null --optim.learning_rate 0.1 "
    "--data.shuffle false --train.global_batch_size 4 --train.max_steps null --train.epochs 2"
)
FEDERATED = "--strategy federated --data.path own-{rank}.jsonl"


def by_hand(base, parts, round_steps, by_tokens, outer=None):
    """Two epochs of local SGD on batches of two, written plainly."""
    tokenizer, shared = Tokenizer(base), whole(base)
    outer = torch.optim.SGD(shared.parameters(), **(outer or dict(lr=1)))
    starts = [*range(0, max(map(len, parts)), 2)] * 2
    for first in range(0, len(starts), round_steps):
        models, shares = [whole(base) for _ in parts], []
        for model, rows in zip(models, parts, strict=True):
            model.load_state_dict(shared.state_dict())
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            batches = [rows[start : start + 2] for start in starts[first : first + round_steps] if rows[start:]]
            for batch in batches:
                mean_loss(model, tokenizer, batch).backward()
                optimizer.step()
                optimizer.zero_grad()
            targets = sum(len(tokenizer.encode(row["output"])) + 1 for batch in batches for row in batch)
            shares.append(targets if by_tokens else min(1, targets))
        for param, *own in zip(shared.parameters(), *(model.parameters() for model in models), strict=True):
            param.grad = param.data - sum(share * each.data for share, each in zip(shares, own, strict=True)) / sum(
                shares
            )
        outer.step()
    return shared.state_dict()


@pytest.mark.slow
def test_rounds_are_local_sgd_and_one_step_a_round_is_ddp(tiny_finetune, base):
    rows = instructions(13)
    parts = [rows[:3], rows[3:]]
    for rank in (0, 1):
        write_rows(f"own-{rank}.jsonl", parts[rank])
        write_rows(f"even-{rank}.jsonl", [row for index, row in enumerate(rows[:12]) if index // 2 % 2 == rank])
    write_rows("all.jsonl", rows[:12])
    write_rows("val.jsonl", instructions(3, seed=1))
    equivalent = f"{SGD} --data.val_path val.jsonl --eval.interval 2"
    rounds = f"{SGD} {FEDERATED} --data.split 1,0 --train.round_steps 3"
    runs = {
        "ddp": f"{equivalent} --data.path all.jsonl",
        "single": f"{equivalent} --data.path even-*.jsonl --strategy federated --train.round_steps 1",
        "tokens": rounds,
        "equal": f"{rounds} --federated.weighting equal",
        "diloco": f"{rounds} --federated.outer_optimizer nesterov",
    }
    on_ranks(2, tiny_finetune, runs.items())

    torch.testing.assert_close(weights("single"), weights("ddp"), atol=1e-6, rtol=1e-5)
    for name in ("loss", "val_loss", "tokens"):
        assert losses("single", name) == pytest.approx(losses("ddp", name), abs=1e-5)
    assert losses("tokens", "batch_size") == [4, 3, 2, 2, 2] * 2
    expected = {
        "tokens": by_hand(base, parts, 3, by_tokens=True),
        "equal": by_hand(base, parts, 3, by_tokens=False),
        "diloco": by_hand(base, parts, 3, True, dict(lr=0.7, momentum=0.9, nesterov=True)),
    }
    for name, state in expected.items():
        torch.testing.assert_close(weights(name), state, atol=1e-5, rtol=1e-4)
        torch.testing.assert_close(weights(name), weights(f"{name}/participant-1"), atol=0, rtol=0)


@pytest.mark.slow
def test_federated_runs_resume_exactly_and_adapters_agree_on_every_topology(tiny, tiny_finetune, base, tune, optimist):
    for rank, count in enumerate((7, 20)):
        write_rows(f"own-{rank}.jsonl", instructions(count, seed=rank))
        write_rows(f"quiz-{rank}.jsonl", questions(count, seed=rank))
        write_jsonl(f"text-{rank}.jsonl", sentences(5 * count, seed=rank))
    rounds = f"{FEDERATED} --train.round_steps 3 --eval.interval 2 --train.save_interval 2"
    exact = {
        "lora": f"{rounds} {LORA} --lora.dropout 0.1 --federated.outer_optimizer nesterov",
        "pretraining": f"--config {tiny} {rounds} {NOISY} --data.path text-{{rank}}.jsonl --optim.hint_method cheating",
        "sharded": f"{EVERYWHERE} --lora.dropout 0.1 --strategy fsdp",
    }
    layouts = {"ddp": EVERYWHERE, "fsdp": f"{EVERYWHERE} --strategy fsdp", "qlora": QLORA, "full": "--strategy fsdp"}
    layouts["tensor"] = "--tensor_parallel 2"
    preset = f"--config finetune/gpt2-mcq-federated --checkpoint_dir {base} --data.path quiz-*.jsonl"
    runs = [
        *exact.items(),
        *layouts.items(),
        ("preset", f"{preset} --train.max_seq_length 256 --eval.max_new_tokens 0"),
    ]
    for name, flags in exact.items():
        runs += [
            *[(f"{name}-parts", f"{flags} --resume auto {ONE_STEP}")] * 4,
            (f"{name}-parts", f"{flags} --resume true"),
        ]
    on_ranks(2, tiny_finetune, runs)

    for name in exact:
        assert_same_run(name, f"{name}-parts")
    assert all("lora_" in name for name in weights("lora"))
    assert [step for step in losses("lora", "step") if step in (0, 3, 6, 7)] == [0, 3, 6, 7]
    assert len(losses("lora", "val_loss")) == 4 and len(losses("preset", "val_accuracy")) == 2
    for name, flags in {"ddp": EVERYWHERE, "fsdp": EVERYWHERE, "qlora": QLORA, "full": "", "tensor": ""}.items():
        tune(f"one-{name}", flags)
        assert_same_curve(name, f"one-{name}")
    optimist("export", "fsdp", "exported", "--format", "peft")
    assert "participants from 2 to 1" in tune("lora", f"{LORA} --resume true", status=2)

    shutil.copytree("lora", "uneven")  # a kill between the participants' saves
    as_if_killed_after("uneven", 6)
    as_if_killed_after("uneven/participant-1", 4)
    on_ranks(2, tiny_finetune, [("uneven", f"{exact['lora']} --resume auto")])
    assert_same_run("lora", "uneven")


@pytest.mark.parametrize(
    ("path", "ranks_here", "expected"),
    [
        ("site-{rank}/a.jsonl", 2, "site-1/a.jsonl"),
        (["x.jsonl", "y.jsonl"], 2, "y.jsonl"),
        ("both", 2, "both/b.jsonl"),
        ("both/*.jsonl", 2, "both/b.jsonl"),
        ("both", 1, "both"),
        ("both/a.jsonl", 2, None),
        (None, 1, None),
    ],
)
def test_a_participant_takes_its_own_data_alone(path, ranks_here, expected):
    Path("both").mkdir()
    for name in "ab":
        write_rows(f"both/{name}.jsonl", instructions(1))
    if expected is None:
        with pytest.raises(UsageError, match="needs its own data"):
            rank_data(DataArgs(path), 1, 2, ranks_here)
    else:
        assert rank_data(DataArgs(path), 1, 2, ranks_here).path == expected
