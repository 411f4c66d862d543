"""Starts a run, and builds the parts of its `Trainer`."""

import dataclasses
import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from lightning.fabric import Fabric
from torch import nn

from args import PretrainArgs, RunArgs, UsageError
from optim import plugins
from optim.catalog import OPTIMIZERS, users_code
from optimist.callbacks.base import Callback, TrainerView
from optimist.callbacks.diagnostics import Diagnostics
from optimist.callbacks.early_stopping import EarlyStopping
from optimist.callbacks.loggers import Loggers
from optimist.callbacks.prefetch import Prefetch
from optimist.callbacks.spike_guard import SpikeGuard
from optimist.callbacks.throughput import Throughput
from optimist.causal_lm import CausalLM, Role
from optimist.checkpoint.provenance import Code, check_code, read_code
from optimist.checkpoint.records import AutoSettings, settings_from_dict
from optimist.checkpoint.resume import (
    STRATEGY_KEY,
    derived_options,
    has_new_optimizer,
    open_run_directory,
    saved_arguments,
)
from optimist.checkpoint.run_dir import RunDirectory
from optimist.checkpoint.state import load_weights
from optimist.config.access import with_options
from optimist.config.defaults import Derived, with_derived
from optimist.config.validate import validate_args
from optimist.data.in_memory import UserData, with_rows_as_files
from optimist.data.sampler import Sampler
from optimist.data.sources import rank_data
from optimist.data.tokenizer import has_tokenizer
from optimist.data.training_data import TrainingData
from optimist.distributed.cluster import fit_to_restarted_job
from optimist.distributed.collectives import sync_errors
from optimist.distributed.data_parallel import DataParallel
from optimist.distributed.federated import Federated
from optimist.distributed.fsdp import FSDP
from optimist.distributed.launch import launch
from optimist.distributed.strategy import Strategy
from optimist.distributed.topology import device_memory, find_topology
from optimist.distributed.watchdog import watch_work
from optimist.interfaces import Batch, Objective, Stateful, TrainState
from optimist.migrations import checkpoint as migration
from optimist.objectives.cross_entropy import CrossEntropy
from optimist.optimizers.factory import decoupling, own_betas
from optimist.optimizers.wrapper import TrainOptimizer
from optimist.planning.auto import AutoDecision, resolve_auto_settings
from optimist.planning.memory import MemoryModel
from optimist.planning.resolve import resolve_run
from optimist.planning.schedule import Epochs, TrainingSchedule
from optimist.planning.size import size_precision
from optimist.storage.restore import restore_from_mirror
from optimist.train import kernels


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
    derived: dict[str, Derived] = field(default_factory=dict)

    @property
    def fabric(self) -> Fabric:
        """This process's Fabric."""
        return self.strategy.fabric

    @property
    def checkpoint(self) -> Path | None:
        """The folder of the checkpoint that it resumes from."""
        return self.directory.checkpoint.folder if self.directory.checkpoint else None

    def set_options(self, derived: Mapping[str, Derived]) -> None:
        """Changes `args` in place, since the strategy has them too. They are the run's own copy."""
        self.derived.update(derived)
        _replace_in_place(self.args, {option: each.value for option, each in derived.items()})

    def starting(self) -> AbstractContextManager[None]:
        """Wraps work before the first step, so that `train.stall_timeout` covers it."""
        return watch_work(self.args.train.stall_timeout, "starting")

    @contextmanager
    def loading(self, dataset: UserData | None = None, val_dataset: UserData | None = None) -> Iterator[Any]:
        """Wraps the loading of the model and the data: an error on one rank is raised on all.

        It yields the arguments with this rank's data paths, which include any strings or rows given here.
        """
        args = self.args
        with self.starting(), sync_errors(self.fabric):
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
            f"the strategy {strategy.__name__} takes the place of the options strategy, tensor_parallel and "
            "pipeline_parallel."
        )
    strategy_class = strategy or default_strategy(args)
    derived = size_precision(args, find_topology(args).accelerator)
    args = with_derived(args, derived)
    with launch(args, strategy_class.process_group_backend) as fabric:
        instance = strategy_class(fabric, args)
        with watch_work(args.train.stall_timeout, "restoring"), sync_errors(fabric):
            restore_from_mirror(args)
        with open_run_directory(instance, args, recipe) as directory:
            if directory.checkpoint:
                _replace_in_place(args, derived_options(directory.checkpoint, args))
                with sync_errors(fabric):
                    _replace_in_place(args, _earlier_optimizer_defaults(directory.checkpoint.manifest, args))
            yield Run(args, recipe, instance, directory, started, derived)


