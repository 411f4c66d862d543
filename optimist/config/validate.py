"""Checks that need all of a run's arguments: their types, and which options have no effect given the others."""

import dataclasses
import functools
import os
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from args import FinetuneArgs, OptimArgs, RunArgs, UsageError
from optim import plugins
from optim.catalog import SETTINGS, find_optimizer
from optim.hints import find_hint
from optimist.config.defaults import with_fixed_defaults
from optimist.config.schema import FINETUNE, PRETRAIN
from optimist.config.sources import COMMAND_LINE, Setting
from optimist.utils import console
from optimist.utils.refusals import refuse_new_run

Args = TypeVar("Args", bound=RunArgs)


def validate_args(args: Args, recipe: str) -> Args:
    """A copy of arguments that were built in Python, checked as the command line's are. Unused options are reset."""
    schema = FINETUNE if recipe == "finetune" else PRETRAIN
    if not isinstance(args, schema.kind):
        raise UsageError(f"{recipe} takes a {schema.kind.__name__}, not a {type(args).__name__}. See load_config.")
    for name, kind in schema.groups.items():
        if not isinstance(getattr(args, name), kind):
            raise UsageError(f"{name} must be a {kind.__name__}, not a {type(getattr(args, name)).__name__}.", name)
    for prefix, group in {"": args, **{f"{name}.": getattr(args, name) for name in schema.groups}}.items():
        for name in vars(group).keys() - {field.name for field in dataclasses.fields(group)}:
            schema.find_option(Setting(tuple(f"{prefix}{name}".split(".")), None, COMMAND_LINE, None))  # a misspelling
    values = {}
    for option in schema.options:
        path = tuple(option.split("."))
        value = to_plain(functools.reduce(getattr, path, args), option)
        values[option] = schema.convert(Setting(path, value, COMMAND_LINE, value if type(value) is str else None))
    unused = []
    for option, reason in unused_options(schema.build(values)):
        default = schema.default(option)
        if values.pop(option, default) != default:
            unused.append(f"{option} ({reason})")
    warn_unused(unused)
    return schema.build(values)


def has_built_in_data(args: RunArgs) -> bool:
    """Whether it may go without data.path: as the demo's model may, or one of the user's that is being tried out."""
    if args.data.built_in or args.model_factory:
        return True
    is_the_demo = args.model_name == "optimist-tiny" or not (args.model_name or args.model_config)
    return is_the_demo and not (args.starting_weights() or getattr(args, "size", None))


def check_has_data(args: RunArgs) -> None:
    if args.data.path is None and not has_built_in_data(args):
        refuse_new_run(
            "data.path is not set, and the built-in data is only meant for the demo.",
            {"To train on your data": "--data.path FILE_OR_FOLDER", "To try it anyway": "--data.built_in true"},
        )


def warn_unused(options: list[str]) -> None:
    is_rank_0 = all(os.environ.get(name, "0") == "0" for name in ("RANK", "LOCAL_RANK", "SLURM_PROCID"))
    if options and is_rank_0:
        console.warn(f"these settings have no effect: {'; '.join(options)}.")


