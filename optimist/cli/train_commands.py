"""The commands that train, or prepare for it. Each one's docstring is its help."""

import argparse
import json
from pathlib import Path
from typing import Any

from args import UsageError
from optimist import api
from optimist.config.options import Parser, bounded
from optimist.config.parse import optimizer_options, parse, parse_either, split_words
from optimist.distributed.topology import GPUS
from optimist.errors import RunError
from optimist.train.command import HELP, TrainCommand
from optimist.utils import console
from optimist.utils.process import importing_torch, preserve_process_state
from optimist.utils.signals import SCHEDULER_SIGNALS, exit_for_requeueing, handle_signals


@handle_signals(SCHEDULER_SIGNALS, exit_for_requeueing)
def pretrain(words: list[str]) -> int:
    command = TrainCommand.from_words("pretrain", words)
    with importing_torch():
        import pretrain as recipe

    return command.run(recipe.pretrain)


@handle_signals(SCHEDULER_SIGNALS, exit_for_requeueing)
def finetune(words: list[str]) -> int:
    command = TrainCommand.from_words("finetune", words)
    with importing_torch():
        import finetune as recipe

    return command.run(recipe.finetune, recipe.preview)


pretrain.__doc__ = HELP["pretrain"]
finetune.__doc__ = HELP["finetune"]


def plan(words: list[str]) -> int:
    """Says what a run would be, without data or a GPU.

    It takes the options below, and pretrain's or finetune's arguments. They count as finetune's if one of them belongs
    to finetune alone, such as --checkpoint_dir or --lora.r, or if the first word is finetune.
    """
    parser = Parser("plan", plan.__doc__)
    option = parser.add_argument
    option("--json", action="store_true", help="Prints the figures as JSON.")
    option(
        "--at",
        type=_steps,
        default=[],
        metavar="STEPS",
        help="Gives the learning rate and batch at steps such as 1,2000.",
    )
    option("--gpu", type=str.lower, choices=GPUS, default="h100", help="The GPU to plan for. By default h100.")
    option("--gpu_memory", type=bounded(float, 1), metavar="GB", help="Its memory, for a card that is not listed.")
    option("--mfu", type=bounded(float, 0.001, 1), default=0.4, help="Its model FLOP utilization. By default 0.4.")
    option(
        "--corpus_tokens",
        type=bounded(float, 1, 1e18),
        help="The corpus's size. By default an estimate from its files.",
    )
    option("--plot", type=Path, metavar="PNG", help="Draws the learning rate and the batch against steps.")
    option(
        "--simulate",
        action="store_true",
        help="Runs two steps as one rank of the job, on fake tensors. Exits with 1 if they would not fit.",
    )
    option("--layouts", action="store_true", help="Ranks the layouts that fit these devices, by an estimate.")
    option(
        "--network_gbps",
        type=bounded(float, 0.001),
        default=400,
        help="For --layouts, the Gbit/s of each node's network. By default 400.",
    )
    options, others = parser.parse_known_args(words)
    args = parse_either(others)

    with importing_torch():
        from optimist.planning.schedule_plot import plot_schedule

    with console.stdout_to_stderr(options.json):
        result = api.plan(
            args,
            gpu=options.gpu,
            mfu=options.mfu,
            corpus_tokens=options.corpus_tokens,
            at=options.at,
            gpu_memory=options.gpu_memory,
            simulate=options.simulate,
            layouts=options.layouts,
            network_gbps=options.network_gbps,
        )
    if options.json:
        print(json.dumps(result.figures, indent=2))
    else:
        print("\n".join(f"{title:<9} {line}" for title, line in result.lines.items()), flush=True)
    for warning in result.figures["warnings"]:
        console.warn(warning)
    if options.plot:
        plot_schedule(result.plan, options.plot)
    if not result.figures.get("simulated_fits", True):
        raise RunError("the job would run out of memory. --layouts lists the ways in which it is estimated to fit.")
    return 0


def prepare(words: list[str]) -> int:
    """Tokenizes a corpus ahead of a run. It takes pretrain's arguments."""
    corpus = api.prepare(parse(words, "prepare", prepare.__doc__))
    console.say(corpus.description)
    folders = ", ".join(dict.fromkeys(str(cache.folder) for cache in corpus.caches))
    console.say(f"The tokens are in {folders}" if folders else "Token files are read in place, so nothing is cached.")
    return 0


