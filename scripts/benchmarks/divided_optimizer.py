"""The time for which two CPU ranks orthogonalize and precondition, when they divide that and when each does it all.

    torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 scripts/benchmarks/divided_optimizer.py

The matrices are those of pythia-70m's blocks, in fp32. The time includes sending the results.
"""

import statistics
import time

import torch
import torch.distributed as dist

import optim
from optim.shards import Unsharded
from optim.soap import EARLY_STEPS, REFRESH_INTERVAL
from optimist.distributed.replicas import Replicas
from optimist.utils.process import keep_freed_memory

SHAPES = [(1536, 512), (512, 512), (2048, 512), (512, 2048)] * 6
TURNS = 3


def seconds(optimizer: optim.O2NC, steps: int) -> float:
    (group,) = optimizer.param_groups
    total = 0.0
    for step in range(EARLY_STEPS + 1, EARLY_STEPS + 1 + steps):
        updates = {param: param.grad.clone() for param in group["params"]}
        for param in updates:
            optimizer.state[param]["step"] = step
        dist.barrier()
        started = time.perf_counter()
        with torch.no_grad():
            list(optimizer.reshape_all(updates, group))
        dist.barrier()
        total += time.perf_counter() - started
    return total / steps


def main() -> None:
    keep_freed_memory()
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    params = [torch.nn.Parameter(torch.randn(shape)) for shape in SHAPES]
    for param in params:
        param.grad = torch.randn_like(param)
    for optimizer, steps in ((optim.OMuon(params), 1), (optim.OSoap(params), REFRESH_INTERVAL)):
        turns = []
        for _ in range(TURNS):
            turns.append([])
            for optimizer.shards in (Unsharded(), Replicas()):
                turns[-1].append(seconds(optimizer, steps))
        whole, divided = map(statistics.median, zip(*turns, strict=True))
        if dist.get_rank() == 0:
            print(f"{type(optimizer).__name__}: {whole:.2f} s, and {divided:.2f} s divided: {divided / whole:.2f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
