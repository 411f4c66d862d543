"""`generate --data.path`: a file of prompts in, a file of replies out."""

import csv
import json
import time
from pathlib import Path

import pytest
import torch
import transformers
from conftest import finish, instructions, records, sentences, start, write_rows
from model_helpers import amend, build, loaded

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
WORDS = ["generate", "model", "--data.path", "rows.jsonl", "--max_new_tokens", 9, "--out"]


@pytest.fixture(autouse=True)
def chat_model():
    amend(Path(build("llama", rows=instructions(20)), "tokenizer_config.json"), chat_template=TEMPLATE)
    Path("model/generation_config.json").write_text(json.dumps({"suppress_tokens": list(range(97, 320))}))


def reply_of_transformers(*messages):
    tokenizer = transformers.AutoTokenizer.from_pretrained("model")
    ids = tokenizer.apply_chat_template(list(messages), add_generation_prompt=True, return_dict=False)
    new = loaded("model").generate(torch.tensor([ids]), max_new_tokens=9, eos_token_id=2)[0, len(ids) :]
    return tokenizer.decode(new, skip_special_tokens=True)


USER, ASSISTANT = {"role": "user", "content": "the cat"}, {"role": "assistant", "content": "a dog"}
SCHEMAS = [
    {"instruction": "the cat", "output": "a dog", "id": 7},
    {"instruction": "the cat"},
    {"question": "the cat", "answer": "a dog"},
    {"prompt": "the cat"},
    {"prompt": [USER]},
    {"messages": [USER]},
    {"messages": [USER, ASSISTANT]},
    {"conversations": [{"from": "human", "value": "the cat"}, {"from": "gpt", "value": "a dog"}]},
    {"prompt": "the cat", "chosen": "a dog", "rejected": "a bird"},
    {"chosen": [USER, ASSISTANT], "rejected": [USER, ASSISTANT | {"content": "a bird"}]},
]


@pytest.mark.parametrize("row", SCHEMAS)
def test_each_schema_gets_the_reply_of_transformers_and_keeps_its_columns(optimist, row):
    write_rows("rows.jsonl", [row])
    optimist(*WORDS, "replies.jsonl")
    assert records("replies.jsonl") == [row | {"reply": reply_of_transformers(USER)}]


def test_a_row_that_does_not_fit_gets_an_error_and_the_rest_go_on(optimist):
    with open("rows.csv", "w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file).writerows([("Ask", "reply"), ("x" * 200, "a"), ("the cat", "b"), ("", "c"), ("the cat", "d")])
    output = optimist(*WORDS, "replies.jsonl", "--data.path", "rows.csv", "--data.columns.instruction", "Ask")
    found, reply = records("replies.jsonl"), reply_of_transformers(USER)
    assert [row["reply"] for row in found] == [None, reply, None, reply]
    assert [row["earlier_reply"] for row in found] == list("abcd")
    assert "the model's context is 128" in found[0]["error"] and "no prompt" in found[2]["error"]
    assert "for 2 rows" in output


def test_samples_follow_from_the_seed_and_the_row_and_go_on_from_any_byte(optimist):
    words = [*WORDS, "parts.jsonl", "--samples", 3]
    optimist(*WORDS, "whole.jsonl", "--samples", 3)
    whole = Path("whole.jsonl").read_bytes()
    assert all(len(set(row["replies"])) == 3 for row in records("whole.jsonl"))
    optimist(*words, "--batch_size", 2)
    for size in (len(whole), len(whole) - 1, len(whole) // 2, whole.index(b"\n") + 1, 5, 0):
        assert Path("parts.jsonl").read_bytes() == whole
        Path("parts.jsonl").write_bytes(whole[:size])
        optimist(*words)
    assert Path("parts.jsonl").read_bytes() == whole


def test_no_file_is_overwritten_and_none_mixes_two_jobs(optimist):
    rows = Path("rows.jsonl").read_bytes()
    assert "no reply to these rows" in optimist(*WORDS, "rows.jsonl", status=2)
    assert Path("rows.jsonl").read_bytes() == rows
    optimist(*WORDS, "replies.jsonl")
    replies = Path("replies.jsonl").read_bytes()
    assert "other settings" in optimist(*WORDS, "replies.jsonl", "--seed", 1, status=2)
    write_rows("rows.jsonl", instructions(20, seed=1))
    assert "line 1: this is no reply" in optimist(*WORDS, "replies.jsonl", status=2)
    model = loaded("model")
    model.lm_head.weight.data *= 2
    model.save_pretrained("model")
    assert "another model" in optimist(*WORDS, "replies.jsonl", status=2)
    assert Path("replies.jsonl").read_bytes() == replies


@pytest.mark.slow
def test_a_killed_process_loses_and_repeats_nothing(optimist):
    write_rows("rows.jsonl", [{"prompt": text[:40], "id": number} for number, text in enumerate(sentences(400))])
    words, out = [*WORDS, "replies.jsonl", "--temperature", 1], Path("replies.jsonl")
    process = start(*words, "--batch_size", 1)
    while not (out.exists() and out.stat().st_size) and process.poll() is None:
        time.sleep(0.01)
    process.kill()
    finish(process, -9)
    assert "of them already" in optimist(*words)
    optimist(*WORDS, "whole.jsonl", "--temperature", 1)
    assert records(out) == records("whole.jsonl") and [row["id"] for row in records(out)] == list(range(400))
