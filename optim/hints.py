"""Hints: predictions of the next gradient.

A hint is an elementwise function whose argument names select from `INPUTS`. Its other arguments are its
hyperparameters. The optimizer keeps only the state that the inputs need.
The numbering follows trainit (github.com/Luca-Mezger/trainit).
"""

from __future__ import annotations

import difflib
import functools
import inspect
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

from optim import plugins

if TYPE_CHECKING:
    from torch import Tensor

INPUTS = {
    "grad": "this step's gradient",
    "last_grad": "the previous step's gradient, 0 at first",
    "last_hint": "the previous hint, 0 at first",
    "last_update": "the previous update before random scaling and weight decay, 0 at first",
    "momentum": "the optimizer's first moment before this step",
    "variance": "the optimizer's second moment before this step",
    "weights": "the weights before this step",
    "state": "the hint's own tensors, which `hint_state` declares",
    "lr": "this step's learning rate",
    "update_norm": "the norm of last_update over the whole model",
    "momentum_norm": "the norm of momentum over the whole model",
    "beta3": "the optimizer's beta3",
    "step": "the number of this update, from 1",
}

Function = TypeVar("Function", bound=Callable[..., Any])


class UnknownArgumentError(ValueError):
    """A value was given for a hyperparameter that the hint does not have."""

    def __init__(self, hint: object, argument: str) -> None:
        super().__init__(f"the hint {hint} has no hyperparameter {argument!r}")
        self.argument = argument


@dataclass(frozen=True)
class Hint:
    name: str
    formula: Callable[..., Tensor] | None
    numbers: tuple[int, ...] = ()
    bounded: bool = False
    """Whether finite gradients keep it finite, so that the overflow check can be skipped."""
    first_step: int = 1
    """Earlier steps use no hint."""
    arguments: tuple[tuple[str, Any], ...] = ()
    """Its hyperparameters, with their values."""
    state: tuple[str, ...] = ()
    """The names of its own state tensors."""

    @cached_property
    def inputs(self) -> tuple[str, ...]:
        names = inspect.signature(self.formula).parameters if self.formula else ()
        return tuple(name for name in names if name in INPUTS and name not in dict(self.arguments))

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


def hint_state(*names: str) -> Callable[[Function], Function]:
    """Decorates a hint that keeps tensors of its own. They have the parameter's shape, and start at 0.

    The hint takes an argument `state`, reads them as its attributes, and assigns new tensors to those.
    """
    if not names or not all(isinstance(name, str) and name.isidentifier() for name in names):
        raise ValueError('hint_state takes the names of the tensors, as in @hint_state("average")')

    def declare(formula: Function) -> Function:
        formula.hint_state = names  # type: ignore[attr-defined]
        return formula

    return declare


def find_hint(method: int | str | Callable[..., Tensor], arguments: Mapping[str, Any] | None = None) -> Hint:
    """Returns the hint for a number, a name, a function or `file.py:function`, with those hyperparameters."""
    if callable(method):
        inner = method.func if isinstance(method, functools.partial) else method
        return _make_custom_hint(getattr(inner, "__name__", repr(inner)), method, arguments or {})
    method = str(method)
    if plugins.names_a_file(method):
        return _make_custom_hint(method, plugins.load(method), arguments or {})
    if method not in _BY_ALIAS:
        names = [hint.name for hint in HINTS]
        nearest = "".join(f" Did you mean {name!r}?" for name in difflib.get_close_matches(method, names, n=1))
        raise ValueError(f"unknown hint {method!r}.{nearest} Use 0 to 20, file.py:function or: {', '.join(names)}")
    if arguments:
        raise UnknownArgumentError(_BY_ALIAS[method], min(arguments))
    return _BY_ALIAS[method]


def _make_custom_hint(name: str, formula: Callable[..., Tensor], given: Mapping[str, Any]) -> Hint:
    if not callable(formula):
        raise ValueError(f"the hint {name} is not a function")
    inner, bound = (formula.func, formula.keywords) if isinstance(formula, functools.partial) else (formula, {})
    parameters = inspect.signature(formula).parameters
    own = {key: each.default for key, each in parameters.items() if key not in INPUTS or key in bound}
    if unknown := sorted(set(given) - set(own)):
        raise UnknownArgumentError(name, unknown[0])
    if missing := [key for key, value in (own | dict(given)).items() if value is inspect.Parameter.empty]:
        raise ValueError(
            f"the hint {name} has an unknown argument {missing[0]!r}. Choose from: {', '.join(INPUTS)}. "
            "A hyperparameter needs a default, or a value in hint_args"
        )
    for key in (key for key in parameters if key not in own and isinstance(parameters[key].default, int | float)):
        problem = f"the hint {name} gets {INPUTS[key]} as `{key}`, and never its default"
        warnings.warn(f"{problem}. For a hyperparameter, choose another name.", stacklevel=2)
    state = getattr(formula, "hint_state", None) or getattr(inner, "hint_state", ())
    if bool(state) != ("state" in parameters):
        raise ValueError(f'the hint {name} needs both an argument `state` and @hint_state("name"), or neither')
    arguments = tuple(
        (key, tuple(value) if isinstance(value, list) else value) for key, value in (own | dict(given)).items()
    )
    return Hint(name, formula, arguments=arguments, state=state)
