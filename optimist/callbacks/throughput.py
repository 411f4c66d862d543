"""Throughput, memory and model FLOP utilization."""

import sys
import time
import warnings

import psutil
import torch
from lightning.fabric import Fabric
from lightning.fabric.utilities.throughput import get_available_flops

from optimist.distributed.data_parallel import compute_dtype
from optimist.distributed.topology import GPUS


class Throughput:
    """Times the steps alone, without validation and saving."""

    def __init__(self, fabric: Fabric, flops_per_token: int) -> None:
        self.device, self.flops_per_token = fabric.device, flops_per_token
        self.peak_flops = None
        if self.device.type == "cuda":
            with warnings.catch_warnings(action="ignore"):  # an unknown GPU just has no MFU
                peak = get_available_flops(self.device, compute_dtype(fabric)) or 0
            if "H200" in torch.cuda.get_device_name(self.device):  # Lightning's figure for it counts sparsity
                peak = int(GPUS["h200"].peak_flops(fabric.strategy.precision.precision))
            self.peak_flops = peak * fabric.world_size

    def start(self) -> None:
        self.started = time.perf_counter()

    def stop(self, tokens: int, passes_per_token: float) -> dict[str, float]:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        seconds = time.perf_counter() - self.started
        metrics = {
            "tokens_per_s": tokens / seconds,
            "step_time_s": seconds,
            "memory_gb": peak_memory(self.device) / 1e9,
        }
        if self.peak_flops:
            metrics["mfu"] = tokens / seconds * passes_per_token * self.flops_per_token / self.peak_flops
        return metrics


def peak_memory(device: torch.device) -> int:
    """Bytes: of tensors on a GPU, and of the whole process on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
