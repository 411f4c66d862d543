"""Starts a run: its processes, its directory and its options."""

import dataclasses
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lightning.fabric import Fabric

from args import RunArgs, UsageError
from optim import plugins
from optim.catalog import OPTIMIZERS
from optimist.checkpoint.resume import (
    derived_options,
    open_run_directory,
    saved_arguments,
)
from optimist.checkpoint.run_dir import RunDirectory
from optimist.config.access import with_options
from optimist.config.defaults import Derived, adapter_defaults, tokenizer_defaults, with_derived
from optimist.config.validate import check_has_data, validate_args
from optimist.data.in_memory import UserData, with_rows_as_files
from optimist.data.sources import rank_data
from optimist.data.tokenizer import has_tokenizer
from optimist.distributed.cluster import fit_to_restarted_job
from optimist.distributed.collectives import sync_errors
from optimist.distributed.data_parallel import DataParallel
from optimist.distributed.federated import Federated
from optimist.distributed.launch import launch
from optimist.distributed.strategy import Strategy
from optimist.distributed.topology import find_topology
from optimist.distributed.watchdog import watch_work
from optimist.migrations import checkpoint as migration
from optimist.optimizers.factory import decoupling, own_betas
from optimist.planning.size import size_precision
from optimist.storage.restore import restore_from_mirror
from optimist.utils import refusals


@dataclass(frozen=True)
class Run:
    """A run that has its processes and its locked directory, but no model or data yet.

    Attributes:
        args: Its arguments, checked.
        recipe: "pretrain" or "finetune".
        strategy: How its ranks work together. The trainer replaces the default one if the model is to be sharded.
        directory: The run directory, and the checkpoint to resume from.
        started: When `train.max_time` began to count, by `time.monotonic`.
        derived: The options that it has derived so far, each with its value and the reason.
    """

    args: RunArgs
    recipe: str
    strategy: Strategy
    directory: RunDirectory
    started: float
    derived: Mapping[str, Derived] = field(default_factory=dict)

    @property
    def fabric(self) -> Fabric:
        """This process's Fabric."""
        return self.strategy.fabric

    @property
    def checkpoint(self) -> Path | None:
        """The folder of the checkpoint that it resumes from."""
        return self.directory.checkpoint.folder if self.directory.checkpoint else None

    def with_derived(self, derived: Mapping[str, Derived]) -> "Run":
        """The run with those values. Use it from here on, since the strategy takes them too."""
        self.strategy.args = with_derived(self.args, derived)
        return dataclasses.replace(self, args=self.strategy.args, derived={**self.derived, **derived})

    def starting(self) -> AbstractContextManager[None]:
        """Wraps work before the first step, so that `train.stall_timeout` covers it."""
        return watch_work(self.args.train.stall_timeout, "starting")

    @contextmanager
    def loading(self, dataset: UserData | None = None, val_dataset: UserData | None = None) -> Iterator[Any]:
        """Wraps the loading of the model and the data: an error on one rank is raised on all.

        It yields the arguments with this rank's data paths, which include any strings or rows given here.
        """
        args = self.args
        is_resuming = self.checkpoint is not None and not args.reset_data_position
        with self.starting(), sync_errors(self.fabric), refusals.resuming(is_resuming):
            if dataset is None and not self.checkpoint:
                check_has_data(args)
            if args.has_data_per_rank() and dataset is None:
                ranks = self.fabric.global_rank, self.fabric.world_size, find_topology(args).devices
                args = dataclasses.replace(args, data=rank_data(args.data, *ranks))
            if self._has_its_tokenizer():
                args = dataclasses.replace(args, tokenizer_dir=None)
            yield with_rows_as_files(args, dataset, val_dataset)

    def _has_its_tokenizer(self) -> bool:
        """Whether the checkpoint has the one that `tokenizer_dir` names. That folder may be gone by now."""
        checkpoint = self.directory.checkpoint
        if checkpoint is None or not has_tokenizer(checkpoint.folder):
            return False
        return saved_arguments(checkpoint)["tokenizer_dir"] == self.args.tokenizer_dir


@contextmanager
def start_run(args: RunArgs, recipe: str, strategy: type[Strategy] | None = None) -> Iterator[Run]:
    """Checks the arguments, starts the other ranks, and locks the run directory. On exit it undoes all that."""
    started, args = time.monotonic(), fit_to_restarted_job(validate_args(args, recipe))
    if strategy and not (isinstance(strategy, type) and issubclass(strategy, Strategy)):
        raise UsageError(f"strategy must be a subclass of optimist.Strategy, not {strategy!r}.")
    if strategy and (args.strategy not in ("auto", "ddp") or args.model_parallel() > 1):
        raise UsageError(
            f"the strategy {strategy.__name__} takes the place of the options strategy, tensor_parallel, "
            "pipeline_parallel and context_parallel."
        )
    strategy_class = strategy or default_strategy(args)
    derived = size_precision(args, find_topology(args).accelerator) | tokenizer_defaults(args)
    args = with_derived(args, derived)
    with launch(args, strategy_class.process_group_backend) as fabric:
        instance = strategy_class(fabric, args)
        with watch_work(args.train.stall_timeout, "restoring"), sync_errors(fabric):
            restore_from_mirror(args)
        with open_run_directory(instance, args, recipe) as directory:
            if directory.checkpoint:
                manifest = directory.checkpoint.manifest
                with sync_errors(fabric):
                    args = with_options(args, derived_options(directory.checkpoint, args))
                    args = with_options(args, _earlier_optimizer_defaults(manifest, args))
                    args = with_options(args, migration.reading_options(manifest, directory.checkpoint.folder, args))
                instance.args = args
            yield Run(args, recipe, instance, directory, started, derived).with_derived(adapter_defaults(args))


def _earlier_optimizer_defaults(manifest: dict[str, Any], args: RunArgs) -> dict[str, Any]:
    if args.fresh_optimizer or args.optim.name in (*OPTIMIZERS, "auto"):
        return {}
    try:
        optimizer_class = plugins.load(args.optim.name)
    except ValueError:  # building the optimizer reports it
        return {}
    return migration.optimizer_options(manifest, args.optim, own_betas(optimizer_class), decoupling(optimizer_class))


def default_strategy(args: RunArgs) -> type[Strategy]:
    return Federated if args.strategy == "federated" else DataParallel