def _earlier_optimizer_defaults(manifest: dict[str, Any], args: RunArgs) -> dict[str, Any]:
    if args.fresh_optimizer or args.optim.name in (*OPTIMIZERS, "auto"):
        return {}
    try:
        optimizer_class = plugins.load(args.optim.name)
    except ValueError:  # building the optimizer reports it
        return {}
    return migration.optimizer_options(manifest, args.optim, own_betas(optimizer_class), decoupling(optimizer_class))


def _replace_in_place(args: RunArgs, changes: Mapping[str, Any]) -> None:
    vars(args).update(vars(with_options(args, changes)))


def derive_options(run: Run, model: CausalLM, data: TrainingData) -> None:
    """Gives every unset option its value. A resumed run has its checkpoint's already, unless its optimizer is new."""
    args, checkpoint = run.args, run.directory.checkpoint
    if checkpoint and not has_new_optimizer(checkpoint, args) and isinstance(args, PretrainArgs):
        args = dataclasses.replace(args, derive_defaults=False)  # what the rule left unset then stays so

    def schedule_of(args: RunArgs) -> TrainingSchedule:
        sampler = Sampler(data.train, args.seed, shuffled=args.data.shuffle)
        return make_schedule(run.strategy, data, sampler, TrainState(), args)

    derived = resolve_run(args, model, schedule_of, has_weights=checkpoint is not None).derived
    run.set_options(derived)
    if init_std := derived.get("model_config.init_std"):
        model.set_init_std(init_std.value)


def default_strategy(args: RunArgs) -> type[Strategy]:
    return Federated if args.strategy == "federated" else DataParallel


def run_identity(run: Run, model: CausalLM, data: TrainingData, objective: Objective, extra: dict) -> dict[str, Any]:
    """What a checkpoint must share with a run that resumes it. A key that it lacks counts as None."""
    identity = {"recipe": run.recipe, STRATEGY_KEY: run.strategy.identity(), **extra, "model": model.identity()}
    identity |= data.identity | {"objective": None if type(objective) is CrossEntropy else objective.identity()}
    if not run.args.data.shuffle:
        identity["corpus"] += " unshuffled"
    try:
        return json.loads(json.dumps(identity))  # as a checkpoint will give it back
    except TypeError as error:
        raise UsageError(f"identity() may return only what JSON can store: {error}.") from error


def make_schedule(
    strategy: Strategy, data: TrainingData, sampler: Sampler, state: TrainState, args: RunArgs | None = None
) -> TrainingSchedule:
    args, sizes = args or strategy.args, strategy.gather_datasets(len(data.train))
    epochs = Epochs(sizes) if data.variable_length or args.has_data_per_rank() else None
    tokens_at = (lambda position: sampler.batch([position]).tokens) if data.variable_length else None
    return TrainingSchedule(args.train, args.optim, data.max_seq_length, sum(sizes), state, epochs, tokens_at)


def make_memory_model(run: Run, model: CausalLM, data: TrainingData) -> MemoryModel:
    topology, precision = find_topology(run.args), run.fabric.strategy.precision.precision
    footprint = model.footprint(topology.accelerator)
    return MemoryModel(run.args, footprint, topology, precision, data.max_seq_length, device_memory(topology))


def decide_settings(
    run: Run, model: CausalLM, memory: MemoryModel, schedule: TrainingSchedule, variable_length: bool
) -> AutoDecision:
    ids, checkpoint = np.zeros((1, schedule.length), np.int64), run.directory.checkpoint
    decision = resolve_auto_settings(
        memory,
        total_steps=schedule.total_steps,
        # Compiled blocks would be compiled again for each length.
        total_flops=0 if variable_length else model.flops(Batch(ids, ids, ids.size)) * schedule.total_samples,
        may_shard=type(run.strategy) is DataParallel,
        saved=settings_from_dict(checkpoint.manifest["choices"]) if checkpoint else None,
    )
    # A probe's few trials say little about batches of other lengths, or about other ranks' data.
    needs_probe = decision.needs_probe and not (variable_length or run.args.has_data_per_rank())
    return run.strategy.broadcast(dataclasses.replace(decision, needs_probe=needs_probe))


