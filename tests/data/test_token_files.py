"""Token ids that other tools wrote. scripts/make_token_files.py made the stored ones, with the formats' own writers."""

import itertools
import json
import math
import os
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import ROOT, assert_same_run, losses, sentences, write_jsonl, write_rows
from data_helpers import documents, sources
from helpers import ONE_STEP, llama_style_tokenizer, parquet, whole, written

import optimist as api
from args import UsageError
from optimist.config.parse import parse
from optimist.data import ranges
from optimist.data.bytes_per_token import bytes_per_token
from optimist.data.pretrain.corpus import load_corpus
from optimist.data.pretrain.token_files.source import TokenFiles
from optimist.data.tokenizer import Tokenizer

STORED = ROOT / "tests/stored/token-files"
DOCUMENTS = json.loads((STORED / "documents.json").read_text())
IDS = np.concatenate(DOCUMENTS)
WITH_DOCUMENTS = ["megatron", "datatrove", "litdata", "litdata-numpy", "datasets-ids", "ids.jsonl", "ids.parquet"]
WITHOUT = ["llmc", "llama3.bin", "numpy.npy", "train.bin --data.token_dtype uint16", "olmo --data.token_dtype uint32"]


def llmc_shard(ids, magic=20240520, version=1, dtype="<u2"):
    return struct.pack("<256i", magic, version, len(ids), *[0] * 253) + ids.astype(dtype).tobytes()


@pytest.fixture(autouse=True)
def token_files(own_folder):
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    written("llmc/train_000001.bin", llmc_shard(IDS[:100]))
    written("llmc/train_000002.bin", llmc_shard(IDS[100:]))
    written("llama3.bin", llmc_shard(IDS, 20240801, 7, "<u4"))
    np.save("numpy.npy", IDS.astype(">i4"))
    IDS.astype("<u2").tofile("train.bin")
    written("olmo/part-0.npy", IDS.astype("<u4").tobytes())
    written("olmo/part-0.csv.gz", b"")
    padded = [{"input_ids": [*ids, 7], "attention_mask": [1] * len(ids) + [0]} for ids in DOCUMENTS]
    write_rows("ids.jsonl", padded)
    written("ids.parquet", parquet({"input_ids": DOCUMENTS}))


def corpus_of(flags):
    return load_corpus(parse(["--data.path", *flags.split()]), None, None)


@pytest.mark.parametrize("name", WITH_DOCUMENTS + WITHOUT)
def test_every_format_gives_the_ids_and_the_documents(name):
    (source,) = corpus_of(name).sources
    assert len(source) == len(IDS)
    for start, stop in ((0, len(IDS)), (95, 230), (len(IDS) - 1, len(IDS))):
        assert source.read(start, stop).tolist() == IDS[start:stop].tolist()
    ends = list(itertools.accumulate(map(len, DOCUMENTS))) if name in WITH_DOCUMENTS else None
    assert ends == (source.document_ends and list(source.document_ends))


def test_the_same_ids_give_the_same_run(run):
    shutil.copy("llama3.bin", "held.bin")
    for index, name in enumerate(WITH_DOCUMENTS + WITHOUT):
        run(f"run-{index}", f"--data.path {name} --data.val_path held.bin --train.max_steps 2")
        assert_same_run(f"run-{index}", "run-0")
    run("parts", f"--data.path megatron --data.val_path held.bin --train.max_steps 2 {ONE_STEP}", status=75)
    Path("megatron").rename("moved")
    run("parts", "--data.path moved --data.val_path held.bin --train.max_steps 2 --resume true")
    assert_same_run("parts", "run-0")
    assert "corpus has changed" in run("parts", "--data.path moved/0 --resume true", status=2)


