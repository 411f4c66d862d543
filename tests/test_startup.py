"""What a process imports. transformers takes seconds, so only the runs that use it may wait for it."""

import os
import subprocess
import sys

import pytest
from conftest import ROOT

UNWANTED = {"transformers", "peft", "accelerate"}

BERT_SCORE = """
import sys
import optimist
optimist.pretrain, optimist.finetune, optimist.load, optimist.compare
assert "torchmetrics" in sys.modules and not {"transformers", "peft", "accelerate"} & sys.modules.keys()

from torchmetrics.functional.text import bert, bert_score
load = bert.AutoModel.from_pretrained
import transformers
assert load == transformers.AutoModel.from_pretrained

sizes = dict(vocab_size=7, hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8)
transformers.BertModel(transformers.BertConfig(**sizes)).save_pretrained("bert")
words = "[PAD] [UNK] [CLS] [SEP] [MASK] a cat".split()
transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)}).save_pretrained("bert")
print(round(float(bert_score(["a cat"], ["a cat"], model_name_or_path="bert")["f1"]), 3))
"""


def python(*words, **variables):
    command = [sys.executable, *map(str, words)]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables, timeout=600)
    assert result.returncode == 0, result.stderr[-3000:]
    return result


@pytest.mark.slow
@pytest.mark.parametrize(("command", "ranks"), [(["-m", "optimist", "pretrain"], 1), ([ROOT / "pretrain.py"], 2)])
def test_no_rank_of_a_native_run_imports_transformers(tiny, command, ranks):
    flags = ["--config", tiny, "--out_dir", "run", "--devices", ranks]
    lines = python(*command, *flags, PYTHONPROFILEIMPORTTIME="1").stderr.splitlines()
    imported = [line.rpartition("|")[2].strip() for line in lines if line.startswith("import time:")]
    assert imported.count("torchmetrics.functional.text.bert") == ranks
    assert not UNWANTED & {name.partition(".")[0] for name in imported}


@pytest.mark.slow
def test_the_python_api_leaves_transformers_for_later_and_torchmetrics_can_still_use_it():
    assert python("-c", BERT_SCORE).stdout.split()[-1] == "1.0"
