"""Puts together the parts of a step."""

import torch
from lightning.fabric import Fabric

from args import RunArgs, UsageError
from optim.muon import Orthogonalizing
from optimist.callbacks.diagnostics import Diagnostics
from optimist.callbacks.spike_guard import SpikeGuard
from optimist.checkpoint.run_dir import RunDirectory
from optimist.checkpoint.sharded import is_sharded
from optimist.checkpoint.state import read_sharded_buffers, read_trained_weights
from optimist.data.sampler import Sampler
from optimist.distributed.collectives import all_gather, sync_errors
from optimist.distributed.data_parallel import Parallel, compute_dtype, keep_apart, replicate, shard
from optimist.distributed.federated import Rounds, check_participants_agree
from optimist.distributed.strategy import Passes
from optimist.distributed.topology import device_memory, find_topology
from optimist.engine.probing import probe_micro_batch
from optimist.engine.restoring import resume, starting_progress
from optimist.engine.step import Stepper
from optimist.engine.task import Task
from optimist.planning.auto import AutoSettings, choose
from optimist.planning.memory import MemoryModel
from optimist.planning.schedule import Epochs, TrainingSchedule, TrainState
from optimist.train.optimizer import LossScaler, TrainOptimizer
from optimist.train.summary import announce


def assemble(fabric: Fabric, args: RunArgs, folder: RunDirectory, task: Task) -> tuple[Stepper, AutoSettings]:
    epochs, validated = Epochs([len(task.train)]) if task.is_packed else None, _validation_metrics(task)
    if args.strategy == "federated":
        check_participants_agree(fabric, args, task.identity)
        epochs = Epochs(all_gather(fabric, len(task.train)))
        validated = set().union(*all_gather(fabric, validated))
    else:
        _check_ranks_agree(fabric, task)
    progress = starting_progress(args, folder, task, validated)
    stream = Sampler(task.train, args.seed, shuffled=args.data.shuffle)
    plan = make_plan(args, task, stream, progress, epochs)
    layout, precision = find_topology(args), fabric.strategy.precision.precision
    memory = MemoryModel(args, task.footprint, layout, precision, task.length, device_memory(layout))
    # Packed rows differ in length, which compiled blocks and a probe's few trials do not allow for.
    flops = 0 if task.is_packed else task.flops_per_token * task.length * plan.total_samples
    before = folder.checkpoint.manifest["choices"] if folder.checkpoint else None
    choices, reason, probes = choose(memory, plan, flops, before)
    if args.strategy != "federated":
        choices, reason, probes = fabric.broadcast((choices, reason, probes))

    parallel = _place(fabric, args, folder, task, choices)
    with sync_errors(fabric):
        optimizer = _optimizer(args, task, parallel, choices)
    passes = Passes(parallel, optimizer.params, choices.micro_batch_size, args.optim.max_norm)
    passes.may_shrink = args.train.micro_batch_size == "auto" and parallel.data_ranks * args.tensor_parallel == 1
    stepper = Stepper(args, plan, stream, passes, optimizer, progress)
    _add_optional_parts(stepper)
    if probes and not task.is_packed and not parallel.is_alone:
        passes.micro_batch_size = probe_micro_batch(passes, stream, memory, choices.shard_size)
    if parallel.data_ranks > 2 and not parallel.shards:
        # DDP regroups its buckets after one pass, which changes how sums of three or more round.
        # Without this, the first step after a resume would differ from that step in an unbroken run.
        passes.gradient(stream, range(fabric.world_size))
        optimizer.inner.zero_grad()
    with sync_errors(fabric):
        resume(stepper, folder)
    if stepper.rounds and not folder.checkpoint:
        stepper.rounds.check_same_start()
    announce(stepper, choices, reason, memory, task, bool(validated))
    return stepper, choices


