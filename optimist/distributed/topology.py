"""Which devices a run gets, and the GPUs that one can be planned for. torch is imported only where it is needed."""

import os
from typing import NamedTuple

import psutil

from args import RunArgs, UsageError

FIRST_SPECIAL_SLURM_STEP = 0xFFFFFFF0


class Topology(NamedTuple):
    accelerator: str
    devices: int
    nodes: int
    tensor_parallel: int = 1

    @property
    def ranks(self) -> int:
        return self.devices * self.nodes

    @property
    def data_ranks(self) -> int:
        return self.ranks // self.tensor_parallel

    def validate(self, args: RunArgs) -> "Topology":
        args.check_ranks(self.ranks)
        return self


def count_gpus() -> int:
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def device_memory(topology: Topology) -> float:
    """In bytes. CPU processes share their machine's."""
    if topology.accelerator == "cpu":
        return psutil.virtual_memory().total / topology.devices
    import torch

    return torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory


def launcher_job() -> tuple[str, int, int] | None:
    """The launcher that started this run's processes, their number per node, and their total."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return "torchrun", int(os.environ["LOCAL_WORLD_SIZE"]), int(os.environ["WORLD_SIZE"])
    # A batch script and an interactive shell have the job's variables too, but no step's.
    is_step = int(os.environ.get("SLURM_STEP_ID", FIRST_SPECIAL_SLURM_STEP)) < FIRST_SPECIAL_SLURM_STEP
    is_shell = os.environ.get("SLURM_JOB_NAME") in ("bash", "interactive")
    tasks, nodes = int(os.environ.get("SLURM_NTASKS", 1)), int(os.environ.get("SLURM_NNODES", 1))
    if not is_step or is_shell or tasks == 1:
        return None
    if tasks % nodes:
        raise UsageError(
            f"srun started {tasks} tasks on {nodes} nodes. Give each node the same number: --ntasks-per-node."
        )
    return "srun", tasks // nodes, tasks


def find_topology(args: RunArgs) -> Topology:
    gpus = 0 if args.accelerator == "cpu" else count_gpus()
    if args.accelerator == "cuda" and not gpus:
        raise UsageError("accelerator is cuda, but torch finds no GPU. Use --accelerator cpu.", "accelerator")
    devices, nodes = max(1, gpus) if args.devices == "auto" else args.devices, args.num_nodes
    if job := launcher_job():
        launcher, per_node, ranks = job
        if args.devices not in ("auto", per_node) or nodes not in (1, ranks // per_node):
            raise UsageError(
                f"{launcher} started {ranks} processes, {per_node} per node. "
                f"Say so with --devices {per_node} --num_nodes {ranks // per_node}."
            )
        devices, nodes = per_node, ranks // per_node
    if devices > gpus > 0:
        raise UsageError(f"devices is {devices}, but this machine has {gpus} GPUs.", "devices")
    return Topology("cuda" if gpus else "cpu", devices, nodes, args.tensor_parallel).validate(args)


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
