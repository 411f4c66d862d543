"""Tiny models of transformers', and their losses in transformers alone."""

import json
from pathlib import Path

import peft
import pytest
import tiny_models
import torch
import transformers
from conftest import losses, write_rows

ROWS = [
    {"prompt": "Which gas do leaves take in? ", "completion": "Carbon dioxide."},
    {"prompt": "2+5=", "completion": "7"},
    {"prompt": "Owls ", "completion": "hunt quietly at dusk."},
]


def build(model_type, /, folder="model", rows=ROWS, **changes):
    """Also writes rows.jsonl. `changes` amend config.json, so they must not change any shape."""
    tiny_models.build(model_type, folder)
    amend(Path(folder, "config.json"), **changes)
    write_rows("rows.jsonl", rows)
    return folder


def amend(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def loaded(folder, adapter=None, **options):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True, **options
    )
    assert not report["missing_keys"]
    return (peft.PeftModel.from_pretrained(model, adapter) if adapter else model).eval()


@torch.no_grad()
def loss_of(model, tokenizer_folder="model", rows=ROWS):
    """Each example on its own."""
    tokenizer, terms = transformers.AutoTokenizer.from_pretrained(tokenizer_folder, trust_remote_code=False), []
    for row in rows:
        prompt, reply = tokenizer.encode(row["prompt"]), [*tokenizer.encode(row["completion"]), tokenizer.eos_token_id]
        logits = model(input_ids=torch.tensor([prompt + reply[:-1]])).logits[0, len(prompt) - 1 :]
        terms.append(torch.nn.functional.cross_entropy(logits, torch.tensor(reply), reduction="none"))
    return pytest.approx(torch.cat(terms).mean().item(), abs=2e-4)


def first_and_last(run):
    """The validation losses before and after training."""
    found = losses(run, "val_loss")
    return found[0], found[-1]
