"""Divides a model's parameters among `optim.groups`, and presents their optimizers as one."""

import dataclasses
from collections import ChainMap
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from torch import nn

from args import OptimArgs, UsageError
from optim import Optimistic
from optim.catalog import MATRICES_ONLY
from optimist.causal_lm import ROLES, Role
from optimist.utils.text import did_you_mean


class ParameterGroup(NamedTuple):
    """Parameters that share an optimizer.

    Attributes:
        title: For the run's label. That of the parameters outside `optim.groups` is empty.
        prefix: Of its options, for messages.
    """

    title: str
    prefix: str
    args: OptimArgs
    names: list[str]


def divide_parameters(args: OptimArgs, params: dict[str, nn.Parameter], roles: dict[str, Role]) -> list[ParameterGroup]:
    """A parameter is in the first group that selects it. Those in none come first in the result."""
    left = dict(roles)
    groups = []
    for key, settings in (args.groups or {}).items():
        selectors = settings.get("params") or key
        selectors = list(map(str, selectors if isinstance(selectors, list) else [selectors]))
        prefix = f"optim.groups.{key}"
        for selector in selectors:
            if not any(_selects(selector, *pair) for pair in roles.items()) and selector not in ROLES:
                raise UsageError(
                    f"{prefix}.params: {selector!r} is not one of {', '.join(ROLES)}, and matches no trained parameter."
                    f"{did_you_mean(selector, [*ROLES, *roles])} A pattern such as '*.attn.*' must match a whole name."
                )
        names = [name for name, role in left.items() if any(_selects(each, name, role) for each in selectors)]
        if not names:
            tied = " A tied embedding has the role head." if "embeddings" in selectors else ""
            raise UsageError(
                f"{prefix} has no parameters: this model has none, or an earlier group has them all.{tied}"
            )
        groups.append(ParameterGroup(", ".join(selectors), prefix, args.of_group(key), names))
        left = {name: role for name, role in left.items() if name not in set(names)}
    groups.insert(0, ParameterGroup("", "optim", args, list(left)))
    return [part for group in groups for part in _with_adamw(group, params, roles) if part.names]


def _selects(selector: str, name: str, role: Role) -> bool:
    return selector == role or fnmatchcase(name, selector)


def _with_adamw(group: ParameterGroup, params: dict[str, nn.Parameter], roles: dict[str, Role]) -> list[ParameterGroup]:
    """For an optimizer that takes only matrices. Unless a group asks for more, it gets those of the blocks."""
    if group.args.name not in MATRICES_ONLY:
        return [group]
    own = {name: None for name in group.names if params[name].ndim == 2 and (group.title or roles[name] == "matrices")}
    adamw = dataclasses.replace(group.args, name="adamw", beta1=None, eps=None, init_args=None)
    title = f"the rest of {group.title}" if group.title else "the rest"
    return [
        group._replace(names=list(own)),
        ParameterGroup(title, group.prefix, adamw, [name for name in group.names if name not in own]),
    ]


class CombinedOptimizer(torch.optim.Optimizer):
    """What callbacks see of several optimizers. It shares their groups and their state."""

    def __init__(self, optimizers: list[torch.optim.Optimizer]) -> None:
        self.optimizers = optimizers
        self.defaults = {}

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    @property
    def state(self) -> Any:  # type: ignore[override]
        return ChainMap(*(dict(optimizer.state) for optimizer in self.optimizers))

    def zero_grad(self, set_to_none: bool = True) -> None:
        for optimizer in self.optimizers:
            optimizer.zero_grad(set_to_none)

    def step(self) -> None:  # type: ignore[override]
        for optimizer in self.optimizers:
            optimizer.step()

    def state_dict(self) -> dict[str, Any]:
        return {"optimizers": [optimizer.state_dict() for optimizer in self.optimizers]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for optimizer, state in zip(self.optimizers, state_dict["optimizers"], strict=True):
            optimizer.load_state_dict(state)

    @contextmanager
    def lookahead(self) -> Iterator[None]:
        """Only the optimizers with the cheating hint take the provisional step. All keep their gradients."""
        cheating = [each for each in self.optimizers if isinstance(each, Optimistic) and each.needs_lookahead]
        others = (group for each in self.optimizers if each not in cheating for group in each.param_groups)
        gradients = {param: param.grad for group in others for param in group["params"]}
        with ExitStack() as stack:
            for optimizer in cheating:
                stack.enter_context(optimizer.lookahead())
            for param, gradient in gradients.items():
                stack.callback(setattr, param, "grad", gradient)
                param.grad = None
            yield
