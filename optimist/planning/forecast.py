"""`optimist plan`: what a run would be, from its arguments alone."""

import dataclasses
import math
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

from args import FinetuneArgs, PretrainArgs, RunArgs, UsageError, ceil_div
from optimist.causal_lm import CausalLM
from optimist.config.defaults import Derived, adapter_defaults, follows_the_rule, tokenizer_defaults, with_derived
from optimist.data.finetune.reading import read_examples
from optimist.data.run_files import find_run_files
from optimist.data.tokenizer import DEFAULT_VOCAB_SIZE
from optimist.distributed.stages import bubble, scheduled_micro_batches
from optimist.distributed.topology import GPUS, Topology, count_gpus
from optimist.errors import RunError
from optimist.interfaces import Batch
from optimist.model.adapters.lora import Adapter
from optimist.model.built_in import BuiltInLM
from optimist.model.loading import checkpoints, locating
from optimist.model.loading.backends import LoadOptions
from optimist.model.loading.for_training import RequestedModel, request_model
from optimist.model.loading.state_dict import WeightSource
from optimist.model.native.catalog import is_known
from optimist.model.spec import ModelSpec
from optimist.planning import time_budget
from optimist.planning.data_sizes import corpus_sizes, data_lines, describe_corpora, describe_stages
from optimist.planning.defaults import describe_extrapolation
from optimist.planning.finetuning_rate import LARGE_MODEL
from optimist.planning.layouts import Cluster, describe_layouts, rank_layouts
from optimist.planning.memory import MemoryModel, Sharding
from optimist.planning.report import (
    describe_derived,
    describe_optimizer,
    describe_schedule,
    describe_strategy,
    schedule_warnings,
)
from optimist.planning.resolve import resolve_run
from optimist.planning.schedule import Epochs, TrainingSchedule
from optimist.planning.schedule_plot import values_at
from optimist.planning.size import count_parameters, size_precision, size_recipe
from optimist.planning.stage_table import stage_lines
from optimist.storage import hub, layout
from optimist.utils import console, cpu
from optimist.utils.console import plural

ASSUMED_EXAMPLES = 10_000


@dataclass(frozen=True)
class ResolvedRun:
    """A run with its derived and `auto` settings decided."""

    args: RunArgs
    spec: ModelSpec
    memory: MemoryModel
    sharding: Sharding
    micro_batch_size: int
    step_flops: float

    @property
    def recipe(self) -> str:
        return "finetune" if isinstance(self.args, FinetuneArgs) else "pretrain"

    def build_model(self) -> CausalLM:
        return _build_empty(self.args, self.spec, self.memory.length)


@dataclass(frozen=True)
class Forecast:
    """What a run would be: its `figures` as `--json` prints them, its summary's `lines`, and its schedule as `plan`."""

    plan: TrainingSchedule
    figures: dict[str, Any]
    lines: dict[str, str]
    run: ResolvedRun | None = None


