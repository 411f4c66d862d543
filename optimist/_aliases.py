"""Keeps the modules of earlier releases importable after they have moved. Each name is imported when it is used."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Under `optimist.`: each old module, its names, and where each is now, with its new name if it has one.
MOVED: dict[str, dict[str, str]] = {
    "cli.planning": {"forecast": "planning.forecast"},
    "data.stream": {"Batch": "protocols", "Stream": "data.sampler:Sampler", "Windows": "data.corpus"},
    "engine": {},
    "engine.claiming": {"claimed_folder": "train.deprecated"},
    "engine.gpus": {"GPUS": "distributed.topology"},
    "engine.launch": {"keep_freed_memory": "process", "launched": "train.deprecated"},
    "engine.loop": {"Loop": "train.deprecated"},
    "engine.records": {
        "read_records": "checkpoint.logs",
        **dict.fromkeys(("METRICS_FILE", "EVENTS_FILE"), "storage.layout"),
    },
    "engine.speed": {"peak_memory": "callbacks.throughput"},
    "engine.task": {"Outcome": "protocols"},
    "model.catalog": {"named_fields": "model.native.catalog"},
    "model.config": {"make_config": "model.native.config"},
    "model.finding": {"find_checkpoint": "model.loading"},
    "model.sampling": {"continue_ids": "model.generation"},
}


class _MovedModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if (target := MOVED[self.__name__.removeprefix("optimist.")].get(name)) is None:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        module, _, new_name = target.partition(":")
        return getattr(import_module(f"optimist.{module}"), new_name or name)


class _Finder:
    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name.startswith("optimist.") and name.removeprefix("optimist.") in MOVED:
            return ModuleSpec(name, self, is_package=name == "optimist.engine")  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _MovedModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """There is no code to run."""


def install() -> None:
    sys.meta_path.append(_Finder())
