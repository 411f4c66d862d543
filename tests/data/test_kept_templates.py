"""A chat model keeps its template, whatever the rows' schema, in training, `chat` and the export."""

from pathlib import Path

import pytest
import transformers
from data_helpers import TEMPLATE, byte_tokenizer, chat, load, shown
from model_helpers import amend, build
from safetensors.torch import load_file, save_file

import optimist as api
from optimist.data.finetune import chat_segments
from optimist.data.finetune.chat_template import ChatTemplate
from optimist.data.tokenizer import Tokenizer

ONE = "<turn>user a<end><turn>assistant [b<end>]"
TURNS = "{% for m in messages %}<s>{{ m.role }} {{ m.content }}</s>{% endfor %}"
PLAIN = TURNS + "{{ '<s>assistant ' if add_generation_prompt }}"
WITH_TOOLS = "<s>tools {{ tools | tojson }}</s>" + PLAIN
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {}}}]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "a", "completion": "b"},
        {"prompt": "a", "completion": " b<end>"},
        {"prompt": "a", "chosen": "b", "rejected": "c"},
        {"prompt": "<turn>user a<end><turn>assistant ", "completion": "b"},
        {"prompt": "<turn>user a<end><turn>assistant ", "completion": "b<end>\n"},
    ],
)
def test_a_prompt_is_in_the_template_exactly_once(capsys, row):
    tokenizer = byte_tokenizer()
    (sample,) = load(tokenizer, [row])
    theirs = transformers.AutoTokenizer.from_pretrained("bytes").apply_chat_template(chat("a", "b"))
    assert sample.ids.tolist() == theirs["input_ids"] and shown(tokenizer, [row]) == [ONE]
    assert not capsys.readouterr().err


def test_a_prompt_stays_plain_on_request_and_for_a_base_model():
    row = {"prompt": "a", "completion": " b"}
    assert shown(byte_tokenizer(), [row], prompt_style="plain") == shown(byte_tokenizer(None), [row]) == ["a[ b<eos>]"]


def test_a_text_in_the_template_has_its_markers_as_tokens_and_a_messages_own_stay_text(capsys):
    tokenizer, text = byte_tokenizer(), "<turn>user a<end><turn>assistant b<end>"
    (sample,) = load(tokenizer, [{"text": text}])
    theirs = transformers.AutoTokenizer.from_pretrained("bytes").encode(text)
    assert sample.ids.tolist()[: len(theirs)] == theirs and len(sample.ids) <= len(theirs) + 1
    said = capsys.readouterr()
    assert "read the model's markers as tokens in 1 example" in said.out and not said.err
    (quoting,) = load(tokenizer, [{"messages": chat(text, "b")}])
    assert quoting.ids.tolist().count(tokenizer.special_ids["<turn>"]) == 2


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "a", "completion": "b"},
        {"question": "a", "choices": ["b", "c"], "answer": "A"},
        {"text": "Some plain text."},
    ],
    ids=["prompts", "questions", "text"],
)
def test_chat_and_the_export_use_the_template_after_any_kind_of_rows(finetune, optimist, row):
    build("llama", rows=[row] * 3)
    amend("model/tokenizer_config.json", chat_template=PLAIN)
    finetune("run")
    optimist("export", "run", "exported")
    model, prompts = api.load("run"), []
    model.module().transformer.wte.register_forward_hook(lambda _, inputs, out: prompts.append(inputs[0][0].tolist()))
    model.chat(max_new_tokens=1).send("Hi")
    for folder in ("model", "exported"):
        theirs = transformers.AutoTokenizer.from_pretrained(folder)
        assert prompts[0] == theirs.apply_chat_template(chat("Hi"), add_generation_prompt=True)["input_ids"]


