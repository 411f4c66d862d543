"""Puts together the parts of a step, and restores them from a checkpoint."""

import torch
from lightning.fabric import Fabric

from args import RunArgs, UsageError
from optim import O2NC
from optimist import console
from optimist.checkpoint import Checkpoint
from optimist.data.stream import Mixture, Stream
from optimist.engine.best import Best
from optimist.engine.briefing import describe_plan, describe_strategy, plan_warnings
from optimist.engine.diagnostics import Diagnostics
from optimist.engine.epochs import Epochs
from optimist.engine.folder import BEST, RunFolder
from optimist.engine.guard import Guard
from optimist.engine.launch import from_all_ranks, together
from optimist.engine.layout import device_memory, find_layout
from optimist.engine.loss_scale import LossScale
from optimist.engine.memory import USABLE_SHARE, MemoryModel
from optimist.engine.optimizer import RunOptimizer
from optimist.engine.parallel import Parallel, compute_dtype, keep_apart, replicate, shard
from optimist.engine.passes import Passes
from optimist.engine.plan import Plan, Progress
from optimist.engine.probing import fastest_that_fits, measure_on_gpu
from optimist.engine.resuming import check_same, resets_data_position
from optimist.engine.rounds import Rounds, check_participants_agree
from optimist.engine.state import own_state_file, read_sharded_buffers, read_states, read_trained_weights
from optimist.engine.step import Stepper
from optimist.engine.task import Task
from optimist.engine.tuning import Choices, choose
from optimist.shard_files import holds_shards


def assemble(fabric: Fabric, args: RunArgs, folder: RunFolder, task: Task) -> tuple[Stepper, Choices]:
    epochs, validated = Epochs([len(task.train)]) if task.is_packed else None, _validation_metrics(task)
    if args.strategy == "federated":
        check_participants_agree(fabric, args, task.identity)
        epochs = Epochs(from_all_ranks(fabric, len(task.train)))
        validated = set().union(*from_all_ranks(fabric, validated))
    progress = _starting_progress(args, folder, task, validated)
    stream = Stream(task.train, args.seed, shuffled=args.data.shuffle)
    plan = make_plan(args, task, stream, progress, epochs)
    layout, precision = find_layout(args), fabric.strategy.precision.precision
    memory = MemoryModel(args, task.footprint, layout, precision, task.length, device_memory(layout))
    # Packed rows differ in length, which compiled blocks and a probe's few trials do not allow for.
    flops = 0 if task.is_packed else task.flops_per_token * task.length * plan.total_samples
    before = folder.checkpoint.manifest["choices"] if folder.checkpoint else None
    choices, reason, probes = choose(memory, plan, flops, before)
    if args.strategy != "federated":
        choices, reason, probes = fabric.broadcast((choices, reason, probes))

    parallel = _place(fabric, args, folder, task, choices)
    with together(fabric):
        optimizer = _optimizer(args, task, parallel, choices)
    passes = Passes(parallel, optimizer.params, choices.micro_batch_size, args.optim.max_norm)
    passes.may_shrink = args.train.micro_batch_size == "auto" and parallel.data_ranks * args.tensor_parallel == 1
    stepper = Stepper(args, plan, stream, passes, optimizer, progress)
    _add_optional_parts(stepper)
    if probes and not task.is_packed and not parallel.is_alone:
        _probe(stepper, memory, choices.shard_size)
    if parallel.data_ranks > 2 and not parallel.shards:
        # DDP regroups its buckets after one pass, which changes how sums of three or more round.
        # Without this, the first step after a resume would differ from that step in an unbroken run.
        passes.gradient(stream, range(fabric.world_size))
        optimizer.inner.zero_grad()
    with together(fabric):
        _resume(stepper, folder)
    if stepper.rounds and not folder.checkpoint:
        stepper.rounds.check_same_start()
    _announce(stepper, choices, reason, memory, task, bool(validated))
    return stepper, choices


def make_plan(args: RunArgs, task: Task, stream: Stream, progress: Progress, epochs: Epochs | None) -> Plan:
    tokens_at = (lambda position: stream.batch([position]).tokens) if task.is_packed else None
    epoch_samples = sum(epochs.sizes) if epochs else len(task.train)
    return Plan(args.train, args.optim, task.length, epoch_samples, progress, epochs, tokens_at)


def restore_states(stepper: Stepper, checkpoint: Checkpoint) -> None:
    parallel = stepper.passes.parallel
    states = read_states(checkpoint, parallel.shards)
    if stepper.optimizer.is_tied_to_its_layout:
        states["optimizer"] = checkpoint.tensors(own_state_file(parallel.fabric.global_rank))
    for name, part in stepper.stateful_parts().items():
        if name in states:
            part.load_state_dict(states[name])


def _validation_metrics(task: Task) -> set[str]:
    sets = {"val_loss": task.validation, "val_accuracy": task.quizzes}
    return {key for metric, names in sets.items() for name in names for key in (metric, f"{metric}/{name}".rstrip("/"))}


def _starting_progress(args: RunArgs, folder: RunFolder, task: Task, validated: set[str]) -> Progress:
    progress = Progress.of(folder.checkpoint.manifest["progress"]) if folder.checkpoint else Progress()
    if resets_data_position(folder, args, task.identity["corpus"]):
        progress.cursor = 0
    metric = args.eval.best_metric()
    if metric and metric not in validated:
        found = f"only {', '.join(sorted(validated))}" if validated else "nothing: see data.split and data.val_path"
        raise UsageError(f"the best checkpoint is to go by {metric}, but this run validates {found}.")
    has_lost_best = folder.is_branch or folder.path / BEST in folder.superseded
    if has_lost_best or progress.best is None or progress.best.metric != metric:
        progress.best = Best(metric) if metric else None
    return progress


