"""Which options have no effect, given the others."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from args import FinetuneArgs, RunArgs, UsageError
from optim import plugins
from optim.catalog import SETTINGS, find_optimizer
from optim.hints import find_hint


def unused_options(args: RunArgs) -> Iterator[tuple[str, str]]:
    """Yields each option that this run would not read, and why. It refuses an unknown optimizer or hint."""
    optim = args.optim
    try:
        settings = find_optimizer(optim.name).settings
    except ValueError as error:
        raise UsageError(f"optim.name: {error}.", "optim.name") from error
    if optim.hint_method is not None and not plugins.names_a_file(str(optim.hint_method)):
        try:
            find_hint(optim.hint_method)
        except ValueError as error:
            raise UsageError(f"optim.hint_method: {error}.", "optim.hint_method") from error

    unused = set() if settings is None else SETTINGS - settings
    for name in sorted(unused):
        yield f"optim.{name}", f"{optim.name} has no such setting"
    if optim.hint_method != "cheating" or "hint_method" in unused:
        yield "optim.cheat_batch", "the hint is not cheating"
    if optim.schedule not in ("linear", "polynomial"):
        yield "optim.decay_power", "the schedule is not polynomial"
    if optim.schedule != "wsd":
        yield "optim.decay_fraction", "the schedule is not wsd"
    if optim.lr_scaling is None:
        yield "optim.reference_batch_size", "optim.lr_scaling is not set"
    if optim.max_norm is None:
        yield "optim.skip_above_max_norm", "optim.max_norm is not set"
    if args.strategy != "hsdp":
        yield "shard_size", "strategy is not hsdp"
    if args.precision != "16-mixed":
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
    if args.resume is False:
        yield "reset_data_position", "nothing is resumed"
    if not args.guard.enabled:
        yield from _all_of(args, "guard", "guard.enabled is not set")
    yield from _idle_in_or_out_of_a_federation(args)
    if isinstance(args, FinetuneArgs):
        if not args.lora.r:
            yield from _all_of(args, "lora", "lora.r is 0")
        for name in ("embedding_lr_ratio", "head_lr_ratio") if args.lora.r else ():
            yield f"optim.{name}", "only adapters are trained"
        if args.data.shape not in ("auto", "choice"):
            yield "data.answer_form", "data.shape is not choice"


def _idle_in_or_out_of_a_federation(args: RunArgs) -> Iterator[tuple[str, str]]:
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
