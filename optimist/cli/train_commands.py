"""The commands. Each one's docstring is its help."""

import argparse
import gc
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from args import RunArgs, UsageError
from optimist import console
from optimist.cli.options import Parser, bounded
from optimist.config import parse as arguments
from optimist.config import sources as presets
from optimist.config.schema import FINETUNE
from optimist.data.sources import rank_data, training_files, validation_files
from optimist.distributed.topology import GPUS, find_topology
from optimist.signals import EXIT_STOPPED, SCHEDULER_SIGNALS, exit_for_requeueing, handling
from optimist.study.spec import read_study

STUDIES_FOLDER = Path("out/studies")


@handling(SCHEDULER_SIGNALS, exit_for_requeueing)
def pretrain(words: list[str]) -> int:
    """Trains a model on text. With no arguments, runs a small example that needs no download.

    The defaults below are the fields' own. Pretraining sets some over them, which --print_config shows.
    """
    args = arguments.parse(words, "pretrain", pretrain.__doc__)
    _check_data_exists(args)
    with _importing_torch():
        import pretrain as recipe

    return _status(recipe.pretrain(args).stopped_by)


@handling(SCHEDULER_SIGNALS, exit_for_requeueing)
def finetune(words: list[str]) -> int:
    """Finetunes a model on examples: whole, or with LoRA or QLoRA. With no arguments, runs a short LoRA example.

    --preview [N] prints the first N samples (3) as the model will see them, and exits.

    The defaults below are the fields' own. Finetuning sets some over them, which --print_config shows.
    """
    parser = Parser("finetune", None, add_help=False)
    parser.add_argument("--preview", type=bounded(int, 1), nargs="?", const=3)
    options, others = parser.parse_known_args(words)
    args = arguments.parse(others, "finetune", finetune.__doc__, FINETUNE)
    _check_data_exists(args)
    if args.data.path is None and args.data.shape != "auto":
        raise UsageError(f"data.shape is {args.data.shape}. Name your examples with --data.path.")
    with _importing_torch():
        import finetune as recipe

    if options.preview is None:
        return _status(recipe.finetune(args).stopped_by)
    from optimist.data.examples.dataset import preview

    if args.strategy == "federated":  # the first participant's
        layout = find_topology(args)
        args.data = rank_data(args.data, 0, layout.ranks, layout.devices)
    _, dataset = recipe.load_examples(args, recipe.base_checkpoint(args))
    console.say(f"{dataset.description}. Targets are between ⟦ and ⟧.")
    for number, sample in enumerate(dataset.all_samples()[: options.preview], start=1):
        console.say(f"\nSample {number}, of {sample.length:,} tokens:\n{preview(sample, dataset.prompter.tokenizer)}")
    return 0


def plan(words: list[str]) -> int:
    """Says what a run would be, without data or a GPU. It takes pretrain's arguments, and these."""
    parser = Parser("plan", plan.__doc__)
    option = parser.add_argument
    option("--json", action="store_true", help="Prints the figures as JSON.")
    option("--at", type=_steps, default=[], metavar="STEPS", help="Gives the rate and batch at steps such as 1,2000.")
    option("--gpu", type=str.lower, choices=GPUS, default="h100", help="The GPU to plan for. By default h100.")
    option("--mfu", type=bounded(float, 0.001, 1), default=0.4, help="Its model FLOP utilization. By default 0.4.")
    option(
        "--corpus_tokens", type=bounded(float, 1, 1e18), help="The corpus's size. By default a guess from its files."
    )
    option("--plot", type=Path, metavar="PNG", help="Draws the rate and the batch against steps.")
    options, others = parser.parse_known_args(words)
    args = arguments.parse(others)

    with _importing_torch():
        from optimist.planning.forecast import forecast, plot_plan

    result = forecast(args, options.gpu, options.mfu, options.corpus_tokens and int(options.corpus_tokens), options.at)
    if options.json:
        print(json.dumps(result.figures, indent=2))
    else:
        print("\n".join(f"{title:<9} {line}" for title, line in result.lines.items()), flush=True)
    for warning in result.figures["warnings"]:
        console.warn(warning)
    if options.plot:
        plot_plan(result.plan, options.plot)
    return 0


