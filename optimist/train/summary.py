"""What a run prints at its start, after each step and at its end."""

import json
import shlex
from collections.abc import Mapping

import torch

from args import RunArgs, split_names
from optim import O2NC
from optim.catalog import OPTIMIZERS, users_code
from optimist.checkpoint.format import Checkpoint
from optimist.config.access import get_option
from optimist.config.defaults import Derived
from optimist.config.resolve import HARDWARE_OPTIONS
from optimist.data.sampler import Mixture
from optimist.data.training_data import TrainingData
from optimist.distributed.strategy import Strategy
from optimist.interfaces import Metrics, Outcome, TrainState
from optimist.optimizers.wrapper import TrainOptimizer
from optimist.planning.auto import AutoDecision
from optimist.planning.data_history import DataHistory
from optimist.planning.report import describe_derived, describe_schedule, describe_strategy, schedule_warnings
from optimist.planning.schedule import TrainingSchedule
from optimist.planning.stage_table import stage_figures, stage_lines
from optimist.storage.layout import FINAL
from optimist.utils import console, cpu
from optimist.utils.urls import HIDDEN, without_credentials

MAX_VOCABULARY_PADDING = 512
MIN_FLOPS_TO_SUGGEST_BF16 = 5e13  # several minutes on a few cores


def print_start(
    strategy: Strategy,
    auto: AutoDecision,
    schedule: TrainingSchedule,
    data: TrainingData,
    optimizer: TrainOptimizer,
    model_description: str,
    derived: Mapping[str, Derived],
    history: DataHistory,
    state: TrainState,
) -> None:
    args = strategy.args
    topology = auto.settings.topology
    precision = strategy.fabric.strategy.precision.precision
    ours = [part for part in optimizer.parts if isinstance(part, O2NC)]
    training = [optimizer.label, precision]
    if auto.settings.compile_blocks:
        training.append("compiled blocks")
    if auto.settings.kernel != "torch":
        training.append(f"{auto.settings.kernel} kernel")
    if any(part.fused for part in ours):
        training.append("compiled optimizer")
    if data.tokenizer and data.tokenizer.vocab_size < 0.9 * strategy.model.vocab_size - MAX_VOCABULARY_PADDING:
        model_description += f"; the tokenizer has only {data.tokenizer.vocab_size:,} tokens"
    end = state.data_position + max(0, schedule.total_samples - state.samples)
    has_one_corpus = len(history.corpora) <= 1 and not any(each.seen for each in history.corpora)
    lines = {
        **describe_schedule(schedule, args.optim, topology, strategy.micro_batch_size, has_one_corpus),
        **describe_strategy(args, topology, auto.sharding),
        "Model": model_description,
    }
    if start := args.starting_weights():
        lines["Start"] = console.printable(start)
    backend = strategy.model.backend_description()
    if backend:
        lines["Backend"] = backend
    if args.objective.name != "cross_entropy":
        lines["Objective"] = args.objective.name
    if strategy.model.extension:
        lines["Context"] = strategy.model.extension.description
    lines |= data.description | _describe_history(history, state.data_position, end, schedule.length)
    lines |= {"Training": ", ".join(training), **describe_derived(derived, with_reasons=False)}
    for title, line in lines.items():
        console.say(f"{title:<9} {line}")

    epochs = data.train.epochs(schedule.total_samples) if isinstance(data.train, Mixture) else None
    if history.stages and not has_one_corpus:
        taken = history.taken_before(end)
        used = [each for each in history.corpora if each.key in history.keys]
        epochs = {each.name: taken.get(each.key, 0) * schedule.length / each.tokens for each in used}
    for warning in schedule_warnings(schedule, args.optim, topology.data_ranks, epochs):
        console.warn(warning)
    reads_beta3 = any("beta3" in hint.inputs for hint in optimizer.hints())
    if args.optim.beta3 is not None and args.optim.name in OPTIMIZERS and ours and not reads_beta3:
        console.warn(f"optim.beta3 has no effect: hint {ours[0].hint} does not read it.")
    if args.optim.embedding_lr_ratio and "embeddings" not in optimizer.roles:
        console.warn("optim.embedding_lr_ratio has no effect: a tied embedding takes optim.head_lr_ratio.")
    if not any(strategy.gather_datasets(bool(data.validation))):
        console.warn("there is no validation data, so no validation loss. See data.split and data.val_path.")
    if data.validation_overlap:
        console.say(f"{'Overlap':<9} {data.validation_overlap}")
    if precision == "bf16-true":
        console.warn("with bf16-true, an update below about 1/256 of its weight is lost. bf16-mixed keeps it.")
        if len(ours) < len(optimizer.parts):
            console.warn(f"{args.optim.name} may keep its state in bf16 too.")
    if topology.accelerator == "cpu":
        _advise_on_cpu_precision(args, precision, auto.total_flops / topology.ranks)
    elif args.fp8 and not auto.settings.compile_blocks:
        console.warn("fp8 is slower than bf16 unless the blocks are compiled. Add --compile true.")


