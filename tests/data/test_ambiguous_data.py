"""Data that could be meant in two ways is refused, and each fix in the message works as it is printed."""

import re
import shlex
from pathlib import Path

import pytest
from conftest import instructions, sentences, write_rows
from data_helpers import byte_tokenizer, load, shown, sources
from helpers import table, written

from args import UsageError

SCHEMA = "CREATE TABLE trees (name TEXT, height INTEGER)"
SQL = {"question": "How many trees are there?", "answer": "SELECT COUNT(*) FROM trees"}


@pytest.fixture
def preview(optimist, base):
    byte_tokenizer()

    def call(*words, status=0):
        return optimist("finetune", base, "--tokenizer_dir", "bytes", *words, "--preview", 9, status=status)

    return call


def fixes(refusal):
    """The flags after each meaning, as a shell would divide them."""
    return [shlex.split(flags) for flags in re.findall(r"^  [^:]+: (--.*)$", refusal, re.MULTILINE)]


@pytest.mark.parametrize("column", ["schema", "Table definition", "it's DDL", "sql_context"])
def test_text_with_no_role_is_shown_or_left_out_as_the_user_says(preview, column):
    data = ["--data.path", write_rows("a.jsonl", [SQL | {column: SCHEMA}] * 3)]
    refusal = preview(*data, status=2)
    assert f"would never see the text in {column!r}, first in a.jsonl, line 1" in refusal
    show, leave_out = fixes(refusal)
    assert SCHEMA in preview(*data, *show) and SCHEMA not in preview(*data, *leave_out)
    assert "warning" not in preview(*data, *leave_out)


def test_several_columns_are_shown_after_the_input_that_was_there(preview):
    row = SQL | {"context": "In SQLite.", "schema": SCHEMA, "evidence": "A tree is a row of the table."}
    data = ["--data.path", write_rows("a.jsonl", [row] * 3)]
    said = preview(*data, *fixes(preview(*data, status=2))[0])
    assert said.index("In SQLite.") < said.index(SCHEMA) < said.index(row["evidence"]) < said.index("⟦SELECT")


@pytest.mark.parametrize(
    "extra",
    [
        {"id": "3f2a-77", "url": "https://example.com/a?b=1", "source": "Field notes of the park service, volume 2"},
        {"difficulty": "very hard", "tags": ["sql", "counting rows in a table"], "created": "2024-05-01 10:00"},
        {"metadata": {"note": "Written on a rainy day, and checked twice."}, "tokens": 12, "reviewed": True},
        {"prompt_copy": SQL["question"], "formatted": f"Q: {SQL['question']}\nA: {SQL['answer']}"},
    ],
)
def test_ids_tags_and_copies_pass_in_silence(capsys, extra):
    tokenizer = byte_tokenizer()
    assert shown(tokenizer, [SQL | extra] * 2) == shown(tokenizer, [SQL] * 2)
    assert not capsys.readouterr().err


@pytest.mark.parametrize("column", ["label", "correct", "is_correct"])
@pytest.mark.parametrize("keys", [("instruction", "output"), ("prompt", "completion")])
def test_a_boolean_beside_a_yes_or_no_is_not_taken_for_a_verdict(preview, column, keys):
    rows = [[*keys, column], ["Is oak a tree?", "Yes", "TRUE"], ["Is moss a tree?", "No", "FALSE"]]
    data = ["--data.path", written("a.csv", table(rows))]
    leave_out, keep = fixes(preview(*data, status=2))
    assert "moss" not in preview(*data, *leave_out) and "⟦No<end>⟧" in preview(*data, *keep)


@pytest.mark.parametrize("column", ["label", "kto_tag"])
def test_ktos_undesirable_replies_are_left_out_and_counted(capsys, column):
    rows = [{"prompt": "2+2?", "completion": text, column: text == "Four."} for text in ("Four.", "Five.")]
    assert len(load(byte_tokenizer(), rows)) == 1
    assert "left out 1 example whose replies are all marked" in capsys.readouterr().out


