"""Builds the optimizer that the arguments name, and gives any optimizer what the trainer needs. Also the loss scale."""

import dataclasses
import inspect
from typing import Any

import torch
from torch import nn

from args import LossScaleArgs, OptimArgs, UsageError
from optim import O2NC, Optimistic, plugins, scaled_step
from optim.catalog import COUPLED_WEIGHT_DECAY, DECOUPLED_DECAY_KEY, ELEMENTWISE, SETTINGS, Entry, find_optimizer
from optim.hints import CHEATING
from optim.muon import Orthogonalizing
from optim.shards import Unsharded
from optimist.causal_lm import ROLES, Role


class TrainOptimizer:
    """A torch optimizer with one learning rate over its groups, and with its state keyed by parameter name."""

    def __init__(self, args: OptimArgs, params: dict[str, nn.Parameter], roles: dict[str, Role], fused: bool) -> None:
        self.label = "adamw" if args.name == "adam" else args.name
        """Checkpoints store it to tell whose state they hold, so its wording is part of their format."""
        groups = {role: [params[name] for name in roles if roles[name] == role] for role in ROLES}
        self.roles = set(roles.values())
        if self.label == "adamw" and any(param.dtype.itemsize < 4 for param in map(params.__getitem__, roles)):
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
        self.needs_lookahead = isinstance(self.inner, Optimistic) and self.inner.hint == CHEATING
        self.state_is_per_rank = False
        self.may_fail_on_one_rank = False

        names = {param: name for name, param in params.items()}
        self.params = {names[param]: param for group in self.inner.param_groups for param in group["params"]}
        self._as_built = [dict(group) for group in self.inner.param_groups]
        self._ratios = [group["lr"] / args.learning_rate if args.learning_rate else 1.0 for group in self._as_built]

    def use_shards(self, shards: Unsharded, topology: str) -> None:
        if isinstance(self.inner, O2NC):
            self.inner.shards = shards
            self.may_fail_on_one_rank = not self.inner.hint.bounded  # a hint can overflow in one shard
        elif _public_path(type(self.inner)) not in ELEMENTWISE:
            raise UsageError(
                f"{self.label} is not known to work element by element, so on shards it might be silently wrong. "
                "Use --strategy ddp without tensor_parallel."
            )
        if self.is_quantized:
            self.state_is_per_rank = True
            self.label += f" on {topology}"

    def set_learning_rate(self, learning_rate: float) -> None:
        for group, ratio in zip(self.inner.param_groups, self._ratios, strict=True):
            group["lr"] = learning_rate * ratio

    def step(self, scale: float) -> None:
        for group in self.inner.param_groups:
            decay = group.get(DECOUPLED_DECAY_KEY)
            if decay and (decayed := [param.data for param in group["params"] if param.grad is not None]):
                torch._foreach_mul_(decayed, 1 - scale * group["lr"] * decay)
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
        names = list(self.params)
        return {"state": {names[index]: state for index, state in saved["state"].items()}, "groups": groups}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        state = {index: saved["state"][name] for index, name in enumerate(self.params) if name in saved["state"]}
        self.inner.load_state_dict({**self.inner.state_dict(), "state": state})
        for group, built, changed in zip(self.inner.param_groups, self._as_built, saved["groups"], strict=True):
            group.update(built | changed)
        params = list(self.params.values())
        for index, entries in state.items():  # torch casts state to the weights' dtype
            loaded = self.inner.state[params[index]]
            for key, value in entries.items():
                if torch.is_tensor(value) and key in loaded and loaded[key].dtype != value.dtype:
                    loaded[key] = value.to(loaded[key].device)


def _construct(args: OptimArgs, groups: dict[Role, list[nn.Parameter]], fused: bool) -> torch.optim.Optimizer:
    entry = find_optimizer(args.name)
    if args.state_bits == 8 or entry.class_path.startswith("bitsandbytes."):
        _require_bitsandbytes()
    optimizer_class = plugins.load(entry.class_path)
    if not (inspect.isclass(optimizer_class) and issubclass(optimizer_class, torch.optim.Optimizer)):
        raise ValueError("it is not a subclass of torch.optim.Optimizer")
    if issubclass(optimizer_class, torch.optim.LBFGS | torch.optim.SparseAdam):
        raise ValueError("it cannot step on one dense gradient, which is what a run computes")

    accepted = _argument_defaults(optimizer_class)
    options = _options(args, entry, accepted)
    if issubclass(optimizer_class, O2NC) and "fused" in accepted:
        options.setdefault("fused", fused)

    decays_itself = "weight_decay" in accepted and _public_path(optimizer_class) not in COUPLED_WEIGHT_DECAY
    ratios = {"embeddings": args.embedding_lr_ratio, "head": args.head_lr_ratio}
    param_groups: list[dict[str, Any]] = []
    for role in filter(groups.get, groups):
        group: dict[str, Any] = {"params": groups[role], "lr": args.learning_rate * (ratios.get(role) or 1)}
        decay = 0.0 if role == "vectors" else args.weight_decay
        if "weight_decay" in accepted:
            group["weight_decay"] = decay if decays_itself else 0.0
        if not decays_itself:
            group[DECOUPLED_DECAY_KEY] = decay
        if issubclass(optimizer_class, Orthogonalizing):
            group["orthogonalize"] = group["stacked"] = role == "matrices"
        param_groups.append(group)
    return optimizer_class(param_groups, **options)


