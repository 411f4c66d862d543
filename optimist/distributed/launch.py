"""Starts a run's processes, and ends them all when one fails."""

import gc
import inspect
import os
import sys
import time
import traceback
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from lightning.fabric.plugins import MixedPrecision
from lightning.fabric.plugins.environments import SLURMEnvironment
from lightning.fabric.plugins.environments.lightning import LightningEnvironment, find_free_network_port
from lightning.fabric.strategies import DDPStrategy

from args import RunArgs, UsageError
from optimist.distributed.cluster import launcher_job, may_be_restarted, reporting_a_long_wait, select_gloo_interface
from optimist.distributed.collectives import collective_timeout
from optimist.distributed.topology import Topology, default_precision, find_topology
from optimist.distributed.watchdog import abort, exit_with_launcher, kill_other_ranks
from optimist.errors import ALSO_ON_RANK_0, RankError, RunError
from optimist.utils import console
from optimist.utils.process import preserve_process_state

_RANK_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "NODE_RANK", "LOCAL_RANK", "WORLD_SIZE", "OPTIMIST_LAUNCHER_PID")


@dataclass
class _Job:
    """The processes that all run this script. They outlive a run, so the script's next run must find them again."""

    variables: dict[str, str]
    store: Any
    rank: int
    world_size: int
    runs: int = 0
    last_group: Any = None


_job: _Job | None = None


@contextmanager
def launch(args: RunArgs, backend: str | None = None) -> Iterator[Fabric]:
    """Yields this process's Fabric. A `UsageError` or `RunError` must be raised on all ranks: see `sync_errors`."""
    topology = find_topology(args)
    if topology.nodes > 1 and not launcher_job() and "MASTER_ADDR" not in os.environ:
        raise UsageError(
            f"num_nodes is {topology.nodes}, but no launcher started this. Use torchrun or srun, or --num_nodes 1."
        )
    # Fabric starts the other ranks by running the script again, and a notebook has no script.
    has_launcher = launcher_job() or "LOCAL_RANK" in os.environ
    has_script = os.path.isfile(getattr(sys.modules["__main__"], "__file__", ""))
    forks = topology.ranks > 1 and not has_launcher and not has_script

    with preserve_process_state(), _fork_ranks(topology) if forks else nullcontext():
        if args.deterministic and topology.accelerator == "cuda":
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)
        with _connect(args, topology, backend, forks) as fabric, console.muted(not fabric.is_global_zero):
            try:
                yield fabric
            except (Exception, KeyboardInterrupt) as error:
                if isinstance(error, UsageError | RunError) and not isinstance(error, RankError):
                    if not fabric.is_global_zero:
                        error.add_note(ALSO_ON_RANK_0)
                    raise
                advice = _memory_advice(args, topology.ranks) if is_out_of_memory(error) else None
                if topology.ranks > 1 and not (forks and fabric.is_global_zero):
                    if isinstance(error, RankError):
                        abort(f"on rank {fabric.global_rank}, {error}")
                    failed = f"rank {fabric.global_rank} failed, or lost another rank. Continue with --resume auto."
                    abort(advice or f"{failed}\n{traceback.format_exc()}")
                if forks:
                    kill_other_ranks()
                if advice:
                    raise RunError(advice) from error
                raise


@contextmanager
def _connect(args: RunArgs, topology: Topology, backend: str | None, is_forked: bool) -> Iterator[Fabric]:
    """Creates the process group and destroys it again, unless the caller has one."""
    global _job
    owns_group = topology.ranks > 1 and not dist.is_initialized()
    if owns_group and _job:
        _rejoin(_job, args, topology, backend)
    fabric = _make_fabric(args, topology, backend, is_forked)
    if topology.ranks > 1 and not _job:
        exit_with_launcher()
    environment = getattr(fabric.strategy, "cluster_environment", None) if topology.nodes > 1 else None
    if environment:
        select_gloo_interface(environment.main_address)
    with reporting_a_long_wait():
        if owns_group and not _job and may_be_restarted() and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            rank = int(os.environ["RANK"])
            _init_group(_store_of_this_attempt(args, rank, topology.ranks), rank, args, topology, backend)
        fabric.launch()
    if owns_group and not (_job or is_forked):
        variables = {name: os.environ[name] for name in _RANK_VARIABLES if name in os.environ}
        _job = _Job(variables, dist.distributed_c10d._get_default_store(), fabric.global_rank, fabric.world_size)
    try:
        if fabric.world_size != topology.ranks:
            raise UsageError(f"the job has {fabric.world_size} processes, but devices x num_nodes is {topology.ranks}.")
        yield fabric
    finally:
        if owns_group and dist.is_initialized():
            if _job:
                # Otherwise DDP frees the group while it holds the GIL, which a gloo thread may still be waiting for.
                _job.last_group = dist.group.WORLD
            dist.destroy_process_group()


def _rejoin(job: _Job, args: RunArgs, topology: Topology, backend: str | None) -> None:
    if job.world_size != topology.ranks:
        raise UsageError(f"this script has {job.world_size} processes, but devices x num_nodes is {topology.ranks}.")
    os.environ.update(job.variables)
    job.runs += 1
    store = dist.PrefixStore(f"run-{job.runs}", job.store)  # or ranks would find the last group's addresses
    _init_group(store, job.rank, args, topology, backend)


def _init_group(store: Any, rank: int, args: RunArgs, topology: Topology, backend: str | None) -> None:
    backend = backend or ("nccl" if topology.accelerator == "cuda" else "gloo")
    timeout = collective_timeout(args)
    dist.init_process_group(backend, store=store, rank=rank, world_size=topology.ranks, timeout=timeout)


