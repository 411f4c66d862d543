"""`model_factory`: a user's own `nn.Module`."""

import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from conftest import ROOT, assert_same_run, instructions, losses, weights, write_rows
from helpers import ONE_STEP

import optimist as api

EXAMPLE = ROOT / "examples/factory.py"
FACTORIES = """
import torch
from torch import nn

class Capped(nn.Module):
    def __init__(self, vocab_size=300):
        super().__init__()
        self.table, self.head = nn.Embedding(vocab_size, 8), nn.Linear(8, vocab_size)

    def forward(self, ids):
        return 3 * self.head(self.table(ids).cumsum(1)).tanh(), None

class Leaky(Capped):
    def forward(self, ids):
        return self.head(self.table(ids).flip(1).cumsum(1).flip(1))

class LastOnly(Capped):
    def forward(self, ids):
        return self.head(self.table(ids[:, -1:]))

class Short(Capped):
    def forward(self, ids):
        return self.head(self.table(ids) + torch.ones(10, 8)[: ids.size(1)])

def fixed():
    return Capped()

def nothing():
    pass
"""


@pytest.fixture
def pretrain(optimist, tiny):
    Path("mine.py").write_text(FACTORIES)
    quick = f"--data.path {tiny.with_name('corpus.jsonl')} --train.max_steps 4 --train.global_batch_size 4"
    quick += " --train.max_seq_length 16 --train.lr_warmup_steps 0 --optim.learning_rate 0.01 --logger_name none"

    def call(out_dir, factory, flags="", status=0):
        words = f"{quick} --eval.max_new_tokens 3 {flags}".split()
        return optimist("pretrain", "--model_factory", factory, "--out_dir", out_dir, *words, status=status)

    return call


def test_the_example_is_short_trains_resumes_and_is_used_only_when_named_again(pretrain, optimist):
    factory = f"{EXAMPLE}:make_model"
    assert len(EXAMPLE.read_text().splitlines()) < 40
    assert f"--prompt 'Some text' --model_factory {factory}" in pretrain("whole", factory, "--model_config.width 16")
    assert losses("whole")[-1] < losses("whole")[0] - 0.05
    pretrain("parts", factory, f"--model_config.width 16 {ONE_STEP}", status=75)
    resume = ("pretrain", "--out_dir", "parts", "--resume", "true")
    for words in (resume, ("generate", "whole")):
        assert "name it again with --model_factory" in optimist(*words, status=2)
        optimist(*words, "--model_factory", factory)
    assert_same_run("whole", "parts")
    assert "Its state dict is in" in optimist("export", "whole", "out", "--model_factory", factory, status=2)

    trained = api.load("whole", model_factory=factory)
    plain = runpy.run_path(EXAMPLE)["make_model"](trained.tokenizer.vocab_size, width=16)
    plain.load_state_dict(weights("whole"))
    ids = trained.tokenizer.encode("the cat")
    for _ in range(5):
        ids.append(int(plain(torch.tensor([ids]))[0, -1].argmax()))
    assert trained.generate("the cat", temperature=0, max_new_tokens=5) == trained.tokenizer.decode(ids)
    roles = trained.module().parameter_roles()
    names = ("embedding.weight", "blocks.0.gru.weight_ih_l0", "head.weight", "head.bias")
    assert [roles[name] for name in names] == ["embeddings", "matrices", "head", "vectors"]


@pytest.mark.parametrize("factory", ["mine.py:Capped", "mine.py:fixed"])
def test_logits_that_are_changed_after_the_last_layer_count_as_they_are(pretrain, optimist, factory):
    pretrain("run", factory, "--train.max_seq_length 256")
    trained = api.load("run", model_factory=factory)
    plain = runpy.run_path("mine.py")["Capped"](len(weights("run")["head.bias"]))
    plain.load_state_dict(weights("run"))
    ids = torch.tensor([*trained.tokenizer.encode("the cat sees a dog"), trained.tokenizer.eos_id])
    expected = F.cross_entropy(plain(ids[None, :-1])[0][0], ids[1:]).item()
    assert trained.evaluate(write_rows("a.jsonl", [{"text": "the cat sees a dog"}]))["loss"] == pytest.approx(expected)

    flags = ("--model_factory", factory, "--data.path", write_rows("b.jsonl", instructions(8)), "--data.split", "1,1")
    optimist("finetune", "run", *flags, "--out_dir", "tuned", "--logger_name", "none", "--eval.max_new_tokens", 2)
    assert losses("tuned", "val_loss")[0] == pytest.approx(trained.evaluate("b.jsonl", split="1,1")["loss"])
    assert "cannot adapt a model of your own" in optimist("finetune", "run", *flags, "--lora.r", 2, status=2)


@pytest.mark.parametrize(
    ("factory", "flags", "message"),
    [
        ("mine.py:Leaky", "", "is not causal"),
        ("mine.py:LastOnly", "", "must return logits of shape"),
        ("mine.py:Short", "", "set train.max_seq_length"),
        ("mine.py:nothing", "", "returned a NoneType"),
        ("mine.py:absent", "", "defines no 'absent'"),
        ("mine.py", "", "must be file.py:name"),
        ("mine.py:Capped", "--model_config.depth 3", "unexpected keyword argument 'depth'"),
        ("mine.py:Capped", "--model_name gpt2", "model_factory defines the model"),
        ("mine.py:Capped", "--train.activation_checkpointing", "has no blocks"),
    ],
)
def test_a_mistake_is_refused(pretrain, factory, flags, message):
    assert message in pretrain("run", factory, flags, status=2)
