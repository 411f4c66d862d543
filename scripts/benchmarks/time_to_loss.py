"""Wall time from the command to the validation loss that litgpt reaches with AdamW on pythia-14m.

    python scripts/benchmarks/time_to_loss.py corpora/dictionary.jsonl --litgpt-rate 8e-3 --tokens 540000

Both take the same samples in the same order from a warm token cache, and are scored on the same tokens. Optimist runs
with its derived defaults for `--tokens`, with any further flags. Its time counts only if it reaches the loss.
"""

import argparse
import csv
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from runner import each_allocator_setting

from optimist.checkpoint.logs import read_records
from optimist.config.parse import parse
from optimist.storage.layout import METRICS_FILE

BATCH, MICRO_BATCH, LENGTH, VALIDATION_SAMPLES = 16, 8, 256, 64


def shared_flags(corpus: str) -> list[str]:
    flags = "--model_name pythia-14m --tokenizer_dir EleutherAI/pythia-14m --devices 1 --eval.interval null"
    flags += (
        f" --train.global_batch_size {BATCH} --train.max_seq_length {LENGTH} --train.micro_batch_size {MICRO_BATCH}"
    )
    flags += f" --eval.max_samples {VALIDATION_SAMPLES}"
    return [*flags.split(), "--eval.max_new_tokens", "0", "--data.path", corpus]


def train_litgpt(options: argparse.Namespace, folder: Path) -> None:
    import lightning
    import torch
    from litgpt import Config, pretrain
    from litgpt.args import EvalArgs, TrainArgs
    from litgpt.data import DataModule
    from torch.utils.data import DataLoader

    from optimist.data.pretrain.corpus import load_corpus
    from optimist.data.sampler import Sampler

    args, config = parse(shared_flags(options.corpus)), Config.from_name("pythia-14m")
    corpus = load_corpus(args, config.vocab_size, None)

    def loader(sampler: Sampler, count: int) -> DataLoader:
        batch = sampler.batch(range(count))
        inputs, targets = torch.from_numpy(batch.inputs), torch.from_numpy(batch.targets)
        if (targets < 0).any():
            raise SystemExit("A sample is cut short, and litgpt cannot take it. Use a larger corpus.")
        return DataLoader(torch.cat([inputs[:, :1], targets], dim=1), MICRO_BATCH)

    class SameSamples(DataModule):
        def connect(self, **_: object) -> None:
            pass

        def train_dataloader(self) -> DataLoader:
            return loader(
                Sampler(corpus.training_samples(LENGTH, None), args.seed), options.litgpt_tokens // LENGTH + BATCH
            )

        def val_dataloader(self) -> DataLoader:
            (samples,) = corpus.validation_samples(LENGTH).values()
            return loader(Sampler(samples, seed=0, name="validation"), VALIDATION_SAMPLES)

    logger = lightning.fabric.loggers.CSVLogger(folder, flush_logs_every_n_steps=1)
    fabric = lightning.Fabric(devices=1, precision=options.litgpt_precision, loggers=[logger])
    train = TrainArgs(
        global_batch_size=BATCH,
        micro_batch_size=MICRO_BATCH,
        max_seq_length=LENGTH,
        max_tokens=options.litgpt_tokens,
        lr_warmup_steps=round(options.litgpt_warmup * options.litgpt_tokens / BATCH / LENGTH),
        max_norm=1.0,
        min_lr=options.litgpt_rate / 10,
        save_interval=None,
    )
    settings = {"lr": options.litgpt_rate, "weight_decay": 0.1, "betas": (0.9, 0.95)}
    pretrain.save_hyperparameters = lambda *_: None  # it would read them from this script's command line
    pretrain.main(
        fabric, devices=1, seed=args.seed, resume=False, config=config, data=SameSamples(), out_dir=folder, train=train,
        eval=EvalArgs(interval=10**9, max_iters=VALIDATION_SAMPLES // MICRO_BATCH),
        optimizer={"class_path": "torch.optim.AdamW", "init_args": settings},
        **dict.fromkeys(("initial_checkpoint_dir", "tokenizer_dir", "tokenizer")),
    )  # fmt: skip
    logger.finalize("success")


def seconds_of(*words: object) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, *map(str, words)], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus")
    parser.add_argument("--litgpt-rate", type=float, required=True)
    parser.add_argument("--litgpt-warmup", type=float, default=0.2, help="as a share of its steps")
    parser.add_argument("--litgpt-precision", default="32-true", help="bf16-mixed is faster on a CPU that has it")
    parser.add_argument("--litgpt-tokens", type=int, default=10**6)
    parser.add_argument("--tokens", type=int, nargs="+", required=True, help="the lengths of Optimist's runs")
    parser.add_argument("--as-litgpt", type=Path, help=argparse.SUPPRESS)
    options, flags = parser.parse_known_args()
    if options.as_litgpt:
        return train_litgpt(options, options.as_litgpt)

    seconds_of("-m", "optimist", "prepare", *shared_flags(options.corpus))
    for _ in each_allocator_setting():
        race(options, flags)


def race(options: argparse.Namespace, flags: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        peer_seconds = seconds_of(*sys.argv, "--as-litgpt", folder)
        with next(Path(folder).rglob("metrics.csv")).open() as file:
            target = [float(row["val_loss"]) for row in csv.DictReader(file) if row["val_loss"]][-1]
        print(f"litgpt    {options.litgpt_tokens:>9,} tokens {peer_seconds:6.0f} s  loss {target:.4f}", flush=True)
        for tokens in options.tokens:
            run = Path(folder, str(tokens))
            words = [*shared_flags(options.corpus), *flags, "--train.max_tokens", tokens, "--out_dir", run]
            seconds = seconds_of("-m", "optimist", "pretrain", *words)
            loss = list(read_records(run / METRICS_FILE))[-1]["val_loss"]
            verdict = f"{seconds / peer_seconds:.2f} of litgpt's time" if loss <= target else "it falls short"
            print(f"optimist  {tokens:>9,} tokens {seconds:6.0f} s  loss {loss:.4f}: {verdict}", flush=True)


if __name__ == "__main__":
    main()
