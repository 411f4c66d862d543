"""Compares an export, as its reader sees it, with what was trained: the logits, the token ids and the chat template."""

from pathlib import Path
from typing import Any

import litgpt
import psutil
import torch
import transformers
from torch import Tensor

from optimist.causal_lm import CausalLM
from optimist.data.finetune.conversation import Conversation, request
from optimist.data.finetune.segment_ids import encode_prompt
from optimist.data.finetune.templates import PromptTemplate
from optimist.data.tokenizer import Tokenizer
from optimist.model.hf.config import quiet
from optimist.model.loading.saved_model import SavedModel
from optimist.utils import console

TEXT = "An export should compute what the trained model did,  to within rounding: 1, 22, 333.\n\n\tNaïve café, 東京 🙂"
MAX_TOKENS = 128
# Shares of the logits' range. Rounding may change which expert a token goes to, so a few tokens may be further off.
TOLERANCE = 1e-3
TOLERANCE_OF_FEW = 3e-2
FEW = 0.1
NOTABLE_ROUNDING = 0.05
BYTES_PER_PARAMETER = 7  # one fp32 copy, beside 16-bit weights and some room


class ExportMismatchError(Exception):
    pass


class ExportCheck:
    """The ids to compare logits on. One model is in memory at a time."""

    def __init__(self, saved: SavedModel, tokenizer: Tokenizer) -> None:
        self.needed_bytes = BYTES_PER_PARAMETER * saved.parameter_count()
        self.fits_in_memory = self.needed_bytes < available_memory()
        self.has_experts = any(
            "expert" in name for name in (saved.source.weights.shapes if saved.source.weights else ())
        )
        named = [tokenizer.backend.token_to_id(token) for token in tokenizer.named_tokens]
        ids = [*tokenizer.prefix, *named[: MAX_TOKENS // 2], *tokenizer.encode(TEXT)]
        ids = [token for token in ids if token < (saved.spec.vocab_size or 0)]
        self.ids = torch.tensor([ids[: min(MAX_TOKENS, saved.spec.context_length or MAX_TOKENS)]])
        self.length = self.ids.size(1)

    @torch.no_grad()
    def logits(self, model: CausalLM) -> Tensor:
        return model(self.ids)[0]

    def compare(self, found: Tensor, expected: Tensor, reader: str) -> None:
        if found.shape != expected.shape:
            raise ExportMismatchError(f"{reader} gives {found.size(-1):,} logits, not {expected.size(-1):,}.")
        gaps, spread = (found - expected).abs().amax(-1), _spread(expected)
        usual = gaps.quantile(1 - FEW) if self.has_experts else gaps.max()
        if not (usual <= TOLERANCE * spread and gaps.max() <= TOLERANCE_OF_FEW * spread):
            raise ExportMismatchError(
                f"in {reader}, its logits differ from training's by up to {gaps.max():.2g}, in a range of {spread:.3g}."
            )

    def report(self, found: Tensor, trained: Tensor, reader: str) -> str:
        gap, spread = (found - trained).abs().max(), _spread(trained)
        if gap > NOTABLE_ROUNDING * spread:
            console.warn("rounding to 16 bits changes this model's logits noticeably. --dtype float32 keeps them.")
        return (
            f"Read back with {reader}. On {self.length} tokens the logit gap is {gap:.2g}, in a range of {spread:.3g}."
        )

    def skipped(self) -> str:
        console.warn(
            f"the weights were not checked: reading them back takes {self.needed_bytes / 1e9:,.0f} GB of memory."
        )
        return "Only the tokenizer was read back."


def available_memory() -> float:
    return psutil.virtual_memory().available


def _spread(logits: Tensor) -> float:
    return (logits.max() - logits.min()).item()


def check_tokenizer(folder: Path, template: PromptTemplate, form: str) -> None:
    """Text must get the ids that training gave it: plain, around special tokens, and through the chat template."""
    ours = template.tokenizer
    reader = "litgpt" if form == "litgpt" else "transformers"
    markers = [template.end_of_reply, *ours.named_tokens]
    marked = "".join(f"{marker}Word{marker} word\n" for marker in markers)
    expected = {"plain text": ours.prefix + ours.encode(TEXT), "special tokens": next(ours.encode_all([marked], True))}
    try:
        if form == "litgpt":
            theirs: Any = litgpt.Tokenizer(folder)
            found = {"plain text": theirs.encode(TEXT).tolist()}
            found["special tokens"] = theirs.encode("a" + marked, bos=False).tolist()
            expected["special tokens"] = next(ours.encode_all(["a" + marked], True))
        else:
            with quiet():
                theirs = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
                found = {"plain text": theirs(TEXT)["input_ids"][: len(expected["plain text"])]}
                found["special tokens"] = theirs(marked, add_special_tokens=False)["input_ids"]
                if template.style == "chat":
                    options = dict(
                        add_generation_prompt=True, return_dict=False, strftime_now=template.chat.date.strftime
                    )
                    chat = Conversation("chat", (request(TEXT),))
                    messages, _ = template.chat.spell(chat, next(template.chat.forms(chat)))
                    found["a chat"] = theirs.apply_chat_template(messages, **options)
                    expected["a chat"] = encode_prompt(template, template.prompt(TEXT))
    except Exception as error:
        raise ExportMismatchError(f"{reader} cannot use its tokenizer: {type(error).__name__}: {error}.") from error
    for kind, ids in expected.items():
        if list(found[kind]) != ids:
            raise ExportMismatchError(
                f"for {kind}, {reader} gets other token ids from its tokenizer than training did."
            )
