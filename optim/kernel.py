"""The optimizer step as a function of tensors only, so that it compiles to one fused kernel."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor

from optim.fusion import Fused
from optim.hints import Hint


class Fields:
    """A namespace of values. torch cannot compile `types.SimpleNamespace`."""

    def __init__(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            setattr(self, name, value)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"{name!r} is neither in the optimizer's `slots` nor among its `defaults`")

    if TYPE_CHECKING:

        def __setattr__(self, name: str, value: Any) -> None: ...


Rule = Callable[[Tensor, Tensor | None, Fields, Fields], Tensor]
KernelOutput = tuple[Tensor | None, Tensor | None]
"""The update, if it has yet to be reshaped and applied, and the largest square of a hint that can overflow."""

# The state tensor from which each input of a hint is read.
HINT_SLOTS = {
    "last_grad": "last_grad",
    "last_hint": "hint",
    "last_update": "update",
    "update_norm": "update",
    "momentum": "momentum",
    "momentum_norm": "momentum",
}


@dataclass(frozen=True)
class Variant:
    """Everything that determines a kernel's code. Numbers are inputs, so a new learning rate does not recompile."""

    rule: Rule
    hint: Hint
    number_names: tuple[str, ...]
    switches: tuple[tuple[str, Any], ...]
    writes_state: bool


@functools.cache
def kernel_for(variant: Variant, fused: bool) -> Callable[..., KernelOutput]:
    rule, formula, inputs, bounded = variant.rule, variant.hint.formula, variant.hint.inputs, variant.hint.bounded
    names, switches, writes_state = variant.number_names, dict(variant.switches), variant.writes_state

    def kernel(
        weights: Tensor | None, grad: Tensor, hint: Tensor | None, slots: dict[str, Tensor], numbers: Tensor
    ) -> KernelOutput:
        """Updates `weights` in place, or returns the update if they are None."""
        values = {name: numbers[index] for index, name in enumerate(names)}
        grad = grad.to(numbers.dtype)
        if formula is not None:
            available = {name: slots[slot] for name, slot in HINT_SLOTS.items() if slot in slots}
            available = {**available, **values, "grad": grad}
            hint = formula(**{name: available[name] for name in inputs})
        if hint is not None:
            hint = hint.to(numbers.dtype)
        largest_square = None if bounded or hint is None or not hint.numel() else hint.square().max()

        state = Fields(slots)
        update = rule(grad, hint, state, Fields({**values, **switches}))
        if weights is not None:
            wide = weights.to(update.dtype)  # so that the weights are rounded only once
            weights.copy_(wide + values["scale"] * (update - values["decay"] * wide))
        if writes_state:
            # The hint is stored first, because it may alias another state tensor.
            if hint is not None and "hint" in slots:
                slots["hint"].copy_(hint)
            state.update, state.last_grad = update, grad
            for name, slot in slots.items():
                if name != "hint":
                    slot.copy_(getattr(state, name))
        return update if weights is None else None, largest_square

    return Fused(kernel, "The optimizer's step") if fused else kernel