def place_model(run: Run, model: CausalLM, settings: AutoSettings) -> tuple[Strategy, dict[str, nn.Parameter]]:
    """Transforms the model, puts it on the devices, and gives it its initial weights or the checkpoint's."""
    strategy, checkpoint = run.strategy, run.directory.checkpoint
    if run.args.train.activation_checkpointing:
        model.enable_activation_checkpointing()
    if settings.compile_blocks:
        model.compile_blocks()
    if settings.fuse_layers:
        model.fuse_layers()
    with sync_errors(run.fabric):
        precision = run.fabric.strategy.precision.precision
        kernels.apply_to_model(model, run.args, settings.kernel, settings.compile_blocks, precision)
    if run.args.pipeline_parallel > 1:
        from optimist.distributed.pipeline import Pipeline  # torch's pipelining is slow to import

        strategy = Pipeline(run.fabric, run.args, settings.shard_size)
    elif settings.shard_size * run.args.tensor_parallel > 1:
        strategy = FSDP(run.fabric, run.args, settings.shard_size)
    strategy.micro_batch_size, strategy.kernel = settings.micro_batch_size, settings.kernel

    checkpoint_has_all = checkpoint is not None and all(model.is_saved(name) for name, _ in model.named_parameters())
    params = strategy.setup(model.train(), initialize=not checkpoint_has_all)
    with sync_errors(run.fabric):
        if strategy.shards and not (path := run.directory.path).is_dir():
            raise UsageError(f"rank {run.fabric.global_rank} cannot see {path}. Sharded runs need shared storage.")
        if checkpoint:
            load_weights(checkpoint, strategy)
    return strategy, params


def make_optimizer(
    strategy: Strategy, params: dict[str, nn.Parameter], roles: dict[str, Role], settings: AutoSettings
) -> TrainOptimizer:
    args = strategy.args
    with sync_errors(strategy.fabric):
        optimizer = TrainOptimizer(args.optim, params, roles, settings.fuse_optimizer)
        kernels.apply_to_optimizer(optimizer, settings.kernel, strategy.compute_dtype)
        if strategy.shards:
            topology = f"{strategy.fabric.world_size} ranks, shards of {settings.shard_size} x {args.tensor_parallel}"
            if args.pipeline_parallel > 1:
                topology += f", {args.pipeline_parallel} stages, {args.pipeline_schedule}"
            optimizer.use_shards(strategy.shards, topology)
        if optimizer.with_modes and strategy.sync_interval > 1:
            raise UsageError(
                f"{optimizer.label} keeps weights of its own for evaluation, which rounds would not average."
            )
    strategy.set_trained_parameters(list(optimizer.params.values()))
    return optimizer


def find_code(run: Run) -> tuple[Code, list[str]]:
    """The user's code that the arguments name, and how it differs from the checkpoint's if that is allowed."""
    optim = run.args.optim
    references = users_code(optim.name, optim.hint_method, optim.groups)
    with sync_errors(run.fabric):
        code = read_code(
            references | ({"model_factory": run.args.model_factory} if run.args.model_factory else {}), plugins.load
        )
        return code, check_code(run.directory, run.args, code)


def make_prefetch(data: TrainingData, sampler: Sampler, schedule: Callable[[], TrainingSchedule]) -> list[Callback]:
    return [Prefetch(data, sampler, schedule)] if any(source.is_remote for source in data.token_files) else []


def make_callbacks(trainer: TrainerView, watch: Callback, given: Sequence[Callback]) -> list[Callback]:
    """The caller's come after the built-in ones, so they see their metrics."""
    args, callbacks = trainer.args, [watch]
    if args.log.diagnostics_interval:
        callbacks.append(Diagnostics(args.log.diagnostics_interval, trainer))
    callbacks.append(Throughput())
    if args.guard.enabled:
        callbacks.append(SpikeGuard(args.guard))
    if args.eval.best_metric():
        callbacks.append(EarlyStopping())
    callbacks += given
    if trainer.fabric.is_global_zero:
        callbacks.append(Loggers(trainer.run_dir))
    return callbacks


def by_state_key(callbacks: Sequence[Callback]) -> dict[str, Stateful]:
    """Callbacks of one class are told apart by their order."""
    parts: dict[str, Stateful] = {}
    for index, callback in enumerate(callbacks):
        earlier = sum(other.state_key == callback.state_key for other in callbacks[:index])
        parts[f"{callback.state_key} {earlier + 1}" if earlier else callback.state_key] = callback
    return parts