def forecast(
    args: RunArgs, gpu: str, mfu: float, corpus_tokens: int | None, steps: list[int], gpu_gigabytes: float | None = None
) -> Forecast:
    on_cpu = args.accelerator in ("cpu", "mps")  # a Mac's GPU shares the machine's memory
    devices = args.devices if args.devices != "auto" else max(args.model_parallel(), 0 if on_cpu else count_gpus())
    topology = Topology("cpu" if on_cpu else "cuda", devices, args.num_nodes, *args.parallel_sizes()).validate(args)
    precision = args.precision or ("32-true" if on_cpu else "bf16-mixed" if GPUS[gpu].has_bf16 else "16-mixed")
    device_bytes = psutil.virtual_memory().total / devices if on_cpu else (gpu_gigabytes or GPUS[gpu].gigabytes) * 2**30
    derived = size_precision(args, "cpu" if args.accelerator == "cpu" else "cuda")
    precision = derived["precision"].value if derived else precision
    derived |= adapter_defaults(args) | tokenizer_defaults(args)
    args = with_derived(args, tokenizer_defaults(args))
    if isinstance(args, PretrainArgs) and args.size:
        peak_flops = None if on_cpu else GPUS[gpu].peak_flops(precision) * topology.ranks
        derived |= estimate_size(args, peak_flops, mfu, device_bytes, corpus_tokens, topology.data_ranks)
    args = with_derived(args, derived)
    topology.validate(args)
    request = _define_model(args)
    spec, length = request.spec, request.length
    spec.check_run(args.tensor_parallel, 1)
    model = _build_empty(args, spec, length)

    if args.context_parallel > 1:
        model.check_context_parallel(args.context_parallel, args.tensor_parallel)
    _add_starting_weights(args, spec, model)
    sizes, problems = corpus_sizes(args)
    sizes = [] if corpus_tokens or isinstance(args, FinetuneArgs) else sizes
    corpus_tokens = corpus_tokens or sum(size.tokens for size in sizes) or None
    plan = resolve_run(args, model, lambda args: _make_schedule(args, length, corpus_tokens)[0])
    args = plan.args
    derived = {**derived, **plan.derived}
    schedule, notes = _make_schedule(args, length, corpus_tokens)
    if beyond := [step for step in steps if step > schedule.total_steps]:
        raise UsageError(f"--at {beyond[0]} is past the run's last step, {schedule.total_steps}.")

    memory = MemoryModel(args, model.footprint(topology.accelerator), topology, precision, length, device_bytes)
    sharding = memory.select_sharding()
    share = args.train.batch_size(topology.data_ranks)
    stated = args.train.micro_batch_size
    micro = memory.largest_micro_batch(sharding.shard_size) if stated == "auto" else stated
    accumulation = ceil_div(share, micro)
    parts = memory.parts(sharding.shard_size, ceil_div(share, accumulation))

    tokens = schedule.total_samples * length
    ids = np.zeros((1, length), np.int64)
    flops = round(model.flops(Batch(ids, ids, length))) * schedule.total_samples * args.optim.passes_per_step()
    hours = None if on_cpu else flops / (GPUS[gpu].peak_flops(precision) * topology.ranks * mfu) / 3600
    corpora = describe_corpora(args, sizes, tokens)
    epochs = {str(corpus["path"]): corpus["epochs"] for corpus in corpora}
    warnings = notes or schedule_warnings(
        schedule, args.optim, topology.data_ranks, epochs if len(epochs) > 1 else None
    )
    if "train.max_steps" in derived:
        warnings.append(
            f"this size is an estimate at {mfu:.0%} MFU. The run times its own devices, and may choose another."
        )
    if args.devices == "auto" and args.num_nodes > 1:
        warnings.append(f"this counts {plural(devices, 'device')} per node. Give the real number with --devices.")
    warnings += _topology_warnings(args, topology, micro) + spec.plan_warnings()
    fits = memory.fits(sharding.shard_size, ceil_div(share, accumulation))
    if not fits:
        others = (
            "a shorter train.max_seq_length, LoRA or quantize" if isinstance(args, FinetuneArgs) else "strategy fsdp"
        )
        warnings.append(
            f"it needs about {sum(parts.values()) / 1e9:,.0f} GB of a device's {device_bytes / 1e9:,.0f}. Try a "
            f"smaller micro-batch, train.activation_checkpointing, more devices, or {others}."
        )
    parameters = memory.model.parameters - (memory.model.trainable if args.lora.r else 0)
    warnings += problems + _time_and_tying_notes(args, hours, spec, parameters)
    figures: dict[str, Any] = {
        "parameters": parameters,
        "active_parameters": parameters - (model.idle_parameters() if isinstance(model, BuiltInLM) else 0),
        "trainable_parameters": memory.model.trainable,
        "backend": spec.backend,
        "data_parallel_size": topology.data_ranks,
        "strategy": sharding.strategy,
        "global_batch_size": args.train.global_batch_size,
        "tokens_per_step": args.train.global_batch_size * length,
        "samples_per_rank": share,
        "micro_batch_size": micro,
        "gradient_accumulation_iters": accumulation,
        "total_steps": schedule.total_steps,
        "total_tokens": tokens,
        "warmup_steps": schedule.warmup_steps,
        "decay_steps": schedule.decay_steps,
        "first_full_batch_step": schedule.first_full_batch_step,
        "memory_gb_per_device": sum(parts.values()) / 1e9,
        "memory_gb_by_part": {name: size / 1e9 for name, size in parts.items()},
        "fits": fits,
        "flops": flops,
        "hours": hours,
        "at": {str(step): values_at(schedule, step) for step in steps},
        "warnings": warnings,
        "data": corpora,
        "stages": describe_stages(args, sizes, schedule) if args.data.stages()[1:] else [],
        "derived": {option: each._asdict() for option, each in derived.items() if each.reason},
    }
    backend = model.backend_description()
    lines = {
        "Model": f"{model.description()}, {precision}",
        **({"Backend": backend} if backend else {}),
        **({"Context": request.extended.description} if request.extended and request.extended.earlier else {}),
        **describe_schedule(schedule, args.optim, topology, micro, with_epochs=not corpora),
        **describe_optimizer(args.optim),
        **data_lines(corpora),
        **stage_lines(figures["stages"]),
        **describe_strategy(args, topology, sharding),
        **_describe_costs(figures, f"{plural(topology.ranks, gpu)} at {mfu:.0%} MFU"),
        **describe_derived(derived, with_reasons=True),
    }
    extrapolation = describe_extrapolation(memory.model.width, schedule.decay_steps) if follows_the_rule(args) else ""
    if extrapolation and "optim.learning_rate" in derived:
        lines["Caution"] = extrapolation
    device = "this machine" if on_cpu else "the GPU" if gpu_gigabytes else gpu
    lines["Memory"] += f". It {'fits' if fits else 'does not fit'} in the {device_bytes / 1e9:,.0f} GB of {device}"
    step_flops = flops / schedule.total_samples * args.train.global_batch_size
    return Forecast(schedule, figures, lines, ResolvedRun(args, spec, memory, sharding, micro, step_flops))


