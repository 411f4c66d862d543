"""Random scaling: the factor s in θ ← θ + s (Δ − η λ θ), for any optimizer."""

import math
import random

import torch

from optim.base import O2NC


def random_scale(kind: str | None, seed: int, step: int) -> float:
    """Draws from Exp(1) (`exponential`) or U(0, 2) (`uniform`), or returns 1. It depends only on the seed and step."""
    if kind in (None, "none"):
        return 1.0
    if kind not in ("exponential", "uniform"):
        raise ValueError(f"random scaling is 'exponential', 'uniform' or 'none', not {kind!r}")
    draw = random.Random(f"random scaling {seed} {step}").random()
    return -math.log1p(-draw) if kind == "exponential" else 2 * draw


def scaled_step(optimizer: torch.optim.Optimizer, scale: float) -> None:
    """Takes an optimizer step whose weight change is multiplied by `scale`. The optimizer state is not scaled."""
    if isinstance(optimizer, O2NC):
        optimizer.step(scale=scale)
    elif scale == 1:
        optimizer.step()
    else:
        # Scaling the learning rate instead would be wrong for optimizers that fold it into their state.
        params = [param for group in optimizer.param_groups for param in group["params"] if param.grad is not None]
        before = [param.detach().clone() for param in params]
        optimizer.step()
        if params:
            torch._foreach_lerp_([param.data for param in params], before, 1 - scale)
