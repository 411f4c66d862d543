"""The optimizers that have a name, and the settings that each takes. Reading it does not import torch."""

import difflib
from dataclasses import dataclass, field
from typing import Any

from optim.plugins import names_a_file

_BETAS = frozenset({"beta1", "beta2"})
_ADAM = _BETAS | {"eps"}
_ROOTED = _ADAM | {"eps_root"}
_HINTED = frozenset({"beta3", "hint_method", "hint_args"})
SETTINGS = _ROOTED | _HINTED | {"state_bits"}


@dataclass(frozen=True)
class Entry:
    class_path: str
    settings: frozenset[str] | None
    """Those of `SETTINGS` that it takes. None for a user's class, whose signature tells."""
    betas: tuple[float, float] = (0.9, 0.95)
    init_args: dict[str, Any] = field(default_factory=dict)
    beta1_argument: str = "beta1"
    """The name of beta1 in a class that takes no `betas`."""
    state_tensors: int | None = None
    """The tensors of optimizer state per parameter. None where the class's `slots` and the hint decide."""
    quantized: bool = False
    orthogonalizes: bool = False
    preconditions: bool = False


_FTRL_BETAS = (0.99, 0.9801)
_FOREACH = {"foreach": True}
OPTIMIZERS = {
    "ftrl": Entry("optim.ftrl.FTRL", _ROOTED | {"state_bits"}, _FTRL_BETAS),
    "oftrl": Entry("optim.oftrl.OFTRL", SETTINGS),
    "aoftrl": Entry("optim.oftrl.AOFTRL", _ROOTED | _HINTED),
    "omd": Entry("optim.mirror_descent.OMD", frozenset({"beta1"})),
    "oomd": Entry("optim.mirror_descent.OOMD", _HINTED | {"beta1"}),
    "aoomd": Entry("optim.mirror_descent.AOOMD", _ROOTED | _HINTED),
    "ogd": Entry("optim.mirror_descent.OGD", _ROOTED - {"beta2"}),
    "eg": Entry("optim.ftrl.EG", _ROOTED, _FTRL_BETAS),
    "omuon": Entry("optim.muon.OMuon", _ROOTED | _HINTED, orthogonalizes=True),
    "osoap": Entry("optim.soap.OSoap", _ROOTED | _HINTED, orthogonalizes=True, preconditions=True),
    "muon": Entry("optim.muon.Muon", _ROOTED, state_tensors=1, orthogonalizes=True),
    "adamw": Entry("torch.optim.AdamW", _ADAM, init_args={"fused": True}, state_tensors=2),
    "adam": Entry("torch.optim.AdamW", _ADAM, init_args={"fused": True}, state_tensors=2),
    "nadam": Entry("torch.optim.NAdam", _ADAM, init_args=_FOREACH, state_tensors=2),
    "sgd": Entry("torch.optim.SGD", frozenset(), init_args=_FOREACH, state_tensors=0),
    "sgdm": Entry("torch.optim.SGD", frozenset({"beta1"}), (0.9, 0.95), _FOREACH, "momentum", state_tensors=1),
    "adamw8bit": Entry("bitsandbytes.optim.AdamW8bit", _ADAM, state_tensors=2, quantized=True),
}

# These two go by class, so that they also hold for one that is named by its path.
COUPLED_WEIGHT_DECAY = frozenset(
    f"torch.optim.{name}"
    for name in ("ASGD", "Adadelta", "Adagrad", "Adam", "Adamax", "NAdam", "RAdam", "RMSprop", "SGD")
)
"""They add weight decay to the gradient. The trainer applies a decoupled one in their place."""
ELEMENTWISE = COUPLED_WEIGHT_DECAY | {"torch.optim.AdamW", "torch.optim.Rprop", "bitsandbytes.optim.AdamW8bit"}
"""They treat each element on its own, so they are safe on shards. Subclasses of `O2NC` handle shards themselves."""
MATRICES_ONLY = frozenset({"torch.optim.Muon"})
"""They take only matrices. The trainer gives the other parameters to AdamW."""
DECOUPLED_DECAY_KEY = "outer_weight_decay"
"""A parameter group's weight decay where the trainer applies it, so that every optimizer's is θ ← θ − s η λ θ."""


def find_optimizer(name: str) -> Entry:
    """The entry for a name, a class path or `file.py:Class`. Nothing is imported yet."""
    if name in OPTIMIZERS:
        return OPTIMIZERS[name]
    if name == "auto":  # it becomes osoap or omuon, which take the same settings
        return OPTIMIZERS["omuon"]
    if "." in name:
        beta1_argument = "momentum" if name in MATRICES_ONLY else "beta1"
        return Entry(name, None, (0.95, 0.95) if name in MATRICES_ONLY else Entry.betas, {}, beta1_argument, 2)
    nearest = "".join(f" Did you mean {near!r}?" for near in difflib.get_close_matches(name.lower(), OPTIMIZERS, n=1))
    raise ValueError(
        f"unknown optimizer {name!r}.{nearest} Use a class path such as torch.optim.RMSprop, file.py:Class, "
        f"or: {', '.join(OPTIMIZERS)}"
    )


def users_code(name: str | None, hint_method: int | str | None, groups: dict | None = None) -> dict[str, str]:
    """Those of the options that name code to import."""
    code = {"optim.name": name} if name and name not in (*OPTIMIZERS, "auto") else {}
    code |= {"optim.hint_method": str(hint_method)} if names_a_file(str(hint_method)) else {}
    for key, group in (groups or {}).items():
        for option, reference in users_code(group.get("name"), group.get("hint_method")).items():
            code[option.replace("optim.", f"optim.groups.{key}.")] = reference
    return code