def test_megatron_by_prefix_with_weights_and_split_by_documents():
    for name in ("megatron/1", "megatron/1.bin", "megatron/1.idx", "megatron/1.*"):
        assert len(corpus_of(name).sources[0]) == sum(map(len, DOCUMENTS[10:]))
    # Megatron rounds the bounds: to 9 of 10 documents, and to 14 of 15.
    mixture = '[{"path":"megatron/0","weight":3},{"path":"megatron/1","weight":1}]'
    corpus = corpus_of(f"{mixture} --data.split 90,10,0")
    assert corpus.weights == [3, 1]
    assert corpus.validation["megatron/0"][:].tolist() == DOCUMENTS[9]
    assert corpus.validation["megatron/1"][:].tolist() == DOCUMENTS[24]


def test_megatrons_documents_may_have_several_sequences():
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, 3, 3)
    written("a.idx", header + struct.pack("<3i3q3q", 2, 3, 4, 0, 4, 10, 0, 2, 3))
    written("a.bin", np.arange(9, dtype="<u2").tobytes())
    assert list(TokenFiles(sources("a"), None).document_ends) == [5, 9]


@pytest.mark.parametrize(
    ("path", "damaged"),
    [
        *(("megatron", f"megatron/1.{suffix}") for suffix in ("bin", "idx")),
        *(("datatrove", f"datatrove/0.{suffix}") for suffix in ("ds", "ds.index")),
        ("litdata", "litdata/chunk-0-3.bin"),
        ("llmc", "llmc/train_000002.bin"),
        ("numpy.npy", "numpy.npy"),
        ("olmo --data.token_dtype uint32", "olmo/part-0.npy"),
    ],
)
def test_a_truncated_file_is_named(run, path, damaged):
    os.truncate(damaged, os.path.getsize(damaged) - 2)
    output = run("run", f"--data.path {path}", status=2)
    assert "truncated" in output and damaged.removesuffix(".index") in output


def test_what_cannot_be_read_says_why(run, tune, optimist):
    written("text.txt", "the cat")
    written("eval.bin", llmc_shard(IDS, 20240522))
    written("late.bin", llmc_shard(np.append(np.tile(IDS, 2), [5000] * 40)))
    write_rows("bad.jsonl", [{"input_ids": [1, 2]}, {"input_ids": [1, -2]}])
    Path("litdata/chunk-0-2.bin").unlink()
    for flags, message in {
        "train.bin": "--data.token_dtype",
        "train.bin --data.token_dtype uint32 --data.split 1,0": "train.bin",
        "late.bin --data.split 1,0 --train.epochs 1 --train.max_steps 99": "late.bin has the token id 5,000",
        "eval.bin": "no shard of tokens",
        "[llmc,text.txt]": "Mix them by weight",
        "llmc --data.val_path text.txt": "--tokenizer_dir",
        "bad.jsonl": "bad.jsonl, line 2",
        "litdata": "lists chunk-0-2.bin, which is missing",
    }.items():
        assert message in run(f"run-{len(flags)}-{message[:4].strip('-')}", f"--data.path {flags}", status=2)
    assert "vocabulary's size is unknown" in optimist("pretrain", "--data.path=llmc", status=2)
    assert "Only pretraining reads those" in tune("tuned", "--data.path llmc", status=2)


