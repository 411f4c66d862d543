"""The first release's way to train on data of one's own, over `Trainer`. New code passes `dataset=` to a recipe.

with launched(args) as fabric, claimed_folder(fabric, args, "pretrain") as folder:
    model, _, task = pretrain.build_task(args, folder)
    Loop(fabric, args, folder, dataclasses.replace(task, train=dataset)).run()
"""

import dataclasses
import time
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from lightning.fabric import Fabric

from args import FinetuneArgs, RunArgs
from optimist.causal_lm import CausalLM
from optimist.checkpoint.resume import open_run_directory
from optimist.checkpoint.run_dir import RunDirectory
from optimist.data.sources import file_rules
from optimist.data.training_data import TrainingData
from optimist.distributed.launch import launch
from optimist.model.lora import method_identity
from optimist.process import keep_freed_memory
from optimist.protocols import Outcome
from optimist.train.build import Run, default_strategy, file_rules_version
from optimist.train.trainer import Trainer


@dataclasses.dataclass(frozen=True, kw_only=True)
class Task(TrainingData):
    model: CausalLM


def launched(args: RunArgs) -> AbstractContextManager[Fabric]:
    keep_freed_memory()
    return launch(args, default_strategy(args).process_group_backend)


def claimed_folder(fabric: Fabric, args: RunArgs, recipe: str) -> AbstractContextManager[RunDirectory]:
    return open_run_directory(default_strategy(args)(fabric, args), args, recipe)


def task_builder(load_model_and_data: Callable[..., tuple[CausalLM, TrainingData]]) -> Callable[..., Any]:
    def build_task(args: RunArgs, folder: RunDirectory) -> tuple[CausalLM, TrainingData, Task]:
        with file_rules(file_rules_version(folder)):
            model, data = load_model_and_data(args, folder.checkpoint.folder if folder.checkpoint else None)
        return model, data, Task(**vars(data), model=model)

    return build_task


class Loop:
    def __init__(self, fabric: Fabric, args: RunArgs, folder: RunDirectory, task: Task) -> None:
        warnings.warn("Loop is deprecated. Pass dataset= or callbacks= to a recipe.", DeprecationWarning, stacklevel=2)
        self.fabric, self.args, self.folder, self.task = fabric, args, folder, task

    def run(self, started: float | None = None) -> Outcome:
        args, model = self.args, self.task.model
        recipe, identity = (
            ("finetune", method_identity(args, model)) if isinstance(args, FinetuneArgs) else ("pretrain", {})
        )
        run = Run(args, recipe, default_strategy(args)(self.fabric, args), self.folder, started or time.monotonic())
        return Trainer(run, model, self.task, identity=identity).fit()