def prepare(words: list[str]) -> int:
    """Tokenizes a corpus ahead of a run. It takes pretrain's arguments."""
    args = arguments.parse(words, "prepare", prepare.__doc__)
    _check_data_exists(args)
    from optimist.data.corpus import load_corpus

    vocab_size = checkpoint = None
    if args.tokenizer_dir is None:  # then the model decides the tokenizer
        import pretrain as recipe
        from optimist.model.native.config import requested_fields, stated_vocab_size

        checkpoint = recipe.initial_checkpoint(args)
        vocab_size = stated_vocab_size(requested_fields(args, checkpoint))
    corpus = load_corpus(args, vocab_size, checkpoint)
    console.say(corpus.description)
    console.say(f"The tokens are in {', '.join(str(cache.folder) for cache in corpus.caches)}")
    return 0


def compare(words: list[str]) -> int:
    """Tunes several optimizers alike, repeats them on fresh seeds, and reports which is better.

    Any other flag sets a field of the study (--seeds 8), or an option of every run (--data.path corpus/).
    """
    parser = Parser("compare", compare.__doc__)
    option = parser.add_argument
    option("--config", action="append", required=True, metavar="STUDY", help="A study's file or preset. It may repeat.")
    option("--out_dir", type=Path, help="The report's folder. By default out/studies/NAME. A study resumes in it.")
    option("--runs_dir", type=Path, help="Where runs are kept for reuse. By default OUT_DIR/runs, or out/studies/runs.")
    option("--workers", type=bounded(int, 1), help="Runs at once. By default one for each GPU, or else each core.")
    option("--estimate", action="store_true", help="Stops after estimating the cost.")
    options, others = parser.parse_known_args(words)
    line = arguments.split_words(others)
    if line.print_config:
        raise UsageError("--print_config cannot apply to a study. Its report lists each arm's arguments.")
    study = read_study(options.config, line.flags)
    _check_data_exists(study.arms[study.baseline].args)

    from optimist.study.compare import compare as carry_out
    from optimist.study.runs import StoppedError

    out_dir = options.out_dir or STUDIES_FOLDER / Path(options.config[-1]).stem
    runs_dir = options.runs_dir or (options.out_dir or STUDIES_FOLDER) / "runs"
    try:
        carry_out(study, out_dir, runs_dir, options.workers, options.estimate)
    except StoppedError:
        console.say("Stopped, and saved. The same command goes on from here.")
        return EXIT_STOPPED
    return 0


def list_presets(words: list[str]) -> int:
    """Lists the presets that --config takes by name."""
    Parser("presets", list_presets.__doc__).parse_args(words)
    known = presets.presets()
    for name, path in known.items():
        print(f"{name:<{max(map(len, known))}}  {presets.summary(path)}")
    return 0


@contextmanager
def _importing_torch() -> Iterator[None]:
    """Collecting garbage would be a fifth of the first import's time, and its objects stay for good."""
    if "torch" in sys.modules:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _status(stopped_by: str | None) -> int:
    # Only the first process says so: Fabric kills it if one of the others exits non-zero.
    return EXIT_STOPPED if stopped_by and os.environ.get("LOCAL_RANK", "0") == "0" else 0


def _check_data_exists(args: RunArgs) -> None:
    """A mistyped path should not wait for torch. A participant's files may be on its machine only."""
    if args.strategy != "federated":
        with console.muted():
            training_files(args.data)
            validation_files(args.data)


def _steps(text: str) -> list[int]:
    if not all(step.strip().isdecimal() and int(step) for step in text.split(",")):
        raise argparse.ArgumentTypeError("must be steps from 1, such as 1,2000")
    return [int(step) for step in text.split(",")]
