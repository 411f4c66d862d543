"""Builds the optimizer that the arguments name, and gives it what the loop needs of any optimizer."""

import dataclasses
import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from args import LossScaleArgs, OptimArgs, UsageError
from optim import O2NC, Optimistic, plugins, scaled_step
from optim.catalog import SETTINGS, find_optimizer
from optim.hints import CHEATING
from optim.muon import Orthogonalizing
from optim.shards import Unsharded

OUTER_DECAY = "outer_weight_decay"
"""A group's decay where the run applies it, so that every optimizer's is θ ← θ − s η λ θ."""
_ADD_DECAY_TO_THE_GRADIENT = [
    getattr(torch.optim, name)
    for name in ("ASGD", "Adadelta", "Adagrad", "Adam", "Adamax", "NAdam", "RAdam", "RMSprop", "SGD")
]
_COORDINATE_WISE = [*_ADD_DECAY_TO_THE_GRADIENT, torch.optim.AdamW, torch.optim.Rprop]


class TrainOptimizer:
    """An optimizer with one rate over its groups, and with state that goes by the parameters' names."""

    def __init__(
        self, args: OptimArgs, params: dict[str, nn.Parameter], groups: list[dict[str, Any]], fused: bool
    ) -> None:
        self.label = "adamw" if args.name == "adam" else args.name
        """Checkpoints store it to tell whose state they hold, so its wording is part of their format."""
        if self.label == "adamw" and any(param.dtype.itemsize < 4 for param in params.values()):
            # torch's AdamW would keep its state in bf16. OFTRL without a hint is AdamW with fp32 state.
            args = dataclasses.replace(args, name="oftrl", hint_method="none")
            self.label = "adamw for bf16 weights"
        try:
            self.inner = _construct(args, groups, fused)
        except (ValueError, TypeError) as error:
            raise UsageError(f"optim.name {args.name}: {error}", "optim.name") from error
        if isinstance(self.inner, Optimistic) and not self.label.startswith("adamw"):
            self.label += f" with hint {self.inner.hint}"
        if args.state_bits == 8:
            self.label += " and 8-bit state"
        self.is_quantized = args.state_bits == 8 or type(self.inner).__module__.startswith("bitsandbytes.")
        self.is_tied_to_its_layout = self.may_fail_alone = False
        self.cheats = isinstance(self.inner, Optimistic) and self.inner.hint == CHEATING

        names = {param: name for name, param in params.items()}
        self.params = [param for group in self.inner.param_groups for param in group["params"]]
        self.names = [names[param] for param in self.params]
        self._as_built = [dict(group) for group in self.inner.param_groups]
        self._ratios = [group["lr"] / args.learning_rate if args.learning_rate else 1.0 for group in self._as_built]

    def use_shards(self, shards: Unsharded, layout: str) -> None:
        if isinstance(self.inner, O2NC):
            self.inner.shards = shards
            self.may_fail_alone = not self.inner.hint.bounded  # a hint can overflow in one shard
        elif type(self.inner) not in _COORDINATE_WISE and not self.label.startswith("adamw8bit"):
            raise UsageError(
                f"{self.label} is not known to work coordinate by coordinate, so on shards it might be silently wrong. "
                "Use --strategy ddp without tensor_parallel."
            )
        if self.is_quantized:
            self.is_tied_to_its_layout = True
            self.label += f" on {layout}"

    def set_rate(self, rate: float) -> None:
        for group, ratio in zip(self.inner.param_groups, self._ratios, strict=True):
            group["lr"] = rate * ratio

    def step(self, scale: float) -> None:
        for group in self.inner.param_groups:
            decayed = [param.data for param in group["params"] if param.grad is not None and group.get(OUTER_DECAY)]
            if decayed:
                torch._foreach_mul_(decayed, 1 - scale * group["lr"] * group[OUTER_DECAY])
        scaled_step(self.inner, scale)

    def state_dict(self) -> dict[str, Any]:
        """Hyperparameters are left out, so that a resumed run takes them from its arguments.

        Some optimizers keep state in their groups. That is whatever has changed there since they were built.
        """
        saved = self.inner.state_dict()
        groups = [
            {key: value for key, value in group.items() if key != "lr" and value is not built.get(key)}
            for group, built in zip(self.inner.param_groups, self._as_built, strict=True)
        ]
        for group in groups:
            group.pop("params", None)
        return {"state": {self.names[index]: state for index, state in saved["state"].items()}, "groups": groups}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        state = {index: saved["state"][name] for index, name in enumerate(self.names) if name in saved["state"]}
        self.inner.load_state_dict({**self.inner.state_dict(), "state": state})
        for group, built, changed in zip(self.inner.param_groups, self._as_built, saved["groups"], strict=True):
            group.update(built | changed)
        for index, entries in state.items():  # torch casts state to the weights' dtype
            loaded = self.inner.state[self.params[index]]
            for key, value in entries.items():
                if torch.is_tensor(value) and key in loaded and loaded[key].dtype != value.dtype:
                    loaded[key] = value.to(loaded[key].device)


