"""Optimizers based on discounted sums of gradients."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from optim.base import O2NC, root
from optim.kernel import Fields


class FTRL(O2NC):
    """Follow-the-regularized-leader with discounted gradients: Adam without its averaging and bias correction.

    S ← β1 S + g;  Q ← β2 Q + g²;  Δ = −η S / root(Q)

    Args: as for `O2NC`, with `betas` = (β1, β2).
    """

    slots = ("gradient_sum", "square_sum")
    squared_slots = ("square_sum",)

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.99, 0.9801),
        eps: float = 1e-8,
        eps_root: float = 0.0,
        weight_decay: float = 0.0,
        **options: Any,
    ) -> None:
        defaults = dict(lr=lr, betas=betas, eps=eps, eps_root=eps_root, weight_decay=weight_decay)
        super().__init__(params, defaults, **options)

    @staticmethod
    def update(g: Tensor, h: Tensor | None, s: Fields, c: Fields) -> Tensor:
        return -c.lr * _normalized_sum(g, s, c)


class EG(FTRL):
    """Exponentiated gradient over the two updates ±η.

    Δ = −η tanh(S / root(Q)),  with S and Q as in `FTRL`

    Args: as for `FTRL`.
    """

    @staticmethod
    def update(g: Tensor, h: Tensor | None, s: Fields, c: Fields) -> Tensor:
        return -c.lr * _normalized_sum(g, s, c).tanh()


def _normalized_sum(g: Tensor, s: Fields, c: Fields) -> Tensor:
    s.gradient_sum = c.beta1 * s.gradient_sum + g
    s.square_sum = c.beta2 * s.square_sum + g * g
    return s.gradient_sum / root(s.square_sum, c)
