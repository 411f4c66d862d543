"""How far the derived defaults are from tuned settings. Run it from the repository root.

    python studies/check_defaults.py

In each setup, a search starts from the derived values and tries others on one seed. The derived and the best settings
then run on three fresh seeds, and are scored on the test split.
"""

import argparse
import json
import statistics
from pathlib import Path
from typing import NamedTuple

import optimist
from args import PretrainArgs
from optimist.config.access import get_option, with_options
from optimist.data.pretrain.corpus import load_corpus
from optimist.study.pool import Pool
from optimist.study.search import Search

LENGTH, VOCABULARY, SEEDS, TRIALS = 64, 1024, (201, 202, 203), 12
STANDARD_LIBRARY = "python"  # the data of a run with no data.path


class Setup(NamedTuple):
    width: int
    batch: int
    steps: int
    optimizer: str = "auto"


SETUPS = {
    # The rule was fitted on this corpus, at widths up to 96.
    "kernel-manual": [Setup(32, 32, 75), Setup(32, 8, 600), Setup(64, 8, 75), Setup(64, 32, 75), Setup(64, 8, 600)],
    "dictionary": [
        Setup(128, 8, 600),
        *(Setup(128, 32, 75, name) for name in ("auto", "omuon", "muon")),
        # Their rule was also fitted on the setup above.
        *(Setup(160, 16, 100, name) for name in ("adamw", "oftrl")),
    ],
    # No part of the rule was fitted on this corpus or at this width.
    STANDARD_LIBRARY: [Setup(192, 16, 100, name) for name in ("omuon", "muon", "adamw", "oftrl")],
}


def derived_args(corpus: str, setup: Setup) -> PretrainArgs:
    shape = dict(n_layer=2, n_embd=setup.width, n_head=setup.width // 32, intermediate_size=setup.width // 3 * 8)
    overrides = {
        "model_name": "optimist-tiny",
        "model_config": dict(shape, block_size=LENGTH, vocab_size=VOCABULARY),
        "data": {
            "path": None if corpus == STANDARD_LIBRARY else f"corpora/{corpus}.jsonl",
            "split": "90,5,5",
            "split_by": "position",
        },
        "train": {"global_batch_size": setup.batch, "micro_batch_size": setup.batch, "max_steps": setup.steps},
        "eval": {"max_samples": 512, "interval": None, "max_new_tokens": 0},
        "optim.name": setup.optimizer,
        **{"compile": False, "kernel": "torch", "accelerator": "cpu", "logger_name": "none"},
    }
    args = optimist.load_config("pretrain", overrides=overrides)
    derived = optimist.plan(args).figures["derived"]
    return with_options(args, {option: each["value"] for option, each in derived.items()} | {"derive_defaults": False})


def other_values(args: PretrainArgs) -> dict[str, list[float]]:
    def times(option: str, *factors: float) -> dict[str, list[float]]:
        return {option: [round(factor * get_option(args, option), 5) for factor in factors]}

    return {
        "optim.beta1": [round(1 - factor * (1 - args.optim.beta1), 3) for factor in (0.6, 1.4)],
        **times("optim.head_lr_ratio", 0.5, 2),
        **times("optim.embedding_lr_ratio", 0.4),
        **times("optim.weight_decay", 3),
        **times("train.lr_warmup_fraction", 3),
        **times("model_config.init_std", 1.6),
    }


def trial_args(args: PretrainArgs, trial) -> PretrainArgs:
    return with_options(args, trial.settings | {"optim.learning_rate": args.optim.learning_rate * 2**trial.level})


def cost(args: PretrainArgs) -> float:
    return args.train.max_steps * args.train.global_batch_size * args.model_config["n_embd"]


def check(corpus: str, runs_dir: Path) -> list[dict]:
    starts = {setup: derived_args(corpus, setup) for setup in SETUPS[corpus]}
    searches = {setup: Search(other_values(args)) for setup, args in starts.items()}
    with Pool(runs_dir, load_corpus(next(iter(starts.values())), VOCABULARY, None).identity(), None, 0) as pool:
        for number in range(1, TRIALS + 1):
            trials = {setup: search.next_trial() for setup, search in searches.items() if not search.is_finished}
            jobs = [(str(setup), trial_args(starts[setup], trial)) for setup, trial in trials.items()]
            for (setup, trial), result in zip(trials.items(), pool.run(f"Trial {number}", jobs, cost), strict=True):
                searches[setup].results.append((trial, result.score))
        finalists = [
            args for setup in starts for args in (starts[setup], trial_args(starts[setup], searches[setup].best))
        ]
        jobs = [
            ("seed", with_options(args, {"seed": seed, "eval.part": "test"})) for args in finalists for seed in SEEDS
        ]
        losses = iter(result.score for result in pool.run("Fresh seeds", jobs, cost))
    return [
        {
            "corpus": corpus,
            **setup._asdict(),
            "optimizer": starts[setup].optim.name,
            "derived": [next(losses) for _ in SEEDS],
            "tuned": [next(losses) for _ in SEEDS],
            "trials": [{"lr_factor": 2**trial.level, **trial.settings, "loss": loss} for trial, loss in search.results],
        }
        for setup, search in searches.items()
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--corpora", nargs="+", choices=SETUPS, default=list(SETUPS))
    parser.add_argument("--runs_dir", type=Path, default=Path("out/studies/runs"))
    parser.add_argument("--json", type=Path, default=Path("out/studies/defaults.json"))
    options = parser.parse_args()
    rows = [row for corpus in options.corpora for row in check(corpus, options.runs_dir)]
    options.json.write_text(json.dumps(rows, indent=1) + "\n")
    print("| Corpus | Width | Tokens per step | Steps | Optimizer | Derived | Tuned | Difference |")
    for row in rows:
        derived, tuned = statistics.fmean(row["derived"]), statistics.fmean(row["tuned"])
        setup = f"{row['corpus']} | {row['width']} | {row['batch'] * LENGTH:,} | {row['steps']} | {row['optimizer']}"
        print(f"| {setup} | {derived:.3f} | {tuned:.3f} | {derived - tuned:+.3f} |")