def derived_without_data(args: PretrainArgs) -> dict[str, Derived]:
    """For a run whose length is given in steps, samples or tokens."""
    derived = size_recipe(args) if args.size else {}
    args = with_derived(args, derived)
    request = _define_model(args)
    spec, length = request.spec, request.length
    spec.check_run(args.tensor_parallel, 1)
    model = _build_empty(args, spec, length)
    return {**derived, **resolve_run(args, model, lambda args: _make_schedule(args, length, None)[0]).derived}


def with_layouts(forecast: Forecast, gpu: str, mfu: float, network_gbps: float) -> Forecast:
    run = forecast.run
    assert run is not None
    if run.memory.topology.accelerator != "cuda" or run.args.has_data_per_rank():
        raise UsageError("--layouts is for GPUs that share one data set.")
    cluster = Cluster(GPUS[gpu].peak_flops(run.memory.precision) * mfu, network_gbps)
    layouts = rank_layouts(run.memory, run.step_flops, cluster, run.spec.can_split)
    lines = forecast.lines | describe_layouts(layouts, cluster)
    return dataclasses.replace(forecast, figures=forecast.figures | {"layouts": layouts}, lines=lines)


def estimate_size(
    args: PretrainArgs, peak_flops: float | None, mfu: float, device_bytes: float, corpus_tokens: int | None, ranks: int
) -> dict[str, Derived]:
    """For `auto`, it takes the speed from `peak_flops`, or else from a product on this CPU."""
    if args.size != "auto":
        return size_recipe(args)
    if time_budget.is_chosen(args):
        return {}
    flops = mfu * (peak_flops or cpu.product_flops(torch.float32))

    def step_seconds(trial: PretrainArgs) -> float:
        return 6 * count_parameters(trial.model_config or {}, is_tied=True) * time_budget.step_tokens(trial) / flops

    data_tokens = corpus_tokens or sum(size.tokens for size in corpus_sizes(args)[0]) or math.inf
    largest_size = device_bytes / time_budget.BYTES_PER_PARAMETER
    return time_budget.choose_run(
        args, time_budget.Budget(lambda: 0.0, step_seconds, largest_size, data_tokens, ranks=ranks)
    )


