"""Resolves the settings that are `auto`: the strategy, the micro-batch size, what to compile, and the kernel."""

import math
from dataclasses import dataclass

from args import RunArgs, UsageError
from optim.fusion import missing_compiler
from optim.products import has_onednn
from optimist.checkpoint.records import AutoSettings
from optimist.kernels import avx2_loss
from optimist.planning.memory import MemoryModel, Sharding
from optimist.utils import console, cpu

# The work, per device, from which compiling repays its own time.
MIN_PARAMETER_UPDATES_TO_FUSE = 1e9
MIN_FLOPS_TO_COMPILE = {"cpu": float("inf"), "cuda": 1e16}
MIN_FLOPS_FOR_AVX2 = 1e12
_NEEDS = {
    "onednn": "a CPU run, and a torch that was built with oneDNN",
    "avx2": "a run on a CPU with AVX2, and a C++ compiler with OpenMP",
    "triton": "a CUDA GPU",
}


@dataclass(frozen=True)
class AutoDecision:
    settings: AutoSettings
    sharding: Sharding
    needs_probe: bool
    """Whether the micro-batch size is an estimate that timing on the GPU should replace."""
    total_flops: float = 0.0


def resolve_auto_settings(
    memory: MemoryModel, *, total_steps: int, total_flops: float, may_shard: bool, saved: AutoSettings | None
) -> AutoDecision:
    """`saved` is what the run chose before it was resumed. It holds as long as the topology is the same."""
    args, topology = memory.args, memory.topology
    narrow_flops = total_flops if memory.model.width <= avx2_loss.WIDEST else 0
    kernel = select_kernel(args, topology.accelerator, memory.precision, saved.kernel if saved else None, narrow_flops)
    saved = saved if saved and saved.topology == topology else None
    sharding = memory.select_sharding(may_shard)
    if saved and may_shard and args.strategy == "auto" and saved.strategy != sharding.strategy:
        sharding = Sharding(saved.strategy, saved.shard_size, "as before the run was resumed")

    gpu_bytes = memory.device_bytes if topology.accelerator == "cuda" else None
    stated_size = args.train.micro_batch_size
    needs_probe = False
    basis = [stated_size, args.train.activation_checkpointing, memory.precision, sharding.shard_size, gpu_bytes]
    if stated_size != "auto":
        micro_batch_size = stated_size
    elif saved and saved.micro_batch_basis == basis:
        micro_batch_size = saved.micro_batch_size
    else:
        micro_batch_size = memory.largest_micro_batch(sharding.shard_size)
        # One micro-batch says nothing about a full pipeline.
        needs_probe = gpu_bytes is not None and topology.pipeline_parallel == 1

    absent_compiler = missing_compiler() if args.compile and topology.accelerator != "mps" else None
    if absent_compiler:
        console.warn(f"there is no C++ compiler ({absent_compiler}), so nothing is compiled and long runs are slower.")
        compile_blocks = fuse_optimizer = False
    elif args.compile != "auto":
        compile_blocks = fuse_optimizer = args.compile
    elif topology.accelerator == "mps":  # torch.compile is experimental there
        compile_blocks = fuse_optimizer = False
    elif saved:
        compile_blocks = saved.compile_blocks
        fuse_optimizer = saved.fuse_optimizer
    else:
        compile_blocks = total_flops / topology.ranks >= MIN_FLOPS_TO_COMPILE[topology.accelerator]
        fuse_optimizer = memory.model.trainable * total_steps >= MIN_PARAMETER_UPDATES_TO_FUSE

    # Fused layers round differently, so a run that started without them stays so.
    fuse_layers = _may_fuse_layers(memory) and not compile_blocks and (saved is None or saved.fuse_layers)

    settings = AutoSettings(
        topology,
        sharding.strategy,
        sharding.shard_size,
        micro_batch_size,
        basis,
        compile_blocks,
        fuse_optimizer,
        fuse_layers,
        kernel,
    )
    return AutoDecision(settings, sharding, needs_probe, total_flops)


def select_kernel(args: RunArgs, accelerator: str, precision: str, saved: str | None, flops: float = math.inf) -> str:
    """Kernels round differently, so a resumed run keeps its own wherever that can run."""

    def can_run(kernel: str) -> bool:
        if kernel in ("onednn", "avx2"):
            return accelerator == "cpu" and (has_onednn() if kernel == "onednn" else avx2_loss.library() is not None)
        return kernel == "torch" or accelerator == "cuda"

    if args.kernel != "auto":
        if not can_run(args.kernel):
            raise UsageError(f"kernel {args.kernel} needs {_NEEDS[args.kernel]}. Use --kernel auto.", "kernel")
        return args.kernel
    if saved:
        wanted = saved
    elif cpu.has_bf16() if precision.startswith("bf16") else cpu.is_amd_with_avx512():
        wanted = "onednn"
    else:
        suits_avx2 = precision == "32-true" and not cpu.features().get("avx512_f") and flops >= MIN_FLOPS_FOR_AVX2
        wanted = "avx2" if suits_avx2 else "torch"
    return wanted if can_run(wanted) else "torch"


def _may_fuse_layers(memory: MemoryModel) -> bool:
    is_fp32_on_cpu = memory.topology.accelerator == "cpu" and memory.precision == "32-true"
    return is_fp32_on_cpu and memory.args.kernel != "torch" and memory.args.tensor_parallel == 1