def _store_of_this_attempt(args: RunArgs, rank: int, ranks: int) -> Any:
    """torchrun's store outlives a restart, so ranks would find the addresses of dead ones in it, and hang.

    Each node counts its own restarts, so rank 0 makes up a prefix instead. It answers each rank under a name which that
    rank has made up, and goes on answering until all have confirmed, since the first names that it reads may be old.
    """
    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    store = dist.TCPStore(*address, timeout=collective_timeout(args))
    own = uuid.uuid4().hex
    if rank:
        store.set(f"name-of-rank-{rank}", own)
        prefix = store.get(f"answer-to-{own}").decode()
        store.add(f"confirmed-{prefix}", 1)
        return dist.PrefixStore(prefix, store)
    deadline = time.monotonic() + collective_timeout(args).total_seconds()
    while store.add(f"confirmed-{own}", 0) < ranks - 1:
        if time.monotonic() > deadline:
            raise RunError("the other ranks did not start.")
        for other in range(1, ranks):
            store.set(f"answer-to-{store.get(f'name-of-rank-{other}').decode()}", own)
        time.sleep(0.1)
    return dist.PrefixStore(own, store)


@contextmanager
def _fork_ranks(topology: Topology) -> Iterator[None]:
    """Copies of this process run the block as the other ranks, and exit at its end."""
    if not hasattr(os, "fork") or topology.nodes > 1 or torch.cuda.is_initialized():
        raise UsageError(
            "a notebook starts its ranks by forking, which needs a single node and a kernel that has not used CUDA. "
            "Restart the kernel, run this as a script, or set devices to 1."
        )
    exit_with_launcher()
    torch.set_num_threads(1)  # a forked process would hang in the thread pools that it inherits
    os.environ.update(OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false", LOCAL_RANK="0")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(find_free_network_port()))
    sys.stdout.flush()
    gc.collect()  # a copy could not free an earlier run's process group, whose threads it does not have
    children = []
    for rank in range(1, topology.ranks):
        pid = os.fork()
        if pid:
            children.append(pid)
            continue
        os.environ["LOCAL_RANK"] = str(rank)
        try:
            yield
        finally:
            os._exit(0)
    try:
        yield
    except BaseException:
        kill_other_ranks()
        raise
    finally:
        for pid in children:
            os.waitpid(pid, 0)


def _make_fabric(args: RunArgs, topology: Topology, backend: str | None, is_forked: bool) -> Fabric:
    precision, plugins = precision_plugin(
        args.precision or default_precision(topology.accelerator), topology.accelerator
    )
    job = launcher_job()
    if job and job[0] == "srun":  # Fabric would go by the job's name
        os.environ["SLURM_NTASKS_PER_NODE"] = str(topology.devices)  # it refuses --ntasks alone
        plugins.append(SLURMEnvironment(auto_requeue=False))
    elif "SLURM_NTASKS" in os.environ and not job:  # Fabric would expect Slurm to have started every process
        plugins.append(LightningEnvironment())
    strategy: Any = "auto"
    if topology.ranks > 1:
        # No buffer changes in training, and sending them would make every forward pass a collective.
        known = inspect.signature(torch.nn.parallel.DistributedDataParallel).parameters
        options: Any = {"forward_sync_buffers" if "forward_sync_buffers" in known else "broadcast_buffers": False}
        strategy_class = _ForkedDDPStrategy if is_forked else DDPStrategy
        strategy = strategy_class(timeout=collective_timeout(args), process_group_backend=backend, **options)
    fabric = Fabric(
        accelerator=topology.accelerator,
        strategy=strategy,
        devices=topology.devices,
        num_nodes=topology.nodes,
        precision=precision,
        plugins=plugins,
    )
    try:
        environment = getattr(fabric.strategy, "cluster_environment", None)
        if environment:
            environment.validate_settings(topology.devices, topology.nodes)
    except ValueError as error:
        raise UsageError(f"devices and num_nodes do not match the job: {error}") from error
    return fabric


def precision_plugin(precision: str, accelerator: str) -> tuple[Any, list[Any]]:
    """Fabric's arguments `precision` and `plugins`."""
    if precision != "16-mixed":
        return precision, []
    # The trainer keeps the loss scale: torch's has no minimum, and cannot span a lookahead's two passes.
    return None, [MixedPrecision("16-mixed", accelerator, torch.amp.GradScaler(accelerator, enabled=False))]


class _ForkedDDPStrategy(DDPStrategy):
    def _configure_launcher(self) -> None:
        """The processes exist already."""


def is_out_of_memory(error: BaseException) -> bool:
    # Only CUDA's allocator raises an error of its own type.
    signs = ("DefaultCPUAllocator", "bad_alloc", "MPS backend out of memory")
    says_so = isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    return says_so or isinstance(error, torch.OutOfMemoryError | MemoryError)


def _memory_advice(args: RunArgs, ranks: int) -> str:
    train = args.train
    micro_batch_may_shrink = ranks > 1 if train.micro_batch_size == "auto" else train.micro_batch_size != 1
    on_mps = args.accelerator == "mps"
    options = {
        "a smaller --train.micro_batch_size, which does not change the result": micro_batch_may_shrink,
        "--train.activation_checkpointing true": not train.activation_checkpointing,
        "--strategy fsdp": ranks > 1 and args.strategy != "fsdp" and args.can_shard(),
        "--lora.r 8": args.starting_weights() and not args.lora.r,
        "--quantize bnb.nf4": args.lora.r and not args.quantize and not on_mps,
        "a shorter --train.max_seq_length": True,
        "more devices": args.can_shard() and not on_mps,
    }
    return f"out of memory. Try {'; or '.join(option for option, helps in options.items() if helps)}."
