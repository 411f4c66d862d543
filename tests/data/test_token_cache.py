"""Tokenizing a corpus into the token cache."""

import hashlib
import json
import os
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from conftest import assert_same_run, full_disk, sentences, write_jsonl
from data_helpers import JSONL, TEXTS, sources
from helpers import flip_a_bit, llama_style_tokenizer, written
from hypothesis import given
from hypothesis import strategies as st

from args import UsageError
from optimist.config.parse import parse
from optimist.data.pretrain import shard, token_batches, token_cache
from optimist.data.pretrain.corpus import load_corpus
from optimist.data.pretrain.token_batches import split_into_chunks
from optimist.data.readers import decoding
from optimist.data.tokenizer import Tokenizer, train_tokenizer
from optimist.utils.files import fingerprint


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
    monkeypatch.setattr(token_batches, "BATCH_CHARACTERS", 3000)
    tokenizer, prefix = (tokenizer, []) if style == "byte-level" else (llama_style_tokenizer(), [1])
    text = "\n\n   ".join(sentences(300, seed=1))
    found = token_cache.tokenize(sources(written("a.txt", text)), tokenizer, Path("cache")).tokens.tolist()
    assert len(found) > 5000 and found == [*prefix, *tokenizer.encode(text), tokenizer.eos_id]


@given(st.lists(st.text("cat dog\n.'s é1", min_size=100, max_size=400), max_size=6))
def test_chunks_tokenize_like_the_full_text(tokenizer, blocks):
    chunks = list(split_into_chunks(blocks, tokenizer.encode))
    assert [number for chunk in chunks for number in tokenizer.encode(chunk)] == tokenizer.encode("".join(blocks))


def test_memory_does_not_grow_with_file_size(monkeypatch, tokenizer):
    monkeypatch.setattr(token_batches, "BATCH_CHARACTERS", 1 << 16)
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
    assert build().places[0][0].path.stat().st_ino == first.places[0][0].path.stat().st_ino
    assert build(llama_style_tokenizer()).digest != first.digest
    written("a.txt", "the dog")
    os.utime("a.txt", ns=(before.st_atime_ns, before.st_mtime_ns))  # the same size and time
    second = build()
    assert tokenizer.decode(second.tokens.tolist()) == "the dog"
    os.truncate(second.places[0][0].path, 2)
    assert tokenizer.decode(build().tokens.tolist()) == "the dog"


def test_failed_build_leaves_no_cache(tokenizer):
    with pytest.raises(UsageError, match="line 4"):
        token_cache.tokenize(sources(written("a.jsonl", JSONL + "{")), tokenizer, Path("cache"))
    assert {path.suffix for path in Path("cache/shards").glob("*/*")} <= {".lock"}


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
    assert len(prepared) == 3 and sorted(Path("cache").glob("*/[!.]*")) == prepared


@pytest.fixture
def tokenized(monkeypatch):
    """The names of the files that this process tokenizes."""
    names, original = [], token_cache.token_batches

    def recording(source, *others):
        names.append(source.path.name)
        return original(source, *others)

    monkeypatch.setattr(token_cache, "token_batches", recording)
    return names


def write_files(count):
    for index, text in enumerate(texts := sentences(count, seed=3)):
        written(f"corpus/{index:03}.txt", text)
    return texts


def encoded(tokenizer, texts):
    return [token for text in texts for token in (*tokenizer.encode(text), tokenizer.eos_id)]


def test_only_a_new_file_is_tokenized(tokenizer, tokenized):
    texts = write_files(20)
    token_cache.tokenize(sources("corpus"), tokenizer, Path("cache"))
    tokenized.clear()
    written("corpus/004b.txt", "a bird")
    found = token_cache.tokenize(sources("corpus"), tokenizer, Path("cache"))
    assert tokenized == ["004b.txt"] and found.tokens.tolist() == encoded(tokenizer, [*texts[:5], "a bird", *texts[5:]])
    assert found.fingerprint == token_cache.tokenize(sources("corpus"), tokenizer, Path("other")).fingerprint


def test_an_interrupted_build_keeps_its_finished_shards(tokenizer, tokenized, monkeypatch):
    monkeypatch.setattr(token_cache, "SHARD_FILES", 4)
    write_files(12)
    written("corpus/009.txt", b"\xff")
    with pytest.raises(UsageError, match=r"009\.txt"):
        token_cache.tokenize(sources("corpus"), tokenizer, Path("cache"))
    tokenized.clear()
    written("corpus/009.txt", "mended")
    token_cache.tokenize(sources("corpus"), tokenizer, Path("cache"))
    assert tokenized == ["008.txt", "009.txt", "010.txt", "011.txt"]


