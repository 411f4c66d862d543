"""`optimist average`."""

from pathlib import Path

import pytest
import torch
import transformers
from conftest import weights
from helpers import LORA, contents

import optimist as api


@pytest.mark.parametrize("backend", ["native", "transformers"])
def test_it_is_the_mean_and_every_command_takes_it(run, tune, optimist, tiny, backend):
    run(
        "run", f"--train.save_interval 2 --train.tie_embeddings --model_backend {backend} --model_config.block_size 256"
    )
    steps = sorted(path.name for path in Path("run").glob("step-*"))
    optimist("average", *(f"run/{step}" for step in steps), "--out_dir", "mean")
    each, mean = [weights("run", step) for step in steps], weights(".", "mean")
    assert len(each) == 3
    torch.testing.assert_close(mean, {name: sum(one[name] for one in each) / 3 for name in each[0]})
    assert len({tensor.data_ptr() for tensor in mean.values()}) == len(mean) - 1  # the tied head

    optimist("generate", "mean", "--max_new_tokens=2")
    optimist("evaluate", "mean", "--data.path", tiny.with_name("corpus.jsonl"), "--eval.max_samples=2")
    tune("tuned", "--checkpoint_dir mean --train.max_steps 1")
    optimist("export", "mean", "exported")
    ids = torch.arange(9)[None]
    theirs = transformers.AutoModelForCausalLM.from_pretrained("exported")(ids).logits
    torch.testing.assert_close(api.load("mean").module()(ids), theirs, atol=1e-5, rtol=0)


def test_adapters_are_merged_first_and_the_prompt_style_is_kept(tune, optimist):
    for seed in (1, 2):
        tune(f"run-{seed}", f"{LORA} --seed {seed}")
        optimist("export", f"run-{seed}", f"merged-{seed}", "--format=litgpt")
    mean = api.average("run-1", "run-2", out_dir="mean")
    one, other = (weights(".", f"merged-{seed}") for seed in (1, 2))
    torch.testing.assert_close(weights(".", "mean"), {name: (one[name] + other[name]) / 2 for name in one})
    assert api.load(mean).prompt_style == "alpaca"


def test_what_does_not_match_is_refused_and_nothing_is_touched(run, optimist):
    Path("other.txt").write_text("quite other words, for another tokenizer. " * 50)
    for name, flags in {"a": "", "rope": "--model_config.rope_base 99", "words": "--data.path other.txt"}.items():
        run(name, f"--train.max_steps 1 {flags}")
    before = contents(".")
    for words, message in {
        "a rope --out_dir mean": "rope_base",
        "a words --out_dir mean": "different tokenizers",
        "a --out_dir mean": "at least two",
        "a a --out_dir rope/final": "in the way",
        "a a --out_dir rope": "holds a run",
    }.items():
        assert message in optimist("average", *words.split(), status=2)
    assert contents(".") == before
