"""Compares the logits of an export, as its reader computes them, with those of the model that was trained."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from args import UsageError
from optimist.data.tokenizer import Tokenizer
from optimist.export.request import ExportRequest
from optimist.model.adapters.lora import Adapter
from optimist.model.built_in import BuiltInLM
from optimist.model.loading.block_by_block import with_stored_weights
from optimist.model.loading.saved_model import SavedModel
from optimist.model.loading.state_dict import LazyStateDict, WeightSource
from optimist.model.spec import ModelSpec
from optimist.utils import console

TEXT = "An export should compute what the trained model did,  to within rounding: 1, 22, 333.\n\n\tNaïve café, 東京 🙂"
MAX_TOKENS = 128
# Shares of the logits' range. Rounding may change which expert a token goes to, so a few tokens may be further off.
TOLERANCE = 1e-3
TOLERANCE_OF_FEW = 3e-2
FEW = 0.1
NOTABLE_ROUNDING = 0.05

Rounding = Callable[[str, Tensor], Tensor]


class ExportMismatchError(Exception):
    pass


class Rounded(NamedTuple):
    """The weights to write, with any adapter merged, and their logits. Rounding can outweigh a mistake."""

    dtype: str
    weights: LazyStateDict
    logits: Tensor


class ExportCheck:
    """The ids to compare logits on. Every model runs block by block, so it need not fit in memory."""

    def __init__(self, saved: SavedModel, tokenizer: Tokenizer) -> None:
        self.saved = saved
        self.has_experts = any(
            "expert" in name for name in (saved.source.weights.shapes if saved.source.weights else ())
        )
        named = [tokenizer.backend.token_to_id(token) for token in tokenizer.named_tokens]
        ids = [*tokenizer.prefix, *named[: MAX_TOKENS // 2], *tokenizer.encode(TEXT)]
        ids = [token for token in ids if token < (saved.spec.vocab_size or 0)]
        self.ids = torch.tensor([ids[: min(MAX_TOKENS, saved.spec.context_length or MAX_TOKENS)]])
        self.length = self.ids.size(1)

    @cached_property
    def trained(self) -> Tensor:
        logits = self.logits(self.saved.spec, self.saved.source, self.saved.adapter)
        if not logits.isfinite().all():
            raise FloatingPointError("the model's logits are not finite: its training has diverged.")
        return logits

    @torch.no_grad()
    def logits(self, spec: ModelSpec, source: WeightSource, adapter: Adapter | None = None) -> Tensor:
        model = spec.build(self.length, source, adapter)
        assert isinstance(model, BuiltInLM)
        with with_stored_weights(model):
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

    def conclude(self, found: Tensor, rounded: Rounded, reader: str) -> str:
        self.compare(found, rounded.logits, reader)
        return self.report(found, self.trained, f"in {rounded.dtype} with {reader}")

    def report(self, found: Tensor, trained: Tensor, how: str) -> str:
        gap, spread = (found - trained).abs().max(), _spread(trained)
        if gap > NOTABLE_ROUNDING * spread:
            console.warn("rounding to the --dtype that you gave changes this model's logits noticeably.")
        return f"Read back {how}. On {self.length} tokens the logit gap is {gap:.2g}, in a range of {spread:.3g}."


def _cast(dtype: str) -> Rounding:
    return lambda _, tensor: tensor.to(getattr(torch, dtype)) if tensor.is_floating_point() else tensor


def select_rounding(
    request: ExportRequest,
    check: ExportCheck,
    saved: SavedModel,
    default: str = "float32",
    rounding: Callable[[str], Rounding] = _cast,
) -> Rounded:
    """To the user's dtype, or else to the source's, unless that would change the model. `saved` may be converted."""
    dtype, merged = request.dtype or request.source_dtype or default, saved.merged_weights()

    def rounded_to(dtype: str) -> LazyStateDict:
        def read(name: str) -> Tensor:
            tensor = rounding(dtype)(name, merged.read(name))
            if not tensor.isfinite().all():
                raise _NotFiniteError(f"{name} is not finite as {dtype}. Try --dtype bfloat16 or float32.")
            return tensor

        return LazyStateDict(merged.folder, merged.shapes, read)

    trained = check.trained
    if dtype != "float32":
        try:
            logits = check.logits(saved.spec, WeightSource(rounded_to(dtype)))
            if request.dtype or (logits - trained).abs().max() <= NOTABLE_ROUNDING * _spread(trained):
                return Rounded(dtype, rounded_to(dtype), logits)
        except _NotFiniteError:
            if request.dtype:
                raise
        console.say(f"Rounding to {dtype} would change this model noticeably, so the export is in float32.")
    return Rounded("float32", rounded_to("float32"), trained)


class _NotFiniteError(UsageError):
    pass


def _spread(logits: Tensor) -> float:
    return (logits.max() - logits.min()).item()
