"""Readers, the tokenizer, the token cache and the stream."""

import csv
import gzip
import json
import os
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from conftest import sentences, write_jsonl
from helpers import AWKWARD, llama_style_tokenizer, parquet, table, written
from hypothesis import given
from hypothesis import strategies as st

from args import DataArgs, UsageError
from optimist.data import readers
from optimist.data import token_cache as cache
from optimist.data.corpus import split_bounds
from optimist.data.readers import decoding
from optimist.data.readers.decoding import zstd
from optimist.data.sampler import IGNORE_INDEX, Sampler, Windows, permute
from optimist.data.sources import find_files, standard_library
from optimist.data.token_cache import pieces
from optimist.data.tokenizer import Tokenizer, train_tokenizer

TEXTS = ["The café is naïve.\nA second line.", "日本語 and \u2028 emoji 🙂", 'He said "<|endoftext|>".']
JSONL = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in TEXTS)


def sources(path, **data):
    return find_files(str(path), DataArgs(**data), "data.path")


def documents(path, **data):
    return ["".join(document) for source in sources(path, **data) for document in readers.read_documents(source)]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    return train_tokenizer(sources(write_jsonl(folder / "a.jsonl", sentences(50))), 320, folder)


SAME_RECORDS = {
    "plain.jsonl": JSONL,
    "mark.jsonl": JSONL.encode("utf-8-sig"),
    "wide.jsonl": JSONL.replace("\n", "\r\n").encode("utf-16"),
    "blank lines.jsonl": "\n" + JSONL.replace("\n", "\n \n"),
    "unfinished.JSONL": JSONL.rstrip(),
    "case.ndjson": JSONL.replace('"text"', '"Text"'),
    "list.json": json.dumps([{"text": text} for text in TEXTS], indent=2),
    "list.jsonl": json.dumps([{"text": text} for text in TEXTS]),
    "lines.json": JSONL,
    "padded.csv": "id, text\n" + "".join(f"1, {table([[text]], quoting=csv.QUOTE_ALL)}" for text in TEXTS),
    "wrapped.json": json.dumps({"version": 1, "data": [{"text": text} for text in TEXTS]}),
    "a.csv": table([["id", "text"], *enumerate(TEXTS)]),
    "one column.csv": table([["Text"], *zip(TEXTS)], delimiter=";"),
    "excel.csv": ("sep=;\r\n" + table([["id", " TEXT "], *enumerate(TEXTS)], delimiter=";")).encode("utf-8-sig"),
    "titled.csv": table([["My texts", "", ""], [], ["id", "text", ""], *([1, t, ""] for t in TEXTS), ["", "", ""]]),
    "joined.csv": "".join("\ufeff" + table([["id", "text"], [1, text]]) for text in TEXTS),
    "unicode text.tsv": table([["text", "id"], *zip(TEXTS, "123", strict=True)], delimiter="\t").encode("utf-16"),
    "a.jsonl.gz": gzip.compress(JSONL.encode()),
    "frames.jsonl.zst": zstd.compress(JSONL.encode()[:30]) + zstd.compress(JSONL.encode()[30:]),
    "[é].parquet": parquet({"id": [1, 2, 3], "TEXT": TEXTS}),
    "a.parquet.gz": gzip.compress(parquet({"text": TEXTS})),
}


@pytest.mark.parametrize("name", SAME_RECORDS)
def test_every_form_gives_the_same_records(name):
    assert documents(written(name, SAME_RECORDS[name])) == TEXTS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress, zstd.compress])
def test_a_text_file_is_one_document(encoding, pack):
    text = "\n\n".join(TEXTS * 2000)
    assert documents(written("a.txt", pack(text.replace("\n", "\r\n").encode(encoding)))) == [text]