def compare(words: list[str]) -> int:
    """Tunes several optimizers alike, repeats them on fresh seeds, and reports which is better.

    Any other flag sets a field of the study (--seeds 8), or an option of every run (--data.path corpus/).
    """
    parser = Parser("compare", compare.__doc__)
    option = parser.add_argument
    option("--config", action="append", required=True, metavar="STUDY", help="A study's file or preset. It may repeat.")
    options, flags = _parse_study(parser, words)
    api.run_study(options.config, flags, options.out_dir, options.runs_dir, options.workers, options.estimate)
    return 0


def scaling(words: list[str]) -> int:
    """Trains a ladder of sizes and lengths, fits a scaling law, and predicts a larger run.

    Any other flag sets a field of the study, or an option of every run (--data.path corpus/).
    """
    parser = Parser("scaling", scaling.__doc__)
    option = parser.add_argument
    option("--config", action="append", default=[], metavar="STUDY", help="A ladder's file or preset. It may repeat.")
    option(
        "--fit", type=Path, metavar="FILE.csv", help="Fits its columns parameters, tokens and loss. It trains nothing."
    )
    option("--flops", type=bounded(float, 6), help="The budget to predict. By default four times the largest run's.")
    option("--json", action="store_true", help="Prints the figures as JSON.")
    options, flags = _parse_study(parser, words)
    places = options.out_dir, options.runs_dir, options.workers, options.estimate
    with console.stdout_to_stderr(options.json):
        results = api.run_scaling(options.config, flags, options.fit, options.flops, *places)
    if options.json:
        print(json.dumps(results, indent=2))
    return 0


def _parse_study(parser: Parser, words: list[str]) -> tuple[Any, list[Any]]:
    """The command's own options, and the settings for the study."""
    option = parser.add_argument
    option("--out_dir", type=Path, help="The report's folder. By default out/studies/NAME. A study resumes in it.")
    option("--runs_dir", type=Path, help="Where runs are kept for reuse. By default OUT_DIR/runs, or out/studies/runs.")
    option("--workers", type=bounded(int, 1), help="Runs at once. By default one for each GPU, or else each core.")
    option("--estimate", action="store_true", help="Stops after estimating the cost.")
    options, others = parser.parse_known_args(words)
    line = split_words(others)
    if line.print_config:
        raise UsageError("--print_config cannot apply to a study. Each of its runs saves its config.")
    return options, line.flags


def check_optimizer(words: list[str]) -> int:
    """Checks that an optimizer or a hint keeps the contract that runs rely on, and exits with 1 if not.

    It must descend, resume exactly, leave its inputs alone, write only declared state, and give the same result fused
    and sharded. The --optim.* options apply, such as --optim.name for the optimizer in which to check a hint.
    """
    parser = Parser("check-optimizer", check_optimizer.__doc__)
    parser.add_argument("name", help="An optimizer's or a hint's name, a class path, or file.py:name.")
    parser.add_argument(
        "--compile", action="store_true", help="Also builds the fused kernel, which is otherwise only traced."
    )
    options, others = parser.parse_known_args(words)
    flags = split_words(others).flags
    args = optimizer_options(flags)
    with importing_torch():
        from optimist.optimizers import contract

    is_given = any(flag.key == "optim.learning_rate" for flag in flags)
    rates = (args.learning_rate,) if is_given else contract.LEARNING_RATES
    broken = []
    with preserve_process_state():
        for name, status, detail in contract.check_contract(
            contract.with_subject(args, options.name), rates, options.compile
        ):
            console.say(console.printable(f"{status:<8} {name}" + (f": {detail}" if detail else "")))
            if status == contract.FAILED:
                broken.append(name)
    console.say(
        f"\n{options.name} " + (f"breaks the contract: {'; '.join(broken)}." if broken else "keeps the contract.")
    )
    return 1 if broken else 0


def list_presets(words: list[str]) -> int:
    """Lists the presets that --config takes by name."""
    Parser("presets", list_presets.__doc__).parse_args(words)
    presets = api.presets()
    for name, summary in presets.items():
        print(f"{name:<{max(map(len, presets))}}  {summary}")
    return 0


def _steps(text: str) -> list[int]:
    if not all(step.strip().isdecimal() and int(step) for step in text.split(",")):
        raise argparse.ArgumentTypeError("must be steps from 1, such as 1,2000")
    return [int(step) for step in text.split(",")]
