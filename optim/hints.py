"""Hints: predictions of the next gradient.

A hint is an elementwise function whose argument names select from `INPUTS`. The optimizer keeps only the state that
those inputs need. The numbering follows trainit (github.com/Luca-Mezger/trainit).
"""

from __future__ import annotations

import difflib
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from optim import plugins

if TYPE_CHECKING:
    from torch import Tensor

INPUTS = {
    "grad": "this step's gradient",
    "last_grad": "the previous step's gradient, 0 at first",
    "last_hint": "the previous hint, 0 at first",
    "last_update": "the previous update before random scaling and weight decay, 0 at first",
    "momentum": "the optimizer's first moment before this step",
    "update_norm": "the norm of last_update over the whole model",
    "momentum_norm": "the norm of momentum over the whole model",
    "beta3": "the optimizer's beta3",
    "step": "the number of this update, from 1",
}


@dataclass(frozen=True)
class Hint:
    name: str
    formula: Callable[..., Tensor] | None
    numbers: tuple[int, ...] = ()
    bounded: bool = False
    """Whether finite gradients keep it finite, so that the overflow check can be skipped."""
    first_step: int = 1
    """Earlier steps use no hint."""

    @cached_property
    def inputs(self) -> tuple[str, ...]:
        return tuple(inspect.signature(self.formula).parameters) if self.formula else ()

    def __str__(self) -> str:
        return f"{self.numbers[0]} ({self.name})" if self.numbers else self.name


def _geometric(grad: Tensor, last_hint: Tensor) -> Tensor:
    return grad.where(last_hint == 0, grad.sign() * (last_hint * grad).abs().sqrt())


def _harmonic(grad: Tensor, last_hint: Tensor) -> Tensor:
    mean = 2 * last_hint * (grad / (last_hint + grad))
    return grad.where(last_hint == 0, mean.where(grad.sign() == last_hint.sign(), 0.0))


def _damped_sum(grad: Tensor, last_hint: Tensor, beta3: Tensor) -> Tensor:
    return last_hint + (1 - beta3) * grad / (last_hint.abs().sqrt() + 1e-8)


def _rescaled_update(last_update: Tensor, momentum_norm: Tensor, update_norm: Tensor) -> Tensor:
    return last_update * (momentum_norm / update_norm).where(update_norm > 0, 0.0)


def _log1p(x: Tensor) -> Tensor:
    return x.clamp(min=-1 + 1e-6).log1p()


NONE = Hint("none", None, (18,), bounded=True)
CHEATING = Hint("cheating", None, bounded=True)

HINTS = (
    Hint("gradient", lambda grad: grad, (0,), bounded=True),
    Hint("ema", lambda grad, last_hint, beta3: beta3 * last_hint + (1 - beta3) * grad, (1, 2, 3), bounded=True),
    Hint("midpoint", lambda grad, last_hint: (last_hint + grad) / 2, (4,), bounded=True),
    Hint("mean", lambda grad, last_hint, step: (step * last_hint + grad) / (step + 1), (5,), bounded=True),
    Hint("geometric", _geometric, (6,), bounded=True),
    Hint("harmonic", _harmonic, (7,), bounded=True),
    Hint("rms", lambda grad, last_hint: ((last_hint**2 + grad**2) / 2).sqrt(), (8,), bounded=True),
    Hint("log", lambda grad, last_hint: (_log1p(last_hint) + _log1p(grad)) / 2, (9,), bounded=True),
    Hint("tanh", lambda grad, last_hint: last_hint.tanh() + 0.1 * _log1p(grad), (10,), bounded=True),
    Hint("growing", lambda grad, last_hint, beta3: (1 + beta3) * last_hint + (1 - beta3) * grad, (11,)),
    Hint("growing_soft", lambda grad, last_hint, beta3: (1 + beta3) * last_hint + beta3 * (1 - beta3) * grad, (12,)),
    Hint("doubled", lambda grad, last_hint, beta3: 2 * beta3 * last_hint + (1 - beta3) * grad, (13,)),
    Hint("sum", lambda grad, last_hint: last_hint + grad, (14,)),
    Hint("damped_sum", _damped_sum, (15,)),
    Hint("update_blend", lambda grad, last_update, beta3: beta3 * last_update + (1 - beta3) * grad, (16, 17)),
    NONE,
    Hint("rescaled_update", _rescaled_update, (19,), first_step=2),
    Hint("update", lambda last_update: last_update, (20,), first_step=2),
    CHEATING,
)
_BY_ALIAS = {str(alias): hint for hint in HINTS for alias in (hint.name, *hint.numbers)}


def find_hint(method: int | str | Callable[..., Tensor]) -> Hint:
    """Returns the hint for a number, a name, a function or `file.py:function`."""
    if callable(method):
        return _make_custom_hint(getattr(method, "__name__", repr(method)), method)
    method = str(method)
    if plugins.names_a_file(method):
        return _make_custom_hint(method, plugins.load(method))
    if method not in _BY_ALIAS:
        names = [hint.name for hint in HINTS]
        nearest = "".join(f" Did you mean {name!r}?" for name in difflib.get_close_matches(method, names, n=1))
        raise ValueError(f"unknown hint {method!r}.{nearest} Use 0 to 20, file.py:function or: {', '.join(names)}")
    return _BY_ALIAS[method]


def _make_custom_hint(name: str, formula: Callable[..., Tensor]) -> Hint:
    if not callable(formula):
        raise ValueError(f"the hint {name} is not a function")
    hint = Hint(name, formula)
    if unknown := [argument for argument in hint.inputs if argument not in INPUTS]:
        raise ValueError(f"the hint {name} has an unknown argument {unknown[0]!r}. Choose from: {', '.join(INPUTS)}")
    return hint