def _options(args: OptimArgs, entry: Entry, accepted: dict[str, Any]) -> dict[str, Any]:
    """The constructor's keyword arguments."""
    given = {name: value for name in sorted(SETTINGS) if (value := getattr(args, name)) is not None}
    init_args = dict(args.init_args or {})
    options: dict[str, Any] = {"lr": args.learning_rate, **entry.init_args}
    if repeated := {"lr", "weight_decay", "params", *SETTINGS}.intersection(init_args):
        raise ValueError(f"optim.init_args.{min(repeated)} has an option of its own in optim. Set it there")
    if "betas" in init_args:
        if repeated := {"beta1", "beta2", "beta3"}.intersection(given).difference(accepted):
            raise ValueError(f"optim.init_args.betas and optim.{min(repeated)} both set the betas. Keep one")
        init_args["betas"] = tuple(init_args["betas"])
    elif "betas" in accepted:
        own = accepted["betas"] if isinstance(accepted["betas"], tuple | list) else entry.betas
        betas = [*entry.betas, *own[2:]][: len(own)]  # Adan and AdEMAMix have three
        for index, name in enumerate(("beta1", "beta2", "beta3")[: len(betas)]):
            if name not in accepted:
                betas[index] = given.pop(name, betas[index])
        options["betas"] = tuple(betas)
    elif entry.beta1_argument in accepted:
        options[entry.beta1_argument] = given.pop("beta1", entry.betas[0])
    if refused := sorted(set(given) - set(accepted)):
        raise ValueError(f"it takes no optim.{refused[0]}. Give its own arguments in optim.init_args")
    return options | given | init_args


def _argument_defaults(optimizer_class: type) -> dict[str, Any]:
    """Its constructor's arguments, and through `**kwargs` those of its bases."""
    defaults: dict[str, Any] = {}
    for base in optimizer_class.__mro__:
        if "__init__" in vars(base):
            parameters = inspect.signature(vars(base)["__init__"]).parameters
            defaults = {name: parameter.default for name, parameter in parameters.items()} | defaults
            if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters.values()):
                break
    return defaults


def _public_path(optimizer_class: type) -> str:
    """torch.optim.Adam for the class that torch.optim.adam defines."""
    return ".".join([*optimizer_class.__module__.split(".")[:2], optimizer_class.__name__])


def _require_bitsandbytes() -> None:
    try:
        import bitsandbytes  # noqa: F401
    except ImportError as error:
        raise ValueError("8-bit state needs bitsandbytes: pip install bitsandbytes") from error


class LossScaler:
    """The dynamic loss scale that keeps fp16 gradients in range. Without `args` it stays 1."""

    def __init__(self, args: LossScaleArgs | None) -> None:
        self.args, self.scale = args, args.initial if args else 1.0
        self.steps_without_overflow = 0

    @property
    def can_shrink(self) -> bool:
        return self.args is not None and self.scale > self.args.floor

    def scale_of_mean(self, targets_per_rank: float) -> float:
        """The factor on the mean loss."""
        return self.scale * targets_per_rank if self.args and self.args.applies_to == "sum" else self.scale

    def update(self, overflowed: bool) -> None:
        if self.args is None:
            return
        self.steps_without_overflow += 1
        if overflowed:
            self.scale, self.steps_without_overflow = max(self.args.floor, self.scale / 2), 0
        elif self.steps_without_overflow >= self.args.window:
            self.scale, self.steps_without_overflow = self.scale * 2, 0

    def state_dict(self) -> dict[str, Any]:
        return {"value": self.scale, "steps_without_overflow": self.steps_without_overflow} if self.args else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.args:
            self.scale, self.steps_without_overflow = state["value"], int(state["steps_without_overflow"])
