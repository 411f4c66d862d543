"""`optimist plan`'s memory estimate beside the measured peak of tensor memory, and a rank's state under FSDP."""

import argparse
import contextlib
import itertools
import subprocess
import sys
import tempfile
from collections.abc import Iterator

import torch

from optimist import console
from optimist.checkpoint.resume import claimed_folder
from optimist.config.parse import parse
from optimist.distributed.launch import launched
from optimist.planning.forecast import forecast
from optimist.train.trainer import Loop
from pretrain import build_task

MODELS = {
    "optimist-tiny, oftrl": "--optim.name oftrl --model_config.n_layer 6 --train.max_seq_length 256 "
    "--train.micro_batch_size 8",
    "pythia-70m, omuon": "--model_name pythia-70m --train.max_seq_length 128 --train.global_batch_size 4",
    "pythia-14m, adamw": "--model_name pythia-14m --optim.name adamw --train.max_seq_length 256",
    "opt-125m cut to 4 layers, recomputed": "--model_name opt-125m --model_config.n_layer 4 --optim.name adamw "
    "--train.max_seq_length 128 --train.micro_batch_size 2 --train.global_batch_size 4 "
    "--train.activation_checkpointing",
}
COMMON = "--devices 1 --train.global_batch_size 16 --train.max_steps 2 --compile false --logger_name none"
SHARDED = "--model_name pythia-14m --train.max_seq_length 32 --devices 2 --accelerator cpu --strategy"


@contextlib.contextmanager
def assembled(flags: str) -> Iterator[Loop]:
    with tempfile.TemporaryDirectory() as folder, console.muted():
        args = parse([*f"{COMMON} {flags}".split(), "--out_dir", folder])
        with launched(args) as fabric, claimed_folder(fabric, args, "pretrain") as run_folder:
            yield Loop(fabric, args, run_folder, build_task(args, run_folder)[2])


def measured_peak(flags: str) -> int:
    """On a CPU, by adding up the allocations that torch's profiler records."""
    profiler = torch.profiler.profile(profile_memory=True, activities=[torch.profiler.ProfilerActivity.CPU])
    on_gpu = torch.cuda.is_available()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    with contextlib.nullcontext() if on_gpu else profiler, assembled(flags) as loop:
        for _ in range(2):  # the second has the optimizer's state
            loop.stepper.step()
    if on_gpu:
        return torch.cuda.max_memory_allocated()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def print_held_state(strategy: str) -> None:
    with assembled(f"{SHARDED} {strategy}") as loop:
        stepper = loop.stepper
        stepper.step()
        stepper.passes.gradient(stepper.stream, range(2))
        params, states = stepper.optimizer.params, stepper.optimizer.inner.state.values()
        tensors = [*params, *(param.grad for param in params), *(value for state in states for value in state.values())]
        storages = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors if torch.is_tensor(t)}
        if loop.fabric.is_global_zero:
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
        estimate = forecast(args, "h100", 0.4, None, []).figures["memory_gb_per_device"] * 1e3
        peak = measured_peak(flags) / 1e6
        print(f"{name:<40}estimate {estimate:7.0f} MB, measured {peak:7.0f} MB, {estimate / peak - 1:+.0%}", flush=True)
    for strategy in ("ddp", "fsdp"):
        subprocess.run([sys.executable, __file__, "--held-state", strategy], check=True)


if __name__ == "__main__":
    main()
