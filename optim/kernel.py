"""The optimizer step as a function of tensors only, so that it compiles to one fused kernel."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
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
    "variance": "variance",
}
OWN_STATE_PREFIX = "hint_state_"


class ContractError(ValueError):
    """A custom hint or update rule does something that would train another algorithm than it seems to."""


@dataclass(frozen=True)
class Variant:
    """Everything that determines a kernel's code. Numbers are inputs, so a new learning rate does not recompile."""

    rule: Rule
    hint: Hint
    number_names: tuple[str, ...]
    switches: tuple[tuple[str, Any], ...]
    writes_state: bool
    is_custom: bool = False
    """Whether it has a user's code, which is checked wherever it runs without compiling."""


@functools.cache
def kernel_for(variant: Variant, fused: bool) -> Callable[..., KernelOutput]:
    rule, formula, inputs, bounded = variant.rule, variant.hint.formula, variant.hint.inputs, variant.hint.bounded
    names, switches, writes_state = variant.number_names, dict(variant.switches), variant.writes_state
    arguments, reshapes = dict(variant.hint.arguments), switches["reshaped"]
    own_slots = {name: OWN_STATE_PREFIX + name for name in variant.hint.state}
    call: Any = _checked_call if variant.is_custom and not fused else _call

    def kernel(
        weights: Tensor | None, grad: Tensor, hint: Tensor | None, slots: dict[str, Tensor], numbers: Tensor
    ) -> KernelOutput:
        """Updates `weights` in place, or returns the update if it is to be reshaped."""
        values = {name: numbers[index] for index, name in enumerate(names)}
        grad = grad.to(numbers.dtype)
        own_state = Fields({name: slots[slot] for name, slot in own_slots.items()})
        if formula is not None:
            tensors = {name: slots[slot] for name, slot in HINT_SLOTS.items() if slot in slots and "_norm" not in name}
            available: dict[str, Any] = {**values, **tensors, "grad": grad, "state": own_state}
            if weights is not None and "weights" in inputs:
                available["weights"] = weights.to(numbers.dtype, copy=True)
            given = {name: available[name] for name in inputs}
            hint = call(variant, lambda: formula(**given, **arguments), given, own_state, grad)
        if hint is not None:
            hint = hint.to(numbers.dtype)
        largest_square = None if bounded or hint is None or not hint.numel() else hint.square().max()

        state, constants = Fields(slots), Fields({**values, **switches})
        update = call(variant, lambda: rule(grad, hint, state, constants), {"g": grad, "h": hint}, state, grad)
        if weights is not None and not reshapes:
            wide = weights.to(update.dtype)  # so that the weights are rounded only once
            weights.copy_(wide + values["scale"] * (update - values["decay"] * wide))
        if writes_state:
            state.update, state.last_grad = update, grad
            for name, slot_name in own_slots.items():
                # It may be another state tensor, which is about to be overwritten.
                setattr(state, slot_name, getattr(own_state, name).clone())
            # The hint is stored first, because it may alias another state tensor.
            if hint is not None and "hint" in slots:
                slots["hint"].copy_(hint)
            for name, slot in slots.items():
                if name != "hint":
                    slot.copy_(getattr(state, name))
        return update if reshapes else None, largest_square

    return Fused(kernel, "The optimizer's step") if fused else kernel


def _call(variant: Variant, function: Callable[[], Any], inputs: dict[str, Any], state: Fields, like: Tensor) -> Tensor:
    return function()


def _checked_call(
    variant: Variant, function: Callable[[], Any], inputs: dict[str, Any], state: Fields, like: Tensor
) -> Tensor:
    """Calls the hint or the update rule, and raises `ContractError` if it breaks its contract."""
    is_rule = "g" in inputs
    who, declaration = (variant.rule.__qualname__, "`slots`") if is_rule else (f"the hint {variant.hint}", "hint_state")
    declared = set(vars(state))
    watched = inputs | ({} if variant.writes_state else vars(state))  # a provisional step must leave the state alone
    # The version counts every write, also one that changes no value, such as scaling the first step's zeros.
    versions = {name: value._version for name, value in watched.items() if torch.is_tensor(value)}
    result = function()
    for name in (name for name, version in versions.items() if watched[name]._version != version):
        raise ContractError(f"{who} modifies its input `{name}` in place. Compute a new tensor instead")
    for name in sorted(set(vars(state)) - declared - ({"update", "hint", "last_grad"} if is_rule else set())):
        known = ", ".join(sorted(each for each in declared if not each.startswith(OWN_STATE_PREFIX)))
        raise ContractError(f"{who} assigns to the state `{name}`, which is not declared in {declaration} ({known})")
    for name in (name for name in sorted(declared) if not torch.is_tensor(getattr(state, name))):
        raise ContractError(f"{who} assigns {getattr(state, name)!r} to the state `{name}`, which must stay a tensor")
    if not torch.is_tensor(result) or result.shape != like.shape:
        found = f"a tensor of shape {tuple(result.shape)}" if torch.is_tensor(result) else repr(result)[:40]
        raise ContractError(f"{who} returns {found}, but must return a tensor of the gradient's shape")
    return result
