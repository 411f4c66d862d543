"""Puts together the parts of a step, and restores them from a checkpoint."""

import dataclasses

from lightning.fabric import Fabric

from args import PretrainArgs
from optim import O2NC
from optimist import console
from optimist.data.stream import Stream
from optimist.engine.briefing import describe_plan, plan_warnings
from optimist.engine.diagnostics import Diagnostics
from optimist.engine.folder import RunFolder
from optimist.engine.launch import together
from optimist.engine.loss_scale import LossScale
from optimist.engine.optimizer import RunOptimizer
from optimist.engine.passes import Passes
from optimist.engine.plan import Plan, Progress
from optimist.engine.resuming import check_same
from optimist.engine.step import Stepper
from optimist.engine.task import Task
from optimist.engine.tuning import Choices, choose

STATE_FILE = "training_state.pt"


def assemble(fabric: Fabric, args: PretrainArgs, folder: RunFolder, task: Task) -> tuple[Stepper, Choices]:
    saved = folder.checkpoint.manifest if folder.checkpoint else {}
    progress = Progress(**saved.get("progress", {}))
    plan = Plan(args.train, args.optim, task.length, len(task.train), progress)
    parameters = sum(param.numel() for param in task.model.parameters())
    flops = task.flops_per_token * task.length * plan.total_samples / fabric.world_size
    choices = choose(args, plan, parameters, flops, fabric.device.type, saved.get("choices"))
    choices = fabric.broadcast(choices)

    if choices.compiles_blocks:
        task.compile_model()
    model = fabric.setup_module(task.model)
    with together(fabric):
        optimizer = RunOptimizer(args.optim, task.model, task.parameter_groups(), choices.fuses_optimizer)
        passes = Passes(fabric, model, optimizer.params, choices.micro_batch_size, args.optim.max_norm)
        stepper = Stepper(args, plan, Stream(task.train, args.seed), passes, optimizer, progress)
        if args.precision == "16-mixed":
            stepper.loss_scale = LossScale(args.loss_scale, args.loss_scale.initial)
        if args.log.diagnostics_interval:
            stepper.diagnostics = Diagnostics(args.log.diagnostics_interval, optimizer, passes)
        _restore(stepper, folder)

    if fabric.world_size > 2:
        # DDP regroups its buckets after one pass, which changes how sums of three or more round.
        # Without this, the first step after a resume would differ from that step in an unbroken run.
        passes.gradient(stepper.stream, range(args.train.global_batch_size)[: fabric.world_size])
        optimizer.inner.zero_grad()
    return stepper, choices


def _restore(stepper: Stepper, folder: RunFolder) -> None:
    if folder.checkpoint is None:
        return
    if not folder.is_branch:
        check_same(folder, {"seed": stepper.args.seed})
    if not stepper.args.fresh_optimizer:
        check_same(folder, {"optimizer": stepper.optimizer.label})
        state = folder.checkpoint.tensors(STATE_FILE)
        for name, part in stepper.stateful_parts().items():
            if name in state:
                part.load_state_dict(state[name])


def manifest_of(stepper: Stepper, choices: Choices, task: Task) -> dict[str, object]:
    return {
        "progress": dataclasses.asdict(stepper.progress),
        "identity": {**task.identity, "optimizer": stepper.optimizer.label, "seed": stepper.args.seed},
        "choices": dataclasses.asdict(choices),
    }


def announce(fabric: Fabric, stepper: Stepper, choices: Choices, task: Task) -> None:
    args, plan, precision = stepper.args, stepper.plan, fabric.strategy.precision.precision
    device = "GPU" if fabric.device.type == "cuda" else "CPU process"
    compiled = ["blocks"] * choices.compiles_blocks
    compiled += ["optimizer"] * (isinstance(stepper.optimizer.inner, O2NC) and stepper.optimizer.inner.fused)
    lines = {
        **describe_plan(plan, args.optim, fabric.world_size, choices.micro_batch_size, device),
        **task.description,
        "Training": f"{stepper.optimizer.label}, {precision}" + "".join(f", compiled {part}" for part in compiled),
    }
    for title, line in lines.items():
        console.say(f"{title:<9} {line}")
    for warning in plan_warnings(plan, args.optim, fabric.world_size):
        console.warn(warning)
    if not task.validation:
        console.warn("there is no validation data, so no validation loss. See data.split and data.val_path.")
    if precision == "bf16-true":
        console.warn("with bf16-true, an update below about 1/256 of its weight is lost. bf16-mixed keeps it.")
        if not isinstance(stepper.optimizer.inner, O2NC):
            console.warn(f"{args.optim.name} may keep its state in bf16 too.")
    if precision != "32-true" and fabric.device.type == "cpu":
        console.warn(f"{precision} is far slower than 32-true on most CPUs.")
