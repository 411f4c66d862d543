"""Rows of our own in the layouts of public data sets. Each loads with no options and no warning."""

import json
import random

import pyarrow
import pytest
from data_helpers import byte_tokenizer, chat, lines, marked, shown
from helpers import parquet, table, written

from args import ExampleArgs, UsageError
from optimist.data.finetune.loader import ExampleLoader
from optimist.data.finetune.pairs import PairEncoder
from optimist.data.finetune.templates import PromptSettings
from optimist.data.sources import find_files

ASKED, ANSWERED, WRONG = "Which tree drops acorns in the fall?", "The oak does, by the thousand.", "A fern, I believe."
MORE, LAST, SYSTEM = "And which one drops cones?", "The pine does.", "You are a patient forester."
PASSAGE = "Oaks bear acorns. Pines bear cones, which open in dry weather."
A, B, C, D = chat(ASKED, ANSWERED, MORE, LAST)
X = {"role": "assistant", "content": WRONG}


def turn(role, text):
    return f"<turn>{role} {text}<end>"


def target(text):
    return f"<turn>assistant [{text}<end>]"


ONE = turn("user", ASKED) + target(ANSWERED)
TWO = ONE + turn("user", MORE) + target(LAST)
LAST_ONLY = turn("user", ASKED) + turn("assistant", ANSWERED) + turn("user", MORE) + target(LAST)
WITH_SYSTEM = turn("system", SYSTEM) + TWO

SCHEMA = {"type": "object", "properties": {"tree": {"type": "string"}}, "required": ["tree"]}
FUNCTION = {"name": "height", "description": "How tall a tree grows.", "parameters": SCHEMA}
TOOL, ARGUMENTS, RESULT = {"type": "function", "function": FUNCTION}, {"tree": "oak"}, {"meters": 30}
CALL = {"name": "height", "arguments": ARGUMENTS}
CALLING = turn("tools", json.dumps([TOOL])) + turn("user", ASKED) + target(f"height{json.dumps(ARGUMENTS)}")
CALLED = CALLING + turn("tool", json.dumps(RESULT)) + target(LAST)
HERMES_SYSTEM = f"You may call these functions: <tools>\n{json.dumps([TOOL])}\n</tools>"
HERMES_CALL, HERMES_RESULT = f"<tool_call>\n{json.dumps(CALL)}\n</tool_call>", "<tool_response>\n30\n</tool_response>"
ALPACA_TEXT = (
    "Below is an instruction that describes a task, paired with an input that provides further context. Write a "
    f"response that appropriately completes the request.\n\n### Instruction:\n{ASKED}\n\n### Input:\n{PASSAGE}\n\n"
    f"### Response:\n{ANSWERED}"
)


def sharegpt(*turns):
    return [{"from": role, "value": text} for role, text in zip(turns[::2], turns[1::2], strict=True)]


def with_parts(messages, part, key="content", reply="assistant"):
    return [{"role": reply if m["role"] == "assistant" else "user", key: [part(m["content"])]} for m in messages]


def typed(text):
    return {"type": "text", "text": text}


def bare(text):
    return {"text": text}


def scored(response, score):
    critique = "The reply is short, and could explain more of what the user wants to know."
    return {"model": "m", "principle": "honesty", "response": response, "critique": critique, "overall_score": score}


