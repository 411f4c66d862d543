"""The base class of optimizers that use a hint."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from optim.base import O2NC, Group
from optim.hints import CHEATING, NONE, Hint, find_hint
from optim.kernel import HINT_SLOTS, OWN_STATE_PREFIX

HintMethod = int | str | Callable[..., Tensor]


class Optimistic(O2NC):
    """An optimizer that predicts the next gradient, and steps as if it had already seen that prediction, the hint.

    Args:
        hint_method: A number from 0 to 20, a name from `optim.hints`, a function, `file.py:function`, or `"cheating"`,
            which takes the hint from `lookahead()`. Hints that blend read `beta3` from `defaults`.
        hint_args: Values for a function's own hyperparameters.

    A parameter group may have a `hint_method` and `hint_args` of its own.
    """

    def __init__(
        self,
        params: ParamsT,
        defaults: dict[str, Any],
        hint_method: HintMethod,
        hint_args: dict[str, Any] | None = None,
        **options: Any,
    ) -> None:
        self.hint_method, self.group_hints = hint_method, dict[str, Hint]()
        super().__init__(params, defaults, **options)
        self.hint = find_hint(hint_method, hint_args)
        self.keeps_hints = False
        """Whether to store each hint in the state even if the update does not need it, for diagnostics."""
        self.supplied_hints: dict[Tensor, Tensor] | None = None
        for group in self.param_groups:
            self._check_hint(group)

    @property
    def needs_lookahead(self) -> bool:
        return any(self.hint_of(group) == CHEATING for group in self.param_groups)

    def hint_of(self, group: Group) -> Hint:
        """A group's `hint_args` go with its own hint, or else amend the optimizer's."""
        method, arguments = group.get("hint_method", self.hint_method), group.get("hint_args")
        if method == self.hint_method and not arguments:
            return self.hint
        if (key := repr((method, arguments))) not in self.group_hints:
            inherited = dict(self.hint.arguments) if method == self.hint_method else {}
            self.group_hints[key] = find_hint(method, inherited | dict(arguments or {}))
        return self.group_hints[key]

    @contextmanager
    def lookahead(self) -> Iterator[None]:
        """Temporarily takes the step without a hint or random scaling, so that the caller can compute a gradient there.

        On entry, `.grad` is saved and cleared. On exit, the new `.grad` becomes the hint of the next `step`, and the
        gradients and weights are restored exactly. The caller unscales and clips both gradients.
        """
        if not self.needs_lookahead:
            raise RuntimeError(f'lookahead() needs hint_method="cheating", not hint {self.hint}')
        params = [param for group in self.param_groups for param in group["params"]]
        gradients = [param.grad for param in params]
        weights = {param: param.detach().clone() for param in params if param.grad is not None}
        self.supplied_hints = None
        try:
            self._apply_step({}, scale=1.0, commit=False)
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
        if self.supplied_hints is None and self.needs_lookahead:
            raise RuntimeError('with hint_method="cheating", each step() needs a lookahead() before it')
        supplied, self.supplied_hints = self.supplied_hints, None
        return supplied or {}

    def _check_hint(self, group: Group) -> None:
        if not hasattr(self, "keeps_hints"):  # the constructor checks its groups once the optimizer's hint is known
            return
        hint, name = self.hint_of(group), type(self).__name__
        for slot in {"momentum", "variance"}.intersection(self._hint_slots(hint)).difference(self.slots):
            raise ValueError(f"hint {hint} needs {slot}, but {name} keeps none")
        if "beta3" in hint.inputs and "beta3" not in group and len(group.get("betas", ())) < 3:
            raise ValueError(f"hint {hint} needs beta3, but {name} has none among its defaults")

    def _hint_slots(self, hint: Hint) -> set[str]:
        names = {HINT_SLOTS[name] for name in hint.inputs if name in HINT_SLOTS}
        names |= {OWN_STATE_PREFIX + name for name in hint.state}
        return names | {"hint"} if self.keeps_hints and hint != NONE else names