BAD_FILES = {
    "broken.jsonl": (JSONL + '{"text": \n', "broken.jsonl, line 4: not valid JSON"),
    "column.jsonl": ('{"body": "x"}', "line 1: there is no column 'text'. Choose one with --data.text_column: 'body'"),
    "null.jsonl": (JSONL + '\n{"text": null}', "line 5: 'text' is null"),
    "half.jsonl": ('{"text": "\\ud83d"}', "line 1: 'text' holds half of a surrogate"),
    "strings.json": ('[\n"x"]', "line 2: not valid JSON (a record is one object"),
    "open.json": ('[{"text": "x"}', "the list is never closed"),
    "twice.jsonl": ('{"text": "x", "text": "y"}', "line 1: the key 'text' is set twice"),
    "cases.jsonl": ('{"Text": "x", "TEXT": "y"}', "could be any of 'Text', 'TEXT'"),
    "deep.json": ('{"text": ' + "[" * 100_000, "too deep"),
    "splits.json": ('{"train": [{"text": "x"}], "test": [{"text": "y"}]}', "'train', 'test' each hold records"),
    "latin.txt": (b"one\n" * 9000 + b"caf\xe9", "latin.txt, line 9001: this is not utf-8 text"),
    "unmarked.txt": ("text".encode("utf-16-le"), "--data.encoding"),
    "cut.txt.gz": (gzip.compress(JSONL.encode())[:-12], "cut short"),
    "cut.jsonl.zst": (zstd.compress(JSONL.encode())[:-5], "cut short"),
    "numbers.parquet": (parquet({"text": [1]}), "row 1: 'text' is of type int"),
    "cut.parquet": (parquet({"text": TEXTS})[:-9], "not a readable Parquet file"),
    "table.xlsx": ("PK", "Save it as CSV"),
    "comma.csv": ("id,text\n1,a\n2,b, c\n", "line 3: this row has 3 cells, and the header has 2"),
    "quote.tsv": ('id\ttext\n1\t"Oh" she said\n', "line 2: a cell starts with a quotation mark"),
    "open.csv": ('id,text\n1,"a\n2,b\n', "line 2: a cell starts with a quotation mark"),
    "nameless.csv": ("id;body\n1;a\n", "The first has 'id', 'body'. Choose one with --data.text_column"),
    "lookalike.csv": ("kind,body\nprose,a\ntext,b\nverse,c\n", "line 1: this full row is above line 3"),
    "twice.csv": ("text,text\na,b\n", "two columns are called 'text'"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_named_with_its_line(name):
    content, message = BAD_FILES[name]
    with pytest.raises(UsageError) as caught:
        documents(written(name, content))
    assert message in str(caught.value)


def test_a_named_encoding_and_column():
    path = written("a.jsonl", '{"body": "café"}'.encode("cp1252"))
    assert documents(path, encoding="cp1252", text_column="body") == ["café"]
    assert documents(written("b.txt.gz", gzip.compress("“naïve”".encode())), encoding="cp1252") == ["“naïve”"]
    assert documents(written("c.txt", "café".encode("utf-16-le")), encoding="utf-16-le") == ["café"]


def test_quotation_marks_may_be_text():
    assert documents(written("a.tsv", 'id\ttext\n1\t"Oh" she said\n2\t"No"\n'), quoted=False) == [
        '"Oh" she said',
        '"No"',
    ]


@given(st.lists(AWKWARD, min_size=1, max_size=6), st.sampled_from(",;\t|"), st.sampled_from([0, 1]), st.booleans())
def test_any_table_that_csv_writes_reads_back(texts, separator, quoting, has_title):
    rows = [["A title"], []] * has_title + [["other", "text"], *zip(texts[::-1], texts, strict=True)]
    assert documents(written("a.csv", table(rows, delimiter=separator, quoting=quoting))) == texts


@given(st.lists(AWKWARD, max_size=6), st.sampled_from([None, 0, 2]), st.booleans(), st.booleans(), st.integers(1, 40))
def test_any_json_reads_back_wherever_the_blocks_end(texts, indent, as_ascii, as_list, block):
    rows = [{"n": [-1.5e-7, None, True], "text": text} for text in texts]
    content = "\n".join(json.dumps(v, indent=indent, ensure_ascii=as_ascii) for v in ([rows] if as_list else rows))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoding, "BLOCK_CHARACTERS", block)
        assert documents(written("a.json", content)) == texts
        if as_list:
            with pytest.raises(UsageError, match="not valid JSON"):
                documents(written("a.json", content[: max(1, len(content) - block)]))


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "lines.csv"])
def test_a_record_beyond_the_limit_is_refused(monkeypatch, name):
    monkeypatch.setattr(decoding, "MAX_RECORD_CHARACTERS", 50_000)
    text = "word " * 40_000 if name != "lines.csv" else "word\n" * 40_000
    content = "\n" + json.dumps({"text": text}) if name == "a.jsonl" else table([["text"], [text]])
    with pytest.raises(UsageError, match="line 2: a record may have 50,000 characters"):
        documents(written(name, content))


def test_folders_and_globs(capsys):
    for name in ("c/b.txt", "c/a.txt", "c/deep/z.md", "c/.git/x.txt", "c/code.py"):
        written(name, name)
    assert documents("c") == ["c/a.txt", "c/b.txt", "c/deep/z.md"] and "code.py" in capsys.readouterr().err
    assert documents("c/**/*.py") == ["c/code.py"] and len(documents("c", format="text")) == 4
    for name, content in {"d/part.jsonl": JSONL, "d/README.md": "about", "d/dataset_info.json": "{}"}.items():
        written(name, content)
    assert documents("d") == TEXTS


def test_the_embedded_corpus_is_about_ten_megabytes():
    assert 6e6 < sum(source.path.stat().st_size for source in standard_library()) < 16e6


def test_each_document_ends_in_one_eos_and_its_spelling_stays_text(tokenizer):
    tokens = cache.tokenize(sources(write_jsonl(Path("a.jsonl"), ["", *TEXTS])), tokenizer, Path("cache"))
    assert list(np.flatnonzero(tokens.tokens == tokenizer.eos_id) + 1) == list(tokens.document_ends)
    assert [tokenizer.decode(ids.tolist()) for ids in np.split(tokens.tokens, tokens.document_ends[:-1])] == TEXTS


