"""Shows a sample as the model sees it."""

import itertools

import numpy as np

from optimist.data.finetune.chat_template import any_of
from optimist.data.finetune.samples import Sample
from optimist.data.tokenizer import Tokenizer
from optimist.utils import console


def mark_targets(sample: Sample, tokenizer: Tokenizer, max_characters: int | None = None) -> str:
    """Its targets are between ⟦ and ⟧. Text that only spells a special token is between ‹ and ›."""
    ids = sample.ids[sample.start : sample.stop].tolist()
    is_target = sample.is_target[sample.start : sample.stop].copy()
    is_target[0] = False
    pattern = any_of(tokenizer.special_ids)
    special_ids = set(tokenizer.special_ids.values())
    text = ""
    spellings = 0
    for span in np.split(np.arange(len(ids)), np.flatnonzero(np.diff(is_target)) + 1):
        part = ""
        for is_special, group in itertools.groupby(span.tolist(), lambda index: ids[index] in special_ids):
            indices = list(group)
            piece = _decode_in_place(tokenizer, ids, indices[0], indices[-1] + 1)
            if not is_special:
                piece, count = pattern.subn(r"‹\g<0>›", piece)
                spellings += count
            part += piece
        if max_characters and len(part) > max_characters:
            part = f"{part[: max_characters // 2]} […] {part[-max_characters // 2 :]}"
        text += f"⟦{part}⟧" if is_target[span[0]] else part
    legend = "\nWhat is between ‹ and › is plain text, not the special token." if spellings else ""
    return console.quoted(text) + legend


def _decode_in_place(tokenizer: Tokenizer, ids: list[int], start: int, stop: int) -> str:
    """After the token before it, because SentencePiece drops a space at the start of a text."""
    before = tokenizer.decode(ids[max(0, start - 1) : start], with_specials=True)
    joint = tokenizer.decode(ids[max(0, start - 1) : stop], with_specials=True)
    return joint[len(before) :] if joint.startswith(before) else tokenizer.decode(ids[start:stop], with_specials=True)