def _describe_history(history: DataHistory, position: int, end: int, length: int) -> dict[str, str]:
    corpora = {each.key: (console.printable(each.name), each.tokens) for each in history.corpora}
    lines = stage_lines(stage_figures(history.stages, end, length, corpora)) if history.stages else {}
    if end > position and any(each.seen for each in history.corpora):
        share = history.seen_before(position, end)
        lines["Seen"] = f"about {share:.0%} of the tokens to come were trained on before, in samples of another length"
    return lines


def _advise_on_cpu_precision(args: RunArgs, precision: str, flops: float) -> None:
    if precision != "32-true" and not (precision.startswith("bf16") and cpu.has_bf16()):
        console.warn(f"{precision} is far slower than 32-true on most CPUs.")
    elif args.precision is None and cpu.has_bf16() and flops >= MIN_FLOPS_TO_SUGGEST_BF16:
        gain = cpu.product_flops(torch.bfloat16) / cpu.product_flops(torch.float32)
        console.say(
            f"This CPU multiplies matrices {gain:.1f} times as fast in bf16. --precision bf16-mixed would use that, "
            "but its losses agree less closely between layouts."
        )


def print_resuming(checkpoint: Checkpoint, changes: list[str]) -> None:
    console.say(f"{'Resuming':<9} from {checkpoint.folder}, after step {checkpoint.step:,}")
    for change in changes:
        console.say(f"{'Changed':<9} {change}")


def progress_line(metrics: Metrics, validation: dict[str, float], validated_step: int) -> str:
    parts = [f"skipped ({metrics['skipped']})" if "skipped" in metrics else f"loss {metrics['loss']:.3f}"]
    if "reward" in metrics:
        parts = [f"reward {metrics['reward']:.3f}", *(parts if "skipped" in metrics else ())]
    if "val_reward" in validation:
        parts.append(f"held out {validation['val_reward']:.3f} at step {validated_step:,}")
    if "val_loss" in validation:
        accuracy = f" and accuracy {validation['val_accuracy']:.1%}" if "val_accuracy" in validation else ""
        parts.append(f"validation {validation['val_loss']:.3f}{accuracy} at step {validated_step:,}")
    return ", ".join([*parts, f"{metrics['tokens_per_s']:,.0f} tokens/s"])


def print_how_to_resume(args: RunArgs, outcome: Outcome, recipe: str, needs_python: bool) -> None:
    """`needs_python` says that the run has parts that the command line cannot name."""
    console.say(f"\nStopped by {outcome.stopped_by} after step {outcome.step:,}, and saved. To resume:")
    if needs_python:
        console.say(f"  make the same call with out_dir={str(outcome.out_dir)!r} and resume=True")
        return
    hardware = {name: getattr(args, name) for name in HARDWARE_OPTIONS if getattr(args, name) != getattr(RunArgs, name)}
    options = {"out_dir": outcome.out_dir, "resume": "true", **hardware}
    if args.mirror:
        options["mirror"] = without_credentials(args.mirror)
    options |= users_code(args.optim.name, args.optim.hint_method, args.optim.groups)
    options |= {option: ",".join(split_names(get_option(args, option))) for option in args.objective.users_code()}
    if args.eval.include_path:
        options["eval.include_path"] = args.eval.include_path
    for option, path in {"data.path": args.data.path, "data.val_path": args.data.val_path}.items():
        shown = without_credentials(path)
        if shown != path:
            options[option] = shown if isinstance(shown, str) else json.dumps(shown)
    flags = [f"--{name} {shlex.quote(str(value))}" for name, value in options.items()]
    console.say(f"  optimist {recipe} {' '.join(flags)}{_model_code_flags(args)}")
    if any(HIDDEN in flag for flag in flags):
        console.say(f"Credentials are not stored. Put them, or a new signature, in the place of {HIDDEN}.")


def _model_code_flags(args: RunArgs) -> str:
    """What a later command must be told again, since a checkpoint cannot make it run code."""
    if args.model_factory:
        return f" --model_factory {shlex.quote(args.model_factory)}"
    return " --trust_remote_code" if args.trust_remote_code else ""


def print_files(outcome: Outcome, what: str, commands: list[str], args: RunArgs | None = None) -> None:
    """Each command has {} in place of the final checkpoint."""
    line = f"\nEverything is in {outcome.out_dir}: {FINAL}/ ({what}), loss.png, metrics.jsonl and config.yaml."
    console.say(f"{line} Try:" if commands else line)
    for command in commands:
        command = command.replace("{}", shlex.quote(str(outcome.checkpoint)), 1)
        console.say(f"  optimist {command}{_model_code_flags(args) if args else ''}")
