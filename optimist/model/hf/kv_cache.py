"""transformers' KV cache, kept between prompts."""

from typing import Any

import torch
from torch import Tensor

from optimist.model.hf.config import quiet


class TransformersCache:
    def __init__(self, model: Any) -> None:
        self.model = model
        self.past: Any = None
        self.length = 0

    def next_logits(self, ids: Tensor, known: int) -> Tensor:
        """A recurrent state or a full window cannot be cut back, so only a sequence that goes on reuses it."""
        network = self.model.network
        past, start = (self.past, known) if known == self.length else (None, 0)
        self.clear()  # in case it is interrupted
        self.model.traits.runner.select_kernels(network, ids.device)
        with quiet(), network.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: inputs[0][:, -1:]):
            output = network(input_ids=ids[None, start:], past_key_values=past, use_cache=True)
        self.past, self.length = output.past_key_values, len(ids)
        return output.logits[0, -1]

    def clear(self) -> None:
        self.past, self.length = None, 0

    @torch.no_grad()
    def works(self) -> bool:
        """Some families have no such cache, or one that is wrong, above all for several new tokens at once."""
        param = next(self.model.parameters())
        ids = torch.arange(1, 1 + min(9, self.model.max_seq_length), device=param.device) % self.model.vocab_size
        try:
            for end in (len(ids) // 2, len(ids) - 1, len(ids)):
                found = self.next_logits(ids[:end], self.length)
        except Exception:
            return False
        finally:
            self.clear()
        expected = self.model(ids[None], head_fn=lambda hidden, head: head(hidden[0, -1]))
        tolerance = 1e-3 if found.dtype == param.dtype == torch.float32 else 0.1
        return bool((found - expected).abs().max() <= tolerance * (expected.max() - expected.min()))
