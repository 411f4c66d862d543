"""What a run says before its first step."""

from optim import O2NC
from optim.catalog import OPTIMIZERS
from optimist import console
from optimist.data.sampler import Mixture
from optimist.engine.step import Stepper
from optimist.engine.task import Task
from optimist.planning.auto import AutoSettings
from optimist.planning.memory import MemoryModel
from optimist.planning.report import describe_plan, describe_strategy, plan_warnings


def announce(
    stepper: Stepper, choices: AutoSettings, reason: str, memory: MemoryModel, task: Task, validates: bool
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
    inner = stepper.optimizer.inner
    is_ours = args.optim.name in OPTIMIZERS
    if args.optim.beta3 is not None and is_ours and isinstance(inner, O2NC) and "beta3" not in inner.hint.inputs:
        console.warn(f"optim.beta3 has no effect: hint {inner.hint} does not read it.")
    kinds = {group["kind"] for group in task.parameter_groups() if group["params"]}
    if args.optim.embedding_lr_ratio and "embeddings" not in kinds:
        console.warn("optim.embedding_lr_ratio has no effect: a tied embedding takes optim.head_lr_ratio.")
    if not validates:
        console.warn("there is no validation data, so no validation loss. See data.split and data.val_path.")
    if precision == "bf16-true":
        console.warn("with bf16-true, an update below about 1/256 of its weight is lost. bf16-mixed keeps it.")
        if not isinstance(stepper.optimizer.inner, O2NC):
            console.warn(f"{args.optim.name} may keep its state in bf16 too.")
    if precision != "32-true" and layout.accelerator == "cpu":
        console.warn(f"{precision} is far slower than 32-true on most CPUs.")
