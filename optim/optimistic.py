"""The base class of optimizers that use a hint."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from optim.base import O2NC
from optim.hints import CHEATING, NONE, find_hint
from optim.kernel import HINT_SLOTS

HintMethod = int | str | Callable[..., Tensor]


class Optimistic(O2NC):
    """An optimizer that predicts the next gradient, and steps as if it had already seen that prediction, the hint.

    Args:
        hint_method: A number from 0 to 20, a name from `optim.hints`, a function, `file.py:function`, or `"cheating"`,
            which takes the hint from `lookahead()`. Hints that blend read `beta3` from `defaults`.
    """

    def __init__(self, params: ParamsT, defaults: dict[str, Any], hint_method: HintMethod, **options: Any) -> None:
        super().__init__(params, defaults, **options)
        self.hint = find_hint(hint_method)
        self.keeps_hints = False
        """Whether to store each hint in the state even if the update does not need it, for diagnostics."""
        self.supplied_hints: dict[Tensor, Tensor] | None = None
        if "momentum" in self._hint_slots() and "momentum" not in self.slots:
            raise ValueError(f"hint {self.hint} needs momentum, but {type(self).__name__} keeps none")

    @contextmanager
    def lookahead(self) -> Iterator[None]:
        """Temporarily takes the step without a hint or random scaling, so that the caller can compute a gradient there.

        On entry, `.grad` is saved and cleared. On exit, the new `.grad` becomes the hint of the next `step`, and the
        gradients and weights are restored exactly. The caller unscales and clips both gradients.
        """
        if self.hint != CHEATING:
            raise RuntimeError(f'lookahead() needs hint_method="cheating", not hint {self.hint}')
        params = [param for group in self.param_groups for param in group["params"]]
        gradients = [param.grad for param in params]
        weights = {param: param.detach().clone() for param in params if param.grad is not None}
        self.supplied_hints = None
        try:
            self._apply_step(NONE, {}, scale=1.0, commit=False)
            for param in params:
                param.grad = None
            yield
            if weights and all(param.grad is None for param in weights):
                raise RuntimeError("call backward() inside lookahead(): its gradient is the hint")
            self.supplied_hints = {
                param: torch.zeros_like(param) if param.grad is None else param.grad.to_dense() for param in weights
            }
        finally:
            with torch.no_grad():
                for param, saved in weights.items():
                    param.copy_(saved)
            for param, gradient in zip(params, gradients, strict=True):
                param.grad = gradient

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.supplied_hints = None  # a lookahead hint is only valid for the gradient that it started from
        super().zero_grad(set_to_none)

    def _take_supplied_hints(self) -> dict[Tensor, Tensor]:
        if self.hint == CHEATING and self.supplied_hints is None:
            raise RuntimeError('with hint_method="cheating", each step() needs a lookahead() before it')
        supplied, self.supplied_hints = self.supplied_hints, None
        return supplied or {}

    def _hint_slots(self) -> set[str]:
        names = {HINT_SLOTS[name] for name in self.hint.inputs if name in HINT_SLOTS}
        return names | {"hint"} if self.keeps_hints and self.hint != NONE else names
