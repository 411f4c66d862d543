"""What is held out, in both recipes."""

import itertools
import json
import re
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import transformers
from conftest import metrics, sentences, write_jsonl, write_rows
from data_helpers import byte_tokenizer, load, loader_for, sources
from helpers import flip_a_bit, written
from hypothesis import given
from hypothesis import strategies as st

from args import UsageError
from optimist.config.parse import parse
from optimist.data import spreading
from optimist.data.finetune.dataset import load_example_data
from optimist.data.pretrain import token_cache
from optimist.data.pretrain.corpus import load_corpus
from optimist.data.pretrain.token_files.source import TokenFiles
from optimist.data.readers.markers import split_at_markers

SORTED = [f"{source} {number:03}" for source in ("law", "med", "sci", "web") for number in range(100)]


@pytest.fixture
def tokenizer():
    return byte_tokenizer(None)


def corpus_of(flags):
    return load_corpus(parse(f"--tokenizer_dir bytes --data.path {flags}".split()), None, None)


def ids_of(part):
    return part.source.read(part.start, part.stop).tolist()


def pretraining_parts(tokenizer, path, split_by="null", split="90,10"):
    corpus = corpus_of(f"{path} --data.split {split} --data.split_by {split_by}")
    (train,), (val,) = corpus.train.values(), corpus.validation.values()
    return [tokenizer.decode(ids_of(part), with_specials=True).split("<eos>")[:-1] for part in (train, val)]


def finetuning_parts(tokenizer, path, split_by=None, split="90,10"):
    data = load_example_data(loader_for(tokenizer, path=str(path), split=split, split_by=split_by))
    return [[tokenizer.decode(sample.ids.tolist()) for sample in part] for part in data.parts()]


RECIPES = pytest.mark.parametrize("parts", [pretraining_parts, finetuning_parts])


@RECIPES
def test_each_source_of_a_sorted_file_is_trained_on_and_validated_on(tokenizer, parts):
    train, val = parts(tokenizer, write_jsonl("a.jsonl", SORTED))
    assert sorted(train + val) == SORTED and train == sorted(train)
    assert [sum(text.startswith(source) for text in val) for source in ("law", "med", "sci", "web")] == [10] * 4
    assert parts(tokenizer, "a.jsonl", "position") == [SORTED[:360], SORTED[360:]]


@RECIPES
def test_duplicates_stay_on_one_side(tokenizer, parts):
    train, val = parts(tokenizer, write_jsonl("a.jsonl", SORTED + SORTED[::2] + ["A common line."] * 90))
    assert not set(train) & set(val) and 40 <= len(val) <= 80 and len(train) + len(val) == 690


@RECIPES
def test_rows_that_alternate_are_both_held_out(tokenizer, parts):
    _, val = parts(tokenizer, write_jsonl("a.jsonl", [f"{'ab'[n % 2]} {n}" for n in range(400)]))
    assert 10 <= sum(text[0] == "a" for text in val) <= 30


def test_replies_to_one_prompt_stay_together_and_the_part_is_the_same_for_any_model(tokenizer):
    rows = [{"prompt": text, "completion": f":{reply}"} for reply in "xy" for text in SORTED]
    train, val = finetuning_parts(tokenizer, write_rows("a.jsonl", rows))
    prompts = [{text.partition(":")[0] for text in part} for part in (train, val)]
    assert len(val) == 80 and not prompts[0] & prompts[1]
    _, templated = finetuning_parts(byte_tokenizer(), "a.jsonl")
    assert {re.search(r"\w+ \d+", text)[0] for text in templated} == prompts[1]


def test_one_long_text_is_validated_all_along(tokenizer):
    text = "".join(f"{letter}{number:04}" for letter in "abcd" for number in range(10_000))
    corpus = corpus_of(f"{written('a.txt', text)} --data.split 90,10")
    held_out = tokenizer.decode(ids_of(corpus.validation[""]))
    assert all(600 < held_out.count(letter) < 1400 for letter in "abcd")
    assert len(corpus.train["a.txt"]) + len(corpus.validation[""]) == len(text) + 1


def test_a_damaged_record_of_the_split_is_made_again(tokenizer):
    flags = f"{write_jsonl('a.jsonl', SORTED)} --data.cache_dir cache"
    before = ids_of(corpus_of(flags).validation[""])
    flip_a_bit(next(Path("cache").glob("splits/*/spans.npz")))
    assert ids_of(corpus_of(flags).validation[""]) == before


@given(st.lists(st.integers(0, 30), min_size=1, max_size=80), st.sampled_from([(9, 1, 0), (2, 1, 1), (98, 1, 1)]))
def test_any_keys_leave_something_to_train_on_and_equal_ones_share_a_part(keys, weights):
    parts = spreading.spread_parts(np.array(keys), weights).tolist()
    assert spreading.TRAIN in parts and len(set(zip(keys, parts, strict=True))) == len(set(keys))


def test_the_choice_that_stored_runs_depend_on_does_not_change():
    assert np.flatnonzero(spreading.spread_parts(np.arange(100), (90, 5, 5))).tolist() == [
        4,
        10,
        25,
        36,
        47,
        57,
        61,
        75,
        83,
        96,
    ]
    assert spreading.spread_spans(10_000, (98, 2, 0))[1].tolist() == [
        [1225, 1275],
        [3725, 3775],
        [6225, 6275],
        [8725, 8775],
    ]


