"""A recipe as a command, for `optimist pretrain` and `python pretrain.py` alike. It does not import torch."""

import gc
import os
import signal
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from optimist.config.defaults import follows_the_rule, with_derived, with_fixed_defaults
from optimist.config.options import Parser, bounded
from optimist.config.parse import parse
from optimist.config.schema import FINETUNE, PRETRAIN
from optimist.data.run_files import check_paths_exist
from optimist.distributed.cluster import fit_to_restarted_job
from optimist.distributed.topology import find_topology
from optimist.storage.restore import restore_from_mirror
from optimist.utils import console
from optimist.utils.exit_status import exit_status
from optimist.utils.process import keep_freed_memory
from optimist.utils.signals import EXIT_STOPPED, SCHEDULER_SIGNALS, exit_for_requeueing

HELP = {
    "pretrain": """Trains a model on text. With no arguments, runs a small example that needs no download.
    """,
    "finetune": """Finetunes a model on examples: in full, or with LoRA or QLoRA. By default, runs a short example.

    --preview [N] prints the first N samples (3) as the model will see them, and exits.
    """,
}


@dataclass(frozen=True)
class TrainCommand:
    args: Any
    preview: int | None = None

    @classmethod
    def from_words(cls, recipe: str, words: list[str]) -> "TrainCommand":
        preview = None
        if recipe == "finetune":
            parser = Parser(recipe, None, add_help=False)
            parser.add_argument("--preview", type=bounded(int, 1), nargs="?", const=3)
            options, words = parser.parse_known_args(words)
            preview = options.preview
        schema = FINETUNE if recipe == "finetune" else PRETRAIN
        args = parse(words, recipe, HELP[recipe], schema, _as_resolved)
        if restore_from_mirror(args):  # its saved options are among the arguments
            with console.muted():
                args = parse(words, recipe, HELP[recipe], schema)
        if not args.has_data_per_rank():  # a rank's own files may be on its machine only
            check_paths_exist(args.data, args.eval.part)
        return cls(fit_to_restarted_job(args), preview)

    def run(self, train: Callable[[Any], Any], preview: Callable[[Any, int], str] | None = None) -> int:
        """Returns the exit status."""
        if preview and self.preview:
            console.say(preview(self.args, self.preview))
            return 0
        if find_topology(self.args).accelerator == "cpu":
            keep_freed_memory()
        is_first = os.environ.get("LOCAL_RANK", "0") == "0"  # Fabric kills that process if another exits non-zero
        return EXIT_STOPPED if train(self.args).stopped_by and is_first else 0


def _as_resolved(args: Any) -> Any:
    """A value that depends on the size of the data, or on a timing, stays unset."""
    train = args.train
    has_a_length = train.max_steps or train.max_tokens or train.max_samples or getattr(args, "size", None)
    needs_the_run = train.epochs or not has_a_length or getattr(args, "size", None) == "auto"
    if args.resume or needs_the_run or not follows_the_rule(args):
        return with_fixed_defaults(args)
    from optimist.planning.forecast import derived_without_data  # it imports torch

    with console.muted():
        return with_derived(args, derived_without_data(args))


def start_script(recipe: str) -> Callable[..., int]:
    """Reads `sys.argv` before a script imports torch, and exits on bad input. The result runs the command."""
    for number in SCHEDULER_SIGNALS:
        signal.signal(number, exit_for_requeueing)
    commands: list[TrainCommand] = []
    status = exit_status(lambda: commands.append(TrainCommand.from_words(recipe, sys.argv[1:])))
    if status:
        raise SystemExit(status)
    gc.disable()  # see importing_torch

    def run(*functions: Any) -> int:
        gc.freeze()
        gc.enable()
        return exit_status(lambda: commands[0].run(*functions))

    return run
