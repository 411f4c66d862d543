"""What a scheduler or a launcher has set up around this process. It does not import torch."""

import dataclasses
import ipaddress
import math
import os
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

import psutil

from args import RunArgs, UsageError
from optimist.utils import console

FIRST_SPECIAL_SLURM_STEP = 0xFFFFFFF0
SHELLS = ("sh", "bash", "dash", "zsh", "fish", "ksh", "csh", "tcsh")
QUIET_WAIT_SECONDS = 15
Args = TypeVar("Args", bound=RunArgs)


def launcher_job() -> tuple[str, int, int] | None:
    """The launcher that started this run's processes, their number per node, and their total."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return "torchrun", int(os.environ["LOCAL_WORLD_SIZE"]), int(os.environ["WORLD_SIZE"])
    # A batch script and salloc's shell have the job's variables too, but no step's.
    is_step = int(os.environ.get("SLURM_STEP_ID", FIRST_SPECIAL_SLURM_STEP)) < FIRST_SPECIAL_SLURM_STEP
    tasks = int(os.environ.get("SLURM_NTASKS", 1))
    nodes = int(os.environ.get("SLURM_NNODES", 1))
    if not is_step or tasks == 1 or _is_in_slurm_shell():
        return None
    if tasks % nodes:
        raise UsageError(
            f"srun started {tasks} tasks on {nodes} nodes. Give each node the same number: --ntasks-per-node."
        )
    return "srun", tasks // nodes, tasks


def _is_in_slurm_shell() -> bool:
    """Whether it was typed in a shell that srun started, and so runs in one task alone.

    An srun inside that shell passes on all its variables, so they decide only if the task's process cannot be found.
    """
    with suppress(psutil.Error, ValueError):
        lineage = [psutil.Process(), *psutil.Process().parents()]
        task = [process.pid for process in lineage].index(int(os.environ.get("SLURM_TASK_PID", "")))
        return any(_is_interactive_shell(process.cmdline()) for process in lineage[1 : task + 1])
    return "SLURM_PTY_PORT" in os.environ or os.environ.get("SLURM_JOB_NAME") in SHELLS


def _is_interactive_shell(command: list[str]) -> bool:
    """One that was given neither a script nor a command."""
    program, *words = command or [""]
    return os.path.basename(program).lstrip("-") in SHELLS and all(word.startswith("-") for word in words)


def may_be_restarted() -> bool:
    return int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)) > 0


def fit_to_restarted_job(args: Args) -> Args:
    """torchrun may start a job again on fewer nodes. Whatever no longer divides the ranks is lowered until it does."""
    job = launcher_job() if may_be_restarted() else None
    if not job or args.has_data_per_rank():
        return args
    _, per_node, ranks = job
    groups = max(1, ranks // args.tensor_parallel)
    stages = math.gcd(args.pipeline_parallel, groups)
    fitted = {
        "context_parallel": math.gcd(args.context_parallel, groups),
        "num_nodes": ranks // per_node if args.num_nodes > 1 or args.devices != "auto" else 1,
        "pipeline_parallel": stages,
        "pipeline_schedule": args.pipeline_schedule if stages > 1 else "1f1b",
        "shard_size": args.shard_size and math.gcd(args.shard_size, groups // stages),
    }
    if os.environ["RANK"] == "0":
        for name in ("pipeline_parallel", "context_parallel", "shard_size"):
            if fitted[name] != getattr(args, name):
                console.warn(
                    f"the job has {console.plural(ranks, 'rank')}, so {name} is {fitted[name]} in this launch."
                )
    return dataclasses.replace(args, **fitted)  # type: ignore[arg-type]


def select_gloo_interface(master: str) -> None:
    """Gloo listens on the address of the host's name. Where that is a loopback address, other nodes cannot connect."""
    if "GLOO_SOCKET_IFNAME" in os.environ or master == "localhost" or _is_loopback(master):
        return
    with suppress(OSError):
        if not _is_loopback(socket.gethostbyname(socket.gethostname())):
            return
    interface = _interface_toward(master)
    if interface:
        os.environ["GLOO_SOCKET_IFNAME"] = interface
    else:
        console.warn("this machine's name has no address that other nodes can reach. Set GLOO_SOCKET_IFNAME.")


def _interface_toward(master: str) -> str | None:
    """On the master itself, which may know its own name as a loopback address, the only other interface."""
    addresses = {
        each.address: name
        for name, all_of_it in psutil.net_if_addrs().items()
        for each in all_of_it
        if each.family == socket.AF_INET and not _is_loopback(each.address)
    }
    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((master, 9))  # it sends nothing, and only chooses the route
        interface = addresses.get(probe.getsockname()[0])
        if interface:
            return interface
    return next(iter(addresses.values())) if len(set(addresses.values())) == 1 else None


def _is_loopback(address: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(address).is_loopback
    return False


@contextmanager
def reporting_a_long_wait() -> Iterator[None]:
    """For while the ranks find each other."""

    def report(launcher: str, ranks: int) -> None:
        rank = os.environ.get("SLURM_PROCID" if launcher == "srun" else "RANK", "0")
        whom = f"the other {console.plural(ranks - 1, 'rank')}" if rank == "0" else "rank 0 and the others"
        address = ":".join(os.environ.get(name, "?") for name in ("MASTER_ADDR", "MASTER_PORT"))
        message = f"Rank {rank} of the {ranks} that {launcher} started is waiting for {whom}, at {address}."
        if launcher == "srun":
            message += " If this is the only one, run it alone with: env -u SLURM_NTASKS optimist ..."
        print(message, file=sys.stderr, flush=True)

    job = launcher_job()
    timer = threading.Timer(QUIET_WAIT_SECONDS, report, job and (job[0], job[2]))
    if job:
        timer.daemon = True
        timer.start()
    try:
        yield
    finally:
        timer.cancel()