def test_token_files_are_split_all_along_without_being_read(tokenizer, monkeypatch):
    np.save("ids.npy", np.repeat(np.arange(10, dtype="<u2"), 100_000))
    with monkeypatch.context() as patch:
        patch.setattr(TokenFiles, "read", None)
        corpus = corpus_of("ids.npy")
    held_out = np.bincount(ids_of(corpus.validation[""]))
    assert held_out.sum() == 20_000 and held_out.min() > 1000 and len(held_out) == 10
    assert (held_out + np.bincount(ids_of(corpus.train["ids.npy"])) == 100_000).all()
    assert set(ids_of(corpus_of("ids.npy --data.split 98,2").validation[""])) == {9}  # as in Megatron


@pytest.mark.parametrize(
    "names",
    [
        ("train.jsonl", "validation.jsonl", "test.jsonl"),
        ("train/a.txt", "val/a.txt", "test/a.txt"),
        ("wiki.train.txt", "wiki.valid.txt", "wiki.test.txt"),
        ("train.bin", "val.bin", "test.bin"),
    ],
)
def test_a_folders_splits_keep_their_roles_in_pretraining(tokenizer, capsys, names):
    for name, letter in zip(names, "rvt", strict=True):
        ids = np.array(tokenizer.encode(letter * 40), "<u2").tobytes()
        forms = {".jsonl": f'{{"text": "{letter * 40}"}}', ".txt": letter * 40, ".bin": ids}
        written(f"data/{name}", forms[Path(name).suffix])
    flags = "data --data.token_dtype uint16" if names[0].endswith(".bin") else "data"
    for part, letter in (("val", "v"), ("test", "t")):
        corpus = corpus_of(f"{flags} --eval.part {part}")
        assert tokenizer.decode(ids_of(corpus.train["data"])) == "r" * 40
        assert tokenizer.decode(ids_of(corpus.validation[""])) == letter * 40
    assert not capsys.readouterr().err


def test_a_page_about_testing_is_one_more_document(tokenizer):
    for name in ("docs/intro.md", "docs/test.md", "docs/guides/eval/index.md"):
        written(name, name)
    assert "3 documents" in corpus_of("docs").description


STORIES = [f"Story {number}.\nIt ends.\n" for number in range(40)]


@pytest.mark.parametrize("marker", ["<eos>", "<|endoftext|>"])
def test_the_end_of_text_marker_ends_a_document_in_a_text_file(tokenizer, capsys, marker):
    path = written("a.txt", marker.join(STORIES) + f"{marker}\n")
    expected = transformers.AutoTokenizer.from_pretrained("bytes").encode("<eos>".join([*STORIES, ""]))
    tokens = token_cache.tokenize(sources(path), tokenizer, Path("cache"))
    assert tokens.tokens.tolist() == expected and len(tokens.document_ends) == 40
    samples = load(tokenizer, Path(path).read_text(), name="b.txt")
    assert np.concatenate([sample.ids for sample in samples]).tolist() == expected and not capsys.readouterr().err


@given(
    st.lists(st.sampled_from(["a", " ", "\n", "<", "<e", "<eos>", "os>"]), max_size=12).map("".join), st.integers(1, 6)
)
def test_markers_are_found_wherever_the_blocks_end(text, size):
    blocks = (text[start : start + size] for start in range(0, len(text), size))
    found = ["".join(document) for document in split_at_markers(blocks, ["<eos>"])]
    assert list(filter(str.strip, found)) == list(filter(str.strip, text.split("<eos>")))


def test_a_long_document_is_not_held_while_its_marker_is_sought():
    tracemalloc.start()
    blocks = itertools.repeat("word " * 2000, 1000)
    assert sum(len(block) for document in split_at_markers(blocks, ["<eos>"]) for block in document) == 10**7
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**6


def test_a_releases_cache_is_used_unless_it_spelled_the_markers_out(tokenizer, monkeypatch):
    paths = [written("marked.txt", "<eos>".join(STORIES)), written("clean.txt", "".join(STORIES))]
    with monkeypatch.context() as as_a_release:
        as_a_release.setattr("optimist.data.tokenizer.Tokenizer.end_of_text_markers", [])
        as_a_release.setattr(
            "optimist.data.pretrain.shard.json", SimpleNamespace(dumps=without_the_new_key, loads=json.loads)
        )
        for path in paths:
            assert len(token_cache.tokenize(sources(path), tokenizer, Path("cache")).document_ends) == 1
    for number, shard in enumerate(sorted(Path("cache").glob("shards/*/*.tokens"))):
        shard.rename(shard.with_stem(f"release{number}"))
    marked, clean = (token_cache.tokenize(sources(path), tokenizer, Path("cache")) for path in paths)
    assert len(marked.document_ends) == 40 and clean.places[0][0].path.stem.startswith("release")


def without_the_new_key(manifest):
    return json.dumps({key: value for key, value in manifest.items() if key != "reads_markers"})


def test_ids_of_32_bits_are_not_read_as_twice_as_many_of_16(tokenizer):
    written("part-0.npy", np.array(tokenizer.encode(" ".join(sentences(9))), "<u4").tobytes())
    with pytest.raises(UsageError, match="uint32, by the look of them"):
        corpus_of("part-0.npy")
    with pytest.raises(UsageError, match="holds ids of 32 bits"):
        corpus_of("part-0.npy --data.token_dtype uint16")


def test_a_mixtures_validation_loss_follows_its_weights(run):
    write_jsonl("large.jsonl", sentences(300))
    write_jsonl("small.jsonl", [f"{number} {number * number}" for number in range(200)])
    mixture = json.dumps([{"path": "large.jsonl", "weight": 1}, {"path": "small.jsonl", "weight": 3}])
    run("run", f"--data.path {mixture.replace(' ', '')} --data.split 8,2")
    last = metrics("run")[-1]
    assert last["val_loss"] == pytest.approx((last["val_loss/large.jsonl"] + 3 * last["val_loss/small.jsonl"]) / 4)
