"""How many bytes of text each token stands for, for the validation metric bits per byte."""

import json
import re

import numpy as np

from optimist.data.tokenizer import Tokenizer


def bytes_per_token(tokenizer: Tokenizer) -> np.ndarray:
    """By id. A special token has none."""
    definition = json.loads(tokenizer.definition)
    is_byte_level = '"ByteLevel"' in json.dumps([definition.get("pre_tokenizer"), definition.get("decoder")])
    prefix = definition["model"].get("continuing_subword_prefix")
    sizes = np.zeros(tokenizer.vocab_size, np.int64)
    for token, token_id in tokenizer.backend.get_vocab(with_added_tokens=False).items():
        if is_byte_level:  # each character spells one byte
            sizes[token_id] = len(token)
        elif re.fullmatch("<0x[0-9A-F]{2}>", token):
            sizes[token_id] = 1
        elif prefix:  # WordPiece drops the space before a word
            space = 0 if token.startswith(prefix) else 1
            sizes[token_id] = len(token.removeprefix(prefix).encode()) + space
        else:
            sizes[token_id] = len(token.replace("\u2581", " ").encode())
    for token_id, token in tokenizer.backend.get_added_tokens_decoder().items():
        sizes[token_id] = 0 if token.special else len(token.content.encode())
    return sizes
