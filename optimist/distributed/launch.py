"""Starts a run's processes, and ends them all when one fails."""

import ctypes
import inspect
import logging
import os
import platform
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.fabric import Fabric
from lightning.fabric.plugins import MixedPrecision
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.fabric.strategies import DDPStrategy

from args import RunArgs, UsageError
from optimist import console
from optimist.distributed.collectives import patience
from optimist.distributed.topology import Topology, find_topology, launcher_job
from optimist.engine import out_of_memory
from optimist.engine.watchdog import abort, die_with_the_launcher
from optimist.errors import RunError


@contextmanager
def launched(args: RunArgs) -> Iterator[Fabric]:
    """Yields this process's Fabric. A `UsageError` or `RunError` must be raised on all ranks: see `together`."""
    layout = find_topology(args)
    if layout.nodes > 1 and not launcher_job() and "MASTER_ADDR" not in os.environ:
        raise UsageError(
            f"num_nodes is {layout.nodes}, but no launcher started this. Use torchrun or srun, or --num_nodes 1."
        )
    logging.getLogger("lightning.fabric").setLevel(logging.WARNING)
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    logging.getLogger("torch.distributed.tensor._redistribute").setLevel(logging.ERROR)  # advice for torch's authors
    if layout.accelerator == "cpu":
        keep_freed_memory()
    elif args.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)

    fabric = _fabric(args, layout)
    if layout.ranks > 1:
        die_with_the_launcher()
    fabric.launch()
    if fabric.world_size != layout.ranks:
        raise UsageError(f"the job has {fabric.world_size} processes, but devices x num_nodes is {layout.ranks}.")
    try:
        with console.muted(not fabric.is_global_zero):
            yield fabric
    except (UsageError, RunError):
        if fabric.is_global_zero:
            raise
        # Rank 0 reports it. If another rank exits non-zero, Fabric kills rank 0 before it can.
        raise SystemExit(0) from None
    except (Exception, KeyboardInterrupt) as error:
        advice = out_of_memory.advice(args, layout.ranks) if out_of_memory.is_out_of_memory(error) else None
        if layout.ranks > 1:
            failed = f"rank {fabric.global_rank} failed, or lost another rank. Go on with --resume auto."
            abort(advice or f"{failed}\n{traceback.format_exc()}")
        if advice:
            raise RunError(advice) from error
        raise
    finally:
        if layout.ranks > 1 and torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()


def _fabric(args: RunArgs, layout: Topology) -> Fabric:
    has_bf16 = layout.accelerator == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    precision: Any = args.precision or ("bf16-mixed" if has_bf16 else "32-true")
    plugins: list[Any] = []
    if precision == "16-mixed":
        # The step keeps the loss scale: torch's has no floor, and cannot span a lookahead's two passes.
        no_scaler = torch.amp.GradScaler(layout.accelerator, enabled=False)
        precision, plugins = None, [MixedPrecision("16-mixed", layout.accelerator, no_scaler)]
    if "SLURM_NTASKS" in os.environ and launcher_job():
        os.environ.setdefault("SLURM_NTASKS_PER_NODE", str(layout.devices))  # Fabric refuses --ntasks alone
    elif "SLURM_NTASKS" in os.environ:  # Fabric would expect SLURM to have started every process
        plugins.append(LightningEnvironment())
    fabric = Fabric(
        accelerator=layout.accelerator,
        strategy=_ddp(args) if layout.ranks > 1 else "auto",
        devices=layout.devices,
        num_nodes=layout.nodes,
        precision=precision,
        plugins=plugins,
    )
    try:
        if environment := getattr(fabric.strategy, "cluster_environment", None):
            environment.validate_settings(layout.devices, layout.nodes)
    except ValueError as error:
        raise UsageError(f"devices and num_nodes do not match the job: {error}") from error
    return fabric


def _ddp(args: RunArgs) -> DDPStrategy:
    # No buffer changes in training, and sending them would make every forward pass a collective.
    known = inspect.signature(torch.nn.parallel.DistributedDataParallel).parameters
    options: dict[str, Any] = {
        "forward_sync_buffers" if "forward_sync_buffers" in known else "broadcast_buffers": False
    }
    backend = "gloo" if args.strategy == "federated" else None  # one participant may have a GPU, and another none
    return DDPStrategy(timeout=patience(args), process_group_backend=backend, **options)


def keep_freed_memory() -> None:
    """glibc returns large blocks to the system when they are freed, and every step then faults them in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**31 - 1)
        libc.mallopt(mmap_max, 0)