CHATS = {
    "Alpaca": (
        {"instruction": ASKED, "input": PASSAGE, "output": ANSWERED, "text": ALPACA_TEXT},
        turn("user", f"{ASKED}\n\n{PASSAGE}") + target(ANSWERED),
    ),
    "Dolly": (
        {"instruction": ASKED, "context": PASSAGE, "response": ANSWERED, "category": "closed_qa"},
        turn("user", f"{ASKED}\n\n{PASSAGE}") + target(ANSWERED),
    ),
    "GSM8K": (
        {"question": ASKED, "answer": "3 + 4 = <<3+4=7>>7\n#### 7"},
        turn("user", ASKED) + target("3 + 4 = <<3+4=7>>7\n#### 7"),
    ),
    "UltraChat": ({"id": "0", "data": [ASKED, ANSWERED, MORE, LAST]}, TWO),
    "UltraChat 200k": ({"prompt": ASKED, "prompt_id": "f0e3" * 16, "messages": [A, B, C, D]}, TWO),
    "LlamaFactory's Alpaca": (
        {"instruction": MORE, "input": "", "output": LAST, "system": SYSTEM, "history": [[ASKED, ANSWERED]]},
        WITH_SYSTEM,
    ),
    "LlamaFactory's ShareGPT": (
        {
            "conversations": sharegpt(
                "human", ASKED, "function_call", json.dumps(CALL), "observation", json.dumps(RESULT), "gpt", LAST
            ),
            "tools": json.dumps([TOOL]),
        },
        CALLED,
    ),
    "LlamaFactory's weights": (
        {
            "messages": [
                {"role": m["role"], "content": [{"type": "text", "value": m["content"]}], "loss_weight": float(m == D)}
                for m in (A, B, C, D)
            ]
        },
        LAST_ONLY,
    ),
    "LlamaFactory's parts": (
        {
            "messages": [
                A,
                {"role": "assistant", "content": [{"type": "tool_call", "value": json.dumps(CALL)}]},
                {"role": "tool", "content": [{"type": "text", "value": json.dumps(RESULT)}]},
                D,
            ],
            "tools": json.dumps([TOOL]),
        },
        CALLED,
    ),
    "a mask for each message": ({"messages": [A, B, C, D], "loss_mask": [0, 0, 0, 1]}, LAST_ONLY),
    "a mask for each reply": ({"messages": [A, B, C, D], "loss_mask": [False, True]}, LAST_ONLY),
    "Hermes": (
        {
            "id": "85f6c398-69c7-4df2-aed1-29d614a93a26",
            "conversations": sharegpt(
                "system", HERMES_SYSTEM, "human", ASKED, "gpt", HERMES_CALL, "tool", HERMES_RESULT, "gpt", LAST
            ),
            "tools": json.dumps([TOOL]),
            "category": "Plants and Forestry",
            "subcategory": "Tree Measurement",
            "task": "Look Up the Height of a Tree That Grows in the Park",
        },
        turn("system", HERMES_SYSTEM) + ONE.replace(ANSWERED, HERMES_CALL) + turn("tool", HERMES_RESULT) + target(LAST),
    ),
    "xLAM": (
        {
            "id": 7,
            "query": ASKED,
            "answers": json.dumps([CALL]),
            "tools": json.dumps([FUNCTION | {"parameters": {"tree": {"type": "str"}}}]),
        },
        CALLING,
    ),
    "OpenAI": (
        {
            "messages": [
                A,
                {
                    "role": "assistant",
                    "content": None,
                    "tool_calls": [
                        {"id": "c1", "type": "function", "function": CALL | {"arguments": json.dumps(ARGUMENTS)}}
                    ],
                },
                {"role": "tool", "tool_call_id": "c1", "content": json.dumps(RESULT)},
                D,
            ],
            "tools": [TOOL],
            "parallel_tool_calls": False,
        },
        CALLED,
    ),
    "Anthropic": ({"system": [typed(SYSTEM)], "messages": with_parts([A, B, C, D], typed)}, WITH_SYSTEM),
    "Anthropic's tools": (
        {
            "messages": [
                A,
                {"role": "assistant", "content": [dict(type="tool_use", id="t1", name="height", input=ARGUMENTS)]},
                {"role": "user", "content": [dict(type="tool_result", tool_use_id="t1", content=json.dumps(RESULT))]},
                D,
            ],
            "tools": [{"name": "height", "description": FUNCTION["description"], "input_schema": SCHEMA}],
        },
        CALLED,
    ),
    "Anthropic's reasoning": (
        {"messages": [A, B | {"content": [dict(type="thinking", thinking="Hm.", signature="x y z."), typed(LAST)]}]},
        turn("user", ASKED) + target(f"<think>Hm.</think>{LAST}"),
    ),
    "Gemini": (
        {
            "systemInstruction": {"role": "system", "parts": [bare(SYSTEM)]},
            "contents": with_parts([A, B, C, D], bare, "parts", "model"),
        },
        WITH_SYSTEM,
    ),
    "Gemini's tools": (
        {
            "contents": [
                {"role": "user", "parts": [bare(ASKED)]},
                {"role": "model", "parts": [{"functionCall": {"name": "height", "args": ARGUMENTS}}]},
                {"parts": [{"functionResponse": {"name": "height", "response": RESULT}}]},
                {"role": "model", "parts": [bare(LAST)]},
            ],
            "tools": [{"functionDeclarations": [FUNCTION]}],
        },
        CALLED,
    ),
    "Bedrock": (
        {
            "schemaVersion": "bedrock-conversation-2024",
            "system": [bare(SYSTEM)],
            "messages": with_parts([A, B, C, D], bare),
        },
        WITH_SYSTEM,
    ),
    "Bedrock's tools": (
        {
            "messages": [
                {"role": "user", "content": [bare(ASKED)]},
                {"role": "assistant", "content": [{"toolUse": dict(toolUseId="t1", name="height", input=ARGUMENTS)}]},
                {"role": "user", "content": [{"toolResult": {"toolUseId": "t1", "content": [{"json": RESULT}]}}]},
                {"role": "assistant", "content": [bare(LAST)]},
            ],
            "toolConfig": {
                "tools": [
                    {
                        "toolSpec": {
                            "name": "height",
                            "description": FUNCTION["description"],
                            "inputSchema": {"json": SCHEMA},
                        }
                    }
                ]
            },
        },
        CALLED,
    ),
}