def make_plan(
    args: RunArgs, task: Task, stream: Sampler, progress: TrainState, epochs: Epochs | None
) -> TrainingSchedule:
    tokens_at = (lambda position: stream.batch([position]).tokens) if task.is_packed else None
    epoch_samples = sum(epochs.sizes) if epochs else len(task.train)
    return TrainingSchedule(args.train, args.optim, task.length, epoch_samples, progress, epochs, tokens_at)


def _check_ranks_agree(fabric: Fabric, task: Task) -> None:
    """Each node reads its own files, and one path may hold different ones."""
    first, *others = all_gather(fabric, task.identity)
    for rank, other in enumerate(others, start=1):
        if names := [name for name in first if other.get(name) != first[name]]:
            raise UsageError(f"rank {rank} has another {' and '.join(names)} than rank 0. Give all the same files.")


def _validation_metrics(task: Task) -> set[str]:
    sets = {"val_loss": task.validation, "val_accuracy": task.multiple_choice_sets}
    return {key for metric, names in sets.items() for name in names for key in (metric, f"{metric}/{name}".rstrip("/"))}


def _place(fabric: Fabric, args: RunArgs, folder: RunDirectory, task: Task, choices: AutoSettings) -> Parallel:
    if choices.compiles_blocks:
        task.compile_model()
    if choices.shard_size * args.tensor_parallel == 1:
        with sync_errors(fabric):
            task.materialize(fabric.device, compute_dtype(fabric))
        return (
            keep_apart(fabric, task)
            if args.strategy == "federated"
            else replicate(fabric, task, args.gradient_predivide)
        )

    parallel = shard(fabric, args, task, choices.shard_size)
    shards, buffers, checkpoint = parallel.shards, dict(task.model.named_buffers()), folder.checkpoint
    assert shards is not None
    with sync_errors(fabric), torch.no_grad():
        if not folder.path.is_dir():
            raise UsageError(f"rank {fabric.global_rank} cannot see {folder.path}. Sharded runs need shared storage.")
        if checkpoint and is_sharded(checkpoint.folder) and all(map(task.saves, shards.local)):
            read_trained_weights(checkpoint, parallel, task.weights_file)
            read_sharded_buffers(checkpoint, parallel)
        else:
            for name, whole in task.initial_weights():
                buffers[name].copy_(whole) if name in buffers else shards.local[name].copy_(shards.part(name, whole))
    return parallel


def _optimizer(args: RunArgs, task: Task, parallel: Parallel, choices: AutoSettings) -> TrainOptimizer:
    names = {param: name for name, param in task.model.named_parameters()}
    params = {name: param for name, param in parallel.named_parameters().items() if param.requires_grad}
    groups = [group | {"params": [params[names[p]] for p in group["params"]]} for group in task.parameter_groups()]
    optimizer = TrainOptimizer(args.optim, params, groups, choices.fuses_optimizer)
    if isinstance(optimizer.inner, Orthogonalizing):
        optimizer.inner.allows_bf16 = compute_dtype(parallel.fabric) != torch.float32
    if parallel.shards:
        layout = f"{parallel.fabric.world_size} ranks, shards of {choices.shard_size} x {args.tensor_parallel}"
        optimizer.use_shards(parallel.shards, layout)
    optimizer.may_fail_alone |= parallel.is_alone
    return optimizer


def _add_optional_parts(stepper: Stepper) -> None:
    args, passes = stepper.args, stepper.passes
    if args.precision == "16-mixed":
        stepper.loss_scale = LossScaler(args.loss_scale, args.loss_scale.initial)
        passes.scales_the_sum = args.loss_scale.applies_to == "sum"
    if args.log.diagnostics_interval:
        stepper.diagnostics = Diagnostics(args.log.diagnostics_interval, stepper.optimizer, passes)
    if args.guard.enabled:
        stepper.guard = SpikeGuard(args.guard)
    if args.strategy == "federated":
        stepper.rounds = Rounds(passes.parallel.fabric, args.federated, args.train.round_steps or 1, passes.params)
