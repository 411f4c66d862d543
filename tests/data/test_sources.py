"""Resolving paths, directories and globs to files."""

from data_helpers import JSONL, TEXTS, documents
from helpers import written

from optimist.data.sources import standard_library


def test_directories_and_globs(capsys):
    for name in ("c/b.txt", "c/a.txt", "c/deep/z.md", "c/.git/x.txt", "c/code.py"):
        written(name, name)
    assert documents("c") == ["c/a.txt", "c/b.txt", "c/deep/z.md"] and "code.py" in capsys.readouterr().err
    assert documents("c/**/*.py") == ["c/code.py"] and len(documents("c", format="text")) == 4
    for name, content in {"d/part.jsonl": JSONL, "d/README.md": "about", "d/dataset_info.json": "{}"}.items():
        written(name, content)
    assert documents("d") == TEXTS


def test_default_corpus_is_about_ten_megabytes():
    assert 6e6 < sum(source.path.stat().st_size for source in standard_library()) < 16e6