SO_FAR = f"\n\nHuman: {ASKED}\n\nAssistant: {ANSWERED}\n\nHuman: {MORE}\n\nAssistant:"
FIRST_PAIR = [ONE, turn("user", ASKED) + target(WRONG)]
SECOND_PAIR = [LAST_ONLY, LAST_ONLY.replace(LAST, WRONG)]
PAIRS = {
    "UltraFeedback": (
        {
            "source": "evol_instruct",
            "instruction": ASKED,
            "models": ["m", "m", "m"],
            "completions": [scored(LAST, 5), scored(WRONG, 2), scored(ANSWERED, 8.5)],
            "correct_answers": ["None"],
            "incorrect_answers": ["None"],
        },
        FIRST_PAIR,
    ),
    "UltraFeedback, binarized": (
        {"prompt": ASKED, "prompt_id": "0a" * 32, "chosen": [A, B], "rejected": [A, X], "messages": [A, B]}
        | {"score_chosen": 8.5, "score_rejected": 2.0},
        FIRST_PAIR,
    ),
    "hh-rlhf": ({"chosen": f"{SO_FAR} {LAST}", "rejected": f"{SO_FAR} {WRONG}"}, SECOND_PAIR),
    "hh-rlhf with a prompt": ({"prompt": SO_FAR, "chosen": f" {LAST}", "rejected": f" {WRONG}"}, SECOND_PAIR),
    "LlamaFactory's ShareGPT": (
        {"conversations": sharegpt("human", ASKED)}
        | {"chosen": sharegpt("gpt", ANSWERED)[0], "rejected": sharegpt("gpt", WRONG)[0]},
        FIRST_PAIR,
    ),
    "LlamaFactory's Alpaca": ({"instruction": ASKED, "input": "", "chosen": ANSWERED, "rejected": WRONG}, FIRST_PAIR),
    "a prompt that is repeated loosely": ({"prompt": f"{ASKED}\n", "chosen": [A, B], "rejected": [A, X]}, FIRST_PAIR),
    "sides as JSON": (
        {"chosen": json.dumps({"messages": [A, B]}), "rejected": json.dumps({"messages": [A, X]})},
        FIRST_PAIR,
    ),
    "strings for a chat model": ({"prompt": ASKED, "chosen": ANSWERED, "rejected": WRONG}, FIRST_PAIR),
}


@pytest.fixture
def tokenizer():
    return byte_tokenizer()


def saved_as(rows):
    """The file's name and content in each format. A table's cell holds a list as JSON."""
    yield "a.jsonl", lines(*rows)
    yield "a.json", json.dumps(rows, indent=2)
    cells = [[json.dumps(cell) if isinstance(cell, list | dict) else cell for cell in row.values()] for row in rows]
    yield "a.csv", table([list(rows[0]), *cells])
    yield "typed.csv", table([[f"{name[0].upper()}{name[1:]} " for name in rows[0]], *cells])
    try:
        content = parquet({name: [row[name] for row in rows] for name in rows[0]})
    except pyarrow.ArrowException:  # such as a content that is text in one message and a list in the next
        return
    yield "a.parquet", content