@pytest.mark.parametrize("flags", ["", "--model_backend transformers --lora.r 2"])
def test_named_templates_are_used_and_exported_as_transformers_saves_them(finetune, optimist, flags):
    rows = [{"messages": chat("a", "b"), "tools": TOOLS}, {"messages": chat("c", "d")}]
    build("llama", rows=rows)
    theirs = transformers.AutoTokenizer.from_pretrained("model")
    theirs.chat_template = {"default": PLAIN, "tool_use": WITH_TOOLS, "rag": "documents" + PLAIN}
    theirs.save_pretrained("model")
    assert Path("model/additional_chat_templates/tool_use.jinja").exists()

    for row, sample in zip(rows, load(Tokenizer(Path("model")), rows), strict=True):
        assert sample.ids.tolist() == theirs.apply_chat_template(row["messages"], row.get("tools"))["input_ids"]
    finetune("run", flags)
    optimist("export", "run", "exported")
    assert transformers.AutoTokenizer.from_pretrained("exported").chat_template == theirs.chat_template


def long_chat(messages):
    return chat(*(f"turn {number}" for number in range(messages)))


NUMBERED = TEMPLATE.replace("<turn>{{ m.role }} ", "<turn>{{ loop.index }} {{ m.role }} ").replace(
    "<turn>assistant ", "<turn>{{ messages | length + 1 }} assistant "
)


@pytest.mark.parametrize("template", [TEMPLATE, NUMBERED], ids=["plain", "numbers its turns"])
def test_a_long_chat_has_transformers_ids(template):
    tokenizer, messages = byte_tokenizer(template), long_chat(120)
    (sample,) = load(tokenizer, [{"messages": messages}])
    theirs = transformers.AutoTokenizer.from_pretrained("bytes").apply_chat_template(messages)
    assert sample.ids.tolist() == theirs["input_ids"]
    targets = tokenizer.decode(sample.ids[sample.is_target].tolist(), with_specials=True)
    assert targets == "".join(f"{message['content']}<end>" for message in messages[1::2])


def test_a_chat_that_is_rewritten_late_is_split_as_with_all_turns_in_view(monkeypatch):
    messages = long_chat(120)
    for index in (61, 99):
        messages[index]["reasoning_content"] = "hm"
    tokenizer = byte_tokenizer(TEMPLATE.replace("if m.reasoning_content", "if m.reasoning_content and loop.last"))
    windowed = shown(tokenizer, [{"messages": messages}], name="a.jsonl")
    monkeypatch.setattr(chat_segments, "_WINDOW", 1000)
    assert len(windowed) == 3 and windowed == shown(tokenizer, [{"messages": messages}], name="b.jsonl")


def test_the_messages_that_are_rendered_grow_with_the_chat_and_no_faster(monkeypatch):
    tokenizer, render, rendered = byte_tokenizer(), ChatTemplate.render, []

    def counting(self, messages, *arguments, **variables):
        rendered[-1] += len(messages)
        return render(self, messages, *arguments, **variables)

    monkeypatch.setattr(ChatTemplate, "render", counting)
    for length in (200, 800):
        rendered.append(0)
        load(tokenizer, [{"messages": long_chat(length)}], length=10**6)
    assert rendered[1] < 5 * rendered[0]


def test_lora_trains_the_row_of_an_end_marker_that_the_base_never_learned(finetune):
    build("llama", rows=[{"messages": chat("a", "b")}] * 3)
    amend("model/tokenizer_config.json", chat_template=PLAIN.replace("</s>", "<pad>"))
    assert "Markers" not in finetune("trained", "--lora.r 2")

    tensors = load_file("model/model.safetensors")
    tensors["lm_head.weight"][[0, *range(300, 320)]] = tensors["lm_head.weight"][0].clone()  # never told apart
    save_file(tensors, "model/model.safetensors", {"format": "pt"})
    said = finetune("untrained", "--lora.r 2 --train.max_steps 40")
    assert "the adapter also trains the rows of <pad>" in said
    assert api.load("untrained").chat(temperature=0, max_new_tokens=9).send("a") == "b"
