"""litgpt's KV cache, grown as a sequence grows: for a whole context, its mask alone could take gigabytes."""

from typing import Any

import torch
from torch import Tensor

SMALLEST = 1024


class NativeCache:
    """The model holds the tensors. Its mask tells whether they are still this cache's."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.mask = torch.empty(0)

    def next_logits(self, ids: Tensor, known: int) -> Tensor:
        model = self.model
        if model.mask_cache is not self.mask or len(ids) > self.mask.size(-1):
            capacity = min(model.max_seq_length, max(SMALLEST, 2 * len(ids)))
            known = 0
            model.mask_cache = None
            model.set_kv_cache(1, capacity, device=ids.device, dtype=_compute_dtype(model, ids.device))
            self.mask = model.mask_cache
        positions = torch.arange(known, len(ids), device=ids.device)
        with model.lm_head.register_forward_pre_hook(lambda _, inputs: inputs[0][:, -1:]):
            return model(ids[None, known:], positions, len(ids))[0, -1]

    def clear(self) -> None:
        self.model.clear_kv_cache()


def _compute_dtype(model: Any, device: torch.device) -> torch.dtype:
    is_mixed = torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_mixed else model.transformer.wte.weight.dtype