def to_plain(value: Any, option: str) -> Any:
    """As YAML can store it: paths become strings, tuples lists, and NumPy's numbers Python's."""
    if isinstance(value, Mapping):
        return {key: to_plain(item, option) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain(item, option) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if getattr(value, "ndim", None) == 0:
        return value.item()
    if type(value) not in (str, int, float, bool, type(None)):
        raise UsageError(f"{option} is {value!r}, which a config cannot store. Name code as file.py:name.", option)
    return value


def unused_options(args: RunArgs) -> Iterator[tuple[str, str]]:
    """Yields each option that this run would not read, and why. It refuses an unknown optimizer or hint."""
    args = with_fixed_defaults(args)
    optim = args.optim
    unused = _unused_settings(optim, "optim")
    for name in sorted(unused):
        yield f"optim.{name}", f"{optim.name} has no such setting"
    cheats = optim.hint_method == "cheating" and "hint_method" not in unused
    for key, group in (optim.groups or {}).items():
        own = optim.of_group(key)
        for name in _unused_settings(own, f"optim.groups.{key}").intersection(group):
            if group[name] is not None:
                raise UsageError(
                    f"optim.groups.{key}.{name} cannot apply: {own.name} has no such setting.", "optim.groups"
                )
        if group.get("hint_method") == "cheating":
            cheats = True
    if not cheats:
        yield "optim.cheat_batch", "the hint is not cheating"
    if args.resume is False:
        yield from ((name, "nothing is resumed") for name in ("optim.cooldown_steps", "allow_code_change"))
    if args.resume is False or not optim.cooldown_steps:
        yield "optim.cooldown_shape", "there is no cooldown"
    if not args.log.diagnostics_interval:
        yield "log.diagnostics_per_layer", "log.diagnostics_interval is not set"
    if optim.schedule not in ("linear", "polynomial"):
        yield "optim.decay_power", "the schedule is not polynomial"
    if optim.schedule not in ("wsd", None):
        yield "optim.decay_fraction", "the schedule is not wsd"
    if optim.lr_scaling is None:
        yield "optim.reference_batch_size", "optim.lr_scaling is not set"
    if optim.max_norm is None:
        yield "optim.skip_above_max_norm", "optim.max_norm is not set"
    if args.model_factory:
        for name in ("model_name", "model_backend", "revision", "trust_remote_code", "train.tie_embeddings"):
            yield name, "model_factory defines the model"
    elif not (args.starting_weights() or args.model_name):
        yield "revision", "no model is named"
    if args.model_factory or (args.resume is False and not args.starting_weights()):
        yield "rope_scaling", "it adapts a checkpoint of a built-in backend"
    if args.precision not in (None, "bf16-mixed"):
        yield "bf16_activations", "precision is not bf16-mixed"
    if args.strategy != "hsdp":
        yield "shard_size", "strategy is not hsdp"
    if args.pipeline_parallel == 1:
        yield "pipeline_schedule", "pipeline_parallel is 1"
    if args.precision not in (None, "16-mixed"):
        yield from _all_of(args, "loss_scale", "precision is not 16-mixed")
    if args.logger_name != "wandb":
        for name in ("project", "run", "group"):
            yield f"log.{name}", "logger_name is not wandb"
    if args.data.path is None and args.data.val_path is None:
        for name in ("format", "text_column", "encoding", "quoted"):
            yield f"data.{name}", "data.path is not set"
    elif args.data.format == "text":
        yield "data.text_column", "data.format is text"
    if args.resume in (True, False, "auto"):
        yield "fresh_optimizer", "resume names no checkpoint"
    if not args.eval.tasks:
        yield from ((f"eval.{name}", "eval.tasks is not set") for name in ("include_path", "task_limit"))
    if args.resume is False:
        yield "reset_data_position", "nothing is resumed"
    if not args.guard.enabled:
        yield from _all_of(args, "guard", "guard.enabled is not set")
    yield from _unused_federated_options(args)
    if not args.lora.r:
        yield from _all_of(args, "lora", "lora.r is 0")
    yield from _unused_objective_options(args)
    if isinstance(args, FinetuneArgs):
        yield "data.token_dtype", "only pretraining reads token files"
        yield "data.mask_documents", "examples never attend to each other"
        adds_tokens = args.data.special_tokens or args.data.chat_template
        if args.lora.r and not adds_tokens:
            for name in ("embedding_lr_ratio", "head_lr_ratio"):
                yield f"optim.{name}", "only adapters are trained"
        if args.data.shape not in ("auto", "choice"):
            yield "data.answer_form", "data.shape is not choice"


def _unused_settings(optim: OptimArgs, prefix: str) -> frozenset[str]:
    try:
        settings = find_optimizer(optim.name).settings
    except ValueError as error:
        raise UsageError(f"{prefix}.name: {error}.", f"{prefix}.name") from error
    if optim.hint_method is not None and not plugins.names_a_file(str(optim.hint_method)):
        try:
            find_hint(optim.hint_method)
        except ValueError as error:
            raise UsageError(f"{prefix}.hint_method: {error}.", f"{prefix}.hint_method") from error
    if settings is None:
        return frozenset()
    return SETTINGS - settings | (frozenset() if plugins.names_a_file(str(optim.hint_method)) else {"hint_args"})


def _unused_objective_options(args: RunArgs) -> Iterator[tuple[str, str]]:
    objective = args.objective
    used = {
        "dpo": "beta",
        "simpo": "beta gamma",
        "grpo": "beta rewards reward_weights pattern group_size max_new_tokens temperature mask_truncated tools",
        "distill": f"teacher on_policy temperature {'max_new_tokens' if objective.on_policy else 'text_weight'}",
    }.get(objective.name, "").split()
    used += ["name", *(["max_turns"] if "tools" in used and objective.tools else [])]
    for option, reason in _all_of(args, "objective", f"{objective.name} has no such setting here"):
        if option.removeprefix("objective.") not in used:
            yield option, reason
    if objective.name != "cross_entropy":
        yield "train.z_loss", f"{objective.name} has no such term"
    if args.trains_on_pairs() or objective.samples_replies():
        for name in ("data.mask_prompt", "train.goldfish_k", "lora.dropout"):
            yield name, f"{objective.name} scores whole replies, without dropout"


def _unused_federated_options(args: RunArgs) -> Iterator[tuple[str, str]]:
    if args.strategy != "federated":
        yield "train.round_steps", "strategy is not federated"
        yield from _all_of(args, "federated", "strategy is not federated")
        return
    for option in ("train.batch_ramp", "gradient_predivide", "log.diagnostics_interval"):
        yield option, "participants step alone"
    yield from _all_of(args, "guard", "participants step alone")
    if args.federated.outer_optimizer is None:
        yield "federated.outer_learning_rate", "federated.outer_optimizer is not set"
    if args.federated.outer_optimizer in (None, "sgd"):
        yield "federated.outer_momentum", "the outer optimizer has no momentum"


def _all_of(args: RunArgs, group: str, reason: str) -> Iterator[tuple[str, str]]:
    members: Any = getattr(args, group)
    return ((f"{group}.{field.name}", reason) for field in dataclasses.fields(members))
