"""Sample texts and shortcuts for the data tests."""

import itertools
import json
from pathlib import Path

import tokenizers
from helpers import written

from args import DataArgs, ExampleArgs
from optimist.data import readers
from optimist.data.finetune.encoder import ExampleEncoder
from optimist.data.finetune.loader import ExampleLoader
from optimist.data.finetune.templates import PromptSettings
from optimist.data.sources import find_files
from optimist.data.tokenizer import Tokenizer

TEXTS = ["The café is naïve.\nA second line.", "日本語 and \u2028 emoji 🙂", 'He said "<|endoftext|>".']
JSONL = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in TEXTS)


def sources(path, **data):
    return find_files(str(path), DataArgs(**data), "data.path")


def documents(path, **data):
    return ["".join(document) for source in sources(path, **data) for document in readers.read_documents(source)]


MARKERS = ["<eos>", "<turn>", "<end>", "<call>"]
TEMPLATE = (
    "{% if tools %}<turn>tools {{ tools | tojson }}<end>{% endif %}"
    "{% for m in messages %}<turn>{{ m.role }} "
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}<end>"
    "{% endfor %}{% if add_generation_prompt %}<turn>assistant {% endif %}"
)


def byte_tokenizer(template=TEMPLATE, merges=(), **settings):
    """In the folder bytes/. It has a token for each byte, and `MARKERS`."""
    pieces = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({piece: n for n, piece in enumerate(pieces)}, list(merges)))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(MARKERS)
    written("bytes/tokenizer.json", backend.to_str())
    settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<eos>", "chat_template": template}
    written("bytes/tokenizer_config.json", json.dumps(settings))
    return Tokenizer(Path("bytes"))


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def chat(*texts, **last):
    """The user's and the assistant's turns, in alternation. `last` adds keys to the last one."""
    messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    return [*messages[:-1], messages[-1] | last]


def loader_for(tokenizer, length=5000, **data):
    return ExampleLoader(ExampleEncoder(ExampleArgs(**data), tokenizer, length, PromptSettings()))


def load(tokenizer, rows, length=5000, name="a.jsonl", **data):
    """`rows` is a list of them, or a file's content."""
    loader = loader_for(tokenizer, length, **data)
    path = written(name, lines(*rows) if isinstance(rows, list) else rows)
    samples = loader.load(find_files(path, loader.data, "data.path"))
    loader.report.print_warnings()
    print(loader.report.description())
    return list(samples)


def shown(tokenizer, rows, **options):
    return marked(tokenizer, load(tokenizer, rows, **options))


def marked(tokenizer, samples):
    """Each sample's text, with its targets in square brackets."""
    texts = []
    for ids, is_target, start, stop in samples:
        runs = itertools.groupby(range(start, stop), is_target.__getitem__)
        parts = [(counts, tokenizer.decode(ids[list(run)].tolist(), with_specials=True)) for counts, run in runs]
        texts.append("".join(f"[{text}]" if counts else text for counts, text in parts))
    return texts
