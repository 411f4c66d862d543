"""Sample texts and shortcuts for the data tests."""

import json

from args import DataArgs
from optimist.data import readers
from optimist.data.sources import find_files

TEXTS = ["The café is naïve.\nA second line.", "日本語 and \u2028 emoji 🙂", 'He said "<|endoftext|>".']
JSONL = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in TEXTS)


def sources(path, **data):
    return find_files(str(path), DataArgs(**data), "data.path")


def documents(path, **data):
    return ["".join(document) for source in sources(path, **data) for document in readers.read_documents(source)]
