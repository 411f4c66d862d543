"""transformers' KV cache, kept between prompts."""

import inspect
from typing import Any

import torch
from torch import Tensor

from optimist.model.hf.config import quiet
from optimist.model.row_caches import is_as_uncached

SHORTEST = 4  # of a sequence whose cache is reused. Some convolutions keep a wrong state after fewer tokens


class TransformersCache:
    """`takes_several` says whether it can be continued by several tokens at once. If not, they start it again."""

    def __init__(self, model: Any, takes_several: bool) -> None:
        self.model = model
        self.takes_several = takes_several
        self.parameters = inspect.signature(model.network.forward).parameters
        self.keyword = "cache_params" if "cache_params" in self.parameters else "past_key_values"  # Mamba's
        self.past: Any = None
        self.length = 0

    def next_logits(self, ids: Tensor, known: int) -> Tensor:
        """A recurrent state or a full window cannot be cut back, so only a sequence that goes on reuses it."""
        network = self.model.network
        goes_on = known == self.length >= SHORTEST and (self.takes_several or len(ids) == known + 1)
        past, start = (self.past, known) if goes_on else (None, 0)
        self.clear()  # in case it is interrupted
        self.model.traits.runner.select_kernels(network, ids.device)
        options = {"use_cache": True, self.keyword: past}
        if past is not None and "cache_position" in self.parameters:
            options["cache_position"] = torch.arange(start, len(ids), device=ids.device)
        with quiet(), network.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: inputs[0][:, -1:]):
            output = network(input_ids=ids[None, start:], **options)
        self.past = getattr(output, self.keyword)
        self.length = len(ids)
        return output.logits[0, -1]

    def clear(self) -> None:
        self.past = None
        self.length = 0


@torch.no_grad()
def working_cache(model: Any) -> TransformersCache | None:
    """Some families have no cache, or one that is wrong, above all for several new tokens at once."""
    device = next(model.parameters()).device
    ids = torch.arange(1, 1 + min(9, model.max_seq_length), device=device) % model.vocab_size
    for takes_several in (True, False):
        cache = TransformersCache(model, takes_several)
        try:
            for length in (SHORTEST, len(ids) - 1, len(ids)):
                logits = cache.next_logits(ids[:length], cache.length)
        except Exception:
            continue
        cache.clear()
        if is_as_uncached(model, ids, logits[None]):
            return cache
    return None