def _define_model(args: RunArgs) -> RequestedModel:
    """It downloads no weights. Without the Hub, a name that litgpt knows takes litgpt's definition."""
    try:
        request = request_model(args, _resumed_checkpoint(args), with_weights=False)
    except (UsageError, RunError) as error:
        start = args.starting_weights()
        name = args.model_name or hub.absolute_name(start or "")
        if not start or Path(start).expanduser().exists() or not is_known(name):
            raise
        console.warn(f"{error} So this is the plan for the built-in definition of {name}.")
        weights = "checkpoint_dir" if isinstance(args, FinetuneArgs) else "initial_checkpoint_dir"
        unloaded: Any = {weights: None, "model_name": name, "revision": None}
        request = request_model(dataclasses.replace(args, **unloaded))
    spec = request.spec
    return request if spec.vocab_size else dataclasses.replace(request, spec=spec.with_vocabulary(DEFAULT_VOCAB_SIZE))


def _resumed_checkpoint(args: RunArgs) -> Path | None:
    name = args.out_dir if args.resume in (True, "auto") else args.resume
    return layout.any_checkpoint(Path(str(name)).expanduser()) if name else None


def _build_empty(args: RunArgs, spec: ModelSpec, length: int) -> CausalLM:
    if not args.lora.r:
        return spec.build(length, WeightSource())
    spec, adapter = spec.new_adapter(Adapter(args.lora, args.quantize, "", ""))
    return spec.build(length, WeightSource(quantize=args.quantize), adapter)


def _add_starting_weights(args: RunArgs, spec: ModelSpec, model: CausalLM) -> None:
    """A small published model's learning rate follows from its weights. A plan reads them only if they are on disk."""
    model.is_pretrained_here = spec.origin.is_pretrained_here
    is_small = model.footprint("cpu").parameters < LARGE_MODEL and not model.is_pretrained_here
    if not (is_small and args.starting_weights() and args.optim.learning_rate is None and isinstance(model, BuiltInLM)):
        return
    name, option = locating.starting_name(args)
    options = LoadOptions.from_args(args)
    with suppress(UsageError, RunError), console.muted():
        if any(
            path.suffix in (".safetensors", ".bin", ".pth", ".lora")
            for path in locating.locate_files(name, option, options).iterdir()
        ):
            folder = checkpoints.find_model(name, option, options, args.model_name)
            model.weight_source = WeightSource(checkpoints.open_weights(folder, None, options), quantize=args.quantize)


