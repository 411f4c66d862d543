"""Writes the same token ids with each format's own writer, as tests/stored/token-files/ has them.

    pip install datatrove litdata datasets    # best in an environment of their own
    python scripts/make_token_files.py tests/stored/token-files

llm.c, nanoGPT and OLMo write with NumPy alone, so the tests do that themselves.
"""

import json
import random
import sys
from pathlib import Path

import datasets
import numpy as np
import torch
from datatrove.pipeline.tokens.megatron_tokenizer import MegatronTokenizedFile
from datatrove.pipeline.tokens.tokenizer import TokenizedFile
from litdata import TokensLoader
from litdata.streaming import Cache

if __name__ == "__main__":
    folder, rng = Path(sys.argv[1]), random.Random(0)
    documents = [[rng.randrange(1, 300) for _ in range(rng.randint(3, 30))] + [0] for _ in range(25)]
    folder.mkdir(parents=True)
    (folder / "documents.json").write_text(json.dumps(documents) + "\n")

    for name, part, token_size in (("0", documents[:10], 2), ("1", documents[10:], 4)):
        megatron = MegatronTokenizedFile(str(folder / "megatron"), name, token_size=token_size)
        ours = TokenizedFile(str(folder / "datatrove"), f"{name}.ds", token_size=token_size)
        for ids in part:
            megatron.write(ids)
            ours.write(ids, None)
        megatron.close()
        ours.close()

    # More than ten chunks, so that their names do not sort in their order.
    for name, as_item in {"litdata": torch.tensor, "litdata-numpy": lambda ids: np.array(ids, np.uint16)}.items():
        chunk_size = 30 if name == "litdata" else 1000
        cache = Cache(str(folder / name), chunk_size=chunk_size, item_loader=TokensLoader())
        for index, ids in enumerate(documents):
            cache[index] = as_item(ids)
        cache.done()
        cache.merge()

    datasets.Dataset.from_dict({"input_ids": documents}).save_to_disk(folder / "datasets-ids", num_shards=2)
    texts = {"train": ["the cat sees a dog", "a bird finds the river"] * 9, "test": ["the small green stone"] * 3}
    splits = {name: datasets.Dataset.from_dict({"text": rows}) for name, rows in texts.items()}
    datasets.DatasetDict(splits).save_to_disk(folder / "datasets-text")
