"""`optimist plan`'s memory estimate beside the measured peak of tensor memory, and a rank's state under FSDP."""

import argparse
import contextlib
import itertools
import subprocess
import sys
import tempfile
from collections.abc import Iterator

import torch

import optimist
from optimist.config.parse import parse
from optimist.utils import console
from pretrain import load_model_and_data

MODELS = {
    "optimist-tiny, oftrl": "--optim.name oftrl --model_config.n_layer 6 --train.max_seq_length 256 "
    "--train.micro_batch_size 8",
    "pythia-70m, omuon": "--model_name pythia-70m --train.max_seq_length 128 --train.global_batch_size 4",
    "pythia-14m, adamw": "--model_name pythia-14m --optim.name adamw --train.max_seq_length 256",
    "opt-125m cut to 4 layers, activation checkpointing": "--model_name opt-125m --model_config.n_layer 4 "
    "--optim.name adamw --train.max_seq_length 128 --train.micro_batch_size 2 --train.global_batch_size 4 "
    "--train.activation_checkpointing",
}
COMMON = "--devices 1 --train.global_batch_size 16 --train.max_steps 2 --compile false --logger_name none"
COMMON += " --data.built_in true"
SHARDED = "--model_name pythia-14m --train.max_seq_length 32 --devices 2 --accelerator cpu --strategy"


@contextlib.contextmanager
def built_trainer(flags: str) -> Iterator[optimist.Trainer]:
    """For calling `train_step` without the loop around it."""
    with tempfile.TemporaryDirectory() as folder, console.muted():
        args = parse([*f"{COMMON} {flags}".split(), "--out_dir", folder])
        with optimist.start_run(args, "pretrain") as run:
            yield optimist.Trainer(run, *load_model_and_data(args, None))


def measured_peak(flags: str) -> int:
    """On a CPU, by adding up the allocations that torch's profiler records."""
    profiler = torch.profiler.profile(profile_memory=True, activities=[torch.profiler.ProfilerActivity.CPU])
    on_gpu = torch.cuda.is_available()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    with contextlib.nullcontext() if on_gpu else profiler, built_trainer(flags) as trainer:
        for _ in range(2):  # the second has the optimizer's state
            trainer.train_step()
    if on_gpu:
        return torch.cuda.max_memory_allocated()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def print_held_state(strategy: str) -> None:
    with built_trainer(f"{SHARDED} {strategy}") as trainer:
        trainer.train_step()
        trainer.compute_gradients(trainer.sampler, range(2), batch_size=2)
        params, states = trainer.parameters.values(), trainer.optimizer.state.values()
        tensors = [*params, *(param.grad for param in params), *(value for state in states for value in state.values())]
        storages = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors if torch.is_tensor(t)}
        if trainer.fabric.is_global_zero:
            print(
                f"{strategy} on 2 ranks: {sum(storages.values()) / 1e6:.1f} MB of weights, gradients and state a rank"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--held-state", choices=["ddp", "fsdp"], help="measures only that, on two CPU processes")
    if strategy := parser.parse_args().held_state:
        return print_held_state(strategy)
    accelerator = "cuda" if torch.cuda.is_available() else "cpu"
    for name, flags in MODELS.items():
        args = parse(f"{COMMON} {flags} --accelerator {accelerator}".split())
        estimate = optimist.plan(args).figures["memory_gb_per_device"] * 1e3
        peak = measured_peak(flags) / 1e6
        print(f"{name:<52}estimate {estimate:7.0f} MB, measured {peak:7.0f} MB, {estimate / peak - 1:+.0%}", flush=True)
    for strategy in ("ddp", "fsdp"):
        subprocess.run([sys.executable, __file__, "--held-state", strategy], check=True)


if __name__ == "__main__":
    main()
