"""Optimistic follow-the-regularized-leader."""

from typing import Any, ClassVar

from torch import Tensor
from torch.optim.optimizer import ParamsT

from optim.base import root
from optim.kernel import Fields
from optim.optimistic import HintMethod, Optimistic


class OFTRL(Optimistic):
    """Optimistic FTRL: Adam with the hint applied as one more gradient. With `hint_method="none"` it is AdamW.

    m ← β1 m + (1−β1) g;  v ← β2 v + (1−β2) g²
    m̃ = β1 m + (1−β1) h;  ṽ = β2 v + (1−β2) h²   (not stored)
    Δ = −η (m̃ / (1−β1^t)) / root(ṽ / (1−β2^t))

    Args: as for `Optimistic` and `O2NC`, with `betas` = (β1, β2).
    """

    slots: ClassVar[tuple[str, ...]] = ("momentum", "variance")
    squared_slots = ("variance",)

    def __init__(
        self,
        params: ParamsT,
        lr: float = 3e-4,
        betas: tuple[float, float] = (0.9, 0.999),
        beta3: float = 0.9,
        hint_method: HintMethod = 0,
        eps: float = 1e-8,
        eps_root: float = 0.0,
        weight_decay: float = 0.0,
        **options: Any,
    ) -> None:
        defaults = dict(lr=lr, betas=betas, beta3=beta3, eps=eps, eps_root=eps_root, weight_decay=weight_decay)
        super().__init__(params, defaults, hint_method, **options)

    @staticmethod
    def update(g: Tensor, h: Tensor | None, s: Fields, c: Fields) -> Tensor:
        m = s.momentum = c.beta1 * s.momentum + c.blend1 * g
        v = s.variance = c.beta2 * s.variance + c.blend2 * g * g
        if h is not None:
            m = c.beta1 * m + c.blend1 * h
            v = c.beta2 * v + c.blend2 * h * h
        return -c.lr * c.debias1 * m / root(v * c.debias2, c)


class AOFTRL(Optimistic):
    """Adaptive `OFTRL`: the second moment averages the hint's error, so steps grow where hints have been accurate.

    v ← β2 v + (1−β2) (g − h')²;  ṽ = v

    Args: as for `OFTRL`. With `correlation`, v averages max((g − h')² − h'², `c`) instead.
    """

    slots = ("momentum", "variance", "hint")
    squared_slots = ("variance",)

    def __init__(
        self,
        params: ParamsT,
        lr: float = 3e-4,
        betas: tuple[float, float] = (0.9, 0.999),
        beta3: float = 0.9,
        hint_method: HintMethod = 1,
        eps: float = 1e-8,
        eps_root: float = 0.0,
        weight_decay: float = 0.0,
        correlation: bool = False,
        c: float = 0.01,
        **options: Any,
    ) -> None:
        defaults = dict(lr=lr, betas=betas, beta3=beta3, eps=eps, eps_root=eps_root, weight_decay=weight_decay)
        super().__init__(params, {**defaults, "correlation": bool(correlation), "c": c}, hint_method, **options)

    @staticmethod
    def update(g: Tensor, h: Tensor | None, s: Fields, c: Fields) -> Tensor:
        error = (g - s.hint) ** 2
        if c.correlation:
            error = (error - s.hint**2).maximum(c.c)
        m = s.momentum = c.beta1 * s.momentum + c.blend1 * g
        s.variance = c.beta2 * s.variance + c.blend2 * error
        if h is not None:
            m = c.beta1 * m + c.blend1 * h
        return -c.lr * c.debias1 * m / root(s.variance * c.debias2, c)
