"""Whether QK norm, z-loss and undecayed embeddings widen the range of good learning rates (Wortsman et al., 2023).

    python studies/check_stabilizers.py corpora/dictionary.jsonl

Each rate is a multiple of the derived one, on one seed. Each side's best rate then runs on three fresh seeds.
"""

import argparse
import itertools
import statistics
from pathlib import Path

import optimist
from args import PretrainArgs
from optimist.config.access import with_options
from optimist.data.pretrain.corpus import load_corpus
from optimist.study.pool import Pool

VOCABULARY, FACTORS, SEEDS = 1024, (0.25, 0.5, 1, 2, 4, 16, 64), (201, 202, 203)
STABILIZERS = {"model_config.norm_qk": True, "train.z_loss": 1e-4, "optim.embedding_weight_decay": 0.0}


def derived_args(corpus: str, optimizer: str, is_stabilized: bool) -> PretrainArgs:
    shape = dict(n_layer=4, n_embd=64, n_head=2, intermediate_size=176, block_size=64, vocab_size=VOCABULARY)
    overrides = {
        **{"model_name": "optimist-tiny", "model_config": shape, "data.path": corpus, "optim.name": optimizer},
        "train": {"global_batch_size": 32, "micro_batch_size": 32, "max_steps": 300},
        "eval": {"max_samples": 512, "interval": None, "max_new_tokens": 0},
        **{"compile": False, "accelerator": "cpu", "logger_name": "none"},
    }
    args = with_options(optimist.load_config("pretrain", overrides=overrides), STABILIZERS if is_stabilized else {})
    derived = optimist.plan(args).figures["derived"]
    return with_options(args, {option: each["value"] for option, each in derived.items()} | {"derive_defaults": False})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus")
    parser.add_argument("--optimizers", nargs="+", default=["adamw", "omuon"])
    parser.add_argument("--runs_dir", type=Path, default=Path("out/studies/runs"))
    options = parser.parse_args()
    arms = {arm: derived_args(options.corpus, *arm) for arm in itertools.product(options.optimizers, (False, True))}

    def scores(title: str, trials: list[tuple]) -> dict[tuple, float]:
        jobs = []
        for arm, factor, seed in trials:
            rate = factor * arms[arm].optim.learning_rate
            jobs.append((f"{arm} x {factor}", with_options(arms[arm], {"optim.learning_rate": rate, "seed": seed})))
        return {trial: result.score for trial, result in zip(trials, pool.run(title, jobs, lambda _: 1), strict=True)}

    identity = load_corpus(next(iter(arms.values())), VOCABULARY, None).identity()
    with Pool(options.runs_dir, identity, None, 0) as pool:
        sweep = scores("Rates", list(itertools.product(arms, FACTORS, [42])))
        best = {arm: min(FACTORS, key=lambda factor: sweep[arm, factor, 42]) for arm in arms}
        repeats = scores("Fresh seeds", [(arm, best[arm], seed) for arm in arms for seed in SEEDS])
    print("| Optimizer | Stabilizers |", " | ".join(f"× {factor:g}" for factor in FACTORS), "| Best, on fresh seeds |")
    for arm in arms:
        row = " | ".join(f"{sweep[arm, factor, 42]:.3f}" for factor in FACTORS)
        losses = [repeats[arm, best[arm], seed] for seed in SEEDS]
        at_best = f"{statistics.fmean(losses):.3f} ± {statistics.stdev(losses):.3f}"
        print(f"| `{arm[0]}` | {'On' if arm[1] else 'Off'} | {row} | {at_best} |")


if __name__ == "__main__":
    main()