def _construct(args: OptimArgs, groups: list[dict[str, Any]], fused: bool) -> torch.optim.Optimizer:
    entry = find_optimizer(args.name)
    if args.state_bits == 8 or entry.class_path.startswith("bitsandbytes."):
        _require_bitsandbytes()
    optimizer_class = plugins.load(entry.class_path)
    if not (inspect.isclass(optimizer_class) and issubclass(optimizer_class, torch.optim.Optimizer)):
        raise ValueError("it is not a subclass of torch.optim.Optimizer")
    if issubclass(optimizer_class, torch.optim.LBFGS | torch.optim.SparseAdam):
        raise ValueError("it cannot step on one dense gradient, which is what a run computes")

    accepted = _argument_names(optimizer_class)
    given = {name: value for name in sorted(SETTINGS) if (value := getattr(args, name)) is not None}
    options: dict[str, Any] = {"lr": args.learning_rate, **entry.init_args}
    if "betas" in accepted:
        options["betas"] = (given.pop("beta1", entry.betas[0]), given.pop("beta2", entry.betas[1]))
    elif entry.beta1_argument in accepted:
        options[entry.beta1_argument] = given.pop("beta1", entry.betas[0])
    if refused := sorted(set(given) - accepted):
        raise ValueError(f"it takes no optim.{refused[0]}. Give its own arguments in optim.init_args")
    if issubclass(optimizer_class, O2NC) and "fused" in accepted:
        options["fused"] = fused
    if repeated := {"lr", "weight_decay", "betas", "params", *SETTINGS}.intersection(args.init_args or {}):
        raise ValueError(f"optim.init_args.{min(repeated)} has a field of its own in optim. Set it there")

    decays_itself = "weight_decay" in accepted and optimizer_class not in _ADD_DECAY_TO_THE_GRADIENT
    param_groups: list[dict[str, Any]] = []
    ratios = {"embeddings": args.embedding_lr_ratio, "head": args.head_lr_ratio}
    for given_group in (group for group in groups if group["params"]):
        kind = given_group["kind"]
        group: dict[str, Any] = {"params": given_group["params"], "lr": args.learning_rate * (ratios.get(kind) or 1)}
        decay = 0.0 if kind == "vectors" else args.weight_decay
        if "weight_decay" in accepted:
            group["weight_decay"] = decay if decays_itself else 0.0
        if not decays_itself:
            group[OUTER_DECAY] = decay
        if issubclass(optimizer_class, Orthogonalizing):
            group["orthogonalize"] = kind == "matrices"
        param_groups.append(group)
    return optimizer_class(param_groups, **(options | given | (args.init_args or {})))


def _argument_names(optimizer_class: type) -> set[str]:
    """Its constructor's, and through `**kwargs` those of its bases."""
    names: set[str] = set()
    for base in optimizer_class.__mro__:
        if "__init__" in vars(base):
            parameters = inspect.signature(vars(base)["__init__"]).parameters
            names |= set(parameters)
            if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters.values()):
                break
    return names


def _require_bitsandbytes() -> None:
    try:
        import bitsandbytes  # noqa: F401
    except ImportError as error:
        raise ValueError("8-bit state needs bitsandbytes: pip install bitsandbytes") from error


@dataclass
class LossScaler:
    args: LossScaleArgs
    value: float
    steps_without_overflow: int = 0

    def update(self, overflowed: bool) -> None:
        self.steps_without_overflow += 1
        if overflowed:
            self.value, self.steps_without_overflow = max(self.args.floor, self.value / 2), 0
        elif self.steps_without_overflow >= self.args.window:
            self.value, self.steps_without_overflow = self.value * 2, 0

    def state_dict(self) -> dict[str, float]:
        return {"value": self.value, "steps_without_overflow": self.steps_without_overflow}

    def load_state_dict(self, state: dict[str, float]) -> None:
        self.value, self.steps_without_overflow = state["value"], int(state["steps_without_overflow"])
