"""Applies `--size` to a new run. For `auto` it times training steps on the run's own devices."""

import dataclasses
import math
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from torch import Tensor

from args import PretrainArgs, ceil_div
from optimist.config.access import with_options
from optimist.config.defaults import Derived, with_derived
from optimist.data.training_data import TrainingData
from optimist.distributed.collectives import all_gather, sync_errors
from optimist.distributed.topology import device_memory, find_topology
from optimist.interfaces import Head
from optimist.kernels.loss import cross_entropy
from optimist.model.loading.for_training import request_model
from optimist.optimizers.wrapper import TrainOptimizer
from optimist.planning import time_budget
from optimist.planning.auto import select_kernel
from optimist.planning.data_sizes import corpus_sizes
from optimist.planning.memory import MemoryModel
from optimist.planning.resolve import resolve_run
from optimist.planning.schedule import TrainingSchedule
from optimist.planning.size import size_recipe
from optimist.train import kernels
from optimist.train.run import Run
from optimist.utils import console

TIMED_PASSES, TIMED_SECONDS = 3, 0.5  # at least this many, for at least this long
LOOP_SECONDS = 0.002  # what the trainer adds to a step
MIN_SECONDS_TO_COMPILE = 900
TIMED_SAMPLE_TOKENS = 1 << 15

LoadData = Callable[[PretrainArgs, int, int], TrainingData]
"""From the arguments, the sample length and the size of the vocabulary."""


def apply_size(run: Run, args: PretrainArgs, load_data: LoadData) -> tuple[Run, PretrainArgs]:
    """The run with the size's values, and `args`, which have this rank's data paths, with the same."""
    if not args.size or run.checkpoint or (args.size == "auto" and time_budget.is_chosen(args)):
        return run, args
    derived = _choose_for_time(run, args, load_data) if args.size == "auto" else size_recipe(args)
    run = run.with_derived(derived)
    find_topology(run.args)  # checks the batch size against the ranks
    return run, with_derived(args, derived)


def _choose_for_time(run: Run, args: PretrainArgs, load_data: LoadData) -> dict[str, Derived]:
    console.say("Timing this machine, to choose the model's size")
    fabric, topology, timings = run.fabric, find_topology(args), dict[str, float]()
    derived = {}
    if args.compile == "auto":
        is_long = (args.train.max_time or 0) >= MIN_SECONDS_TO_COMPILE
        if not is_long or topology.accelerator == "cuda":
            derived["compile"] = Derived(is_long, f"it repays its time from {MIN_SECONDS_TO_COMPILE} s")
    args = with_derived(args, derived)

    def step_seconds(trial: PretrainArgs) -> float:
        if (key := repr((trial.model_config, trial.train.global_batch_size))) not in timings:
            timings[key] = max(all_gather(fabric, _time_a_step(run, trial)))
        return timings[key]

    budget = time_budget.Budget(
        seconds_used=lambda: max(all_gather(fabric, time.monotonic() - run.started)),
        step_seconds=step_seconds,
        largest_size=min(all_gather(fabric, device_memory(topology))) / time_budget.BYTES_PER_PARAMETER,
        data_tokens=fabric.broadcast(sum(size.tokens for size in corpus_sizes(args)[0]) or math.inf),
        ranks=topology.data_ranks,
    )
    # The tokenizer depends on the size, and the number of tokens on the tokenizer. So a first choice settles that.
    size = time_budget.choose_size(args, budget)
    recipe = size_recipe(args, size, 1)
    derived |= {key: recipe[key] for key in recipe.keys() & {"model_config.vocab_size", "model_config.block_size"}}
    args = with_derived(args, derived)
    fields = args.model_config or {}
    length = args.train.max_seq_length or fields["block_size"]
    with sync_errors(fabric):
        data = load_data(args, length, fields["vocab_size"])
    budget = dataclasses.replace(
        budget, data_tokens=len(data.train) * length, validation_tokens=sum(map(len, data.validation.values())) * length
    )
    return derived | time_budget.choose_run(args, budget, size)


def _time_a_step(run: Run, args: PretrainArgs) -> float:
    """Of an unsharded model on random tokens: one micro-batch is timed, and the optimizer's step apart from it."""
    fabric, topology = run.fabric, find_topology(run.args)
    args = with_options(args, {"train.max_steps": 1000})
    request = request_model(args)
    model = request.build(request.length, None, {})
    args = resolve_run(args, model, lambda args: TrainingSchedule(args.train, args.optim, request.length, None)).args
    precision, footprint = fabric.strategy.precision.precision, model.footprint(topology.accelerator)
    memory = MemoryModel(args, footprint, topology, precision, request.length, device_memory(topology))
    share, stated = args.train.batch_size(topology.data_ranks), args.train.micro_batch_size
    largest = min(memory.largest_micro_batch(1), max(1, TIMED_SAMPLE_TOKENS // request.length))
    micro = ceil_div(share, ceil_div(share, largest if stated == "auto" else stated))

    kernel = select_kernel(args, topology.accelerator, precision, saved=None)
    if args.train.activation_checkpointing:
        model.enable_activation_checkpointing()
    if args.compile is True:
        model.compile_blocks()
    kernels.apply_to_model(model, args, kernel, args.compile is True, precision)
    model.materialize(args.seed, fabric.device, run.strategy.compute_dtype)
    model.to(fabric.device, torch.bfloat16 if precision == "bf16-true" else None).train()
    optimizer = TrainOptimizer(args.optim, dict(model.named_parameters()), model.parameter_roles(), fused=False)
    kernels.apply_to_optimizer(optimizer, kernel, run.strategy.compute_dtype)
    ids = torch.randint(model.vocab_size, (micro, request.length), device=fabric.device)

    def loss_of(hidden: Tensor, head: Head) -> Tensor:
        return cross_entropy(hidden, dataclasses.replace(head, kernel=kernel), ids.roll(1, 1))

    def forward_backward() -> None:
        with fabric.autocast():
            loss = model(ids, head_fn=loss_of)
        (loss / ids.numel()).backward()

    def step() -> None:
        grads = [param.grad for param in model.parameters() if param.grad is not None]
        if fabric.world_size > 1:
            dist.all_reduce(torch.cat([grad.flatten() for grad in grads]))
        torch.nn.utils.get_total_norm(grads).item()
        optimizer.step(1.0)

    passes = args.optim.passes_per_step() * share / micro
    return passes * _median_seconds(forward_backward, fabric) + _median_seconds(step, fabric) + LOOP_SECONDS


def _median_seconds(work: Callable[[], None], fabric: Fabric) -> float:
    def timed() -> float:
        started = time.perf_counter()
        work()
        if fabric.device.type != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter() - started

    timed()  # it allocates and compiles
    repeats = max(TIMED_PASSES, min(30, math.ceil(TIMED_SECONDS / 2 / max(all_gather(fabric, timed())))))
    return statistics.median(timed() for _ in range(repeats))
