"""YaRN's rotary tables (Peng et al., 2023), as transformers and llama.cpp compute them.

litgpt's own stretch the fast frequencies, where these stretch the slow ones.
"""

import math

import torch
from torch import Tensor

from optimist.model.native.config import Config

FAST_TURNS, SLOW_TURNS = 32, 1  # within the earlier context. Faster pairs are kept, and slower ones stretched in full


def yarn_tables(config: Config, length: int, device: torch.device | None) -> tuple[Tensor, Tensor]:
    factor, context, size = config.yarn_factor, config.yarn_context, config.rope_n_elem
    assert factor and context

    def pair_with(turns: int) -> float:
        return size * math.log(context / (2 * math.pi * turns)) / (2 * math.log(config.rope_base))

    low, high = max(0, math.floor(pair_with(FAST_TURNS))), min(size - 1, math.ceil(pair_with(SLOW_TURNS)))
    pairs = torch.arange(size // 2, device=device, dtype=torch.float32)
    stretched = ((pairs - low) / (high - low or 1e-3)).clamp(0, 1)
    frequencies = config.rope_base ** (-2 * pairs / size) * (1 - stretched + stretched / factor)
    angles = torch.outer(torch.arange(length, device=device, dtype=torch.float32), frequencies).repeat(1, 2)
    gain = 1 + 0.1 * math.log(factor)
    return gain * angles.cos(), gain * angles.sin()
