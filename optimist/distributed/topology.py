"""Which devices a run gets, and the GPUs that one can be planned for. torch is imported only where it is needed."""

from typing import NamedTuple

import psutil

from args import RunArgs, UsageError
from optimist.distributed.cluster import launcher_job
from optimist.distributed.dims import ParallelDims


class Topology(NamedTuple):
    accelerator: str
    devices: int
    nodes: int
    tensor_parallel: int = 1
    pipeline_parallel: int = 1
    context_parallel: int = 1

    @property
    def ranks(self) -> int:
        return self.devices * self.nodes

    @property
    def dims(self) -> ParallelDims:
        return ParallelDims.from_ranks(self.ranks, self.tensor_parallel, self.pipeline_parallel, self.context_parallel)

    @property
    def data_ranks(self) -> int:
        return self.dims.data

    def validate(self, args: RunArgs) -> "Topology":
        if args.accelerator == "mps":
            _check_mps_options(args, self.ranks)
        args.check_ranks(self.ranks)
        return self


def _check_mps_options(args: RunArgs, ranks: int) -> None:
    optim = args.optim
    quantize = getattr(args, "quantize", None)
    if ranks > 1:
        raise UsageError(f"accelerator mps runs on one device, but devices x num_nodes is {ranks}.", "devices")
    one_device = "it runs on one device"
    no_bitsandbytes = "Optimist uses bitsandbytes only on CUDA and CPUs"
    is_8bit_optimizer = optim.name == "adamw8bit" or str(optim.name).startswith("bitsandbytes.")
    for option, value, is_refused, reason in (
        ("strategy", args.strategy, args.strategy not in ("auto", "ddp"), one_device),
        ("tensor_parallel", args.tensor_parallel, args.tensor_parallel > 1, one_device),
        ("quantize", quantize, quantize is not None, no_bitsandbytes),
        ("optim.state_bits", optim.state_bits, optim.state_bits == 8, no_bitsandbytes),
        ("optim.name", optim.name, is_8bit_optimizer, no_bitsandbytes),
        ("compile", "true", args.compile is True, "torch.compile is experimental there"),
        ("deterministic", "true", args.deterministic, "torch lacks deterministic kernels for it"),
    ):
        if is_refused:
            raise UsageError(f"accelerator mps cannot take {option} {value}: {reason}. Leave one out.", option)


def _check_mps_is_available() -> None:
    from lightning.fabric.accelerators import MPSAccelerator

    if not MPSAccelerator.is_available():
        raise UsageError(
            "accelerator is mps, but this machine has no MPS device. It takes a Mac with Apple silicon, and an arm64 "
            "Python. Use --accelerator auto.",
            "accelerator",
        )


def count_gpus() -> int:
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def default_precision(accelerator: str) -> str:
    """16 bits on any GPU that has tensor cores. Those before Ampere have only fp16."""
    import torch

    generation = torch.cuda.get_device_capability()[0] if accelerator == "cuda" else 0
    return "bf16-mixed" if generation >= 8 else "16-mixed" if generation == 7 else "32-true"


def device_memory(topology: Topology) -> float:
    """In bytes. CPU processes share their machine's."""
    if topology.accelerator == "cpu":
        return psutil.virtual_memory().total / topology.devices
    import torch

    if topology.accelerator == "mps":
        return torch.mps.recommended_max_memory()
    return torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory


def find_topology(args: RunArgs) -> Topology:
    gpus = 0 if args.accelerator in ("cpu", "mps") else count_gpus()
    if args.accelerator == "cuda" and not gpus:
        raise UsageError("accelerator is cuda, but torch finds no GPU. Use --accelerator cpu.", "accelerator")
    devices = max(1, gpus) if args.devices == "auto" else args.devices
    nodes = args.num_nodes
    job = launcher_job()
    if job:
        launcher, per_node, ranks = job
        if args.devices not in ("auto", per_node) or nodes not in (1, ranks // per_node):
            raise UsageError(
                f"{launcher} started {ranks} processes, {per_node} per node. "
                f"Say so with --devices {per_node} --num_nodes {ranks // per_node}."
                + (" To run this one alone: env -u SLURM_NTASKS optimist ..." if launcher == "srun" else "")
            )
        devices, nodes = per_node, ranks // per_node
    if devices > gpus > 0:
        raise UsageError(f"devices is {devices}, but this machine has {gpus} GPUs.", "devices")
    if args.accelerator == "mps":
        topology = Topology("mps", devices, nodes).validate(args)
        _check_mps_is_available()
        return topology
    accelerator = "cuda" if gpus else "cpu"
    return Topology(accelerator, devices, nodes, *args.parallel_sizes()).validate(args)


class GPU(NamedTuple):
    gigabytes: int
    fp32_teraflops: float
    half_teraflops: float
    has_bf16: bool = True

    def peak_flops(self, precision: str) -> float:
        return 1e12 * (self.fp32_teraflops if precision == "32-true" else self.half_teraflops)


# The peaks are dense, without the sparsity that data sheets count double.
# They are those in Lightning's throughput table, but for the H200, which has the H100's.
GPUS = {
    "h100": GPU(80, 66.9, 989.4),
    "h200": GPU(140, 66.9, 989.4),
    "a100": GPU(80, 19.5, 312),
    "a100-40gb": GPU(40, 19.5, 312),
    "a10g": GPU(22, 31.2, 125),
    "l4": GPU(22, 30.3, 121),
    "t4": GPU(15, 8.1, 65, has_bf16=False),
}
