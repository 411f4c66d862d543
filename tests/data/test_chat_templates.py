"""A chat's ids are transformers', and its targets are what the model must write."""

import shutil
from pathlib import Path

import check_templates
import pytest
import transformers
import yaml
from conftest import assert_same_run, write_rows
from data_helpers import TEMPLATE, byte_tokenizer, chat, load, shown
from helpers import ONE_STEP, written

from args import UsageError
from optimist.data.finetune.template_source import CHATML_FILE, with_chat_template
from optimist.data.finetune.templates import PromptTemplate
from optimist.data.tokenizer import Tokenizer

EACH = "{% for m in messages %}"
PROMPT = "{% endfor %}{% if add_generation_prompt %}<turn>assistant "
IF_REPLY = "{% if m.role == 'assistant' %}"
TURN = EACH + "<turn>{{ m.role }} "
TWO = chat("a", "b", "c", "d")
REASONED = [*chat("a", "b", reasoning_content="r"), *chat("c", "d", reasoning_content="s")]
TOOLS = check_templates.CHATS["tools"]

# Each template, a chat, and its samples.
CASES = {
    "wants parts": (
        TURN + "{% for p in m.content if p.type == 'text' %}{{ p.text }}{% endfor %}<end>" + PROMPT + "{% endif %}",
        chat("a", "b"),
        ["<turn>user a<end><turn>assistant [b<end>]"],
    ),
    "opens a think block": (
        TURN
        + IF_REPLY
        + "<think>{{ m.thinking }}</think>{% endif %}{{ m.content }}<end>"
        + PROMPT
        + "<think>{% endif %}",
        REASONED[:2],
        ["<turn>user a<end><turn>assistant <think>[r</think>b<end>]"],
    ),
    "opens the block that the reply has": (
        TURN + "{{ m.content }}<end>" + PROMPT + "<think>{% endif %}",
        chat("a", "<think>r</think>b"),
        ["<turn>user a<end><turn>assistant <think>[r</think>b<end>]"],
    ),
    "closes an empty block": (
        TURN + "{{ m.content }}<end>" + PROMPT + "<think></think>{% endif %}",
        chat("a", "<think>r</think>b"),
        ["<turn>user a<end><turn>assistant <think>[r</think>b<end>]"],
    ),
    "leaves another tag open": (
        TURN + IF_REPLY + "<tell>{% endif %}{{ m.content }}<end>" + PROMPT + "<think>{% endif %}",
        chat("a", "b"),
        ["<turn>user a<end><turn>assistant [<tell>b<end>]"],
    ),
    "strips earlier reasoning": (
        TURN + "{{ m.reasoning if loop.last }}{{ m.content }}<end>" + PROMPT + "{% endif %}",
        REASONED,
        [
            "<turn>user a<end><turn>assistant [rb<end>]",
            "<turn>user a<end><turn>assistant b<end><turn>user c<end><turn>assistant [sd<end>]",
        ],
    ),
    "moves the system text": (
        "{% for m in messages[1:] %}" + IF_REPLY + " {{ m.content }}<end>{% else %}"
        "<turn>{{ messages[0].content if loop.last }}{{ m.content }}<call>{% endif %}{% endfor %}",
        [{"role": "system", "content": "S"}, *TWO],
        ["<turn>Sa<call>[ b<end>]", "<turn>a<call> b<end><turn>Sc<call>[ d<end>]"],
    ),
    "ends the whole chat": (
        TURN + "{{ m.content }}<end>\n" + PROMPT + "{% else %}<eos>{% endif %}",
        TWO,
        ["<turn>user a<end>\n<turn>assistant [b<end>]\n<turn>user c<end>\n<turn>assistant [d<end>]"],
    ),
    "always adds a generation prompt": (
        TURN + "{{ m.content }}<end>{% endfor %}<turn>assistant ",
        chat("a", "b"),
        ["<turn>user a<end><turn>assistant [b<end>]"],
    ),
    "has two closing tokens": (
        TURN + "{{ m.content }}" + IF_REPLY + "<call>{% endif %}<end>" + PROMPT + "{% endif %}",
        chat("a", "b"),
        ["<turn>user a<end><turn>assistant [b<call><end>]"],
    ),
    "has no end marker": (
        TURN + "{{ m.content }}" + PROMPT + "{% endif %}",
        TWO,
        ["<turn>user a<turn>assistant [b<eos>]", "<turn>user a<turn>assistant b<turn>user c<turn>assistant [d<eos>]"],
    ),
    "ends a call with its own token, and wants JSON": (
        TURN + "{% for c in m.tool_calls %}{{ c.function.name + c.function.arguments }}<call>"
        "{% else %}{{ m.content }}<end>{% endfor %}" + PROMPT + "{% endif %}",
        chat("a", "", tool_calls=[{"name": "f", "arguments": {"x": 1}}]),
        ['<turn>user a<end><turn>assistant [f{"x": 1}<call>]'],
    ),
    "prints arguments as they are": (
        TEMPLATE.replace("arguments | tojson", "arguments"),
        chat("a", "", tool_calls=[{"name": "f", "arguments": '{"x": true}'}]),
        ['<turn>user a<end><turn>assistant [f{"x": true}<end>]'],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_each_reply_has_its_context_at_inference(name):
    template, messages, expected = CASES[name]
    assert shown(byte_tokenizer(template), [{"messages": messages}]) == expected


def test_a_model_that_stops_at_the_next_turns_token_learns_that_one():
    turn = byte_tokenizer().special_ids["<turn>"]
    tokenizer = byte_tokenizer(CASES["has no end marker"][0], eos_token_id=[256, turn])
    assert shown(tokenizer, [{"messages": TWO}]) == [
        "<turn>user a<turn>assistant [b<turn>]user c<turn>assistant [d<turn>]"
    ]
    assert PromptTemplate(tokenizer, "chat").stop_id == turn


def test_no_token_joins_the_prompt_and_a_replys_own_text(capsys):
    tokenizer = byte_tokenizer(merges=[("Ġ", "b")])
    assert len(tokenizer.encode(" b")) == 1
    assert shown(tokenizer, [{"messages": chat("a", "b")}]) == ["<turn>user a<end><turn>assistant [b<end>]"]
    assert "tokenized a reply apart from its prompt in 1 example" in capsys.readouterr().err


BARE = TURN + "{{ m.content }}<end>" + PROMPT + "{% endif %}"
LOSSES = {
    "the tools": (BARE, {"messages": TWO, "tools": TOOLS["tools"]}),
    "a reply's tool call": (BARE, {"messages": TOOLS["messages"]}),
    "a reply's reasoning": (BARE, {"messages": chat("a", "b", reasoning="Because.")}),
    "a reply's text": (
        BARE.replace("m.content", "m.content.split('</think>')[-1]"),
        {"messages": chat("a", "<think>Why</think>b")},
    ),
    "a system message's text": (
        BARE.replace("messages", "messages if m.role != 'system'"),
        {"messages": TWO, "system": "Be brief."},
    ),
    "a tool result's text": (TEMPLATE.replace("m.content", "m.content if m.role != 'tool'"), TOOLS),
}


@pytest.mark.parametrize("lost", LOSSES)
def test_a_template_that_loses_text_is_refused(lost):
    with pytest.raises(UsageError, match=f"line 1: the model's chat template loses {lost}: .*data.chat_template"):
        load(byte_tokenizer(LOSSES[lost][0]), [LOSSES[lost][1]])


@pytest.mark.parametrize(
    "row",
    [
        {"messages": chat("Search the web", "b"), "tools": [{"name": "search", "description": "the web"}]},
        {"messages": chat("a", "I will roll it.", tool_calls=[{"name": "roll", "arguments": {"sides": 6}}])},
        {"messages": chat("a", "3 times 17 is 51", reasoning="3 times 17")},
    ],
)
def test_text_is_lost_even_if_another_message_has_its_words(row):
    with pytest.raises(UsageError, match="the model's chat template loses"):
        load(byte_tokenizer(BARE), [row])


def test_a_template_that_abridges_a_tool_gets_a_warning(capsys):
    load(
        byte_tokenizer(TEMPLATE.replace("tools | tojson", "tools[0].function.name ~ tools[0].function.description")),
        [TOOLS],
    )
    assert "leaves out the description of a tool's parameter in 1 example" in capsys.readouterr().err


def test_a_template_may_quote_and_indent_text():
    template = BARE.replace("m.content", "m.content | indent(2) | tojson")
    assert len(load(byte_tokenizer(template), [{"messages": chat('say "one"\ntwo', "three\nfour")}])) == 1


def test_a_template_for_tools_a_rows_variables_and_the_date_are_used():
    default = "{{ strftime_now('%d %b %Y') }}{{ mood }}" + BARE
    tokenizer = byte_tokenizer([{"name": "default", "template": default}, {"name": "tool_use", "template": TEMPLATE}])
    rows = [{"messages": TWO, "chat_template_kwargs": {"mood": "!"}}, TOOLS]
    plain, with_tools = shown(tokenizer, rows)
    assert plain.startswith("01 Jan 2025!<turn>") and with_tools.startswith("<turn>tools")
    assert shown(tokenizer, rows, template_date="2031-05-17")[0].startswith("17 May 2031!")


def test_markers_that_a_text_only_mentions_are_tokens_on_request(capsys):
    tokenizer, text = byte_tokenizer(), "Write <turn>user a\ufdd0<end> there."
    theirs = transformers.AutoTokenizer.from_pretrained("bytes")
    (spelled,) = load(tokenizer, [{"text": text}])
    assert tokenizer.decode(spelled.ids.tolist()) == text and len(spelled.ids) == len(text.encode()) + 1
    assert "in 1 example. The first is a.jsonl, line 1. --data.parse_special_tokens" in capsys.readouterr().err
    (parsed,) = load(tokenizer, [{"text": text}], parse_special_tokens=True)
    assert parsed.ids.tolist() == theirs.encode(text + "<eos>") and not capsys.readouterr().err
    assert shown(tokenizer, [{"messages": chat("a", "b<end>")}], parse_special_tokens=True)[0].endswith(" [b<end>]")
    (call,) = load(
        tokenizer, [{"messages": chat("a", "", tool_calls=[{"name": "f", "arguments": {"<end>": "<end>"}}])}]
    )
    assert list(call.ids).count(tokenizer.special_ids["<end>"]) == 2


def test_a_long_chat_is_rendered_only_as_far_as_it_fits(capsys):
    samples = load(byte_tokenizer(CASES["strips earlier reasoning"][0]), [{"messages": REASONED * 500}], length=60)
    assert len(samples) == 2 and "truncated the end of 1 example" in capsys.readouterr().err


MASKED = TEMPLATE.replace(
    "{% if m.reasoning_content %}", IF_REPLY + "{% generation %}{% if m.reasoning_content %}"
).replace("{% endfor %}<end>", "{% endfor %}<end>{% endgeneration %}{% else %}{{ m.content }}<end>{% endif %}")


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (CHATML_FILE.read_text(), "the same"),
        (MASKED, "the same"),
        (
            MASKED.replace(
                "{{ m.content }}<end>{% endif %}", "{% generation %}{{ m.content }}{% endgeneration %}<end>{% endif %}"
            ),
            "targets differ",
        ),
    ],
    ids=["chatml", "with a mask", "with a wrong mask"],
)
def test_the_script_compares_ids_and_masks_with_transformers(template, expected):
    Path("out").mkdir()
    results = check_templates.check_template(Path(written("t.jinja", template)), byte_tokenizer(), Path("out"))
    assert results["tools"].startswith(expected) and results["multi-turn reasoning"].startswith(expected)