@pytest.mark.slow
def test_processes_share_the_work_and_give_the_same_tokens(tokenizer, tokenized):
    texts = write_files(40)
    tokenizer.save(Path(written("tokenizer/.keep", "")).parent)
    program = "import sys; from optimist.data.pretrain import token_cache; token_cache.SHARD_FILES = 3; "
    program += "from optimist.cli.main import main; sys.exit(main())"
    command = [sys.executable, "-c", program, "prepare", "--data.path=corpus", "--tokenizer_dir=tokenizer"]
    ranks = [
        subprocess.Popen([*command, "--data.cache_dir=cache"], env=os.environ | {"RANK": rank, "WORLD_SIZE": "3"})
        for rank in "012"
    ]
    assert [rank.wait(200) for rank in ranks] == [0, 0, 0] and len(list(Path("cache").glob("shards/*/*.tokens"))) == 14
    found = token_cache.tokenize(sources("corpus"), Tokenizer(Path("tokenizer")), Path("cache"))
    assert not tokenized and found.tokens.tolist() == encoded(tokenizer, texts)


@pytest.mark.parametrize("place", [0.02, 0.5, 0.9, 0.985, 0.9999])
def test_a_flipped_bit_anywhere_is_found_and_rebuilt(tokenizer, monkeypatch, capsys, place):
    monkeypatch.setattr(shard, "BLOCK_BYTES", 64)
    texts = sentences(300)
    files = sources(write_jsonl("a.jsonl", texts))
    first = token_cache.tokenize(files, tokenizer, Path("cache"))
    path, ends = first.places[0][0].path, list(first.document_ends)
    content = bytearray(path.read_bytes())
    content[int(place * len(content))] ^= 64
    path.write_bytes(content)
    found = token_cache.tokenize(files, tokenizer, Path("cache"))
    assert found.tokens.tolist() == encoded(tokenizer, texts) and list(found.document_ends) == ends
    assert f"{path} is damaged" in capsys.readouterr().err


def test_a_run_on_a_damaged_cache_is_the_same_run(run):
    run("whole", "--data.cache_dir cache")
    (path,) = Path("cache").glob("shards/*/*.tokens")
    path.write_bytes(bytes(4096) + path.read_bytes()[4096:])
    assert "is damaged, and is rebuilt" in run("damaged", "--data.cache_dir cache")
    assert_same_run("whole", "damaged")


@pytest.mark.parametrize("damaged", [None, "tokens.bin", "documents.bin"])
def test_a_cache_of_version_1_is_used_unless_it_is_damaged(tokenizer, tokenized, damaged):
    files, texts = sources(write_jsonl("a.jsonl", sentences(30))), sentences(30)
    ids = np.array(encoded(tokenizer, texts), "<u2")
    folder = Path("cache/tokens", fingerprint([1, tokenizer.fingerprint, [files[0].stamp()]]))
    manifest = dict(format_version=1, dtype="<u2", tokens=len(ids), documents=30, largest_id=int(ids.max()))
    written(folder / "manifest.json", json.dumps(manifest | {"sha256": hashlib.sha256(ids.data).hexdigest()}))
    written(folder / "tokens.bin", ids.tobytes())
    written(folder / "documents.bin", (np.flatnonzero(ids == tokenizer.eos_id) + 1).astype("<i8").tobytes())
    if damaged:
        flip_a_bit(folder / damaged)
    assert token_cache.tokenize(files, tokenizer, Path("cache")).tokens.tolist() == ids.tolist()
    assert tokenized == (["a.jsonl"] if damaged else [])


def test_a_study_knows_several_files_by_one_digest(tokenizer):
    texts = write_files(5)
    tokenizer.save(Path())
    corpus = load_corpus(parse(["--data.path=corpus", "--tokenizer_dir=.", "--data.split_by=position"]), None, None)
    corpus.identify_by_digest()
    digest = hashlib.sha256(np.array(encoded(tokenizer, texts), "<u2").data).hexdigest()
    assert corpus.identity()["corpus"].startswith(f"{digest[:24]}:")


def test_the_cache_command_lists_and_prunes(optimist, tokenizer):
    for name in ("kept.txt", "edited.txt", "old.txt"):
        cache = token_cache.tokenize(sources(written(name, "the cat")), tokenizer, Path("cache"))
    os.utime(cache.places[0][0].path, (0, 0))
    written("edited.txt", "the dog sees")
    written("cache/models/mine/weights.bin", "not the cache's")
    assert "edited.txt, changed since" in optimist("cache", "--data.cache_dir=cache")
    optimist("cache", "--data.cache_dir=cache", "--prune")
    assert [line.rpartition("/")[2] for line in optimist("cache", "--data.cache_dir=cache").splitlines()[:-1]] == [
        "kept.txt"
    ]
    optimist("cache", "--data.cache_dir=cache", "--prune=0")
    assert not list(Path("cache").glob("shards/*/*.tokens")) and Path("cache/models/mine/weights.bin").exists()


def test_a_full_disk_fails_the_run_and_a_bad_place_is_refused(optimist, tokenizer):
    write_jsonl(Path("corpus.jsonl"), sentences(500))
    tokenizer.save(Path(written("tokenizer/.keep", "")).parent)
    prepare = ["prepare", "--data.path=corpus.jsonl", "--tokenizer_dir=tokenizer"]
    with full_disk(3000):
        assert "cannot write the cache cache/shards" in optimist(*prepare, "--data.cache_dir=cache", status=1)
    assert "cannot write the cache" in optimist(*prepare, "--data.cache_dir=corpus.jsonl/cache", status=2)
    assert "500 documents" in optimist(*prepare, "--data.cache_dir=cache")
