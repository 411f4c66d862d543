"""transformers' grouped products of experts, in autocast's dtype. torch's `grouped_mm` ignores autocast."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations import moe

GROUPED = "optimist_grouped"


def select_experts(device: torch.device) -> str:
    """The grouped product is for GPUs from Ampere on."""
    return GROUPED if device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0) else "eager"


class _Cast:
    """A module's attributes, with its weights in another dtype."""

    def __init__(self, module: nn.Module, dtype: torch.dtype) -> None:
        self._module, self._dtype = module, dtype

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._module, name)
        return value.to(self._dtype) if torch.is_tensor(value) and value.is_floating_point() else value


def _forward(experts: Any, hidden: Tensor, *routing: Tensor, **options: Any) -> Tensor:
    if torch.is_autocast_enabled(hidden.device.type):
        experts = _Cast(experts, torch.get_autocast_dtype(hidden.device.type))
    return moe.grouped_mm_experts_forward(experts, hidden, *routing, **options)


moe.ExpertsInterface.register(GROUPED, _forward)