def _make_schedule(args: RunArgs, length: int, corpus_tokens: int | None) -> tuple[TrainingSchedule, list[str]]:
    """With a warning if it had to assume the data's size. Finetuning examples count as being of the maximum length."""
    train = args.train
    samples = corpus_tokens and max(1, corpus_tokens // length)
    notes: list[str] = []
    counts_epochs = train.epochs or not (train.max_steps or train.max_tokens or train.max_samples)
    if not isinstance(args, FinetuneArgs):
        if samples is None and counts_epochs:
            cause = "".join(f" As it is, {problem}" for problem in corpus_sizes(args)[1])
            raise UsageError(
                f"the run's length depends on the data. Give --corpus_tokens, or --train.max_tokens.{cause}"
            )
        return TrainingSchedule(train, args.optim, length, samples), notes
    samples = samples or _count_examples(args)
    if not samples and counts_epochs:
        samples = ASSUMED_EXAMPLES
        notes.append(f"the run's length depends on the data. Without data.path, this counts {samples:,} examples.")
    epochs = Epochs([samples]) if samples else None
    schedule = TrainingSchedule(train, args.optim, length, samples or None, epochs=epochs, tokens_at=lambda _: length)
    return schedule, notes


def _count_examples(args: FinetuneArgs) -> int:
    """Those to train on. None are tokenized, so those that a run would drop or cut up count once."""
    if args.data.path is None or args.has_data_per_rank():
        return 0
    weights, has_replies = args.data.split_weights(), not args.objective.samples_replies()
    with console.muted():
        found = find_run_files(args.data, args.eval.part)
    sizes = []
    for name, sources in found.train.items():
        share = weights[0] / sum(weights) if name in found.to_split else 1
        sizes.append(
            share * sum(1 for source in sources for _ in read_examples(source, args.data, has_replies=has_replies))
        )
    return sum(max(1, round(size)) for size in sizes)


def _describe_costs(figures: dict[str, Any], hardware: str) -> dict[str, str]:
    by_part = ", ".join(f"{name} {size:,.2f}" for name, size in figures["memory_gb_by_part"].items() if size)
    lines = {
        "Memory": f"about {figures['memory_gb_per_device']:,.2f} GB per device: {by_part}",
        "Compute": f"{figures['flops']:.3g} FLOPs",
    }
    if figures["hours"] is not None:
        lines["Compute"] += f": {_duration(figures['hours'])} on {hardware}"
    for step, at in figures["at"].items():
        lines[f"Step {step}"] = f"a learning rate of {at['lr']:g}, a batch of {at['batch_size']:,}"
    return lines


def _time_and_tying_notes(args: RunArgs, hours: float | None, spec: ModelSpec, parameters: int) -> list[str]:
    notes = []
    if hours and args.train.max_time and hours * 3600 > args.train.max_time:
        launches = math.ceil(hours * 3600 / args.train.max_time)
        notes.append(
            f"the estimate of {_duration(hours)} is above train.max_time, so the run takes {launches} launches."
        )
    is_open = args.train.tie_embeddings is None and "tie_embeddings" not in (args.model_config or ())
    if is_open and not args.starting_weights():
        notes += spec.tying_warnings(parameters)
    return notes


def _topology_warnings(args: RunArgs, topology: Topology, micro: int) -> list[str]:
    batch, ranks = args.train.global_batch_size, topology.data_ranks
    most, fewest = ceil_div(batch, ranks), batch // ranks
    passes = ceil_div(most, micro)
    warnings = []
    if args.train.micro_batch_size != "auto" and 1 < passes <= 10 and most - (passes - 1) * micro <= micro / 4:
        warnings.append(
            f"a micro-batch of {micro} wastes a pass: {most} samples per rank take {passes}, and a micro-batch of "
            f"{ceil_div(most, passes - 1)} would take {passes - 1}."
        )
    idle = 1 - batch / (most * ranks)
    if idle > 0.05:
        nearest = " or ".join(f"{size * ranks:,}" for size in (fewest, most))
        warnings.append(
            f"ranks idle for {idle:.0%} of each step, as {ranks} does not divide the batch. {nearest} would."
        )
    stages = topology.pipeline_parallel
    if stages > 1:
        count = scheduled_micro_batches(passes, stages, args.pipeline_schedule)
        idle = 1 - passes / count / (1 + bubble(stages, count, args.pipeline_schedule))
        if idle > 0.1:
            warnings.append(
                f"the pipeline idles for {idle:.0%} of each step, with {plural(passes, 'micro-batch')} for {stages} "
                "devices. More micro-batches, or the interleaved schedule, would lower that."
            )
    return warnings


def _duration(hours: float) -> str:
    if hours >= 48:
        return f"{hours / 24:,.1f} days"
    return f"{hours:.1f} hours" if hours >= 1 else f"{hours * 60:.2g} minutes"
