"""`optimist chat` against transformers on the export."""

import io
import subprocess
import sys
from pathlib import Path

import pytest
import transformers
from conftest import instructions, write_rows
from model_helpers import amend, build, loaded

import optimist as api

TURNS = ["the cat sees a dog", "naïve café", "and then"]


def replies_of_transformers(folder, system=None):
    model = loaded(folder)
    tokenizer, messages = transformers.AutoTokenizer.from_pretrained(folder), []
    messages += [{"role": "system", "content": system}] if system else []
    without_text = list(range(len(tokenizer), model.config.vocab_size)) or None
    for turn in TURNS:
        messages.append({"role": "user", "content": turn})
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        output = model.generate(**inputs, do_sample=False, max_new_tokens=8, suppress_tokens=without_text)
        ids = output[0, inputs["input_ids"].size(1) :]
        messages.append({"role": "assistant", "content": tokenizer.decode(ids, skip_special_tokens=True)})
        yield messages[-1]["content"]


@pytest.fixture
def chat_model(tune, optimist):
    write_rows("rows.jsonl", [row | {"output": "the cat " + row["output"]} for row in instructions(30)])
    tune("tuned", "--data.path rows.jsonl --data.chat_template chatml --lora.r 4 --lora.head true --train.max_steps 30")
    optimist("export", "tuned", "exported")


@pytest.mark.slow
def test_through_a_pipe_it_prints_only_the_replies(chat_model):
    command = [
        sys.executable,
        "-m",
        "optimist",
        "chat",
        "tuned",
        "--temperature=0",
        "--max_new_tokens=8",
        "--system=Hi",
    ]
    lines = "\ufeff" + "\r\n\n".join(TURNS)
    output = subprocess.run(command, input=lines.encode(), capture_output=True, check=True).stdout.decode()
    assert output == "".join(f"{reply}\n" for reply in replies_of_transformers("exported", "Hi")) and output.strip()


@pytest.mark.newest
def test_only_new_tokens_are_computed_and_the_cache_survives_other_use(chat_model):
    model, lengths = api.load("tuned"), []
    model.module().transformer.wte.register_forward_hook(lambda _, inputs, output: lengths.append(inputs[0].size(1)))
    chat, expected = model.chat(temperature=0, max_new_tokens=8), list(replies_of_transformers("exported"))
    assert chat.send(TURNS[0]) == expected[0]
    first, lengths[:] = lengths[0], []
    assert "".join(chat.stream(TURNS[1])) == expected[1] and max(lengths) < first + 10 and set(lengths[1:]) <= {1}
    model.generate("a dog", max_new_tokens=2)
    assert chat.send(TURNS[2]) == expected[2] and len(chat.messages) == 6


@pytest.mark.parametrize(
    ("model_type", "backend"), [("qwen3", "native"), ("gemma2", "transformers"), ("mamba", "auto")]
)
@pytest.mark.newest
def test_the_models_own_settings_apply(model_type, backend):
    build(model_type, max_position_embeddings=256)
    template = (
        "{% for m in messages %}{{ m.role[0] + m.content + eos_token }}{% endfor %}{{ 'a' if add_generation_prompt }}"
    )
    amend("model/tokenizer_config.json", chat_template=template)
    Path("model/generation_config.json").write_text('{"eos_token_id": [2, 1], "repetition_penalty": 3.0}')
    chat = api.load("model", model_backend=backend).chat(max_new_tokens=8)
    assert [chat.send(turn) for turn in TURNS] == list(replies_of_transformers("model"))


def test_a_full_context_forgets_the_oldest_turns(tune, optimist, monkeypatch):
    tune("tuned", f"--data.path {write_rows('rows.jsonl', instructions(30))} --data.prompt_style plain")
    monkeypatch.setattr(
        sys, "stdin", io.StringIO("the cat sees a dog and then a bird " * 9 + "\n" + "river café " * 80)
    )
    assert "forgets the oldest turns" in optimist("chat", "tuned", "--max_new_tokens=4")
    monkeypatch.setattr(sys, "stdin", io.StringIO("river café " * 300))
    assert "the model's context is 256" in optimist("chat", "tuned", status=2)
