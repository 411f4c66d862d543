"""Tokens per second and peak memory of Optimist's pretraining beside litgpt's, with AdamW on both.

Each trainer runs its own loop in its own process, on the same random tokens. They take turns, a few steps at a time,
so that both meet the same machine. The first turn is not counted: it holds litgpt's compilation.
"""

import argparse
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import yaml
from runner import Turns, compare, parse

SAMPLES = 4096


def random_tokens(options: argparse.Namespace) -> np.ndarray:
    size = SAMPLES * options.length + 1
    return np.random.default_rng(0).integers(0, options.vocab_size or 32000, size, dtype=np.uint16)


def run_litgpt(turns: Turns, options: argparse.Namespace, folder: Path) -> None:
    import lightning
    import torch
    from litgpt import Config, pretrain
    from litgpt.args import EvalArgs, TrainArgs
    from litgpt.data import DataModule
    from torch.utils.data import DataLoader

    length = options.length
    samples = torch.from_numpy(random_tokens(options).astype(np.int32)).unfold(0, length + 1, length)

    def collate(rows: list[torch.Tensor]) -> torch.Tensor:
        turns()
        return torch.stack(rows)

    class RandomTokens(DataModule):
        def connect(self, **_: object) -> None:
            pass

        def train_dataloader(self) -> DataLoader:
            return DataLoader(samples, options.micro_batch, collate_fn=collate, drop_last=True)

        def val_dataloader(self) -> DataLoader:
            return DataLoader(samples, options.micro_batch)

    logger = lightning.fabric.loggers.TensorBoardLogger(folder)
    fabric = lightning.Fabric(devices=1, precision=options.peer_precision or options.precision, loggers=[logger])
    train = TrainArgs(
        global_batch_size=options.global_batch,
        micro_batch_size=options.micro_batch,
        max_seq_length=length,
        max_tokens=10**12,
        max_norm=1.0,
        save_interval=None,
    )
    unused = dict.fromkeys(("initial_checkpoint_dir", "tokenizer_dir", "tokenizer"))
    config = Config.from_name(options.model)
    pretrain.main(
        fabric, devices=1, seed=42, resume=False, config=config, data=RandomTokens(), out_dir=folder, train=train,
        eval=EvalArgs(interval=10**9), optimizer="AdamW", **unused,
    )  # fmt: skip


def overrides(options: argparse.Namespace, folder: Path) -> dict:
    return {
        "model_name": options.model,
        "devices": 1,
        "precision": options.precision,
        "compile": options.compile,
        "out_dir": folder / "run",
        "optim.name": options.optimizer,
        "train.global_batch_size": options.global_batch,
        "train.micro_batch_size": options.micro_batch,
        "train.max_seq_length": options.length,
        "train.max_steps": options.steps * (options.turns + 2),
        "train.lr_warmup_steps": 0,
    } | ({"model_config.vocab_size": options.vocab_size} if options.vocab_size else {})


def run_optimist(turns: Turns, options: argparse.Namespace, folder: Path) -> None:
    import optimist

    tokens = random_tokens(options).astype(np.int64)
    samples = np.lib.stride_tricks.sliding_window_view(tokens, options.length + 1)[:: options.length]

    class RandomTokens:
        def __len__(self) -> int:
            return len(samples)

        def batch(self, indices: list[int]) -> optimist.Batch:
            rows = samples[list(indices)]
            return optimist.Batch(rows[:, :-1], rows[:, 1:], rows[:, 1:].size)

    optimist.keep_freed_memory()  # as the command does
    args = optimist.load_config("pretrain", overrides=overrides(options, folder) | options.also)
    optimist.pretrain(args, dataset=RandomTokens(), callbacks=[turns.as_callback()])


def run_release(turns: Turns, options: argparse.Namespace, folder: Path) -> None:
    archive = folder / "release.zip"
    subprocess.run(["git", "archive", "-o", archive, options.release], cwd=Path(__file__).parents[2], check=True)
    shutil.unpack_archive(archive, folder / "code")
    sys.path.insert(0, str(folder / "code"))
    import optimist

    assert Path(optimist.__file__).is_relative_to(folder), "this checkout was imported, not the release"
    run_optimist(turns, options, folder)


def large_products_flops() -> float:
    import torch

    matrix, seconds = torch.randn(2048, 2048), []
    for _ in range(5):
        started = time.perf_counter()
        matrix @ matrix
        seconds.append(time.perf_counter() - started)
    return 2 * len(matrix) ** 3 / np.median(seconds)


def print_utilization(options: argparse.Namespace, tokens_per_s: float, products: list[float]) -> None:
    import torch

    from optimist.distributed.topology import GPUS
    from optimist.interfaces import Batch
    from optimist.model.native.catalog import named_fields
    from optimist.model.native.config import make_config
    from optimist.model.native.spec import empty_model

    model = empty_model(make_config(named_fields(options.model)), options.length)
    ids = np.zeros((1, options.length), np.int64)
    flops = tokens_per_s * model.flops(Batch(ids, ids, ids.size)) / ids.size
    if products:
        product = np.median(products)
        print(f"Model GFLOP/s: {flops / 1e9:.0f}, or {flops / product:.0%} of a large product's {product / 1e9:.0f}")
    elif gpu := next((gpu for name, gpu in GPUS.items() if name in torch.cuda.get_device_name().lower()), None):
        print(f"Model TFLOP/s: {flops / 1e12:.0f}, an MFU of {flops / gpu.peak_flops(options.precision):.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--model", default="pythia-14m", help="a litgpt model")
    parser.add_argument("--compile", default="auto", type=yaml.safe_load, help="Optimist's; litgpt always compiles")
    parser.add_argument("--optimizer", default="adamw", help="Optimist's; litgpt always takes AdamW")
    parser.add_argument("--peer-precision", help="litgpt's, where it is faster at another")
    parser.add_argument("--also", type=yaml.safe_load, default={}, help="Optimist's options, as in '{kernel: triton}'")
    parser.add_argument("--length", type=int, default=256, help="tokens a sample")
    parser.add_argument("--release", metavar="COMMIT", help="takes that Optimist, from 212bcfb on, as the peer")
    parser.add_argument("--vocab-size", type=int, help="with --release, for a model that states none")
    options = parse(parser)
    if options.vocab_size and not options.release:
        parser.error("--vocab-size needs --release")
    if options.release:
        compare(run_release, run_optimist, options, "tokens_per_s", options.length, peer_name="release")
        return
    products: list[float] = []

    def time_a_product() -> None:
        import torch

        if not torch.cuda.is_available():
            products.append(large_products_flops())

    tokens_per_s = compare(run_litgpt, run_optimist, options, "tokens_per_s", options.length, time_a_product)
    print_utilization(options, tokens_per_s, products)


if __name__ == "__main__":
    main()