@pytest.mark.parametrize("layout", CHATS)
def test_a_chat_is_the_same_in_each_layout_and_format(tokenizer, capsys, layout):
    row, expected = CHATS[layout]
    for name, content in saved_as([row, row]):
        assert shown(tokenizer, content, name=name) == [expected] * 2, name
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize("layout", PAIRS)
def test_a_pair_is_the_same_in_each_layout_and_format(tokenizer, capsys, layout):
    row, expected = PAIRS[layout]
    for name, content in saved_as([row, row]):
        loader = ExampleLoader(PairEncoder(ExampleArgs(), tokenizer, 5000, PromptSettings()))
        samples = loader.load(find_files(written(name, content), loader.data, "data.path"))
        assert marked(tokenizer, samples) == expected * 2, name
        assert not loader.report.warnings
        assert shown(tokenizer, content, name=name) == expected[:1] * 2
    assert "warning" not in capsys.readouterr().err


def test_medmcqa_keeps_its_explanation_out_of_the_prompt(tokenizer, capsys):
    def row(answer):
        options = dict(opa="Oak", opb="Fern", opc="Moss", opd="Pine")
        about = dict(
            choice_type="single", exp=PASSAGE, subject_name="Botany", topic_name="Trees of the Temperate North"
        )
        return {"id": f"e9ad821a-c438-{answer}", "question": ASKED, **options, "cop": answer, **about}

    for name, content in saved_as([row(0), row(3)]):
        first, last = shown(tokenizer, content, name=name)
        assert first.startswith("<turn>user ") and ASKED in first and PASSAGE not in first
        assert first.endswith(target("A. Oak")) and last.endswith(target("D. Pine"))
    assert "warning" not in capsys.readouterr().err


def oasst(own, parent, text, rank=None, **changes):
    role = "prompter" if text in (ASKED, MORE) else "assistant"
    about = dict(lang="en", review_result=True, deleted=False, rank=rank, message_tree_id="a", tree_state="ready")
    return dict(message_id=own, parent_id=parent, user_id="u-1", text=text, role=role) | about | changes


TREE = [
    oasst("a", None, ASKED),
    oasst("x", "a", WRONG, 1),
    oasst("b", "a", ANSWERED, 0),
    oasst("c", "b", MORE),
    oasst("spam", "c", "Buy now.", deleted=True),
    oasst("d", "c", LAST, 0),
    oasst("unanswered", "d", MORE),
]


def test_oassts_table_gives_the_best_replies_in_any_order_of_its_rows(tokenizer, capsys):
    for rows in (TREE, random.Random(0).sample(TREE, len(TREE))):
        for name, content in saved_as(rows):
            assert shown(tokenizer, content, name=name) == [TWO], name
    assert "warning" not in capsys.readouterr().err


def test_a_reply_is_learned_once_however_many_branches_follow_it(tokenizer):
    rows = [*TREE, oasst("c2", "b", MORE), oasst("d2", "c2", LAST), oasst("c3", "x", MORE), oasst("d3", "c3", LAST)]
    assert sorted(shown(tokenizer, rows)) == sorted([TWO, LAST_ONLY, LAST_ONLY.replace(ANSWERED, WRONG)])


def test_oassts_trees_are_read_as_its_table_is(tokenizer):
    def nested(row):
        return row | {"replies": [nested(each) for each in TREE if each["parent_id"] == row["message_id"]]}

    assert shown(tokenizer, [{"message_tree_id": "a", "prompt": nested(TREE[0])}]) == [TWO]


def test_messages_are_joined_by_their_conversation_and_position(tokenizer):
    places = [(1, 10, D), (2, 1, A), (1, 1, A), (1, 9, C), (2, 2, B), (1, 2, B)]
    rows = [{"conversation_id": chat_id, "turn": place} | message for chat_id, place, message in places]
    for name, content in saved_as(rows):
        assert shown(tokenizer, content, name=name) == [TWO, ONE], name


@pytest.mark.parametrize(
    ("rows", "problem"),
    [
        ([{"role": m["role"], "text": m["content"]} for m in (A, B)], "no column says which chat it belongs to"),
        (TREE[1:], "line 1: its parent_id is 'a', which no row of this file has"),
        ([*TREE, TREE[1]], "'message_id' must differ in every row"),
        ([{"messages": [A, B], "loss_mask": [0, 1, 1]}], "has 3 values, and needs one for each message"),
        ([{"messages": [A, B | {"loss_weight": 0.5}]}], "loss_weight is neither 0 nor 1 in 1 example"),
        ([{"contents": [{"role": "user", "parts": [{"fileData": {"fileUri": "a.png"}}]}]}], "Only text is read"),
    ],
)
def test_what_has_no_one_reading_is_refused(tokenizer, rows, problem):
    with pytest.raises(UsageError, match=problem):
        shown(tokenizer, rows)