@pytest.mark.parametrize("other", ["a.jsonl", "./folder/../a.jsonl", "link.jsonl", "*.jsonl"])
def test_both_recipes_refuse_to_validate_on_the_training_files(run, tune, other):
    write_rows("a.jsonl", [row | {"text": row["output"]} for row in instructions(30)])
    Path("folder").mkdir()
    Path("link.jsonl").symlink_to("a.jsonl")
    for recipe in (run, tune):
        said = recipe("run", f"--data.path a.jsonl --data.val_path {other} --data.split null", status=2)
        assert "data.val_path has the very files of data.path" in said and not Path("run").exists()


SKIPPED = {
    "code beside its README": (
        {"README.md": "A library. " * 200, **{f"src/m{n}.py": f"def f{n}():\n    pass\n" for n in range(20)}},
        "20 documents",
    ),
    "a few rows beside many": (
        {"few.jsonl": '{"text": "a b"}\n' * 20, "many.json": "[" + ",".join(['{"text": "c d"}'] * 2000) + "]"},
        "2,000 documents",
    ),
}


@pytest.mark.parametrize("case", SKIPPED)
def test_a_folder_whose_skipped_files_outweigh_the_rest_is_refused(optimist, case):
    byte_tokenizer()
    files, documents = SKIPPED[case]
    for name, content in files.items():
        written(f"my data/{name}", content)
    prepare = ["prepare", "--tokenizer_dir", "bytes"]
    refusal = optimist(*prepare, "--data.path", "my data", status=2)
    assert "more data in files that would be skipped" in refusal
    assert documents in optimist(*prepare, *fixes(refusal)[0])


def test_images_and_a_small_script_do_not_outweigh_the_text():
    written("data/a.txt", "Some text. " * 20)
    written("data/cover.png", b"\x89PNG\0" * 1000)
    written("data/clean.py", "print()\n")
    assert [source.path.name for source in sources("data")] == ["a.txt"]


def test_a_presets_length_may_cut_only_a_few_examples(optimist, base):
    def rows(long):
        texts = sentences(40)
        return [{"instruction": text[:9], "output": "word " * (900 if n < long else 2)} for n, text in enumerate(texts)]

    byte_tokenizer()
    preset = ["finetune", base, "--config", "finetune/qwen2.5-7b-lora", "--tokenizer_dir", "bytes", "--preview"]
    preset += ["--model_config.block_size", 8192, "--data.path"]
    assert "truncated the end of 2 examples" in optimist(*preset, write_rows("few.jsonl", rows(2)))
    refusal = optimist(*preset, write_rows("many.jsonl", rows(3)), status=2)
    assert "is 2,048, which would cut 3 of 40 examples" in refusal
    lengthen, cut = fixes(refusal)
    assert "truncated" not in optimist(*preset, "many.jsonl", *lengthen)
    assert "truncated" in optimist(*preset, "many.jsonl", lengthen[0], int(lengthen[1]) - 1)
    assert "truncated the end of 3 examples" in optimist(*preset, "many.jsonl", *cut)


@pytest.mark.parametrize(
    "command",
    [
        "pretrain --size 100K",
        "pretrain --model_name pythia-14m --model_config.n_layer 1",
        "pretrain --initial_checkpoint_dir BASE",
        "finetune BASE",
        "finetune BASE --config finetune/smollm2-135m-lora",
    ],
)
def test_only_the_demo_has_built_in_data_and_a_plan_needs_none(optimist, base, command):
    words = command.replace("BASE", str(base)).split()
    assert "data.path is not set" in optimist(*words, "--out_dir", "run", status=2) and not Path("run").exists()
    assert "would fail" not in optimist("plan", *words, "--train.max_steps", 10)


def test_a_run_that_began_on_such_data_can_still_be_resumed(tune, monkeypatch):
    flags = f"--data.path {write_rows('a.jsonl', [row | {'schema': SCHEMA} for row in instructions(30)])}"
    with monkeypatch.context() as as_a_release:
        as_a_release.setattr("optimist.data.finetune.loader.check_columns", lambda *_: None)
        tune("run", f"{flags} --train.max_time 1e-9", status=75)
    assert "The run goes on as it began" in tune("run", f"{flags} --resume true")
    with pytest.raises(UsageError, match="would never see"):
        load(byte_tokenizer(), Path("a.jsonl").read_text())