def test_a_template_brings_its_markers_from_a_file_or_a_model(base):
    tokenizer = Tokenizer(base)
    byte_tokenizer()
    text = (
        EACH + "{{ '<|' + m.role + '|>' }}<think>{{ m.content }}[OVER]{% endfor %}"
        "{{ '<|assistant|>' if add_generation_prompt }}"
    )
    from_file = with_chat_template(tokenizer, written("t.jinja", text.encode("utf-8-sig")))
    assert set(from_file.special_ids) - set(tokenizer.special_ids) == {
        "<|system|>",
        "<|user|>",
        "<|assistant|>",
        "[OVER]",
    }
    assert len(from_file.encode("<think>")) == 1 and PromptTemplate(from_file, "chat").end_of_reply == "[OVER]"
    from_model = with_chat_template(tokenizer, "bytes")
    assert set(from_model.special_ids) - set(tokenizer.special_ids) == {"<turn>", "<end>"}
    assert from_model.new_tokens[from_model.special_ids["<end>"]] == tokenizer.encode("<end>")
    for name, problem in (
        ("no.jinja", "no file"),
        (str(base), "has no chat template"),
        (written("b.txt", "{% if"), "fails"),
    ):
        with pytest.raises(UsageError, match=problem):
            with_chat_template(tokenizer, name)


