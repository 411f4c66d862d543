"""Which options have no effect, given the others."""

from collections.abc import Iterator

from args import PretrainArgs, UsageError
from optim import plugins
from optim.catalog import SETTINGS, find_optimizer
from optim.hints import find_hint


def idle_options(args: PretrainArgs) -> Iterator[tuple[str, str]]:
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
        for name in ("initial", "floor", "window", "applies_to"):
            yield f"loss_scale.{name}", "precision is not 16-mixed"
    if args.logger_name != "wandb":
        for name in ("project", "run", "group"):
            yield f"log.{name}", "logger_name is not wandb"
    if args.data.path is None and args.data.val_path is None:
        for name in ("format", "text_column", "encoding"):
            yield f"data.{name}", "data.path is not set"
    elif args.data.format == "text":
        yield "data.text_column", "data.format is text"
    if args.resume in (True, False, "auto"):
        yield "fresh_optimizer", "resume names no checkpoint"
