"""Builds one torch optimizer from its options."""

import dataclasses
import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from args import OptimArgs, UsageError
from optim import O2NC, Optimistic, OSoap, plugins
from optim.catalog import COUPLED_WEIGHT_DECAY, DECOUPLED_DECAY_KEY, MATRICES_ONLY, SETTINGS, Entry, find_optimizer
from optim.hints import UnknownArgumentError
from optim.muon import Orthogonalizing
from optimist.causal_lm import ROLES, Role


class UnknownSettingError(UsageError):
    """The optimizer, or its hint, does not have `option`."""


@dataclass(frozen=True)
class OptimizerOptions:
    """How a run builds its optimizers.

    Attributes:
        fused: Whether the steps of those in `optim` are compiled.
        decays_vectors: For a group that has only vectors, and a weight decay of its own.
        is_tied: Whether the head is the embedding too.
    """

    fused: bool = False
    decays_vectors: bool = False
    is_tied: bool = False


def build_optimizer(
    args: OptimArgs, params: dict[Role, list[nn.Parameter]], options: OptimizerOptions, prefix: str = "optim"
) -> tuple[torch.optim.Optimizer, str]:
    """Returns it with its label. Checkpoints store that to tell whose state they hold, so its wording is a format."""
    label = "adamw" if args.name == "adam" else args.name
    if label == "adamw" and any(param.dtype.itemsize < 4 for group in params.values() for param in group):
        # torch's AdamW would keep its state in bf16. OFTRL without a hint is AdamW with fp32 state.
        args = dataclasses.replace(args, name="oftrl", hint_method="none")
        label = "adamw for bf16 weights"
    if args.name in MATRICES_ONLY:  # it is for the AdamW that has the other parameters
        args = dataclasses.replace(args, beta2=None)
    try:
        optimizer = _construct(args, params, options)
    except UnknownSettingError as error:
        message = f"{prefix}.name {args.name}: {str(error).replace('optim.', prefix + '.')}"
        raise UnknownSettingError(message, str(error.option).replace("optim.", prefix + ".", 1)) from error
    except UnknownArgumentError as error:
        raise UnknownSettingError(f"{prefix}.hint_args: {error}.", f"{prefix}.hint_args.{error.argument}") from error
    except (ValueError, TypeError) as error:
        raise UsageError(f"{prefix}.name {args.name}: {error}", "optim.name") from error
    if isinstance(optimizer, Optimistic) and not label.startswith("adamw"):
        label += f" with hint {optimizer.hint}"
    return optimizer, label + (" and 8-bit state" if args.state_bits == 8 else "")


def _construct(args: OptimArgs, groups: dict[Role, list[nn.Parameter]], how: OptimizerOptions) -> torch.optim.Optimizer:
    entry = find_optimizer(args.name)
    if args.state_bits == 8 or entry.class_path.startswith("bitsandbytes."):
        _require_bitsandbytes()
    optimizer_class = plugins.load(entry.class_path)
    if not (inspect.isclass(optimizer_class) and issubclass(optimizer_class, torch.optim.Optimizer)):
        raise ValueError("it is not a subclass of torch.optim.Optimizer")
    if issubclass(optimizer_class, torch.optim.LBFGS | torch.optim.SparseAdam):
        raise ValueError("it cannot step on one dense gradient, which is what a run computes")

    accepted = argument_defaults(optimizer_class)
    if entry.settings is None:
        changes = {"betas": own_betas(optimizer_class) or entry.betas, "init_args": decoupling(optimizer_class)}
        entry = dataclasses.replace(entry, **changes)  # type: ignore[arg-type]
    options = _options(args, entry, accepted)
    if issubclass(optimizer_class, O2NC) and "fused" in accepted:
        options.setdefault("fused", how.fused)

    decays_itself = "weight_decay" in accepted and public_path(optimizer_class) not in COUPLED_WEIGHT_DECAY
    ratios = {"embeddings": args.embedding_lr_ratio, "head": args.head_lr_ratio}
    param_groups: list[dict[str, Any]] = []
    for role in filter(groups.get, ROLES):
        group: dict[str, Any] = {"params": groups[role], "lr": args.learning_rate * (ratios.get(role) or 1)}
        decay = 0.0 if role == "vectors" and not how.decays_vectors else args.weight_decay
        if role == ("head" if how.is_tied else "embeddings") and args.embedding_weight_decay is not None:
            decay = args.embedding_weight_decay
        if "weight_decay" in accepted:
            group["weight_decay"] = decay if decays_itself else 0.0
        if not decays_itself:
            group[DECOUPLED_DECAY_KEY] = decay
        if issubclass(optimizer_class, Orthogonalizing):
            group["orthogonalize"] = group["stacked"] = role == "matrices"
        if issubclass(optimizer_class, OSoap):
            group["precondition"] = role == "head"
        param_groups.append(group)
    try:
        return optimizer_class(param_groups, **options)
    except TypeError as error:
        unknown = [name for name in args.init_args or () if f"unexpected keyword argument '{name}'" in str(error)]
        if unknown:
            raise UnknownSettingError(str(error), f"optim.init_args.{unknown[0]}") from error
        raise