def test_many_files_keep_few_open(monkeypatch):
    monkeypatch.setattr(ranges, "MAX_OPEN_FILES", 5)
    for index in range(60):
        written(f"many/{index:02}.bin", llmc_shard(np.array([index] * 3)))
    before = len(os.listdir("/dev/fd"))
    source = TokenFiles(sources("many"), None)
    assert source.read(0, 180).tolist() == [index // 3 for index in range(180)]
    assert len(os.listdir("/dev/fd")) <= before + 5


def test_a_saved_dataset_of_text_serves_pretraining_and_finetuning(tune):
    written("datasets-text/train/cache-0123.arrow", Path("datasets-ids/data-00000-of-00002.arrow").read_bytes())
    assert documents("datasets-text/train") == ["the cat sees a dog", "a bird finds the river"] * 9
    output = tune("tuned", "--data.path datasets-text --data.split null --train.max_steps 1")
    assert "another split by its name: datasets-text/test/data-00000-of-00001.arrow" in output


def test_text_beside_arrays_is_the_data_unless_they_dwarf_it():
    written("llmc/notes.txt", "the cat")
    with pytest.raises(UsageError, match="more data in files that would be skipped"):
        documents("llmc")
    written("llmc/notes.txt", "the cat" * 200)
    assert documents("llmc") == ["the cat" * 200] and len(sources("llmc", format="tokens")) == 2


def test_plan_counts_the_tokens_and_warns(optimist):
    mixture = '[{"path":"llmc","weight":3},{"path":"megatron/0","weight":1}]'
    flags = f"--data.path {mixture} --data.split 1,0 --train.max_steps 1 --train.max_seq_length 100"
    figures = api.plan(parse(flags.split())).figures
    first = sum(map(len, DOCUMENTS[:10]))
    assert [(each["tokens"], each["share"]) for each in figures["data"]] == [(len(IDS), 0.75), (first, 0.25)]
    assert [each["epochs"] for each in figures["data"]] == pytest.approx([1200 / len(IDS), 400 / first])
    assert "repeats llmc" in optimist("plan", *flags.split(), "--train.max_steps=9")
    large = ["--model_name=Llama-3.2-1B", "--train.max_tokens=1e10", "--train.max_seq_length=2048"]
    output = optimist("plan", *large, "--data.path=missing/", "--train.max_time=3600")
    for words in ("there is no file or folder missing/", "above train.max_time", "gives the published 1.24B"):
        assert words in output


def test_the_speedruns_preset_validates_on_the_first_tokens(optimist, base):
    written("fineweb10B/fineweb_train_000001.bin", llmc_shard(IDS))
    written("fineweb10B/fineweb_val_000000.bin", llmc_shard(IDS[::-1]))
    preset = parse(["--config=pretrain/speedrun-optimizer-track"])
    assert (preset.train.global_batch_size * 1024, preset.eval.max_samples * 1024) == (2**19, 10_485_760)
    small = '{"n_layer":1,"n_embd":12,"intermediate_size":8,"vocab_size":320}'
    flags = f"--model_config {small} --train.max_seq_length 16 --train.global_batch_size 2 --train.max_steps 2"
    flags += (
        f" --eval.max_samples 3 --eval.max_new_tokens 0 --tokenizer_dir {base} --out_dir run --model_config.n_head 2"
    )
    optimist("pretrain", "--config=pretrain/speedrun-optimizer-track", *flags.split())
    ids = torch.tensor(IDS[::-1][:49].copy())
    expected = F.cross_entropy(whole("run/final")(ids[:-1].view(3, 16)).flatten(0, 1), ids[1:])
    assert losses("run", "val_loss") == pytest.approx([expected.item()], abs=1e-5)


def test_bits_per_byte_by_hand(run):
    texts = ["naïve café 🙂 the cat", "a dog"]
    run(
        "run",
        f"--data.val_path {write_jsonl('held.jsonl', texts)} --train.max_seq_length 32 --model_config.block_size 256",
    )
    tokenizer = Tokenizer(Path("run/final"))
    ids = torch.tensor([token for text in texts for token in (*tokenizer.encode(text), tokenizer.eos_id)])
    nats = F.cross_entropy(whole("run/final")(ids[None, :-1])[0], ids[1:], reduction="none")[
        ids[1:] != tokenizer.eos_id
    ]
    size = len("".join(texts).encode()) - len(tokenizer.decode(ids[:1].tolist()).encode())
    assert len(ids) <= 33 and losses("run", "val_bpb") == pytest.approx([nats.sum().item() / math.log(2) / size])


def test_a_sentencepiece_tokens_bytes():
    tokenizer, text = llama_style_tokenizer(), sentences(1)[0] + " naïve café"
    assert bytes_per_token(tokenizer)[[*tokenizer.prefix, *tokenizer.encode(text)]].sum() == len(f" {text}".encode())
