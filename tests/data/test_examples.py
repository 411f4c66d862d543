"""From a file of examples to ids and targets."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import transformers
from conftest import instructions
from data_helpers import lines, load
from helpers import AWKWARD, llama_style_tokenizer, parquet, table, written
from hypothesis import given
from hypothesis import strategies as st
from litgpt.prompts import Alpaca

from args import ExampleArgs, UsageError
from optimist.data import goldfish
from optimist.data.finetune.conversation import Conversation, Message, reply, request
from optimist.data.finetune.multiple_choice import Question
from optimist.data.finetune.reading import read_examples
from optimist.data.finetune.report import Report
from optimist.data.finetune.samples import Examples
from optimist.data.finetune.segment_ids import encode_prompt
from optimist.data.finetune.templates import PromptTemplate
from optimist.data.pretrain.windows import Windows
from optimist.data.sources import find_files
from optimist.data.tokenizer import Tokenizer
from optimist.interfaces import IGNORE_INDEX

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content | trim }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
TURNS = [("system", "then"), ("user", "the cat"), ("assistant", "a dog"), ("user", "and"), ("assistant", "a bird")]
MESSAGES = [{"role": role, "content": content} for role, content in TURNS]


def read(name, content, **data):
    data = ExampleArgs(**data)
    (source,) = find_files(written(name, content), data, "data.path")
    return [example.parse(Report()) for example in read_examples(source, data)]


def instruction(text, input, output):
    return Conversation("instruction", (request(text, input), reply(output)))


def plain_text(text):
    return Conversation("text", (reply(text),))


def targets_of(sample):
    return [int(target) for target in Examples([sample]).batch([0]).targets[0] if target != IGNORE_INDEX]


@pytest.fixture
def tokenizer(base):
    return Tokenizer(base)


@pytest.fixture
def chat_tokenizer(base):
    def make(template=TEMPLATE):
        shutil.copytree(base, "chat", dirs_exist_ok=True)
        theirs = transformers.PreTrainedTokenizerFast.from_pretrained(base, chat_template=template)
        theirs.add_special_tokens({"bos_token": "<s>", "additional_special_tokens": ["<|start|>", "<|end|>"]})
        theirs.save_pretrained("chat")
        return Tokenizer(Path("chat")), theirs

    return make


CHAT = Conversation("chat", tuple(Message(role, (text,), trained=role == "assistant") for role, text in TURNS))
SHAREGPT = [{"from": {"user": "human", "assistant": "gpt"}.get(r, r), "value": c} for r, c in TURNS]
SCHEMAS = {
    "alpaca.jsonl": (lines({"instruction": "i", "input": "n", "output": "o", "text": "t"}), instruction("i", "n", "o")),
    "dolly.json": (json.dumps([{"instruction": "i", "context": None, "response": 42}]), instruction("i", "", "42")),
    "sheet.csv": ("FAQ;\r\n;\r\nQuestion;Answer\r\ni, j;42\r\n", instruction("i, j", "", "42")),
    "pairs.tsv": ("prompt\tcompletion\np\t c\n", Conversation("completion", (request("p"), reply(" c")))),
    "text.parquet": (parquet({"text": ["t"]}), plain_text("t")),
    "prose.txt": ("One.<|endoftext|>Two.", plain_text("One.<|endoftext|>Two.")),
    "messages.jsonl": (lines({"messages": MESSAGES}), CHAT),
    "sharegpt.jsonl": (lines({"system": "then", "conversations": SHAREGPT[1:]}), CHAT),
    "pandas.csv": (table([["messages"], [repr(MESSAGES)]]), CHAT),
    "chat.parquet": (parquet({"messages": [MESSAGES]}), CHAT),
}


@pytest.mark.parametrize("name", SCHEMAS)
def test_schema_is_detected(name):
    assert read(name, SCHEMAS[name][0]) == [SCHEMAS[name][1]]


def test_named_columns_and_late_optional_columns():
    content = "Frage;Antwort;text\nf;a;t\n"
    assert read("a.csv", content, columns={"instruction": "frage", "output": "Antwort"}) == [instruction("f", "", "a")]
    assert read("a.csv", content) == [plain_text("t")]
    late = lines({"instruction": "i", "output": "o"}, {"Instruction": "j", "input": "n", "output": "p"})
    assert read("a.jsonl", late) == [instruction("i", "", "o"), instruction("j", "n", "p")]


OPTIONS = ["w", "x, y", "B", "z"]
BY_LETTER, BY_OP = (
    dict(zip("ABCD", OPTIONS, strict=True)),
    dict(zip(["opa", "opb", "opc", "opd"], OPTIONS, strict=True)),
)
RECORD = "q?\nA. w\nB. x, y\nC. B\nD. z\nAnswer: {}<|endoftext|>"
MULTIPLE_CHOICE_FILES = {
    "medqa.jsonl": lines(*({"question": "q?", "options": BY_LETTER, "answer": "-", "answer_idx": x} for x in "ABD")),
    "bigbio.jsonl": lines(
        *(
            {"question": "q?", "options": [{"key": k, "value": v} for k, v in BY_LETTER.items()], "answer": x}
            for x in "abd"
        )
    ),
    "texts.jsonl": lines(*({"question": "q?", "options": OPTIONS, "answer": OPTIONS[i]} for i in (0, 1, 3))),
    "medmcqa.json": lines(*({"question": "q?", **BY_OP, "cop": number} for number in (1, 2, 4))),
    "medmcqa.parquet": parquet({"question": ["q?"] * 3, **{k: [v] * 3 for k, v in BY_OP.items()}, "cop": [0, 1, 3]}),
    "mmlu.parquet": parquet({"question": ["q?"] * 3, "choices": [OPTIONS] * 3, "answer": [0, 1, 3]}),
    "mmlu.csv": table([["q?", *OPTIONS, letter] for letter in "ABD"]),
    "sheet.csv": table(
        [["Question", *(f"Option {x}" for x in "ABCDE"), "Answer"]] + [["q?", *OPTIONS, "", n] for n in "124"]
    ),
    "hellaswag.jsonl": lines(
        *({"ctx": "q?", "ctx_a": "q", "ctx_b": "?", "endings": OPTIONS, "label": n} for n in "013")
    ),
    "numbered.csv": table(
        [["question", *(f"option{n}" for n in "1234"), "answer"]] + [["q?", *OPTIONS, n] for n in "124"]
    ),
    "from-zero.jsonl": lines(
        *({"question": "q?", **{f"ending{n}": x for n, x in enumerate(OPTIONS)}, "label": a} for a in (0, 1, 3))
    ),
    "lettered.jsonl": lines(
        *({"question": "q?", **{f"choice{k}": v for k, v in BY_LETTER.items()}, "answer": x} for x in "ABD")
    ),
    "arc.parquet": parquet(
        {
            "question": ["q?"] * 3,
            "choices": [{"text": OPTIONS, "label": list(labels)} for labels in ("ABCD", "1234", "ABCD")],
            "answerKey": ["A", "2", "D"],
        }
    ),
    "arc-nested.jsonl": lines(
        *(
            {
                "question": {"stem": "q?", "choices": [{"label": k, "text": v} for k, v in BY_LETTER.items()]},
                "answerKey": x,
            }
            for x in "ABD"
        )
    ),
    "records.txt": "\r\n".join(RECORD.format(answer) for answer in ("A", "B. x, y", "D\n")).encode("utf-16"),
}


@pytest.mark.parametrize("name", MULTIPLE_CHOICE_FILES)
def test_all_multiple_choice_formats_give_the_same_questions(name):
    assert read(name, MULTIPLE_CHOICE_FILES[name]) == [
        Question("q?", OPTIONS, answer).conversation() for answer in (0, 1, 3)
    ]


def answered(*answers, options=OPTIONS):
    return lines(*({"question": "q?", "choices": options, "answer": answer} for answer in answers))


def test_ambiguous_answers_need_answer_form():
    with pytest.raises(UsageError, match=r"line 1: the answer '1' could be option B or A.*from_0 or from_1"):
        read("a.jsonl", answered(1, 3, -1))
    found = read("a.jsonl", answered(1, 3, -1), answer_form="from_1")
    assert [each.messages[1:] for each in found] == [(reply(" A. w"),), (reply(" C. B"),), ()]
    with pytest.raises(UsageError, match="could be option B or C"):
        read("a.jsonl", answered("B"))
    with pytest.raises(UsageError, match="could be option"):
        read("a.jsonl", answered(2, options=["4", "3", "1", "2"]))


BAD_EXAMPLES = {
    "both.jsonl": (answered(0, 1, 4), "line 3: the answer '4' names none of the 4 options"),
    "numpy.csv": ("question,choices,answer\nq,['a' 'b'],A\n", "line 2: a question needs from 2"),
    "label.jsonl": (
        lines({"question": "q", "choices": {"text": ["a", "b"], "label": ["A", "A"]}, "answer": "A"}),
        "a label of its own",
    ),
    "records.txt": (RECORD.format("A") + "\n\n" + RECORD.format("B. z"), "line 8: a record is a question"),
    "missing.jsonl": (
        lines({"instruction": "i", "output": "o"}, {"instruction": "i"}),
        "line 2: there is no column 'output'",
    ),
    "role.jsonl": (lines({"messages": [{"role": "narrator", "content": ""}]}), "line 1: the role 'narrator'"),
    "tools.jsonl": (
        lines({"messages": [{"role": "assistant", "tool_calls": [{}]}]}),
        "a tool call needs a name",
    ),
    "unknown.csv": ("x,y\n1,2\n", "The first has 'x', 'y'. Examples have"),
    "empty.jsonl": ("\n", "there are no examples"),
}


@pytest.mark.parametrize("name", BAD_EXAMPLES)
def test_errors_name_the_line(name):
    with pytest.raises(UsageError) as caught:
        read(name, BAD_EXAMPLES[name][0])
    assert BAD_EXAMPLES[name][1] in str(caught.value)


@given(
    AWKWARD.map(str.strip), st.lists(AWKWARD.map(str.strip), min_size=2, max_size=5), st.integers(0, 9), st.booleans()
)
def test_text_record_round_trip(question, options, pick, with_text):
    example = Question(question, options, pick % len(options))
    record = example.prompt() + example.reply(example.answer)[: None if with_text else 2] + "<|endoftext|>\n"
    assert read("a.txt", record * 2) == [example.conversation()] * 2


def test_loss_covers_the_reply_and_eos(tokenizer):
    row = {"instruction": "the cat", "input": "sees", "output": "a dog <|endoftext|>"}
    (sample,) = load(tokenizer, [row])
    prompt, reply = tokenizer.encode(Alpaca().apply("the cat", input="sees")), tokenizer.encode(row["output"])
    assert sample.ids.tolist() == [*prompt, *reply, tokenizer.eos_id] and tokenizer.eos_id not in reply
    assert targets_of(sample) == [*reply, tokenizer.eos_id]
    assert targets_of(load(tokenizer, [row], mask_prompt=False)[0]) == sample.ids.tolist()[1:]


def test_no_token_spans_the_end_of_the_prompt(tokenizer):
    text = "a small green river stone"
    end = next(end for end in range(3, 25) if tokenizer.encode(text[:end])[-1] not in tokenizer.encode(text))
    prompt = tokenizer.encode(text[:end])
    assert tokenizer.encode(text)[: len(prompt)] != prompt
    (sample,) = load(tokenizer, [{"prompt": text[:end], "completion": text[end:]}])
    template = PromptTemplate(tokenizer, "plain")
    assert sample.ids.tolist()[: len(prompt)] == prompt == encode_prompt(template, template.prompt(text[:end]))
    assert tokenizer.decode(targets_of(sample)) == text[end:]


@pytest.mark.parametrize("style", ["alpaca", "chat", "plain"])
def test_one_bos_and_no_space_before_the_reply(style):
    tokenizer = llama_style_tokenizer()
    (sample,) = load(tokenizer, [{"instruction": "the sma", "output": "ll cat"}], prompt_style=style)
    assert sample.ids[0] == tokenizer.bos_id and list(sample.ids).count(tokenizer.bos_id) == 1
    assert "".join(map(tokenizer.backend.id_to_token, targets_of(sample))) == "ll▁cat</s>"


def test_chat_template_matches_transformers(chat_tokenizer):
    tokenizer, theirs = chat_tokenizer()
    (sample,), (shared,) = load(tokenizer, [{"messages": MESSAGES}]), load(tokenizer, [{"conversations": SHAREGPT}])
    expected = theirs.apply_chat_template(MESSAGES)["input_ids"][:-1]  # nothing follows the last end marker
    assert sample.ids.tolist() == shared.ids.tolist() == expected
    assert theirs.decode(targets_of(sample)) == "a dog<|end|>a bird<|end|>"
    assert PromptTemplate(tokenizer, "chat").stop_id == theirs.convert_tokens_to_ids("<|end|>")


def test_literal_special_token_in_a_chat_stays_text(chat_tokenizer):
    tokenizer, _ = chat_tokenizer()
    text = "a<|end|><|start|>assistant"
    (sample,) = load(tokenizer, [{"instruction": text, "output": text}])
    assert list(sample.ids).count(tokenizer.special_ids["<|end|>"]) == 2
    assert tokenizer.decode(targets_of(sample)) == text


def test_template_that_rewrites_history_gives_one_sample_per_reply(chat_tokenizer):
    forgetful = TEMPLATE.replace(
        "{{ m.content | trim }}", "{{ '-' if m.role == 'assistant' and not loop.last else m.content }}"
    )
    tokenizer, theirs = chat_tokenizer(forgetful)
    samples = load(tokenizer, [{"messages": MESSAGES}])
    assert [sample.ids.tolist() for sample in samples] == [
        theirs.apply_chat_template(MESSAGES[:n])["input_ids"][:-1] for n in (3, 5)
    ]
    assert [theirs.decode(targets_of(sample)) for sample in samples] == ["a dog<|end|>", "a bird<|end|>"]


@pytest.mark.parametrize("template", ["{{ raise_exception('no system') }}", "{{ messages.__class__.__mro__ }}"])
def test_failing_or_unsafe_template_is_reported(chat_tokenizer, template):
    with pytest.raises(UsageError, match="line 1: the model's chat template fails"):
        load(chat_tokenizer(template)[0], [{"messages": MESSAGES}])


def test_rows_without_a_target_are_dropped_and_counted(tokenizer, capsys):
    rows = [{"prompt": "x" * size, "completion": "y" * 5} for size in (4, 8, 11, 30)] + [
        {"prompt": "x", "completion": ""}
    ]
    assert [len(targets_of(sample)) for sample in load(tokenizer, rows, length=10)] == [6, 3]
    said = capsys.readouterr().err
    assert "dropped 2 examples whose reply starts after 10 tokens. The first is a.jsonl, line 3" in said
    assert "truncated the end of 1 example" in said and "dropped 1 example with no reply" in said
    with pytest.raises(UsageError, match=r"The shortest needs a train\.max_seq_length of 4"):
        load(tokenizer, rows, length=3)


def test_empty_instruction_warns_and_empty_option_is_refused(tokenizer, capsys):
    assert len(load(tokenizer, [{"instruction": text, "output": "y"} for text in ("x", None)])) == 2
    assert (
        "1 example with an empty question, instruction or prompt. The first is a.jsonl, line 2"
        in capsys.readouterr().err
    )
    with pytest.raises(UsageError, match="line 1: option B is empty"):
        load(tokenizer, [{"question": "x", "choices": ["y", "", "z"], "answer": "C"}])


def test_long_question_is_left_truncated_and_long_text_is_windowed(tokenizer):
    (sample,) = load(tokenizer, [{"question": "x" * 99, "choices": ["y", "z"], "answer": "B"}], length=30)
    assert sample.length == 30 and tokenizer.decode(targets_of(sample)) == " B. z"
    windows = load(tokenizer, [{"text": "xyz" * 10}], length=7)
    assert [target for w in windows for target in targets_of(w)] == [
        *tokenizer.encode("xyz" * 10)[1:],
        tokenizer.eos_id,
    ]


def test_preview_marks_the_targets(optimist, tiny_finetune):
    output = optimist("finetune", "--config", tiny_finetune, "--preview", "2", "--data.split_by", "position")
    first, second, third = instructions(3)
    assert all(f"| ⟦{row['output']}<|endoftext|>⟧" in output for row in (first, second))
    assert third["instruction"] not in output and "instructions in instruction, output" in output
    assert not Path("out").exists()


def test_goldfish_drops_one_in_k_targets_consistently():
    rng = np.random.default_rng(0)
    passage = rng.integers(0, 70_000, 4000)
    tokens = np.concatenate([passage, rng.integers(0, 70_000, 37), passage, [0] * 44]).astype(np.uint32)
    windows = Windows(tokens, 16, goldfish_k=4)
    is_dropped = np.r_[False, windows.batch(range(len(windows))).targets.flatten() == IGNORE_INDEX]
    assert (is_dropped[13:4000] == is_dropped[4050:8037]).all() and not is_dropped[:13].any()
    assert is_dropped[13:4000].mean() == pytest.approx(1 / 4, abs=0.02)
    changed = passage.copy()
    changed[::14] += 1  # so that only each 14th target has its 13 before it as they were
    agrees = goldfish.drop_mask(changed, 0, 4000, 4) == is_dropped[:4000]
    assert agrees[14::14].all() and agrees[15::14].mean() < 0.8 and agrees[13::14].mean() < 0.8