def own_betas(optimizer_class: Any) -> tuple[float, float] | None:
    """The first two of a third-party class. torch's and ours share their defaults, and so compare at equal betas."""
    if not inspect.isclass(optimizer_class) or optimizer_class.__module__.partition(".")[0] in ("torch", "optim"):
        return None
    accepted = argument_defaults(optimizer_class)
    own = accepted["betas"] if isinstance(accepted.get("betas"), tuple | list) else [accepted.get("beta1")]
    first, second = (*own, None)[:2]
    return first if isinstance(first, int | float) else Entry.betas[0], Entry.betas[1] if second is None else second


def decoupling(optimizer_class: Any) -> dict[str, bool]:
    """The argument that decouples a third-party class's weight decay, if by default it is added to the gradient."""
    defaults = argument_defaults(optimizer_class) if own_betas(optimizer_class) else {}
    return {name: True for name in ("weight_decouple", "decoupled_weight_decay") if defaults.get(name) is False}


def _options(args: OptimArgs, entry: Entry, accepted: dict[str, Any]) -> dict[str, Any]:
    """The constructor's keyword arguments."""
    given = {name: getattr(args, name) for name in sorted(SETTINGS) if getattr(args, name) is not None}
    init_args = dict(args.init_args or {})
    options: dict[str, Any] = {"lr": args.learning_rate, **entry.init_args}
    repeated = {"lr", "weight_decay", "params", *SETTINGS}.intersection(init_args)
    if repeated:
        raise ValueError(f"optim.init_args.{min(repeated)} has an option of its own in optim. Set it there")
    if "betas" in init_args:
        repeated = {"beta1", "beta2", "beta3"}.intersection(given).difference(accepted)
        if repeated:
            raise ValueError(f"optim.init_args.betas and optim.{min(repeated)} both set the betas. Keep one")
        init_args["betas"] = tuple(init_args["betas"])
    elif "betas" in accepted:
        own = accepted["betas"] if isinstance(accepted["betas"], tuple | list) else entry.betas
        betas = [*entry.betas, *own[2:]][: len(own)]  # Adan and AdEMAMix have three
        for index, name in enumerate(("beta1", "beta2", "beta3")[: len(betas)]):
            if name not in accepted:
                betas[index] = given.pop(name, betas[index])
        options["betas"] = tuple(betas)
    elif entry.beta1_argument in accepted and entry.beta1_argument not in init_args:
        options[entry.beta1_argument] = given.pop("beta1", entry.betas[0])
    refused = sorted(set(given) - set(accepted))
    if refused:
        message = f"it takes no optim.{refused[0]}. Give its own arguments in optim.init_args"
        raise UnknownSettingError(message, f"optim.{refused[0]}")
    return options | given | init_args


def argument_defaults(optimizer_class: type) -> dict[str, Any]:
    """Its constructor's arguments, and through `**kwargs` those of its bases."""
    defaults: dict[str, Any] = {}
    for base in optimizer_class.__mro__:
        if "__init__" in vars(base):
            parameters = inspect.signature(vars(base)["__init__"]).parameters
            defaults = {name: parameter.default for name, parameter in parameters.items()} | defaults
            if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters.values()):
                break
    return defaults


def public_path(optimizer_class: type) -> str:
    """torch.optim.Adam for the class that torch.optim.adam defines."""
    return ".".join([*optimizer_class.__module__.split(".")[:2], optimizer_class.__name__])


def _require_bitsandbytes() -> None:
    try:
        import bitsandbytes  # noqa: F401
    except ImportError as error:
        raise ValueError("8-bit state needs bitsandbytes: pip install bitsandbytes") from error
