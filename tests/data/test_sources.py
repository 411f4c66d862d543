"""Resolving paths, directories and globs to files."""

import glob
import os
from pathlib import Path

import pytest
from data_helpers import JSONL, TEXTS, documents
from helpers import table, written

from args import DataArgs, UsageError
from optimist.data.sources import find_files, standard_library

CSV = table([["text"], *zip(TEXTS)])
BOOK = "Once upon a time. " * 1000


def paths(location, **data):
    return [str(source.path) for source in find_files(location, DataArgs(**data), "data.path")]


def write_all(files):
    for name, content in files.items():
        written(f"d/{name}", content)


def test_directories_and_globs(capsys):
    for name in ("c/b.txt", "c/a.txt", "c/deep/z.md", "c/.git/x.txt", "c/code.py"):
        written(name, name)
    assert documents("c") == ["c/a.txt", "c/b.txt", "c/deep/z.md"] and "code.py" in capsys.readouterr().out
    assert documents("c/**/*.py") == ["c/code.py"] and len(documents("c", format="text")) == 4
    for name, content in {"d/part.jsonl": JSONL, "d/README.md": "about", "d/dataset_info.json": "{}"}.items():
        written(name, content)
    assert documents("d") == TEXTS


def test_default_corpus_is_about_ten_megabytes():
    assert 6e6 < sum(source.path.stat().st_size for source in standard_library()) < 16e6


AMBIGUOUS = {
    "notes beside a table": {"train.csv": CSV, "notes.txt": "notes"},
    "any table name": {"reviews.tsv": CSV, "notes.md": "notes"},
    "nested and compressed": {"deep/reviews.json.gz": JSONL, "notes.txt": "notes"},
    "tiny split": {"val.csv": CSV, "book.txt": BOOK},
    "tiny shard of a split": {"Train-00001-of-00002.csv": CSV, "book.txt": BOOK},
    "split as a sidecar": {"data.json": JSONL, "data.txt": BOOK},
    "description of a table": {"reviews.csv": CSV * 9, "reviews.txt": "notes"},
    "metadata beside a table": {"metadata.csv": CSV, "price_index.csv": CSV, "notes.txt": "notes"},
    "many tiny tables": {"book.txt": BOOK} | {f"{number}.csv": CSV for number in range(50)},
}


@pytest.mark.parametrize("case", AMBIGUOUS)
def test_text_files_beside_tables_are_refused(case):
    write_all(AMBIGUOUS[case])
    texts = [f"d/{name}" for name in AMBIGUOUS[case] if name.endswith((".txt", ".md"))]
    for location in ("d", "[d]", ["d"]):
        with pytest.raises(UsageError, match=r"data\.path: .*--data\.format"):
            paths(location)
    assert paths("d", format="text") == texts


UNAMBIGUOUS = {
    "metadata names": (["a.txt"], {"metadata.csv": CSV, "dataset_info.json": JSONL, "Index.tsv": CSV}),
    "metadata of a split": (["a.txt"], {"train_metadata.csv": CSV, "tokenizer_config.json": JSONL}),
    "sidecars": (["a.txt", "b/c.md"], {"a.json": JSONL, "b/c.md.json": JSONL}),
    "tiny table": (["a.txt"], {"a.txt": BOOK, "authors.csv": CSV}),
    "readme": (["test.csv", "train.csv"], {"README.md": "about", "LICENSE.txt": "free"}),
    "shards": (["a.jsonl", "notes.txt"], {"train.csv": CSV}),
}


@pytest.mark.parametrize("case", UNAMBIGUOUS)
def test_unambiguous_directories_keep_their_files(case):
    expected, others = UNAMBIGUOUS[case]
    write_all(dict.fromkeys(expected, JSONL) | others)
    assert paths("d") == [f"d/{name}" for name in expected]


def test_format_option_or_glob_selects_the_tables():
    write_all({"train.csv": CSV, "notes.txt": "notes", "LICENSE": "free"})
    assert documents("d", format="csv") == documents("d/*.csv") == TEXTS
    assert paths(["d", "d/train.csv"]) == ["d/notes.txt", "d/train.csv"]
    assert paths("d/**") == ["d/notes.txt", "d/LICENSE", "d/train.csv"]


def test_prepare_refuses_an_ambiguous_directory(optimist):
    write_all({"train.csv": CSV, "notes.txt": "notes"})
    assert "--data.format csv" in optimist("prepare", "--data.path", "d", status=2)


@pytest.mark.parametrize("location", ["d", "d/*", "d/*/*.jsonl", "d/**", "d/**/*.jsonl", ["d/latest", "d/v1"]])
def test_linked_directory_is_read_once(capsys, location):
    written("d/v1/a.jsonl", JSONL)
    Path("d/latest").symlink_to("v1")
    assert paths(location) == ["d/latest/a.jsonl"]
    assert "d/v1" in capsys.readouterr().err


def test_linked_or_respelled_file_is_read_once(capsys):
    write_all({"a.txt": "a", "b.txt": "b"})
    Path("d/c.txt").symlink_to("a.txt")
    assert paths("d") == ["d/a.txt", "d/b.txt"]
    assert "d/c.txt" in capsys.readouterr().err
    assert paths(["d/b.txt", os.path.abspath("d/b.txt"), "d/../d/b.txt"]) == ["d/b.txt"]


def test_links_to_distinct_files_are_followed_silently(capsys):
    for name in ("blobs/1", "more/b.txt", "d/c.txt"):
        written(name, name)
    Path("d/a.txt").symlink_to("../blobs/1")
    Path("d/b").symlink_to("../more")
    assert documents("d") == documents("d/**/*.txt") == ["blobs/1", "more/b.txt", "d/c.txt"]
    assert not capsys.readouterr().err


@pytest.mark.parametrize("location", ["d", "d/**", "d/**/*.txt"])
def test_link_cycles_are_not_followed(capsys, location):
    write_all({"z.txt": "z", "sub/a.txt": "a", "../outside.txt": "outside"})
    for link, target in {"d/loop": ".", "d/sub/back": "..", "d/up": ".."}.items():
        Path(link).symlink_to(target)
    assert paths(location) == ["d/sub/a.txt", "d/z.txt"]
    assert "d/loop" in capsys.readouterr().err


@pytest.mark.parametrize("pattern", ["**", "**/*.txt", "d/**/", "*/**/b/**/*.txt", "d/**/.*.txt", "d/**.txt"])
def test_globs_without_links_match_pythons(pattern):
    write_all(dict.fromkeys(["a.txt", ".h.txt", ".git/x.txt", "[b]/c.txt", "b/b/d.txt", "b/e.py", "b-2/f.txt"], "x"))
    assert paths(pattern) == paths(
        [str(path) for path in sorted(map(Path, glob.glob(pattern.rstrip("/"), recursive=True)))]
    )
