"""Optimist: a language-model trainer on Lightning Fabric and litgpt. docs/reference/api.md lists these names.

Each is imported when it is first used, so that `import optimist` does not wait for torch.
"""

import importlib.util
import os
from typing import TYPE_CHECKING, Any

from optimist._version import __version__ as __version__
from optimist.utils import lazy_transformers

if TYPE_CHECKING:
    from args import UsageError as UsageError
    from finetune import finetune as finetune
    from finetune import preview as preview
    from optimist.api import average as average
    from optimist.api import compare as compare
    from optimist.api import load as load
    from optimist.api import load_config as load_config
    from optimist.api import plan as plan
    from optimist.api import prepare as prepare
    from optimist.api import presets as presets
    from optimist.api import scaling as scaling
    from optimist.callbacks.base import Callback as Callback
    from optimist.callbacks.base import TrainerView as TrainerView
    from optimist.causal_lm import CausalLM as CausalLM
    from optimist.data.training_data import TrainingData as TrainingData
    from optimist.distributed.data_parallel import DataParallel as DataParallel
    from optimist.distributed.strategy import Strategy as Strategy
    from optimist.errors import DivergedError as DivergedError
    from optimist.errors import RunError as RunError
    from optimist.errors import StoppedError as StoppedError
    from optimist.inference.chat import Chat as Chat
    from optimist.inference.model import TrainedModel as TrainedModel
    from optimist.interfaces import IGNORE_INDEX as IGNORE_INDEX
    from optimist.interfaces import Batch as Batch
    from optimist.interfaces import Dataset as Dataset
    from optimist.interfaces import GradStats as GradStats
    from optimist.interfaces import Head as Head
    from optimist.interfaces import Metrics as Metrics
    from optimist.interfaces import Objective as Objective
    from optimist.interfaces import Outcome as Outcome
    from optimist.interfaces import TokenSource as TokenSource
    from optimist.interfaces import TrainState as TrainState
    from optimist.objectives.cross_entropy import CrossEntropy as CrossEntropy
    from optimist.objectives.frozen_model import FrozenModel as FrozenModel
    from optimist.train.run import start_run as start_run
    from optimist.train.trainer import Trainer as Trainer
    from optimist.utils.process import keep_freed_memory as keep_freed_memory
    from pretrain import pretrain as pretrain

_NAMES_BY_MODULE = {
    "optimist.api": "load_config load plan prepare compare scaling average presets",
    "pretrain": "pretrain",
    "finetune": "finetune preview",
    "optimist.inference.model": "TrainedModel",
    "optimist.inference.chat": "Chat",
    "optimist.callbacks.base": "Callback TrainerView",
    "optimist.interfaces": "Outcome TrainState GradStats Metrics Objective Head TokenSource Dataset Batch IGNORE_INDEX",
    "optimist.objectives.cross_entropy": "CrossEntropy",
    "optimist.objectives.frozen_model": "FrozenModel",
    "optimist.causal_lm": "CausalLM",
    "optimist.distributed.strategy": "Strategy",
    "optimist.distributed.data_parallel": "DataParallel",
    "optimist.train.run": "start_run",
    "optimist.train.trainer": "Trainer",
    "optimist.data.training_data": "TrainingData",
    "optimist.utils.process": "keep_freed_memory",
    "args": "UsageError",
    "optimist.errors": "RunError DivergedError StoppedError",
}
_MODULES = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names.split()}
__all__ = list(_MODULES)

lazy_transformers.install()


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'optimist' has no attribute {name!r}")
        for module in ("args", "optim", _MODULES[name].partition(".")[0]):
            _check_not_shadowed(module)
        return getattr(importlib.import_module(_MODULES[name]), name)


def _check_not_shadowed(module: str) -> None:
    """Some of our modules have common names, and a script's own folder comes first on the path."""
    root, spec = os.path.dirname(os.path.dirname(__file__)), importlib.util.find_spec(module)
    ours = {os.path.realpath(os.path.join(root, name)) for name in (f"{module}.py", f"{module}/__init__.py")}
    if spec and spec.origin and os.path.realpath(spec.origin) not in ours:
        raise ImportError(f"{spec.origin} hides Optimist's own module {module!r}. Rename it.")