@pytest.mark.parametrize("style", ["byte-level", "llama"])
def test_a_long_file_has_the_tokens_of_its_whole_text(monkeypatch, tokenizer, style):
    monkeypatch.setattr(decoding, "BLOCK_CHARACTERS", 700)
    monkeypatch.setattr(cache, "CHARACTERS_AT_ONCE", 3000)
    tokenizer, prefix = (tokenizer, []) if style == "byte-level" else (llama_style_tokenizer(), [1])
    text = "\n\n   ".join(sentences(300, seed=1))
    found = cache.tokenize(sources(written("a.txt", text)), tokenizer, Path("cache")).tokens.tolist()
    assert len(found) > 5000 and found == [*prefix, *tokenizer.encode(text), tokenizer.eos_id]


@given(st.lists(st.text("cat dog\n.'s é1", min_size=100, max_size=400), max_size=6))
def test_pieces_tokenize_like_the_whole(tokenizer, blocks):
    cut = list(pieces(blocks, tokenizer.encode))
    assert [number for piece in cut for number in tokenizer.encode(piece)] == tokenizer.encode("".join(blocks))


def test_memory_does_not_grow_with_one_huge_file(monkeypatch, tokenizer):
    monkeypatch.setattr(cache, "CHARACTERS_AT_ONCE", 1 << 16)
    peaks = []
    for repeats in (4, 32):
        files = sources(written(f"{repeats}.txt", " ".join(sentences(1000)) * repeats))
        tracemalloc.start()
        cache.tokenize(files, tokenizer, Path("cache"))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.3 * peaks[0]


def test_the_cache_is_reused_until_a_file_or_the_tokenizer_changes(tokenizer):
    def build(tokenizer=tokenizer):
        return cache.tokenize(sources("a.txt"), tokenizer, Path("cache"))

    written("a.txt", "the cat")
    first, before = build(), os.stat("a.txt")
    built_at = (first.folder / "tokens.bin").stat().st_mtime_ns
    assert (build().folder / "tokens.bin").stat().st_mtime_ns == built_at
    assert build(llama_style_tokenizer()).digest != first.digest
    written("a.txt", "the dog")
    os.utime("a.txt", ns=(before.st_atime_ns, before.st_mtime_ns))  # the same size and time
    second = build()
    assert tokenizer.decode(second.tokens.tolist()) == "the dog"
    os.truncate(second.folder / "tokens.bin", 2)
    assert tokenizer.decode(build().tokens.tolist()) == "the dog"


def test_an_interrupted_build_leaves_nothing_to_reuse(tokenizer):
    with pytest.raises(UsageError, match="line 4"):
        cache.tokenize(sources(written("a.jsonl", JSONL + "{")), tokenizer, Path("cache"))
    assert not [path for path in Path("cache/tokens").iterdir() if path.is_dir()]


def test_ids_beyond_16_bits_survive_and_must_fit_the_embedding(run):
    backend = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({f"w{n}": n for n in range(70_001)} | {"</s>": 70_001}, "w0")
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    written("large/tokenizer.json", backend.to_str())
    tokens = cache.tokenize(
        sources(written("a.txt", "w70000 w3 " * 99)), Tokenizer(Path("large")), Path("cache")
    ).tokens
    assert tokens[:2].tolist() == [70_000, 3]
    assert "token id 70,001" in run("run", "--tokenizer_dir large --data.path a.txt", status=2)


def test_prepare_builds_the_cache_that_the_run_uses(optimist, run, tiny):
    assert "200 documents" in optimist("prepare", "--config", tiny, "--data.cache_dir", "cache")
    prepared = sorted(Path("cache").glob("*/[!.]*"))
    run("run", "--data.cache_dir cache")
    assert len(prepared) == 2 and sorted(Path("cache").glob("*/[!.]*")) == prepared


def test_a_split_is_by_documents_where_each_part_gets_one():
    assert split_bounds(np.cumsum([5] * 19 + [500]), (950, 50, 0)) == ([0, 95, 595, 595], True)
    assert split_bounds(np.array([600, 1000]), (90, 5, 5)) == ([0, 900, 950, 1000], False)


@given(st.integers(1, 300), st.integers(0, 2**32))
def test_each_epoch_takes_every_sample_once(size, seed):
    stream = Sampler(Windows(np.arange(size + 1), 1), seed)
    first, second = ([stream.index(epoch * size + offset) for offset in range(size)] for epoch in (0, 1))
    assert sorted(first) == sorted(second) == list(range(size))
    assert size < 20 or first not in (second, sorted(first))


def test_the_shuffle_is_well_mixed():
    order = [permute(index, 5000, "key") for index in range(5000)]
    assert abs(np.corrcoef(order, range(5000))[0, 1]) < 0.05 and abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.05


def test_windows_make_every_token_but_the_first_a_target_once():
    batch = Windows(np.arange(10), 4, keep_tail=True).batch(range(3))
    assert batch.targets.tolist() == [[1, 2, 3, 4], [5, 6, 7, 8], [9, *[IGNORE_INDEX] * 3]]
    assert batch.inputs[1].tolist() == [4, 5, 6, 7] and batch.tokens == batch.target_count() == 9
    assert len(Windows(np.arange(10), 4)) == 2
