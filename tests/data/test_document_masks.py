"""`data.mask_documents`, against each document alone in transformers."""

import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny_models
import torch
import transformers
from conftest import ROOT, losses, sentences, write_jsonl, write_rows

from optimist import IGNORE_INDEX
from optimist.config.parse import parse
from optimist.data.pretrain.corpus import load_corpus
from optimist.data.tokenizer import Tokenizer

TEXTS = [text[:40] for text in sentences(12)]


def pieces(ends, total, length):
    """Of each document in each sample: where its inputs start and stop, and where its targets stop."""
    cuts = sorted({*range(0, total, length), *ends})
    return [(start, stop, stop + (stop not in ends)) for start, stop in itertools.pairwise(cuts)]


@pytest.mark.parametrize(
    "model", ["llama --model_backend native", "llama --model_backend transformers", "gpt2", "mamba"]
)
def test_each_document_has_the_loss_that_it_has_alone(optimist, model):
    tiny_models.build(model.split()[0], "model")
    tokenizer, reference = Tokenizer.from_name("model"), transformers.AutoModelForCausalLM.from_pretrained("model")
    documents = [[*tokenizer.prefix, *tokenizer.encode(text), tokenizer.eos_id] for text in TEXTS]
    ids, ends = torch.tensor(np.concatenate(documents)), np.cumsum(list(map(len, documents))).tolist()
    terms = []
    for start, _, stop in pieces(ends, len(ids), 24):
        logits = reference.eval()(ids[None, start:stop]).logits[0, :-1]
        terms += torch.nn.functional.cross_entropy(logits, ids[start + 1 : stop], reduction="none").tolist()

    flags = f"--data.path {write_jsonl('a.jsonl', sentences(30, 1))} --data.val_path {write_jsonl('b.jsonl', TEXTS)}"
    flags += " --train.max_seq_length 24 --train.max_steps 1 --train.global_batch_size 3 --logger_name none"
    flags += f" --eval.max_new_tokens 0 --initial_checkpoint_dir model {model.partition(' ')[2]}"
    for masks in (True, False):
        optimist("pretrain", *flags.split(), f"--out_dir={masks}", f"--data.mask_documents={masks}")
    assert losses("True", "val_loss")[0] == pytest.approx(np.mean(terms), abs=1e-5) != losses("False", "val_loss")[0]


def documents_of(flags):
    """Those that the samples of the training and the validation data hold, as their inputs."""
    corpus = load_corpus(parse(["--data.mask_documents", "true", *flags.split()]), None, None)
    found = []
    for dataset in (corpus.training_samples(7), *corpus.validation_samples(7).values()):
        batch = dataset.batch(range(len(dataset)))
        for columns in batch.sequences:
            assert (batch.targets[0, columns[:-1]] == batch.inputs[0, columns[1:]]).all()
            found.append((batch.inputs[0, columns].tolist(), batch.targets[0, columns[-1]] == IGNORE_INDEX))
    return found


@pytest.mark.parametrize("split", ["sample", "position"])
@pytest.mark.parametrize(
    "form", ["ids.jsonl", "marked.npy --tokenizer_dir model", "packed.jsonl --tokenizer_dir model"]
)
def test_no_sequence_spans_two_documents_of_token_ids(form, split):
    tiny_models.build("llama", "model")
    end = Tokenizer.from_name("model").eos_id
    documents = [[20 + index] * (1 + index % 11) + [end] for index in range(80)]
    write_rows("ids.jsonl", [{"input_ids": ids} for ids in documents])
    write_rows(
        "packed.jsonl", [{"input_ids": np.concatenate(documents[at : at + 4]).tolist()} for at in range(0, 80, 4)]
    )
    np.save("marked.npy", np.concatenate(documents))
    found = documents_of(f"--data.path {form} --data.split 3,1 --data.split_by {split}")
    assert all(len(set(ids) - {end}) <= 1 and end not in ids[:-1] for ids, _ in found)
    assert all(is_ignored for ids, is_ignored in found if ids[-1] == end)
    assert len(found) < 80 + sum(map(len, documents)) / 7 + 20  # nor is one cut without a cause


def test_an_index_is_enough():
    shutil.copytree(ROOT / "tests/stored/token-files", ".", dirs_exist_ok=True)
    documents = json.loads(Path("documents.json").read_text())
    ids, ends = np.concatenate(documents), np.cumsum(list(map(len, documents))).tolist()
    expected = [ids[start:stop].tolist() for start, stop, _ in pieces(ends, len(ids), 7)]
    for name in ("megatron", "datatrove", "litdata"):
        found = [each for each, _ in documents_of(f"--data.path {name} --data.split 1,0")]
        assert found == expected[: len(found)] and len(found) > len(expected) - 4


def test_ids_without_marks_are_refused(run):
    tiny_models.build("llama", "model")
    np.save("ids.npy", 20 + np.arange(999) % 50)
    assert "Give its --tokenizer_dir" in run("a", "--data.path ids.npy --data.mask_documents true", status=2)
    assert "is not in its first" in run(
        "b", "--data.path ids.npy --data.mask_documents true --tokenizer_dir model", status=2
    )