def _place(fabric: Fabric, args: RunArgs, folder: RunFolder, task: Task, choices: Choices) -> Parallel:
    if choices.compiles_blocks:
        task.compile_model()
    if choices.shard_size * args.tensor_parallel == 1:
        with together(fabric):
            task.materialize(fabric.device, compute_dtype(fabric))
        return (
            keep_apart(fabric, task)
            if args.strategy == "federated"
            else replicate(fabric, task, args.gradient_predivide)
        )

    parallel = shard(fabric, task, choices.shard_size, args.tensor_parallel, args.gradient_predivide)
    shards, buffers, checkpoint = parallel.shards, dict(task.model.named_buffers()), folder.checkpoint
    assert shards is not None
    with together(fabric), torch.no_grad():
        if not folder.path.is_dir():
            raise UsageError(f"rank {fabric.global_rank} cannot see {folder.path}. Sharded runs need shared storage.")
        if checkpoint and holds_shards(checkpoint.folder) and all(map(task.saves, shards.local)):
            read_trained_weights(checkpoint, parallel, task.weights_file)
            read_sharded_buffers(checkpoint, parallel)
        else:
            for name, whole in task.initial_weights():
                buffers[name].copy_(whole) if name in buffers else shards.local[name].copy_(shards.part(name, whole))
    return parallel


def _optimizer(args: RunArgs, task: Task, parallel: Parallel, choices: Choices) -> RunOptimizer:
    names = {param: name for name, param in task.model.named_parameters()}
    params = {name: param for name, param in parallel.named_parameters().items() if param.requires_grad}
    groups = [group | {"params": [params[names[p]] for p in group["params"]]} for group in task.parameter_groups()]
    optimizer = RunOptimizer(args.optim, params, groups, choices.fuses_optimizer)
    if parallel.shards:
        layout = f"{parallel.fabric.world_size} ranks, shards of {choices.shard_size} x {args.tensor_parallel}"
        optimizer.use_shards(parallel.shards, layout)
    optimizer.may_fail_alone |= parallel.is_alone
    return optimizer


def _add_optional_parts(stepper: Stepper) -> None:
    args, passes = stepper.args, stepper.passes
    if args.precision == "16-mixed":
        stepper.loss_scale = LossScale(args.loss_scale, args.loss_scale.initial)
        passes.scales_the_sum = args.loss_scale.applies_to == "sum"
    if args.log.diagnostics_interval:
        stepper.diagnostics = Diagnostics(args.log.diagnostics_interval, stepper.optimizer, passes)
    if args.guard.enabled:
        stepper.guard = Guard(args.guard)
    if args.strategy == "federated":
        stepper.rounds = Rounds(passes.parallel.fabric, args.federated, args.train.round_steps or 1, passes.params)


def _probe(stepper: Stepper, memory: MemoryModel, shard_size: int) -> None:
    passes = stepper.passes
    budget = passes.parallel.fabric.broadcast(
        USABLE_SHARE * memory.device_bytes - memory.parts(shard_size, 1)["optimizer"]
    )
    share = stepper.args.train.batch_size(memory.layout.data_ranks)
    per_sample = memory.total(shard_size, 2) - memory.total(shard_size, 1)
    passes.micro_batch_size = fastest_that_fits(share, budget, per_sample, measure_on_gpu(passes, stepper.stream))


def _resume(stepper: Stepper, folder: RunFolder) -> None:
    if folder.checkpoint is None:
        return
    if not folder.is_branch:
        check_same(folder, {"seed": stepper.args.seed})
    if not stepper.args.fresh_optimizer:
        check_same(folder, {"optimizer": stepper.optimizer.label})
        restore_states(stepper, folder.checkpoint)
    elif stepper.rounds and not stepper.ends_a_round():
        raise UsageError("fresh_optimizer needs a checkpoint from the end of a round.")
    if stepper.rounds and stepper.rounds.targets and stepper.progress.step >= stepper.plan.total_steps:
        raise UsageError("the run would end in the middle of a round, unaveraged. Give it one more step.")
    if stepper.guard and folder.is_branch:  # the new folder has nothing to roll back to yet
        stepper.guard.restart(None)


def _announce(
    stepper: Stepper, choices: Choices, reason: str, memory: MemoryModel, task: Task, validates: bool
) -> None:
    args, plan, layout, precision = stepper.args, stepper.plan, memory.layout, memory.precision
    compiled = ["blocks"] * choices.compiles_blocks
    compiled += ["optimizer"] * (isinstance(stepper.optimizer.inner, O2NC) and stepper.optimizer.inner.fused)
    lines = {
        **describe_plan(plan, args.optim, layout, stepper.passes.micro_batch_size),
        **describe_strategy(args, layout, choices.strategy, choices.shard_size, reason),
        **task.description,
        "Training": f"{stepper.optimizer.label}, {precision}" + "".join(f", compiled {part}" for part in compiled),
    }
    for title, line in lines.items():
        console.say(f"{title:<9} {line}")
    epochs = task.train.epochs(plan.total_samples) if isinstance(task.train, Mixture) else None
    for warning in plan_warnings(plan, args.optim, layout.data_ranks, epochs):
        console.warn(warning)
    if not validates:
        console.warn("there is no validation data, so no validation loss. See data.split and data.val_path.")
    if precision == "bf16-true":
        console.warn("with bf16-true, an update below about 1/256 of its weight is lost. bf16-mixed keeps it.")
        if not isinstance(stepper.optimizer.inner, O2NC):
            console.warn(f"{args.optim.name} may keep its state in bf16 too.")
    if precision != "32-true" and layout.accelerator == "cpu":
        console.warn(f"{precision} is far slower than 32-true on most CPUs.")
