"""Finetunes on a few passages again and again, with and without goldfish loss, and measures how much is recited."""

import argparse
import itertools
import json
import tempfile
from pathlib import Path

import numpy as np

from finetune import finetune
from optimist.config.parse import parse
from optimist.config.schema import FINETUNE
from optimist.data.tokenizer import Tokenizer
from optimist.model.decoding import generate
from optimist.model.loading.backends import LoadOptions
from optimist.model.loading.checkpoints import find_model
from optimist.model.loading.saved_model import SavedModel
from optimist.model.sampling import Sampling
from optimist.utils import console

PASSAGES, PROMPT_TOKENS, REST_TOKENS = 8, 16, 64


def recited(checkpoint: Path, passages: list[str]) -> list[int]:
    """For each passage, the tokens that greedy decoding gets right before its first mistake."""
    model, tokenizer, counts = SavedModel(checkpoint).load(128), Tokenizer(checkpoint), []
    for passage in passages:
        ids = tokenizer.prefix + tokenizer.encode(passage)
        greedy = Sampling((tokenizer.eos_id,), temperature=0)
        reply = generate(model, ids[:PROMPT_TOKENS], REST_TOKENS, greedy, vocab_size=tokenizer.vocab_size)
        counts.append(len(list(itertools.takewhile(bool, map(int.__eq__, reply, ids[PROMPT_TOKENS:])))))
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a book")
    parser.add_argument("--model", default="EleutherAI/pythia-14m")
    options = parser.parse_args()
    base, words = find_model(options.model, "model", LoadOptions()), options.text.read_text(encoding="utf-8").split()
    tokenizer, starts = Tokenizer(base), np.linspace(0, len(words), PASSAGES + 2, dtype=int)[1:-1]
    passages = [" ".join(words[start : start + 100]) for start in starts]
    passages = [tokenizer.decode(tokenizer.encode(text)[: PROMPT_TOKENS + REST_TOKENS]) for text in passages]
    print(f"before: {recited(base, passages)} of {REST_TOKENS} tokens")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "passages.json").write_text(json.dumps([{"text": text} for text in passages]))
        flags = f"--data.split 1,0 --train.global_batch_size {PASSAGES} --train.epochs 60 --optim.learning_rate 5e-4"
        for k in ("null", "4"):
            paths = ["--checkpoint_dir", base, "--data.path", f"{folder}/passages.json", "--out_dir", f"{folder}/{k}"]
            with console.muted():
                finetune(parse([*map(str, paths), *flags.split(), "--train.goldfish_k", k], schema=FINETUNE))
            print(f"goldfish_k {k}: {recited(Path(folder, k, 'final'), passages)}")


if __name__ == "__main__":
    main()
