"""Throughput, memory and model FLOP utilization."""

import sys
import time
import warnings

import psutil
import torch
from lightning.fabric.utilities.throughput import get_available_flops

from optimist.callbacks.base import Callback, TrainerView
from optimist.distributed.topology import GPUS
from optimist.interfaces import Metrics


class Throughput(Callback):
    """Times the steps alone, without validation and saving.

    It does not wait for a GPU, whose optimizer step therefore counts toward the next step.
    """

    peak_flops = 0

    def on_train_start(self, trainer: TrainerView) -> None:
        fabric = trainer.fabric
        if fabric.device.type == "cuda":
            with warnings.catch_warnings(action="ignore"):  # an unknown GPU just has no MFU
                peak = get_available_flops(fabric.device, trainer.strategy.compute_dtype) or 0
            if "H200" in torch.cuda.get_device_name(fabric.device):  # Lightning's figure for it counts sparsity
                peak = int(GPUS["h200"].peak_flops(fabric.strategy.precision.precision))
            self.peak_flops = peak * fabric.world_size

    def on_step_start(self, trainer: TrainerView) -> None:
        self.started = time.perf_counter()
        self.tokens_before = trainer.state.tokens

    def on_step_end(self, trainer: TrainerView, metrics: Metrics) -> None:
        device = trainer.fabric.device
        seconds = time.perf_counter() - self.started
        metrics["tokens_per_s"] = (trainer.state.tokens - self.tokens_before) / seconds
        metrics["step_time_s"] = seconds
        metrics["memory_gb"] = peak_memory(device) / 1e9
        if self.peak_flops:
            metrics["mfu"] = trainer.step_flops / seconds / self.peak_flops


def peak_memory(device: torch.device) -> int:
    """Bytes: of tensors on a GPU, and of the whole process on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if device.type == "mps":  # it records no peak, but its allocator keeps what it has taken
        return torch.mps.driver_allocated_memory()
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
