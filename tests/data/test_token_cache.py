"""Tokenizing a corpus into the token cache."""

import os
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from conftest import sentences, write_jsonl
from data_helpers import JSONL, TEXTS, sources
from helpers import llama_style_tokenizer, written
from hypothesis import given
from hypothesis import strategies as st

from args import UsageError
from optimist.data import token_cache
from optimist.data.readers import decoding
from optimist.data.token_cache import split_into_chunks
from optimist.data.tokenizer import Tokenizer, train_tokenizer


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    return train_tokenizer(sources(write_jsonl(folder / "a.jsonl", sentences(50))), 320, folder)


def test_documents_end_in_one_eos_and_literal_eos_stays_text(tokenizer):
    tokens = token_cache.tokenize(sources(write_jsonl(Path("a.jsonl"), ["", *TEXTS])), tokenizer, Path("cache"))
    assert list(np.flatnonzero(tokens.tokens == tokenizer.eos_id) + 1) == list(tokens.document_ends)
    assert [tokenizer.decode(ids.tolist()) for ids in np.split(tokens.tokens, tokens.document_ends[:-1])] == TEXTS


@pytest.mark.parametrize("style", ["byte-level", "llama"])
def test_long_file_tokenizes_like_its_full_text(monkeypatch, tokenizer, style):
    monkeypatch.setattr(decoding, "BLOCK_CHARACTERS", 700)
    monkeypatch.setattr(token_cache, "BATCH_CHARACTERS", 3000)
    tokenizer, prefix = (tokenizer, []) if style == "byte-level" else (llama_style_tokenizer(), [1])
    text = "\n\n   ".join(sentences(300, seed=1))
    found = token_cache.tokenize(sources(written("a.txt", text)), tokenizer, Path("cache")).tokens.tolist()
    assert len(found) > 5000 and found == [*prefix, *tokenizer.encode(text), tokenizer.eos_id]


@given(st.lists(st.text("cat dog\n.'s é1", min_size=100, max_size=400), max_size=6))
def test_chunks_tokenize_like_the_full_text(tokenizer, blocks):
    chunks = list(split_into_chunks(blocks, tokenizer.encode))
    assert [number for chunk in chunks for number in tokenizer.encode(chunk)] == tokenizer.encode("".join(blocks))


def test_memory_does_not_grow_with_file_size(monkeypatch, tokenizer):
    monkeypatch.setattr(token_cache, "BATCH_CHARACTERS", 1 << 16)
    peaks = []
    for repeats in (4, 32):
        files = sources(written(f"{repeats}.txt", " ".join(sentences(1000)) * repeats))
        tracemalloc.start()
        token_cache.tokenize(files, tokenizer, Path("cache"))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.3 * peaks[0]


def test_cache_is_reused_until_a_file_or_the_tokenizer_changes(tokenizer):
    def build(tokenizer=tokenizer):
        return token_cache.tokenize(sources("a.txt"), tokenizer, Path("cache"))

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


def test_failed_build_leaves_no_cache(tokenizer):
    with pytest.raises(UsageError, match="line 4"):
        token_cache.tokenize(sources(written("a.jsonl", JSONL + "{")), tokenizer, Path("cache"))
    assert not [path for path in Path("cache/tokens").iterdir() if path.is_dir()]


def test_ids_above_16_bits_are_stored_and_checked_against_the_embedding(run):
    backend = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({f"w{n}": n for n in range(70_001)} | {"</s>": 70_001}, "w0")
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    written("large/tokenizer.json", backend.to_str())
    tokens = token_cache.tokenize(
        sources(written("a.txt", "w70000 w3 " * 99)), Tokenizer(Path("large")), Path("cache")
    ).tokens
    assert tokens[:2].tolist() == [70_000, 3]
    assert "token id 70,001" in run("run", "--tokenizer_dir large --data.path a.txt", status=2)


def test_prepare_builds_the_cache_that_the_run_uses(optimist, run, tiny):
    assert "200 documents" in optimist("prepare", "--config", tiny, "--data.cache_dir", "cache")
    prepared = sorted(Path("cache").glob("*/[!.]*"))
    run("run", "--data.cache_dir cache")
    assert len(prepared) == 2 and sorted(Path("cache").glob("*/[!.]*")) == prepared
