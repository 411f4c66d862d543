"""Compiles a function of tensors into one kernel, and falls back to eager mode if that fails."""

import os
import shutil
import sys
import types
import warnings
from collections.abc import Callable
from typing import Any

import torch

_INDUCTOR_OPTIONS: dict[str, Any] = {
    "cpp.dynamic_threads": True,  # otherwise a small first input makes the kernel single-threaded for good
    "cpp.enable_floating_point_contract_flag": "fast",  # fused multiply-adds
}


def missing_compiler() -> str | None:
    """The name of the C++ compiler that `torch.compile` would call, if it is not installed."""
    compiler = os.environ.get("CXX") or {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")
    return None if shutil.which(compiler) else compiler


class Fused:
    """Wraps `function`, and compiles it with dynamic shapes on the first call."""

    def __init__(self, function: Callable[..., Any], description: str) -> None:
        self.plain = function
        self.description = description
        self.compiled: Callable[..., Any] | None = None
        self.failed = False

    def __call__(self, *args: Any) -> Any:
        if not self.failed and self.compiled is None:
            self._compile()
        if self.failed or self.compiled is None:
            return self.plain(*args)
        try:
            return self.compiled(*args)
        except torch._dynamo.exc.TorchDynamoException as error:  # raised before any tensor is written
            self._fall_back(str(error).strip().splitlines()[0])
            return self.plain(*args)

    def _compile(self) -> None:
        if compiler := missing_compiler():
            self._fall_back(f"there is no C++ compiler ({compiler})")
            return
        # torch limits recompilations per code object, which closures share, so each kernel gets its own copy.
        plain = self.plain
        copy = types.FunctionType(plain.__code__.replace(), plain.__globals__, closure=plain.__closure__)
        self.compiled = torch.compile(copy, dynamic=True, fullgraph=True, options=_INDUCTOR_OPTIONS)

    def _fall_back(self, reason: str) -> None:
        self.failed = True
        warnings.warn(f"{self.description} runs unfused, which is slower: {reason}", stacklevel=2)
