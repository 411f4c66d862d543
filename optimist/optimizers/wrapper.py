"""Gives any optimizer, or several, what the trainer needs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from args import OptimArgs, UsageError
from optim import O2NC, HintOverflowError, Optimistic, scaled_step
from optim.catalog import DECOUPLED_DECAY_KEY
from optim.hints import NONE, Hint
from optim.shards import Unsharded
from optimist.causal_lm import ROLES, Role
from optimist.optimizers.elementwise import why_not_elementwise
from optimist.optimizers.factory import OptimizerOptions, build_optimizer
from optimist.optimizers.groups import CombinedOptimizer, divide_parameters

# In a parameter's saved state: the weights that training goes on from, where the model's are those for evaluation.
TRAINING_WEIGHTS = "optimist_training_weights"


class TrainOptimizer:
    """Torch optimizers with one learning rate over their groups, and with their state keyed by parameter name.

    Attributes:
        parts: One optimizer for each of `optim.groups`, and one for the other parameters.
        inner: The only part, or else all of them as one optimizer.
        label: Says which they are. Checkpoints store it.
    """

    def __init__(self, args: OptimArgs, params: dict[str, nn.Parameter], roles: dict[str, Role], fused: bool) -> None:
        self.roles = set(roles.values())
        self.groups = divide_parameters(args, params, roles)
        self.parts: list[torch.optim.Optimizer] = []
        labels = []
        for title, prefix, settings, names in self.groups:
            by_role = {role: [params[name] for name in names if roles[name] == role] for role in ROLES}
            own = (args.groups or {}).get(prefix.removeprefix("optim.groups."), {})
            decays_vectors = bool(own.get("weight_decay")) and len(by_role["vectors"]) == len(names)
            options = OptimizerOptions(fused, decays_vectors, is_tied="embeddings" not in self.roles)
            optimizer, label = build_optimizer(settings, by_role, options, prefix)
            self.parts.append(optimizer)
            labels.append(f"{label} for {title}" if title else label)
        self.label = "; ".join(labels)
        self.inner = self.parts[0] if len(self.parts) == 1 else CombinedOptimizer(self.parts)
        self.is_quantized = args.state_bits == 8 or any(_is_bitsandbytes(part) for part in self.parts)
        self.needs_lookahead = any(isinstance(part, Optimistic) and part.needs_lookahead for part in self.parts)
        self.state_is_per_rank = False

        names_by_param = {param: name for name, param in params.items()}
        self.params = {names_by_param[param]: param for param in _parameters_of(self.inner)}
        self._names = {param: name for name, param in self.params.items()}
        self._as_built = [dict(group) for group in self.inner.param_groups]
        self._ratios = [group["lr"] / args.learning_rate if args.learning_rate else 1.0 for group in self._as_built]
        self.with_modes = [part for part in self.parts if _has_modes(part)]
        """The parts with `train()` and `eval()`, such as schedule-free ones, which evaluate at other weights."""
        self._training_weights: dict[nn.Parameter, Tensor] = {}
        self._set_mode("train")

    def hints(self) -> list[Hint]:
        hinted = [part for part in self.parts if isinstance(part, Optimistic)]
        found = (part.hint_of(group) for part in hinted for group in part.param_groups)
        return [hint for hint in dict.fromkeys(found) if hint != NONE]

    def use_shards(self, shards: Unsharded, topology: str) -> None:
        for part, group in zip(self.parts, self.groups, strict=True):
            reason = why_not_elementwise(group.args)
            if reason:
                raise UsageError(
                    f"{self.label} does not work element by element, so on shards it would be silently wrong: "
                    f"{reason}. Use --strategy ddp without tensor_parallel or pipeline_parallel."
                )
            if isinstance(part, O2NC):
                part.shards = shards
        if self.is_quantized:
            self.state_is_per_rank = True
            self.label += f" on {topology}"

    def use_replicas(self, replicas: Unsharded) -> None:
        for part in self.parts:
            if isinstance(part, O2NC):
                part.shards = replicas

    def set_learning_rate(self, learning_rate: float) -> None:
        for group, ratio in zip(self.inner.param_groups, self._ratios, strict=True):
            group["lr"] = learning_rate * ratio

    def step(self, scale: float) -> None:
        for group in self.inner.param_groups:
            decay = group.get(DECOUPLED_DECAY_KEY)
            if not decay:
                continue
            decayed = [param.data for param in group["params"] if param.grad is not None]
            if decayed:
                torch._foreach_mul_(decayed, 1 - scale * group["lr"] * decay)
        overflows = []
        for part in self.parts:
            try:
                scaled_step(part, scale)
            except HintOverflowError as error:  # other ranks may be waiting for this one in a later part's step
                overflows.append(error)
        if overflows:
            raise overflows[0]

    @contextmanager
    def evaluation_mode(self) -> Iterator[None]:
        """For validating and saving. `train()` alone would restore the weights only to within rounding."""
        self._training_weights = {p: p.detach().clone() for part in self.with_modes for p in _parameters_of(part)}
        self._set_mode("eval")
        try:
            yield
        finally:
            self._resume_training()

    def finish(self) -> None:
        """Leaves the model with its weights for evaluation."""
        self._set_mode("eval")

    def state_dict(self) -> dict[str, Any]:
        """Hyperparameters are left out, so that a resumed run takes them from its arguments.

        Some optimizers keep state in their groups. That is whatever has changed there since they were built.
        """
        groups = [
            {key: value for key, value in group.items() if key not in ("lr", "params") and value is not built.get(key)}
            for group, built in zip(self.inner.param_groups, self._as_built, strict=True)
        ]
        state: dict[str, Any] = {}
        others = []
        for part in self.parts:
            saved = part.state_dict()
            params = _parameters_of(part)
            by_index = {key: value for key, value in saved["state"].items() if isinstance(key, int)}
            state |= {self._names[params[index]]: entries for index, entries in by_index.items()}
            other = {key: value for key, value in saved.items() if key != "param_groups"}
            other["state"] = {key: value for key, value in saved["state"].items() if key not in by_index}
            others.append({key: value for key, value in other.items() if key != "state" or value})
        for param, weights in self._training_weights.items():
            state[self._names[param]] = {**state.get(self._names[param], {}), TRAINING_WEIGHTS: weights}
        return {"state": state, "groups": groups, **({"others": others} if any(others) else {})}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        state = {self.params[name]: dict(entries) for name, entries in saved["state"].items() if name in self.params}
        weights = {
            param: entries.pop(TRAINING_WEIGHTS) for param, entries in state.items() if TRAINING_WEIGHTS in entries
        }
        for part, other in zip(self.parts, saved.get("others") or [{}] * len(self.parts), strict=True):
            by_index = {index: state[param] for index, param in enumerate(_parameters_of(part)) if state.get(param)}
            part.load_state_dict({**part.state_dict(), **other, "state": other.get("state", {}) | by_index})
            for param in filter(state.get, _parameters_of(part)):  # torch casts state to the weights' dtype
                loaded = part.state[param]
                for key, value in state[param].items():
                    if torch.is_tensor(value) and key in loaded and loaded[key].dtype != value.dtype:
                        loaded[key] = value.to(loaded[key].device)
        for group, built, changed in zip(self.inner.param_groups, self._as_built, saved["groups"], strict=True):
            group.update(built | changed)
        self._training_weights = weights
        self._resume_training()

    def _set_mode(self, mode: str) -> None:
        for part in self.with_modes:
            getattr(part, mode)()

    @torch.no_grad()
    def _resume_training(self) -> None:
        self._set_mode("train")
        for param, weights in self._training_weights.items():
            param.copy_(weights)
        self._training_weights = {}


def _parameters_of(optimizer: torch.optim.Optimizer) -> list[nn.Parameter]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def _has_modes(optimizer: torch.optim.Optimizer) -> bool:
    return all(callable(getattr(optimizer, mode, None)) for mode in ("train", "eval"))


def _is_bitsandbytes(optimizer: torch.optim.Optimizer) -> bool:
    return type(optimizer).__module__.startswith("bitsandbytes.")
