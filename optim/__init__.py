"""Optimizers from online learning, as plain `torch.optim.Optimizer`s. This package does not depend on the trainer."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from optim.base import O2NC, HintOverflowError
    from optim.ftrl import EG, FTRL
    from optim.hints import hint_state
    from optim.kernel import ContractError
    from optim.mirror_descent import AOOMD, OGD, OMD, OOMD
    from optim.muon import Muon, OMuon
    from optim.oftrl import AOFTRL, OFTRL
    from optim.optimistic import Optimistic
    from optim.scaling import random_scale, scaled_step
    from optim.soap import OSoap

__all__ = [
    "AOFTRL",
    "AOOMD",
    "EG",
    "FTRL",
    "O2NC",
    "OFTRL",
    "OGD",
    "OMD",
    "OOMD",
    "ContractError",
    "HintOverflowError",
    "Muon",
    "OMuon",
    "OSoap",
    "Optimistic",
    "hint_state",
    "random_scale",
    "scaled_step",
]


def __getattr__(name: str) -> Any:
    # Lazy, so that the command line can read `catalog`, `hints` and `schedules` without waiting for torch.
    if name in __all__:
        for module_name in (
            "base",
            "optimistic",
            "ftrl",
            "oftrl",
            "mirror_descent",
            "muon",
            "soap",
            "scaling",
            "hints",
            "kernel",
        ):
            module = import_module(f"{__name__}.{module_name}")
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