@pytest.mark.parametrize("flags", ["", "--lora.r 8 --lora.mlp", "--lora.r 8 --lora.mlp --model_backend transformers"])
def test_a_pretrained_model_becomes_a_chat_model_that_stops(tune, optimist, flags):
    write_rows("chats.jsonl", [{"messages": chat("the cat", "a dog")}] * 5)
    shutil.copy(CHATML_FILE, "t.jinja")
    flags += " --data.path chats.jsonl --data.split 1,0 --data.chat_template t.jinja --data.template_date 2030-02-03"
    flags += " --train.max_steps 60 --optim.learning_rate 0.03"
    tune("whole", flags)
    tune("parts", f"{flags} {ONE_STEP}", status=75)
    Path("t.jinja").unlink()
    optimist("finetune", "--out_dir", "parts", "--resume", "true")
    assert_same_run("whole", "parts")
    assert yaml.safe_load(Path("parts/final/prompt.yaml").read_text())["date"] == "2030-02-03"
    assert optimist("generate", "parts", "--prompt", "the cat", "--temperature", 0).strip().endswith("a dog")

    optimist("export", "parts", "exported")
    tokenizer = transformers.AutoTokenizer.from_pretrained("exported")
    inputs = tokenizer.apply_chat_template(chat("the cat"), add_generation_prompt=True, return_tensors="pt")
    output = transformers.AutoModelForCausalLM.from_pretrained("exported").generate(**inputs, max_new_tokens=20)
    assert tokenizer.decode(output[0]) == "<|im_start|>user\nthe cat<|im_end|>\n<|im_start|>assistant\na dog<|im_end|>"
