"""Writes the three English corpora of the studies and benchmarks, from Debian's packages, as shuffled JSONL.

apt install linux-doc-6.1 dict-gcide perl-doc python3.11-doc
python scripts/make_corpora.py corpora/
"""

import argparse
import gzip
import json
import random
import re
from collections.abc import Iterator
from pathlib import Path

DOCUMENT_CHARACTERS = 4000  # short, so that a split by documents gives every part the same subjects


def kernel_manual() -> Iterator[str]:
    for path in sorted(Path("/usr/share/doc/linux-doc-6.1/Documentation").rglob("*.rst.gz")):
        if "translations" not in path.parts:
            yield from _documents(gzip.decompress(path.read_bytes()).decode())


def dictionary() -> Iterator[str]:
    text = gzip.decompress(Path("/usr/share/dictd/gcide.dict.dz").read_bytes()).decode("latin-1")
    return _documents(re.sub(r"\n +", " ", re.sub(r"\n *\[1913 Webster\]", "", text)))


def language_manuals() -> Iterator[str]:
    """The studies' held-out corpus. Tune nothing on it."""
    for folder, pattern in {"perl/5.36.0": "*.pod", "doc/python3.11/html/_sources": "*.rst.txt"}.items():
        for path in sorted(Path("/usr/share", folder).rglob(pattern)):
            yield from _documents(path.read_text(encoding="utf-8", errors="replace"))


def _documents(text: str) -> Iterator[str]:
    start = 0
    while start < len(text):
        end = text.find("\n\n", start + DOCUMENT_CHARACTERS) % (len(text) + 1)
        yield text[start:end]
        start = end + 2


CORPORA = {"kernel-manual": kernel_manual, "dictionary": dictionary, "language-manuals": language_manuals}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    for name, source in CORPORA.items():
        documents = list(source())
        if not documents:
            parser.error(f"found no text for {name}. Install the packages that --help lists, on Debian 12")
        random.Random(0).shuffle(documents)
        path = folder / f"{name}.jsonl"
        path.write_text("".join(json.dumps({"text": text}) + "\n" for text in documents), encoding="utf-8")
        print(f"{path}: {len(documents):,} documents, {sum(map(len, documents)):,} characters")
