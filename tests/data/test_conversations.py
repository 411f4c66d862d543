"""Every column and turn of a row is in the tokens, or named in a warning or the summary."""

import json
import random
from pathlib import Path

import pyarrow
import pytest
from data_helpers import byte_tokenizer, chat, lines, load, loader_for, shown
from helpers import parquet, table, written

from args import UsageError
from optimist.data.finetune.dataset import load_example_data

ONE = "<turn>user a<end><turn>assistant [b<end>]"
TWO = ONE + "<turn>user c<end><turn>assistant [d<end>]"
LAST_ONLY = "<turn>user a<end><turn>assistant b<end><turn>user c<end><turn>assistant [d<end>]"
A, B, C, D = chat("a", "b", "c", "d")
WRONG = {"role": "assistant", "content": "wrong"}
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"properties": {"x": {"type": "integer"}}}}}
CALL = {"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
CALLS = [A, {"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "content": "2"}, D]
CALLED = (
    f"<turn>tools {json.dumps([TOOL])}<end><turn>user a<end><turn>assistant [f{json.dumps({'x': 1})}<end>]"
    "<turn>tool 2<end><turn>assistant [d<end>]"
)
REASONED = "<turn>user a<end><turn>assistant [<think>r</think>b<end>]"
AS_JSON = {"name": "f", "arguments": '{"x":1}'}

SPELLINGS = {
    "history of pairs": ({"instruction": "c", "output": "d", "history": [["a", "b"]]}, TWO),
    "history of messages": ({"question": "c", "answer": "d", "chat_history": json.dumps([A, B])}, TWO),
    "pairs as objects": ({"conversation": [{"assistant": "b", "human": "a"}, {"input": "c", "output": "d"}]}, TWO),
    "a list for each key": ({"conversations": {"from": ["human", "gpt"], "value": ["a", "b"]}}, ONE),
    "any name for the messages": ({"dialog": [A, B]}, ONE),
    "the reply in a column": ({"messages": [A], "response": "b"}, ONE),
    "parts": ({"messages": chat([{"type": "text", "value": "a"}], [{"type": "text", "content": "b"}])}, ONE),
    "weight": ({"messages": [A, B | {"weight": 0}, C, D | {"weight": 1}]}, LAST_ONLY),
    "train": ({"messages": [A, B | {"train": False}, C, D]}, LAST_ONLY),
    "masked": ({"messages": [A | {"masked": True}, B | {"masked": True}, C, D | {"masked": False}]}, LAST_ONLY),
    "prompt as messages": ({"prompt": [A, B, C], "completion": [D]}, LAST_ONLY),
    "prompt as messages, and text": ({"prompt": [A, B, C], "completion": "d", "label": True}, LAST_ONLY),
    "chosen message": ({"messages": [A, B, C], "chosen": D, "rejected": WRONG}, LAST_ONLY),
    "chosen list": ({"prompt": [A, B, C], "chosen": [D], "rejected": [WRONG]}, LAST_ONLY),
    "implicit prompt": ({"chosen": [A, B, C, D], "rejected": [A, B, C, WRONG]}, LAST_ONLY),
    "repeated prompt": ({"prompt": "a", "chosen": [A, B], "rejected": [A, WRONG]}, ONE),
    "repeated chat": ({"messages": [A, B], "chosen": [A, B], "rejected": [A, WRONG]}, ONE),
    "OpenAI's preferences": (
        {"input": {"messages": [A, B, C]}, "preferred_output": [D], "non_preferred_output": [WRONG]},
        LAST_ONLY,
    ),
    "a reply that was given before": (
        {"prompt": [A, D, C], "chosen": [D], "rejected": [WRONG]},
        LAST_ONLY.replace(" b<", " d<"),
    ),
    "roles and texts": ({"messages": [["user", "a"], ["assistant", "b"]]}, ONE),
    "null chosen": ({"messages": [A, B], "chosen": None, "rejected": None}, ONE),
    "a boolean answer": ({"question": "a", "answer": True}, ONE.replace("[b", "[true")),
    "weights of pairs": (
        {"conversation": [{"input": "a", "output": "b", "weight": 0}, {"input": "c", "output": "d"}]},
        LAST_ONLY,
    ),
    "chosen text": ({"question": "a", "chosen": "b", "rejected": "wrong"}, ONE),
    "implicit text": ({"chosen": "H: a A: be", "rejected": "H: a A: wrong"}, "H: a A:[ be<eos>]"),
    "instances": ({"instruction": "a", "instances": [{"input": "", "output": "b"}]}, ONE),
    "rows by id": ({"17": {"question": "a", "response": "b"}}, ONE),
    "a list on each line": ([A, B], ONE),
    "a list of lists": ([[A, B]], ONE),
    "passage": ({"article": "p", "question": "a", "answer": "b"}, ONE.replace("user a", "user a\n\np")),
    "passage before options": (
        {"passage": "p", "question": "a", "options": ["x", "y"], "answer": "B"},
        "<turn>user p\n\na\nA. x\nB. y\nAnswer:<end><turn>assistant [B. y<end>]",
    ),
    "reasoning_content": ({"messages": chat("a", "b", reasoning_content="r")}, REASONED),
    "thinking": ({"messages": chat("a", "b", thinking="r")}, REASONED),
    "thinking part": ({"messages": chat("a", [{"type": "thinking", "thinking": "r"}, {"text": "b"}])}, REASONED),
    "TRL's tools": ({"messages": CALLS, "tools": [TOOL]}, CALLED),
    "OpenAI's tools": (
        {
            "messages": [
                A,
                {"role": "assistant", "content": None, "tool_calls": [{"id": "1", "function": AS_JSON}]},
                {"role": "tool", "tool_call_id": "1", "content": "2"},
                D,
            ],
            "tools": [TOOL],
            "parallel_tool_calls": False,
        },
        CALLED,
    ),
    "OpenAI's functions": (
        {
            "messages": [
                A,
                {"role": "assistant", "function_call": AS_JSON},
                {"role": "function", "name": "f", "content": 2},
                D,
            ],
            "functions": [TOOL],
        },
        CALLED,
    ),
    "ShareGPT's tools": (
        {
            "conversations": [
                {"from": speaker, "value": value}
                for speaker, value in (
                    ("human", "a"),
                    ("function_call", json.dumps(CALL["function"])),
                    ("observation", "2"),
                    ("gpt", "d"),
                )
            ],
            "tools": json.dumps([TOOL]),
        },
        CALLED,
    ),
}


@pytest.fixture
def tokenizer():
    return byte_tokenizer()


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_gives_the_same_conversation(tokenizer, capsys, name):
    row, expected = SPELLINGS[name]
    assert shown(tokenizer, [row, row]) == [expected] * 2
    said, warned = capsys.readouterr()
    assert not warned and ("only the chosen reply is learned in 2 examples" in said) == ("wrong" in str(row))


def test_parquets_null_keys_and_a_csvs_strings_change_nothing(tokenizer):
    other_call = {"role": "assistant", "tool_calls": [{"function": {"name": "g", "arguments": {"y": "z"}}}]}
    other_tool = {"function": {"name": "g", "parameters": {"properties": {"y": {"type": "string"}}}}}
    content = parquet({"messages": [CALLS, [A, other_call]], "tools": [[TOOL], [other_tool]]})
    assert shown(tokenizer, content, name="a.parquet")[0] == CALLED
    assert shown(tokenizer, table([["messages", "tools"], [repr(CALLS), json.dumps([TOOL])]]), name="a.csv") == [CALLED]


def test_parquets_nanoseconds_are_never_converted(tokenizer):
    time = pyarrow.timestamp("ns")
    kind = pyarrow.list_(pyarrow.struct({"role": pyarrow.string(), "content": pyarrow.string(), "at": time}))
    columns = {"messages": pyarrow.array([[A | {"at": 1}, B]], kind), "saved": pyarrow.array([1], time)}
    assert shown(tokenizer, parquet(columns), name="a.parquet") == [ONE]


def test_columns_may_be_nested_or_formatted(tokenizer, capsys):
    row = {"meta": {"title": "t", "note": "n"}, "body": "x", "answers": {"text": ["b", "other"]}, "why": "r", "n": 3}
    columns = {"instruction": "{meta.title} {{{n}}}\n{Body}", "output": "answers.text[0]", "reasoning": "why"}
    assert shown(tokenizer, [row], columns=columns) == [REASONED.replace("user a", "user t {3}\nx")]
    assert "not read: meta.note, answers.text.1" in capsys.readouterr().out
    for column, problem in (("{body.__class__}", "no column 'body.__class__'"), ("{n:>99}", "only a column's name")):
        with pytest.raises(UsageError, match=problem):
            load(tokenizer, [row], columns=columns | {"instruction": column})


def test_the_preview_says_what_was_read_as_what(optimist, tiny_finetune):
    path = written("a.jsonl", lines({"title": "t", "body": "x", "Reply": "<|endoftext|>", "id": 7, "source": "s"}))
    columns = ["--data.columns.instruction", r"{title}:\n{body}", "--data.columns.output", "Reply"]
    said = optimist("finetune", "--config", tiny_finetune, "--preview", "--data.path", path, *columns)
    assert "instructions in {title}:\\n{body} (as instruction), Reply (as output)" in said
    assert "not read: id, source" in said and "| t:\n  | x" in said and "⟦‹<|endoftext|>›<|endoftext|>⟧" in said


def test_a_role_can_be_left_unread(tokenizer, capsys):
    row = {"messages": chat("a", "b", reasoning="r"), "tools": "a hammer"}
    with pytest.raises(UsageError, match=r"data\.columns\.tools ''"):
        load(tokenizer, [row | {"tools": "[a hammer"}])
    assert shown(tokenizer, [row], columns={"tools": "", "reasoning": ""}) == [ONE]
    assert "not read: tools, messages.reasoning" in capsys.readouterr().out


WARNINGS = {
    "left out the turns after the last trained reply of 2 examples": {"messages": [A, B, C, C]},
    "did not train on the first turn of 2 examples, a reply that has no prompt": {"messages": [D, A, B]},
    "did not train on an empty reply in 2 examples": {"messages": chat("a", " ", "c", "", "e", "f")},
    "dropped 2 examples with no reply": {"messages": [A]},
    "the chat template leaves out a speaker's name in 2 examples": {"messages": [A | {"name": "Zoe"}, B]},
    "has no variable 'persona', set in 2 examples": {"messages": [A, B], "chat_template_kwargs": {"persona": "x"}},
}
NOTES = {
    "left out 2 examples whose replies are all marked as not to be learned": {"messages": chat("a", "b", weight=0)},
    "only the assistant's turns are targets in 2 examples": {"messages": [A | {"train": 1}, B]},
    "not read: messages.score": {"messages": [A | {"score": 1}, B | {"score": 2}]},
    "not read: label": {"messages": [A, B], "label": 3},
    "not read: history": {"messages": [A, B], "history": "Smoker"},
    "not read: late": {"messages": [A, B], "late": {"deep": ["text"]}},
}


@pytest.mark.parametrize("note", NOTES)
def test_what_has_one_reading_is_in_the_summary_also_from_the_cache(tokenizer, capsys, note):
    load(tokenizer, [{"messages": [A, B]}, NOTES[note], NOTES[note]])
    assert note in load_example_data(loader_for(tokenizer, path="a.jsonl")).description
    assert not capsys.readouterr().err


@pytest.mark.parametrize("warning", WARNINGS)
def test_what_is_left_out_is_counted_and_located_also_from_the_cache(tokenizer, capsys, warning):
    load(tokenizer, [{"messages": [A, B]}, WARNINGS[warning], WARNINGS[warning]])
    said = capsys.readouterr().err
    assert warning in said and "a.jsonl, line 2" in said and said.count("warning") == 1
    load_example_data(loader_for(tokenizer, path="a.jsonl"))
    assert capsys.readouterr().err == said


def test_a_wrong_reply_is_never_a_target(tokenizer, capsys):
    rows = [{"prompt": [A], "completion": [reply], "label": reply is B} for reply in (WRONG, B)]
    assert shown(tokenizer, rows) == [ONE]
    assert shown(tokenizer, [SPELLINGS["weight"][0]], mask_prompt=False) == [LAST_ONLY]
    assert "the prompts stay masked in 1 example" in capsys.readouterr().out


@pytest.mark.parametrize("mark", [{"label": False}, {"weight": 0}, {"kto_tag": -1}, {"train": "no"}])
def test_a_row_that_is_marked_as_wrong_is_dropped(tokenizer, mark):
    assert shown(tokenizer, [{"messages": [A, B]}, {"messages": [A, WRONG], **mark}]) == [ONE]


@pytest.mark.parametrize(
    "row",
    [
        {"good": [A, B], "bad": [A, WRONG]},
        {"conversation_a": [A, B], "conversation_b": [A, WRONG]},
        {"instruction": "a", "completions": [{"response": "b", "score": 5}, {"response": "wrong", "score": 1}]},
    ],
)
def test_alternative_replies_are_not_taken_for_rows(tokenizer, row):
    with pytest.raises(UsageError, match="the columns are"):
        load(tokenizer, [row])


def test_a_tools_result_is_never_a_target(tokenizer):
    assert shown(tokenizer, [SPELLINGS["TRL's tools"][0]], mask_prompt=False) == [CALLED]


def test_consecutive_calls_are_one_turn(tokenizer):
    calls = [{"from": "function_call", "value": json.dumps({"name": name})} for name in "fg"]
    assert shown(tokenizer, [{"messages": [A, *calls]}]) == [ONE.replace("[b", "[f{}g{}")]


def test_a_format_strings_fields_are_read_once_and_a_missing_path_is_reported(tokenizer, capsys):
    rows = [{"context": "p", "question": "q", "answers": {"text": texts}} for texts in (["b"], [])]
    columns = {"instruction": "{context} {question}", "output": "answers.text.0", "system": "answers.system"}
    with pytest.raises(UsageError, match=r"names 'answers\.system', which no example has"):
        shown(tokenizer, rows, columns=columns)
    rows[1]["answers"]["system"] = "s"
    assert shown(tokenizer, rows, columns=columns) == [ONE.replace("user a", "user p q")]
    said = capsys.readouterr()
    assert "no answers.system in 1 example" in said.out and "dropped 1 example with no reply" in said.err


def test_history_in_a_style_without_a_template(tokenizer):
    row = {"system": "s", **SPELLINGS["history of pairs"][0]}
    assert shown(tokenizer, [row], prompt_style="plain") == ["s\n\na[b<eos>]c[d<eos>]"]
    with pytest.raises(UsageError, match="line 1: the style alpaca cannot show tools"):
        load(tokenizer, [row | {"tools": [TOOL]}], prompt_style="alpaca")


def nested(depth):
    return "[" * depth + "1" + "]" * depth


REFUSED = {
    "a message's weight is low": lines({"messages": chat("a", "b", weight="low")}),
    "'kto_tag' is 'bad'": lines({"messages": [A, B], "kto_tag": "bad"}),
    "a part of type 'image_url'": lines({"messages": chat([{"type": "image_url", "image_url": "x"}], "b")}),
    "arguments that are an object": lines({"messages": chat("a", "", tool_calls=[{"name": "f", "arguments": "{x"}])}),
    "half of a surrogate pair": lines({"messages": [A, B], "tools": [{"name": "\ud800"}]}),
    "a template's own variables": lines({"messages": [A, B], "chat_template_kwargs": {"chat_template": "x"}}),
    "may have 2,000 messages": lines({"messages": [A, B] * 1001}),
    "may have 4,194,304 characters": lines({"messages": chat("a", "b" * 2**22)}),
    "may nest 64 levels": f'{{"messages": {json.dumps([A, B])}, "x": {nested(70)}}}',
    "may nest 64 levels deep": lines({"messages": [A, B], "tools": nested(500)}),
    "too deep": f'{{"messages": {nested(100_000)}}}',
}


@pytest.mark.parametrize("problem", REFUSED)
def test_a_row_that_cannot_be_read_exactly_is_refused(tokenizer, problem):
    with pytest.raises(UsageError, match=rf"a\.jsonl, line 2: .*{problem}"):
        load(tokenizer, lines({"messages": [A, B]}) + REFUSED[problem])


def split_sizes(tokenizer, part="val", **data):
    found = load_example_data(loader_for(tokenizer, **data), part)
    return [len(samples) for samples in found.parts()]


@pytest.mark.parametrize(
    "names",
    [
        ("train.json", "val.json", "test.json"),
        ("data/train_sft-00000-of-00001.jsonl", "data/Validation-0.jsonl", "data/test_sft-00000-of-00001.jsonl"),
        ("training/a.jsonl", "dev/a.jsonl", "test/a.jsonl"),
        ("examples.jsonl", "my.valid.jsonl", "my.test.jsonl"),
        ("trainset.jsonl", "DevData.jsonl", "testset.jsonl"),
        ("self_training_train.jsonl", "self_training_val.jsonl", "self_training_test.jsonl"),
        ("qa.jsonl", "qa_dev.jsonl", "qa_test.jsonl"),
        ("train/unit_test_generation.jsonl", "val/a.jsonl", "test/a.jsonl"),
    ],
)
def test_a_folders_splits_keep_their_roles(tokenizer, capsys, names):
    train, _, test = paths = [f"test/{name}" for name in names]
    for path, size in zip(paths, (12, 3, 5), strict=True):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        written(path, lines(*({"messages": chat(str(number), "b")} for number in range(size))))
    assert split_sizes(tokenizer, path="test") == split_sizes(tokenizer, path="test/**/*.json*") == [12, 3]
    assert f"Not used, as another split by its name: {test}" in capsys.readouterr().out
    assert split_sizes(tokenizer, "test", path="test") == split_sizes(tokenizer, path="test", val_path=test) == [12, 5]
    assert split_sizes(tokenizer, path=train, val_path="test") == [12, 3]
    assert split_sizes(tokenizer, path="test", split="2,1") == [8, 4]
    assert split_sizes(tokenizer, path=paths, split="1,0") == [20]


def test_topics_are_no_splits_and_a_skipped_training_file_is_refused(tokenizer):
    for name in ("topics/blood_test.json", "topics/dev_ops.json", "topics/xray.json", "d/train.json", "d/val.jsonl"):
        written(name, lines({"messages": [A, B]}))
    written("topics/dataset_info.json", '{"description": "x"}')
    assert split_sizes(tokenizer, path="topics", split="1,0") == [3]
    with pytest.raises(UsageError, match="has another format"):
        split_sizes(tokenizer, path="d")
    assert split_sizes(tokenizer, path="d/*") == [1, 1]


def test_evaluate_and_plan_take_a_folders_splits(optimist, base):
    for name, size in (("train", 32), ("val", 3), ("test", 5)):
        written(f"d/{name}.jsonl", lines(*[{"prompt": "a", "completion": "b"}] * size))
    assert "in 3 examples" in optimist("evaluate", base, "--data.path", "d")
    assert "in 5 examples" in optimist("evaluate", base, "--data.path", "d", "--eval.part", "test")
    assert '"total_steps": 8' in optimist(
        "plan", "finetune", base, *["--data.path", "d", "--train.global_batch_size", "4", "--json"]
    )


class RandomRow:
    """Each piece of text is a word of its own. `excuses` has, for each, what a warning about it would say."""

    def __init__(self, rng):
        self.rng, self.excuses = rng, {}

    def text(self, *excuses):
        word = f"w{len(self.excuses)}x"
        self.excuses[word] = excuses
        return word

    def some(self, **choices):
        return {key: make() for key, make in choices.items() if self.rng.random() < 0.3}

    def message(self, role, column, *excuses):
        excuses = (*excuses, "turns after", f"'{column}'")
        content = self.rng.choice(
            [lambda: self.text(*excuses), lambda: [{"type": "text", "text": self.text(*excuses)}]]
        )
        more = self.some(note=lambda: self.text(f"'{column}.note'", *excuses), name=lambda: self.text("name", *excuses))
        if role == "assistant":
            more |= self.some(
                thinking=lambda: self.text(*excuses),
                weight=lambda: self.rng.randint(0, 1),
                tool_calls=lambda: [{"name": self.text(*excuses), "arguments": {"k": self.text(*excuses)}}],
            )
        return {"role": role, "content": content(), **more}

    def messages(self, column, *excuses):
        roles = self.rng.choices(["user", "assistant", "assistant", "system"], k=self.rng.randint(1, 5))
        return [self.message(role, column, *excuses) for role in roles]

    def build(self):
        def column(name, *excuses):
            return lambda: self.text(f"'{name}'", *excuses)

        cores = [
            lambda: {"messages": self.messages("messages")},
            lambda: {"instruction": self.text(), "output": self.text()},
            lambda: {"prompt": self.messages("prompt"), "completion": self.messages("completion")},
            lambda: {"question": self.text(), "options": [self.text(), self.text()], "answer": "A"},
            lambda: {"question": self.text(), "chosen": self.text(), "rejected": self.text("only the chosen")},
            lambda: {"text": self.text("'text'")},
        ]
        names = ("system", "input", "context", "article", "response", "reasoning", "title", "answer_text")
        return self.rng.choice(cores)() | self.some(
            **{name: column(name) for name in names},
            history=lambda: self.messages("history"),
            tools=lambda: [{"name": self.text("'tools'"), "description": self.text("'tools'")}],
            meta=lambda: {"tags": [self.text("'meta'")]},
        )


def test_each_piece_of_text_is_in_the_tokens_or_named(tokenizer, capsys):
    rng, counts = random.Random(0), {True: 0, False: 0}
    for _ in range(300):
        row = RandomRow(rng)
        fields = row.build()
        try:
            text = "".join(shown(tokenizer, [fields], ignore_columns="context"))
        except UsageError as error:
            assert "no example with anything to learn" in str(error), fields
            continue
        said = "".join(capsys.readouterr())
        for word, excuses in row.excuses.items():
            assert word in text or any(excuse.strip("'") in said for excuse in excuses), (word, fields, said)
            counts[word in text] += 1
    assert counts[True] > 1000 and counts[False] > 500
