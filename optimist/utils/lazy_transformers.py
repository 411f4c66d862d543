"""Keeps Lightning's import from importing transformers, which takes seconds and which many runs do not need.

Lightning imports torchmetrics, whose BERTScore module imports two classes from transformers if that is installed.
That one module gets proxies instead, which import the real classes when they are first used.
"""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

_IMPORTER = "torchmetrics.functional.text.bert"


class _Proxy:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("_"):  # tools that inspect every module look for such names
            raise AttributeError(attribute)
        return getattr(_from_transformers(self._name), attribute)


def _from_transformers(name: str) -> Any:
    if name.startswith("__"):  # the import system asks the placeholder for __path__
        raise AttributeError(name)
    _remove_placeholder()
    return getattr(import_module("transformers"), name)


_placeholder = ModuleType("transformers")
vars(_placeholder).update(AutoModel=_Proxy("AutoModel"), AutoTokenizer=_Proxy("AutoTokenizer"))
vars(_placeholder).update(__getattr__=_from_transformers)  # a later torchmetrics may want other names


def _remove_placeholder() -> None:
    if sys.modules.get("transformers") is _placeholder:
        del sys.modules["transformers"]


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        sys.modules.setdefault("transformers", _placeholder)
        try:
            super().exec_module(module)
        finally:
            _remove_placeholder()


class _Finder:
    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == _IMPORTER else None
        if spec is None or not isinstance(spec.loader, SourceFileLoader):
            return None
        spec.loader = _Loader(name, spec.loader.path)
        return spec


def install() -> None:
    sys.meta_path.insert(0, _Finder())
