"""Puts together the parts of a step, and restores them from a checkpoint."""

import dataclasses

import torch
from lightning.fabric import Fabric

from args import PretrainArgs, UsageError
from optim import O2NC
from optimist import console
from optimist.data.stream import Mixture, Stream
from optimist.engine.briefing import describe_plan, describe_strategy, plan_warnings
from optimist.engine.diagnostics import Diagnostics
from optimist.engine.folder import RunFolder
from optimist.engine.launch import together
from optimist.engine.layout import device_memory, find_layout
from optimist.engine.loss_scale import LossScale
from optimist.engine.memory import USABLE_SHARE, MemoryModel
from optimist.engine.optimizer import RunOptimizer
from optimist.engine.parallel import Parallel, replicate, shard
from optimist.engine.passes import Passes
from optimist.engine.plan import Plan, Progress
from optimist.engine.probing import fastest_that_fits, measure_on_gpu
from optimist.engine.resuming import check_same
from optimist.engine.state import own_state_file, read_sharded_weights, read_states
from optimist.engine.step import Stepper
from optimist.engine.task import Task
from optimist.engine.tuning import Choices, choose
from optimist.shard_files import holds_shards


def assemble(fabric: Fabric, args: PretrainArgs, folder: RunFolder, task: Task) -> tuple[Stepper, Choices]:
    saved = folder.checkpoint.manifest if folder.checkpoint else {}
    progress = Progress(**saved.get("progress", {}))
    plan = Plan(args.train, args.optim, task.length, len(task.train), progress)
    layout, precision = find_layout(args), fabric.strategy.precision.precision
    memory = MemoryModel(args, task.footprint, layout, precision, task.length, device_memory(layout))
    flops = task.flops_per_token * task.length * plan.total_samples
    choices, reason, probes = fabric.broadcast(choose(memory, plan, flops, saved.get("choices")))

    parallel = _place(fabric, args, folder, task, choices)
    with together(fabric):
        names = {param: name for name, param in task.model.named_parameters()}
        params = parallel.named_parameters()
        groups = [group | {"params": [params[names[p]] for p in group["params"]]} for group in task.parameter_groups()]
        optimizer = RunOptimizer(args.optim, params, groups, choices.fuses_optimizer)
        if parallel.shards:
            optimizer.use_shards(
                parallel.shards, f"{layout.ranks} ranks, shards of {choices.shard_size} x {layout.tensor_parallel}"
            )
    passes = Passes(parallel, optimizer.params, choices.micro_batch_size, args.optim.max_norm)
    stepper = Stepper(args, plan, Stream(task.train, args.seed), passes, optimizer, progress)
    if args.precision == "16-mixed":
        stepper.loss_scale = LossScale(args.loss_scale, args.loss_scale.initial)
        passes.scales_the_sum = args.loss_scale.applies_to == "sum"
    if args.log.diagnostics_interval:
        stepper.diagnostics = Diagnostics(args.log.diagnostics_interval, optimizer, passes)

    if probes:
        budget = USABLE_SHARE * memory.device_bytes - memory.parts(choices.shard_size, 1)["optimizer"]
        share = args.train.batch_size(layout.data_ranks)
        per_sample = memory.total(choices.shard_size, 2) - memory.total(choices.shard_size, 1)
        measure = measure_on_gpu(passes, stepper.stream)
        passes.micro_batch_size = fastest_that_fits(share, fabric.broadcast(budget), per_sample, measure)
        choices = dataclasses.replace(choices, micro_batch_size=passes.micro_batch_size)
    if fabric.world_size > 2 and not parallel.shards:
        # DDP regroups its buckets after one pass, which changes how sums of three or more round.
        # Without this, the first step after a resume would differ from that step in an unbroken run.
        passes.gradient(stepper.stream, range(fabric.world_size))
        optimizer.inner.zero_grad()
    with together(fabric):
        _restore(stepper, folder)
    _announce(stepper, choices, reason, memory, task)
    return stepper, choices


def _place(fabric: Fabric, args: PretrainArgs, folder: RunFolder, task: Task, choices: Choices) -> Parallel:
    if choices.compiles_blocks:
        task.compile_model()
    if choices.shard_size * args.tensor_parallel == 1:
        with together(fabric):
            task.materialize()
        return replicate(fabric, task, args.gradient_predivide)

    parallel = shard(fabric, task, choices.shard_size, args.tensor_parallel, args.gradient_predivide)
    shards, buffers = parallel.shards, dict(task.model.named_buffers())
    assert shards is not None
    with together(fabric), torch.no_grad():
        if not folder.path.is_dir():
            raise UsageError(f"rank {fabric.global_rank} cannot see {folder.path}. Sharded runs need shared storage.")
        if folder.checkpoint and holds_shards(folder.checkpoint.folder):
            read_sharded_weights(folder.checkpoint, parallel, shards)
        else:
            for name, whole in task.initial_weights():
                buffers[name].copy_(whole) if name in buffers else shards.local[name].copy_(shards.part(name, whole))
    return parallel


def _restore(stepper: Stepper, folder: RunFolder) -> None:
    if folder.checkpoint is None:
        return
    if not folder.is_branch:
        check_same(folder, {"seed": stepper.args.seed})
    if stepper.args.fresh_optimizer:
        return
    check_same(folder, {"optimizer": stepper.optimizer.label})
    parallel = stepper.passes.parallel
    states = read_states(folder.checkpoint, parallel.shards)
    if stepper.optimizer.is_tied_to_its_layout:
        states["optimizer"] = folder.checkpoint.tensors(own_state_file(parallel.fabric.global_rank))
    for name, part in stepper.stateful_parts().items():
        if name in states:
            part.load_state_dict(states[name])


def _announce(stepper: Stepper, choices: Choices, reason: str, memory: MemoryModel, task: Task) -> None:
    args, plan, layout, precision = stepper.args, stepper.plan, memory.layout, memory.precision
    compiled = ["blocks"] * choices.compiles_blocks
    compiled += ["optimizer"] * (isinstance(stepper.optimizer.inner, O2NC) and stepper.optimizer.inner.fused)
    lines = {
        **describe_plan(plan, args.optim, layout, choices.micro_batch_size),
        **describe_strategy(layout, choices.strategy, choices.shard_size, reason),
        **task.description,
        "Training": f"{stepper.optimizer.label}, {precision}" + "".join(f", compiled {part}" for part in compiled),
    }
    for title, line in lines.items():
        console.say(f"{title:<9} {line}")
    epochs = task.train.epochs(plan.total_samples) if isinstance(task.train, Mixture) else None
    for warning in plan_warnings(plan, args.optim, layout.data_ranks, epochs):
        console.warn(warning)
    if not task.validation:
        console.warn("there is no validation data, so no validation loss. See data.split and data.val_path.")
    if precision == "bf16-true":
        console.warn("with bf16-true, an update below about 1/256 of its weight is lost. bf16-mixed keeps it.")
        if not isinstance(stepper.optimizer.inner, O2NC):
            console.warn(f"{args.optim.name} may keep its state in bf16 too.")
    if precision != "32-true" and layout.accelerator == "cpu":
        console.warn(f"{precision} is far slower than 32-true on most CPUs.")
