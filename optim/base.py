"""`O2NC`, the base class of every optimizer in this package."""

from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from optim import quantization
from optim.bundles import bundles, joined, parts, write_back
from optim.hints import CHEATING, HINTS, NONE, Hint
from optim.kernel import HINT_SLOTS, Fields, KernelOutput, Variant, kernel_for
from optim.shards import Unsharded

Group = dict[str, Any]

FUSE_FROM_PARAMETERS = 4_000_000

_checked_variants: set[Variant] = set()


class HintOverflowError(FloatingPointError):
    """A hint, or its square, is no longer finite."""

    hint: Hint
    params: list[Tensor]
    """Those of the buckets in which it happened."""


def root(x: Tensor, c: Fields) -> Tensor:
    return (x + c.eps_root).sqrt() + c.eps


class O2NC(torch.optim.Optimizer):
    """Online-to-non-convex conversion: an online learning algorithm chooses the update Δ.

    θ ← θ + s (Δ − η λ θ),  with learning rate η, weight decay λ, and random scaling s (1 by default)

    A subclass names its state tensors in `slots` and implements `update`. The state is at least fp32. In the
    subclasses' equations g is the gradient, h the hint, t the step, a prime marks the previous step's value, and
    root(x) = sqrt(x + eps_root) + eps. Their `**options` are `fused` and `state_bits`.

    Args:
        params: Parameters or parameter groups.
        defaults: The hyperparameters, including `lr` and `weight_decay`.
        fused: Whether to compile the step into one kernel. By default, true from 4M parameters.
        state_bits: 8 quantizes the optimizer state blockwise with bitsandbytes.

    Reference: Cutkosky, Mehta and Orabona (2023).
    """

    slots: ClassVar[tuple[str, ...]] = ()
    """The state tensors of each parameter, initially 0. `update`, `hint` and `last_grad` are filled automatically."""
    squared_slots: ClassVar[tuple[str, ...]] = ()
    """The state tensors that hold sums of squares. In 8 bits, their square roots are stored."""
    commits = True
    """False during the provisional step of `lookahead()`, in which `reshape` must leave any state as it is."""

    def __init__(
        self, params: ParamsT, defaults: dict[str, Any], fused: bool | None = None, state_bits: int = 32
    ) -> None:
        if state_bits not in (8, 32):
            raise ValueError(f"state_bits must be 8 or 32, not {state_bits}")
        self.hint = NONE
        super().__init__(params, defaults)
        size = sum(param.numel() for group in self.param_groups for param in group["params"])
        self.fused = size >= FUSE_FROM_PARAMETERS if fused is None else fused
        self.state_bits = state_bits
        self.shards = Unsharded()

    @staticmethod
    def update(g: Tensor, h: Tensor | None, s: Fields, c: Fields) -> Tensor:
        """Returns Δ for the gradient `g` and the hint `h`, elementwise.

        `s` holds the state: assign new tensors to it, and modify none in place. `c` holds the `constants`.
        """
        raise NotImplementedError

    def constants(self, group: Group, step: int) -> dict[str, float]:
        """The group's hyperparameters, plus `blendN` = 1 − βN and `debiasN` = 1 / (1 − βN^t), in double precision."""
        numbers = {name: float(value) for name, value in group.items() if _is_number(value)}
        for index, beta in enumerate(group.get("betas", ()), start=1):
            numbers[f"beta{index}"] = beta
            numbers[f"blend{index}"] = 1 - beta
            numbers[f"debias{index}"] = 1 / (1 - beta**step)
        if numbers.get("eps") == 0 and not numbers.get("eps_root"):
            numbers["eps"] = torch.finfo(torch.float32).tiny  # avoids 0 / 0 where the gradient is zero
        return {**numbers, "step": step, "decay": numbers["lr"] * numbers["weight_decay"]}

    def hint_of(self, group: Group) -> Hint:
        return self.hint

    def slots_of(self, param: Tensor, group: Group) -> tuple[str, ...]:
        return self.slots

    def reshapes(self, param: Tensor, group: Group) -> bool:
        """Whether this parameter's update goes through `reshape`."""
        return False

    def reshape(self, update: Tensor, group: Group) -> Tensor:
        """Transforms the full, unsharded update of one parameter. Override it for a step that is not elementwise."""
        return update

    def reshape_all(self, updates: dict[Tensor, Tensor], group: Group) -> Iterator[dict[Tensor, Tensor]]:
        """Yields the reshaped updates in batches. Sharded updates are gathered for `reshape` and sharded again."""
        reshaped = self.shards.map_whole(lambda _, full: self.reshape(full, group), updates)
        return ({param: update} for param, update in reshaped)

    def add_param_group(self, param_group: Group) -> None:
        _check_hyperparameters({**self.defaults, **param_group})
        self._check_hint({**self.defaults, **param_group})
        super().add_param_group(param_group)

    def step(self, closure: Callable[[], Any] | None = None, *, scale: float = 1.0) -> Any:
        """Takes one step. `scale` is the random scaling s."""
        with torch.enable_grad():
            loss = closure() if closure else None
        self._apply_step(self._take_supplied_hints(), scale, commit=True)
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # torch would cast the state to the weights' dtype.
        super().load_state_dict({**state_dict, "state": {}})
        indices = [index for group in state_dict["param_groups"] for index in group["params"]]
        params = [param for group in self.param_groups for param in group["params"]]
        for index, param in zip(indices, params, strict=True):
            for name, value in state_dict["state"].get(index, {}).items():
                self.state[param][name] = value.to(param.device, copy=True) if torch.is_tensor(value) else value

    def __getstate__(self) -> dict[str, Any]:
        public = {name: value for name, value in vars(self).items() if name[0] != "_" and name != "step"}
        return {**public, **super().__getstate__()}

    def read_slot(self, param: Tensor, name: str) -> Tensor:
        """Returns one of a parameter's state tensors at full precision, or zeros if it has not been written yet."""
        state = self.state.get(param, {})
        if name not in state:
            return torch.zeros(param.shape, dtype=_state_dtype(param), device=param.device)
        if state[name].dtype == torch.uint8:
            codes, scales = state[name], state[f"{name}_scales"]
            return quantization.unpack(codes, scales, name in self.squared_slots).to(_state_dtype(param))
        return state[name]

    def _write_slot(self, param: Tensor, name: str, value: Tensor) -> None:
        state = self.state[param]
        if self.state_bits == 8 and value.numel():
            state[name], state[f"{name}_scales"] = quantization.pack(value, name in self.squared_slots)
        else:
            state[name] = value

    def _take_supplied_hints(self) -> dict[Tensor, Tensor]:
        return {}

    def _check_hint(self, group: Group) -> None:
        if "hint_method" in group and "hint_method" not in self.defaults:
            raise ValueError(f"a parameter group has a hint_method, but {type(self).__name__} takes no hint")

    def _hint_slots(self, hint: Hint) -> set[str]:
        return set()

    def _global_norms(self, hints: list[Hint]) -> dict[str, float]:
        params = [param for group in self.param_groups for param in group["params"] if param in self.state]
        return {
            name: self.shards.norm({param: self.read_slot(param, HINT_SLOTS[name]) for param in params})
            for name in ("momentum_norm", "update_norm")
            if any(name in hint.inputs for hint in hints)
        }

    @torch.no_grad()
    def _apply_step(self, supplied: dict[Tensor, Tensor], scale: float, commit: bool) -> None:
        """Moves the weights by one step. Without `commit`, it uses no hint, and the optimizer state stays as it is."""
        self.commits = commit
        hints = [self.hint_of(group) if commit else NONE for group in self.param_groups]
        shared = {"scale": scale, **self._global_norms(hints)}
        largest_squares, checked = [], []
        for group, hint in zip(self.param_groups, hints, strict=True):
            to_reshape: dict[Tensor, Tensor] = {}
            given = supplied if hint == CHEATING else {}
            for params in self._buckets(group, hint, given):
                update, largest_square = self._run_kernel(params, group, hint, given, shared, commit)
                if update is not None:
                    to_reshape.update(zip(params, parts(update, params), strict=True))
                if largest_square is not None:
                    largest_squares.append(largest_square)
                    checked.append((hint, params))
            for updates in self.reshape_all(to_reshape, group):
                self._apply_updates(updates, scale, group["lr"] * group["weight_decay"], commit)
        if largest_squares and not (are_finite := torch.stack(largest_squares).isfinite()).all():
            overflowed = [each for each, is_finite in zip(checked, are_finite.tolist(), strict=True) if not is_finite]
            hint = overflowed[0][0]
            error = HintOverflowError(f"hint {hint} overflowed: it or its square is no longer finite")
            error.hint, error.params = (
                hint,
                [param for other, params in overflowed if other == hint for param in params],
            )
            raise error

    def _is_custom(self, hint: Hint) -> bool:
        return hint not in HINTS or not self.update.__module__.startswith(f"{__package__}.")

    def _next_step(self, param: Tensor) -> int:
        return self.state.get(param, {}).get("step", 0) + 1

    def _buckets(self, group: Group, hint: Hint, supplied: dict[Tensor, Tensor]) -> Iterator[list[Tensor]]:
        """Groups parameters that can share a kernel. Custom code may not be elementwise, so it gets them one by one."""
        return bundles(
            (param for param in group["params"] if param.grad is not None),
            lambda p: (self._next_step(p), self.reshapes(p, group), self.slots_of(p, group), p in supplied),
            elements=0 if self._is_custom(hint) else None,
        )

    def _run_kernel(
        self,
        params: list[Tensor],
        group: Group,
        hint: Hint,
        supplied: dict[Tensor, Tensor],
        shared: dict[str, float],
        commit: bool,
    ) -> KernelOutput:
        """Steps one bucket of parameters."""
        first = params[0]
        step, reshapes = self._next_step(first), self.reshapes(first, group)
        constants = {**self.constants(group, step), **shared}
        switches = {name: value for name, value in group.items() if isinstance(value, bool)}
        variant = Variant(
            rule=self.update,
            hint=hint if step >= hint.first_step else NONE,
            number_names=tuple(constants),
            switches=tuple({**switches, "reshaped": reshapes}.items()),
            writes_state=commit,
            is_custom=self._is_custom(hint),
        )
        flat = self.fused and (len(params) > 1 or first.is_contiguous()) and sum(map(Tensor.numel, params)) > 1
        names = sorted({*self.slots_of(first, group), *self._hint_slots(self.hint_of(group))})
        slots = {name: [self.read_slot(param, name) for param in params] for name in names}

        weights = None if reshapes and "weights" not in hint.inputs else joined(params, flat)
        grad = joined([param.grad.to_dense() for param in params if param.grad is not None], flat)
        given = joined([supplied[param] for param in params], flat) if first in supplied else None
        state = {name: joined(tensors, flat) for name, tensors in slots.items()}
        numbers = torch.tensor(list(constants.values()), dtype=_state_dtype(first))
        numbers = numbers.to(first.device, non_blocking=not first.is_mps)  # MPS might read it after it is freed
        if flat and variant.is_custom and variant not in _checked_variants:  # a compiled kernel makes no checks
            copies = [None if each is None else each.clone() for each in (weights, grad, given)]
            kernel_for(variant, False)(*copies, {name: each.clone() for name, each in state.items()}, numbers)
            _checked_variants.add(variant)
        output = kernel_for(variant, flat)(weights, grad, given, state, numbers)

        if weights is not None and not reshapes:
            write_back(weights, params)
        if commit:
            for param in params:
                self.state[param]["step"] = step
            for name, tensors in slots.items():
                write_back(state[name], tensors)
                for param, slot in zip(params, tensors, strict=True):
                    self._write_slot(param, name, slot)
        return output

    def _apply_updates(self, updates: dict[Tensor, Tensor], scale: float, decay: float, commit: bool) -> None:
        """θ ← θ + s (Δ − η λ θ), rounded to the weights' dtype once."""
        params = list(updates)
        torch._foreach_add_(params, torch._foreach_add(list(updates.values()), params, alpha=-decay), alpha=scale)
        for param in params:
            if commit and "update" in self.state[param]:
                self._write_slot(param, "update", updates[param].clone(memory_format=torch.contiguous_format))


def _state_dtype(param: Tensor) -> torch.dtype:
    return torch.promote_types(param.dtype, torch.float32)


def _is_number(value: Any) -> bool:
    return value.ndim == 0 if torch.is_tensor(value) else isinstance(value, int | float) and not isinstance(value, bool)


def _check_hyperparameters(group: Group) -> None:
    for name in ("lr", "weight_decay", "eps", "eps_root", "mu", "c"):
        if not group.get(name, 0) >= 0:
            raise ValueError(f"{name} must be at least 0, not {group[name]}")
    if not all(0 <= beta < 1 for beta in group.get("betas", ())):
        raise ValueError(f"betas must be at least 0 and below 1, not {group['betas']}")
    for name in ("beta1", "beta3"):
        if not 0 <= group.get(name, 0) <= 1:
            raise ValueError(f"{name} must be from 0 to 1, not {group[name]}")
