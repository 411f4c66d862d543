"""Examples are tokenized once, in worker processes, into files that are checked when they are opened."""

import os
from pathlib import Path

import pytest
from conftest import questions, sentences
from data_helpers import byte_tokenizer, chat, lines, load, loader_for
from helpers import written

from args import UsageError
from optimist.data import parallel
from optimist.data.finetune import loader
from optimist.data.finetune.dataset import load_example_data
from optimist.data.sources import find_files

ROWS = [{"messages": chat(text, text[:9]), "note": "n" * (n % 7 == 3)} for n, text in enumerate(sentences(60))]


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(loader, "CHUNK_EXAMPLES", 4)
    monkeypatch.setattr(parallel, "_count_workers", lambda: 2)


def test_workers_keep_the_order_and_are_other_processes(small_chunks):
    found = list(parallel.map_in_order(lambda item: (item, os.getpid()), range(30)))
    assert [item for item, _ in found] == list(range(30)) and found[-1][1] != os.getpid()


def test_workers_give_each_rows_ids_and_count_all_warnings(small_chunks, capsys):
    tokenizer = byte_tokenizer()
    for row, sample in zip(ROWS, load(tokenizer, ROWS), strict=True):
        asked, answered = (message["content"] for message in row["messages"])
        assert tokenizer.decode(sample.ids.tolist()) == f"user {asked}assistant {answered}"
        assert tokenizer.decode(sample.ids[sample.is_target].tolist(), with_specials=True) == f"{answered}<end>"
    assert "not read: note" in capsys.readouterr().out
    with pytest.raises(UsageError, match=r"'correct' is false in 9 examples, first in a\.jsonl, line 4"):
        load(tokenizer, [row | {"correct": not row["note"]} for row in ROWS])
    with pytest.raises(UsageError, match="line 41: the role 'x'"):
        load(tokenizer, [*ROWS[:40], {"messages": chat("a", role="x")}, *ROWS])


def test_questions_keep_their_options_across_chunks(small_chunks):
    tokenizer, rows = byte_tokenizer(None), questions(30)
    found = load_example_data(
        loader_for(tokenizer, path=written("q.jsonl", lines(*rows)), split="1,1", split_by="position")
    )
    for row, (prompt, options, answer) in zip(rows[15:], found.validation[""].multiple_choice().questions, strict=True):
        assert tokenizer.decode(prompt.tolist()).startswith(row["question"]) and "ABCD"[answer] == row["answer"]
        assert [tokenizer.decode(option.tolist())[4:] for option in options] == row["choices"]


@pytest.mark.parametrize("name", ["tokens.bin", "is_target.bin", "samples.bin", "examples.bin", "manifest.json"])
def test_a_cache_is_reused_until_it_is_damaged(name):
    tokenizer, path = byte_tokenizer(), written("a.jsonl", lines(*ROWS))

    def contents():
        made = loader_for(tokenizer, cache_dir="cache")
        samples = made.load(find_files(path, made.data, ""))
        (file,) = Path("cache/examples").glob(f"*/{name}")
        return [(each.ids.tolist(), each.is_target.tolist()) for each in samples], file, file.stat().st_mtime_ns

    expected, file, written_at = contents()
    assert contents() == (expected, file, written_at)
    content = bytearray(original := file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)
    assert contents()[0] == expected and file.read_bytes() == original


def test_a_resume_and_a_preview_tokenize_nothing_again(optimist, tune, tiny_finetune):
    optimist("finetune", "--config", tiny_finetune, "--preview", "--data.cache_dir", "cache")
    tune("run", "--data.cache_dir cache --train.max_time 1e-9", status=75)
    tune("run", "--data.cache_dir cache --resume true")
    assert len(list(Path("cache/examples").glob("*/manifest.json"))) == 1
