"""Reading text, JSON, CSV and Parquet files."""

import bz2
import csv
import gzip
import json
import lzma

import pytest
from data_helpers import JSONL, TEXTS, documents, sources
from helpers import AWKWARD, parquet, table, written
from hypothesis import given
from hypothesis import strategies as st
from xopen import zstd

from args import UsageError
from optimist.data import readers
from optimist.data.readers import decoding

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
    "a.jsonl.xz": lzma.compress(JSONL.encode("utf-16")),
    "a.CSV.BZ2": bz2.compress(table([["id", "text"], *enumerate(TEXTS)]).encode()),
    "a.jsonl.lzma": lzma.compress(JSONL.encode(), lzma.FORMAT_ALONE),
    "a.parquet.xz": lzma.compress(parquet({"text": TEXTS})),
    "a.jsonlines": JSONL,
    "a.jl.gz": gzip.compress(JSONL.encode()),
    "a.jsonl.1": JSONL,
    "a.parquet.gz": gzip.compress(parquet({"text": TEXTS})),
}


@pytest.mark.parametrize("name", SAME_RECORDS)
def test_all_formats_give_the_same_documents(name):
    assert documents(written(name, SAME_RECORDS[name])) == TEXTS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress, zstd.compress])
def test_text_file_is_one_document(encoding, pack):
    text = "\n\n".join(TEXTS * 2000)
    assert documents(written("a.txt", pack(text.replace("\n", "\r\n").encode(encoding)))) == [text]


BAD_FILES = {
    "broken.jsonl": (JSONL + '{"text": \n', "broken.jsonl, line 4: not valid JSON"),
    "column.jsonl": ('{"body": "x"}', "line 1: there is no column 'text'. Choose one with --data.text_column: 'body'"),
    "null.jsonl": (JSONL + '\n{"text": null}', "line 5: 'text' is null"),
    "half.jsonl": ('{"text": "\\ud83d"}', "line 1: 'text' holds half of a surrogate"),
    "strings.json": ('[\n"x"]', "line 2: a record is one JSON object"),
    "open.json": ('[{"text": "x"}', "the list is never closed"),
    "twice.jsonl": ('{"text": "x", "text": "y"}', "line 1: the key 'text' is set twice"),
    "cases.jsonl": ('{"Text": "x", "TEXT": "y"}', "could be any of 'Text', 'TEXT'"),
    "deep.json": ('{"text": ' + "[" * 100_000, "too deep"),
    "splits.json": ('{"train": [{"text": "x"}], "test": [{"text": "y"}]}', "'train', 'test' each hold records"),
    "latin.txt": (b"one\n" * 9000 + b"caf\xe9", "latin.txt, line 9001: this is not utf-8 text"),
    "unmarked.txt": ("text".encode("utf-16-le"), "--data.encoding"),
    "cut.txt.xz": (lzma.compress(JSONL.encode())[:-12], "truncated"),
    "plain.txt.bz2": (JSONL, "damaged"),
    "a.zip": (b"PK", "is an archive"),
    "a.jsonl.tar.gz": (gzip.compress(bytes(512)), "is an archive"),
    "scrambled.txt.gz": (gzip.compress(JSONL.encode())[:10] + b"\xff" * 40, "damaged"),
    "plain.jsonl.gz": (JSONL, "or is not compressed as its name says"),
    "records": (JSONL, "Set --data.format jsonl"),
    "records.txt": (json.dumps({"text": "long " * 9000}) + "\n\n" + JSONL, "Set --data.format jsonl"),
    "cut.txt.gz": (gzip.compress(JSONL.encode())[:-12], "truncated"),
    "cut.jsonl.zst": (zstd.compress(JSONL.encode())[:-5], "truncated"),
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
def test_errors_name_the_file_and_line(name):
    content, message = BAD_FILES[name]
    with pytest.raises(UsageError) as caught:
        documents(written(name, content))
    assert message in str(caught.value)


def test_encoding_and_text_column_options():
    path = written("a.jsonl", '{"body": "café"}'.encode("cp1252"))
    assert documents(path, encoding="cp1252", text_column="body") == ["café"]
    assert documents(written("b.txt.gz", gzip.compress("“naïve”".encode("utf-8-sig"))), encoding="cp1252") == [
        "“naïve”"
    ]
    assert documents(written("c.txt", "café".encode("utf-16-le")), encoding="utf-16-le") == ["café"]


def test_json_lines_are_text_on_request_or_when_prose_follows():
    assert documents(written("records", JSONL), format="text") == [JSONL]
    assert documents(written("a.txt", '{"a": 1}\nis an object.')) == ['{"a": 1}\nis an object.']


def test_a_folder_has_json_lines_under_their_other_suffixes(optimist, tiny):
    written("old/a.txt", "prose")
    written("old/b.jl", JSONL)
    assert documents("old") == ["prose", *TEXTS]
    written("new/a.jsonl.xz", lzma.compress(JSONL.encode()))
    assert "3 documents" in optimist("prepare", "--config", tiny, "--data.path", "new")


def test_quoted_false_keeps_quotation_marks():
    assert documents(written("a.tsv", 'id\ttext\n1\t"Oh" she said\n2\t"No"\n'), quoted=False) == [
        '"Oh" she said',
        '"No"',
    ]


@given(st.lists(AWKWARD, min_size=1, max_size=6), st.sampled_from(",;\t|"), st.sampled_from([0, 1]), st.booleans())
def test_csv_round_trip(texts, separator, quoting, has_title):
    rows = [["A title"], []] * has_title + [["other", "text"], *zip(texts[::-1], texts, strict=True)]
    assert documents(written("a.csv", table(rows, delimiter=separator, quoting=quoting))) == texts


@given(st.lists(AWKWARD, max_size=6), st.sampled_from([None, 0, 2]), st.booleans(), st.booleans(), st.integers(1, 40))
def test_json_round_trip_at_any_block_size(texts, indent, as_ascii, as_list, block):
    rows = [{"n": [-1.5e-7, None, True], "text": text} for text in texts]
    content = "\n".join(json.dumps(v, indent=indent, ensure_ascii=as_ascii) for v in ([rows] if as_list else rows))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoding, "BLOCK_CHARACTERS", block)
        assert documents(written("a.json", content)) == texts
        if as_list:
            with pytest.raises(UsageError, match="not valid JSON"):
                documents(written("a.json", content[: max(1, len(content) - block)]))


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "lines.csv"])
def test_oversized_record_is_refused(monkeypatch, name):
    monkeypatch.setattr(decoding, "MAX_RECORD_CHARACTERS", 50_000)
    text = "word " * 40_000 if name != "lines.csv" else "word\n" * 40_000
    content = "\n" + json.dumps({"text": text}) if name == "a.jsonl" else table([["text"], [text]])
    with pytest.raises(UsageError, match="line 2: a record may have 50,000 characters"):
        documents(written(name, content))


