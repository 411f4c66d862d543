"""Builds the parts of a run's `Trainer`."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from args import PretrainArgs, RunArgs, UsageError
from optim import plugins
from optim.catalog import users_code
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
    has_new_optimizer,
)
from optimist.checkpoint.state import load_weights
from optimist.data.sampler import Sampler
from optimist.data.training_data import TrainingData
from optimist.distributed.collectives import all_gather, sync_errors
from optimist.distributed.data_parallel import DataParallel
from optimist.distributed.fsdp import FSDP
from optimist.distributed.replicas import Replicas
from optimist.distributed.strategy import Strategy
from optimist.distributed.topology import device_memory, find_topology
from optimist.interfaces import Batch, Objective, Stateful, TrainState
from optimist.kernels.compiling import why_compiling_fails
from optimist.objectives.catalog import keeps_batches
from optimist.objectives.cross_entropy import CrossEntropy
from optimist.objectives.rewards import function_name
from optimist.optimizers.wrapper import TrainOptimizer
from optimist.planning.auto import AutoDecision, resolve_auto_settings
from optimist.planning.data_history import DataHistory
from optimist.planning.memory import MemoryModel
from optimist.planning.resolve import resolve_run
from optimist.planning.schedule import Epochs, TrainingSchedule
from optimist.train import kernels
from optimist.train.run import Run
from optimist.utils import console


def resolve_options(run: Run, model: CausalLM, data: TrainingData) -> Run:
    """Gives every unset option its value. A resumed run has its checkpoint's already, unless its optimizer is new."""
    args, checkpoint = run.args, run.directory.checkpoint
    if checkpoint and not has_new_optimizer(checkpoint, args) and isinstance(args, PretrainArgs):
        args = dataclasses.replace(args, derive_defaults=False)  # what the rule left unset then stays so

    def schedule_of(args: RunArgs) -> TrainingSchedule:
        return make_schedule(run.strategy, data, TrainState(), args)

    scored = sum(min(len(dataset), args.validation_samples()) for dataset in data.validation.values())
    scored = max(run.strategy.gather_datasets(scored))
    derived = resolve_run(args, model, schedule_of, checkpoint is not None, scored).derived
    if "model_config.init_std" in derived:
        model.set_init_std(derived["model_config.init_std"].value)
    return run.with_derived(derived)


def run_identity(run: Run, model: CausalLM, data: TrainingData, objective: Objective, extra: dict) -> dict[str, Any]:
    """What a checkpoint must share with a run that resumes it. A key that it lacks counts as None."""
    # A change of length comes before the model's, which may only follow from it.
    length = {name: value for name, value in data.identity.items() if name == "train.max_seq_length"}
    identity = {
        "recipe": run.recipe,
        STRATEGY_KEY: run.strategy.identity(),
        **extra,
        **length,
        "model": model.identity(),
    }
    identity |= data.identity | {"objective": None if type(objective) is CrossEntropy else objective.identity()}
    if not run.args.data.shuffle:
        identity["corpus"] += " unshuffled"
    try:
        return json.loads(json.dumps(identity))  # as a checkpoint will give it back
    except TypeError as error:
        raise UsageError(f"identity() may return only what JSON can store: {error}.") from error


def make_sampler(args: RunArgs, data: TrainingData, history: DataHistory) -> Sampler:
    return Sampler(data.train, args.seed, shuffled=args.data.shuffle, keys=history.keys, stages=history.stages)


def make_schedule(
    strategy: Strategy, data: TrainingData, state: TrainState, args: RunArgs | None = None
) -> TrainingSchedule:
    args, sizes = args or strategy.args, strategy.gather_datasets(len(data.train))
    sampler = make_sampler(args, data, DataHistory())  # only samples of one length have stages
    epochs = Epochs(sizes) if data.variable_length or args.has_data_per_rank() else None
    tokens_at = (lambda position: sampler.batch([position]).tokens) if data.variable_length else None
    return TrainingSchedule(args.train, args.optim, data.max_seq_length, sum(sizes), state, epochs, tokens_at)


