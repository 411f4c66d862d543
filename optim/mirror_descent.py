"""Optimizers that correct their previous update Δ' by one step of online gradient descent."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from optim.base import O2NC, root
from optim.kernel import Fields
from optim.oftrl import OFTRL
from optim.optimistic import HintMethod, Optimistic


class OMD(O2NC):
    """Online mirror descent, which is equivalent to SGD with momentum.

    Δ = β1 (Δ' − η g) / (1 + η μ)

    Args: as for `O2NC`, with `mu` = μ, which shrinks the update.
    """

    slots = ("update",)

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        beta1: float = 0.9,
        mu: float = 0.0,
        weight_decay: float = 0.0,
        **options: Any,
    ) -> None:
        super().__init__(params, dict(lr=lr, beta1=beta1, mu=mu, weight_decay=weight_decay), **options)

    @staticmethod
    def update(g: Tensor, h: Tensor | None, s: Fields, c: Fields) -> Tensor:
        return c.beta1 * (s.update - c.lr * g) / (1 + c.lr * c.mu)


class OGD(O2NC):
    """Online gradient descent with AdaGrad's step size.

    Q ← Q + g²;  Δ = β1 (Δ' − η g / root(Q))

    Args: as for `O2NC`.
    """

    slots = ("update", "square_sum")
    squared_slots = ("square_sum",)

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        beta1: float = 0.9,
        eps: float = 1e-8,
        eps_root: float = 0.0,
        weight_decay: float = 0.0,
        **options: Any,
    ) -> None:
        defaults = dict(lr=lr, beta1=beta1, eps=eps, eps_root=eps_root, weight_decay=weight_decay)
        super().__init__(params, defaults, **options)

    @staticmethod
    def update(g: Tensor, h: Tensor | None, s: Fields, c: Fields) -> Tensor:
        s.square_sum = s.square_sum + g * g
        return c.beta1 * (s.update - c.lr * g / root(s.square_sum, c))


class OOMD(Optimistic):
    """Optimistic mirror descent: adds the new hint and takes back the previous one.

    Δ = β1 (Δ' − η (g + h − h'))

    Args: as for `Optimistic`.
    """

    slots = ("update", "hint")

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        beta1: float = 0.9,
        beta3: float = 0.9,
        hint_method: HintMethod = 1,
        weight_decay: float = 0.0,
        **options: Any,
    ) -> None:
        defaults = dict(lr=lr, beta1=beta1, beta3=beta3, weight_decay=weight_decay)
        super().__init__(params, defaults, hint_method, **options)

    @staticmethod
    def update(g: Tensor, h: Tensor | None, s: Fields, c: Fields) -> Tensor:
        return _optimistic_descent(g, h, s, c, c.lr)


class AOOMD(OFTRL):
    """`OOMD` with Adam's adaptive step size.

    v ← β2 v + (1−β2) g²;  Δ = β1 (Δ' − η (g + h − h') / (2 root(v / (1−β2^t))))

    Args: as for `OFTRL`.
    """

    slots = ("update", "hint", "variance")

    def __init__(
        self,
        params: ParamsT,
        lr: float = 3e-4,
        betas: tuple[float, float] = (0.9, 0.999),
        beta3: float = 0.9,
        hint_method: HintMethod = 1,
        **options: Any,
    ) -> None:
        super().__init__(params, lr, betas, beta3, hint_method, **options)

    @staticmethod
    def update(g: Tensor, h: Tensor | None, s: Fields, c: Fields) -> Tensor:
        s.variance = c.beta2 * s.variance + c.blend2 * g * g
        return _optimistic_descent(g, h, s, c, c.lr / (2 * root(s.variance * c.debias2, c)))


def _optimistic_descent(g: Tensor, h: Tensor | None, s: Fields, c: Fields, step_size: Tensor) -> Tensor:
    with_hint = g if h is None else g + h
    return c.beta1 * (s.update - step_size * (with_hint - s.hint))