@pytest.mark.parametrize("encoding", ["utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be"])
def test_byte_order_mark_overrides_the_encoding_option(encoding):
    path = written("a.jsonl", ("\ufeff" + JSONL).encode(encoding))
    assert documents(path) == documents(path, encoding="cp1252") == TEXTS


@pytest.mark.parametrize("module", [gzip, zstd, lzma, bz2])
def test_a_compressed_file_may_have_a_plain_name(module):
    assert documents(written("a.jsonl", module.compress(JSONL.encode()))) == TEXTS


def test_zstd_with_a_long_window():
    # Streaming hides the input's size, so the frame declares the full window, as `zstd --long=31` does in a pipe.
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    content = compressor.compress(JSONL.encode()) + compressor.flush()
    with pytest.raises(zstd.ZstdError):
        zstd.decompress(content)
    assert documents(written("a.jsonl.zst", content)) == TEXTS


def test_zstd_that_starts_with_a_skippable_frame():
    skippable = b"\x50\x2a\x4d\x18\x04\x00\x00\x00size"  # as pzstd writes
    assert documents(written("a.jsonl.zst", skippable + zstd.compress(JSONL.encode()))) == TEXTS


@pytest.fixture
def small_csv_limit():
    previous = csv.field_size_limit(1000)
    yield 1000
    csv.field_size_limit(previous)


def test_csv_field_size_limit_is_restored(small_csv_limit):
    text = "word " * 1000
    path = written("a.csv", table([["id", "text"], [1, text], [2, text]]))
    assert documents(path) == [text, text]
    assert csv.field_size_limit() == small_csv_limit

    with pytest.raises(UsageError, match="quotation mark"):
        documents(written("b.csv", 'id,text\n1,"a\n'))
    assert csv.field_size_limit() == small_csv_limit

    unfinished = readers.read_documents(sources(path)[0])
    next(unfinished)
    assert csv.field_size_limit() == small_csv_limit
    assert documents(path) == [text, text]
    assert "".join(next(unfinished)) == text