def make_memory_model(run: Run, model: CausalLM, data: TrainingData) -> MemoryModel:
    topology, precision = find_topology(run.args), run.fabric.strategy.precision.precision
    footprint = model.footprint(topology.accelerator)
    return MemoryModel(run.args, footprint, topology, precision, data.max_seq_length, device_memory(topology))


def decide_settings(
    run: Run,
    model: CausalLM,
    memory: MemoryModel,
    schedule: TrainingSchedule,
    variable_length: bool,
    objective: Objective,
) -> AutoDecision:
    ids, checkpoint = np.zeros((1, schedule.length), np.int64), run.directory.checkpoint
    saved = settings_from_dict(checkpoint.manifest["choices"]) if checkpoint else None
    if (
        saved
        and checkpoint
        and checkpoint.manifest["identity"].get("train.max_seq_length", schedule.length) != schedule.length
    ):
        saved = dataclasses.replace(saved, micro_batch_basis=[])
    decision = resolve_auto_settings(
        memory,
        total_steps=schedule.total_steps,
        # Graphs for any length have not been timed on a GPU, so only `compile: true` asks for them.
        total_flops=0 if variable_length else model.flops(Batch(ids, ids, ids.size)) * schedule.total_samples,
        may_shard=type(run.strategy) is DataParallel,
        saved=saved,
    )
    # Examples are probed with made-up ones, which another's objective might not take. Participants choose alone.
    needs_probe = (
        decision.needs_probe
        and (keeps_batches(objective) or not (variable_length or run.args.objective.teacher))
        and not run.args.has_data_per_rank()
    )
    settings = _without_failing_compiler(run, decision.settings)
    return run.strategy.broadcast(dataclasses.replace(decision, needs_probe=needs_probe, settings=settings))


def _without_failing_compiler(run: Run, settings: AutoSettings) -> AutoSettings:
    """The optimizer's kernels fall back by themselves."""
    is_tried = settings.compile_blocks and run.fabric.device.type == "cuda"
    reason = next(filter(None, all_gather(run.fabric, is_tried and why_compiling_fails(run.fabric.device))), None)
    if not reason:
        return settings
    if run.args.compile is True:
        raise UsageError(
            f"compile is true, but torch.compile fails on this GPU: {reason}. Use --compile auto.", "compile"
        )
    console.warn(f"torch.compile fails on this GPU, so nothing is compiled and the run is slower: {reason}.")
    return dataclasses.replace(settings, compile_blocks=False, fuse_optimizer=False)


def place_model(
    run: Run, model: CausalLM, settings: AutoSettings, variable_length: bool
) -> tuple[Strategy, dict[str, nn.Parameter]]:
    """Transforms the model, puts it on the devices, and gives it its initial weights or the checkpoint's."""
    strategy, checkpoint = run.strategy, run.directory.checkpoint
    if run.args.train.activation_checkpointing:
        model.enable_activation_checkpointing()
    if settings.compile_blocks:
        torch._dynamo.config.optimize_ddp = False  # it would cut a block in two to overlap what blocks already do
        model.has_many_shapes = variable_length or bool(run.args.train.batch_ramp)
        model.compile_blocks()
    if settings.fuse_layers:
        model.fuse_layers()
    with sync_errors(run.fabric):
        if run.args.context_parallel > 1:
            model.check_context_parallel(run.args.context_parallel, run.args.tensor_parallel)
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
        elif isinstance(strategy, DataParallel) and strategy.dims.copies > 1:
            optimizer.use_replicas(Replicas())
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
    for option, names in run.args.objective.users_code().items():
        references |= {f"{option}.{function_name(name)}": name for name in names}
    with sync_errors(run.fabric):
        code = read_code(
            references | ({"model_factory": run.args.model_factory} if run.args.model_factory else {}), plugins.load
        )
        return code, check_code(run.directory, run.args, code)


def make_prefetch(
    data: TrainingData, sampler: Callable[[], Sampler], schedule: Callable[[], TrainingSchedule]
) -> list[Callback]:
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
