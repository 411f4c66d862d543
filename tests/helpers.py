"""What the tests of several packages share."""

import csv
import io
import json
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import tokenizers
import torch
import torch.nn.functional as F
from conftest import (
    finish,
    metrics,
    sentences,
    weights,
)
from hypothesis import strategies as st
from litgpt.prompts import Alpaca

from optimist.config.parse import parse
from optimist.data.tokenizer import Tokenizer
from optimist.kernels.loss import cross_entropy, head_losses
from optimist.model.loading.checkpoints import open_weights
from optimist.model.loading.saved_model import SavedModel
from optimist.model.loading.state_dict import WeightSource
from optimist.model.native.config import make_config, saved_fields
from optimist.model.native.spec import empty_model

NOISY = "--model_config.dropout 0.1 --optim.random_scaling exponential --train.micro_batch_size 4"
ONE_STEP = "--train.max_time 1e-9"


def as_if_killed_after(folder, step):
    for checkpoint in (*Path(folder).glob("step-*"), Path(folder, "final")):
        if checkpoint.name == "final" or int(checkpoint.name[5:]) > step:
            shutil.rmtree(checkpoint)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def wait_for_steps(process, folder, steps):
    path, deadline = Path(folder, "metrics.jsonl"), time.monotonic() + 200
    while not path.exists() or path.read_text().count("\n") < steps:
        assert process.poll() is None and time.monotonic() < deadline, finish(process, status=None)
        time.sleep(0.01)


SMALL = dict(n_layer=2, n_embd=32, n_head=4, block_size=24, vocab_size=96, padded_vocab_size=96)
LLAMA = dict(n_query_groups=2, head_size=8, intermediate_size=48)
ARCHITECTURES = {
    "pythia-14m": {},
    "phi-2": {},
    "Llama-3.2-1B": LLAMA,
    "Gemma-2-2b": dict(LLAMA, sliding_window_size=5, final_logit_softcapping=2.0),
    "Gemma-3-1b-it": dict(LLAMA, sliding_window_size=5, rope_indices=[0, 1]),
    "Mixtral-8x7B-v0.1": dict(LLAMA, n_expert=3),
}


class Trap:
    def __reduce__(self):
        return Path("ran").touch, ()


def on_ranks(processes, tiny, runs, errors=0, then=()):
    lines = [
        [*(["--config", str(tiny)] if "--config" not in flags else []), "--out_dir", folder, *flags.split()]
        for folder, flags in runs
    ]
    command = [sys.executable, Path(__file__).with_name("several_runs.py"), str(processes), json.dumps(lines), *then]
    output = finish(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True))
    assert len(found := re.findall("^error: .*", output, re.MULTILINE)) == errors, found
    return output


def assert_same_curve(one, other):
    for ours, theirs in zip(metrics(one), metrics(other), strict=True):
        ours, theirs = ({name: value for name, value in row.items() if value is not None} for row in (ours, theirs))
        assert ours == pytest.approx(theirs, abs=1e-5, rel=1e-5), (one, other)
        assert ours.get("loss", 0) == pytest.approx(theirs.get("loss", 0), abs=1e-5), (one, other)


def assert_agree(one, other):
    for ours, theirs in zip(metrics(one), metrics(other), strict=True):
        assert ours.pop("skipped", None) == theirs.pop("skipped", None), (one, other)
        ours, theirs = ({name: value for name, value in row.items() if value is not None} for row in (ours, theirs))
        assert ours == pytest.approx(theirs, abs=1e-4, rel=1e-3), (one, other)
        for name in {"loss", "val_loss"} & ours.keys():
            assert ours[name] == pytest.approx(theirs[name], abs=1e-4), (one, other)
    torch.testing.assert_close(weights(one), weights(other), atol=2e-3, rtol=0)


def shrunk(name, tiny):
    """A preset with only its sizes and its warmup changed."""
    preset = parse(["--config", name])
    flags = f"--config {name} --data.path {tiny.with_name('corpus.jsonl')} --tokenizer_dir null --eval.max_iters 1"
    flags += (
        " --model_config.n_layer 2 --model_config.n_embd 32 --model_config.n_head 4 --model_config.n_query_groups 2"
    )
    flags += " --model_config.intermediate_size 48 --model_config.vocab_size 300 --train.max_seq_length 16"
    flags += " --train.global_batch_size 6 --train.max_steps 4 --train.lr_warmup_steps 1 --eval.initial_validation"
    if preset.data.val_path:
        flags += " --data.val_path null"
    if preset.train.batch_ramp:
        flags += " --train.batch_ramp [2,2,6]"
    if preset.tensor_parallel > 1:
        flags += f" --tensor_parallel 2 --devices {4 * preset.pipeline_parallel} --num_nodes 1"
    return flags


SPLIT_PRESETS = ["pretrain/opt-175b", "pretrain/bigscience-tr10"]


def written(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def table(rows, **options):
    sink = io.StringIO()
    csv.writer(sink, **options).writerows(rows)
    return sink.getvalue()


def parquet(columns):
    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.table(columns), sink, row_group_size=2)
    return sink.getvalue().to_pybytes()


AWKWARD = st.text(st.sampled_from('ab ,;\t|"\\\n{}[]:é🙂\u2028'), min_size=1).filter(str.strip)


def llama_style_tokenizer():
    """It puts a space before every text, and a BOS."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    backend.normalizer = tokenizers.normalizers.Prepend(" ")
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="never")
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=90, special_tokens=["<unk>", "<s>", "</s>"], show_progress=False
    )
    backend.train_from_iterator(sentences(50), trainer)
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    backend.enable_truncation(8)
    written("llama/tokenizer.json", backend.to_str())
    written("llama/tokenizer_config.json", '{"bos_token": {"content": "<s>"}, "eos_token": "</s>"}')
    return Tokenizer(Path("llama"))


LORA = "--lora.r 4 --lora.alpha 8"
EVERYWHERE = f"{LORA} --lora.key --lora.projection --lora.mlp --lora.head"
QLORA = f"{LORA} --lora.mlp --quantize bnb.nf4-dq"
IDS = torch.arange(40)[None]


def build_model(config, length, seed, checkpoint=None):
    model = empty_model(config, length, WeightSource(open_weights(checkpoint) if checkpoint else None))
    model.materialize(seed, torch.device("cpu"), torch.float32)
    return model


def head_loss(*arguments, **options):
    return head_losses(*arguments, **options)[0]


def fused_loss(model, inputs, targets):
    return model(inputs, head_fn=lambda hidden, head: cross_entropy(hidden, head, targets))


def whole(folder):
    return build_model(make_config(saved_fields(Path(folder))), 256, 0, Path(folder)).eval()


def as_trained(folder):
    return SavedModel(Path(folder)).load(256)


def reply_losses(model, prompt, reply):
    logits = model(torch.tensor([prompt + reply[:-1]]))[0, len(prompt) - 1 :]
    return F.cross_entropy(logits, torch.tensor(reply), reduction="none")


def mean_loss(model, tokenizer, rows):
    pairs = [(Alpaca().apply(row["instruction"]), row["output"]) for row in rows]
    ids = [(tokenizer.encode(prompt), [*tokenizer.encode(reply), tokenizer.eos_id]) for prompt, reply in pairs]
    return torch.cat([reply_losses(model, *pair) for pair in ids]).mean()


def contents(folder):
    """Every file under it, hidden ones too."""
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def names_in(folder, pattern="*"):
    return sorted(path.name for path in Path(folder).glob(pattern))


def run_id(folder):
    return json.loads(Path(folder, "owner.json").read_text())["id"]
