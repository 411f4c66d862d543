"""The time of one optimizer step over pythia-70m's tensors, beside torch's fused AdamW. The optimizers take turns."""

import argparse
import statistics
import time

import torch

from optim import FTRL, OFTRL
from optimist.engine.launch import keep_freed_memory
from optimist.model.catalog import named_fields
from optimist.model.config import make_config
from optimist.model.weights import build_model

OPTIMIZERS = {
    "torch's fused AdamW": lambda params: torch.optim.AdamW(params, fused=True),
    "OFTRL, hint 0": lambda params: OFTRL(params, hint_method=0, weight_decay=0.01),
    "OFTRL, hint 1 (stored)": lambda params: OFTRL(params, hint_method=1, weight_decay=0.01),
    "FTRL": lambda params: FTRL(params, weight_decay=0.01),
    "OFTRL, hint 0, unfused": lambda params: OFTRL(params, weight_decay=0.01, fused=False),
}


def timed_step(optimizer: torch.optim.Optimizer, device: str) -> float:
    started = time.perf_counter()
    optimizer.step()
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=15)
    turns = parser.parse_args().turns
    device = "cuda" if torch.cuda.is_available() else "cpu"
    keep_freed_memory()
    params = list(build_model(make_config(named_fields("pythia-70m")), 8, seed=0).to(device).parameters())
    for param in params:
        param.grad = torch.randn_like(param)
    optimizers = {name: build(params) for name, build in OPTIMIZERS.items()}
    first = {name: timed_step(optimizer, device) for name, optimizer in optimizers.items()}
    rounds = [[timed_step(optimizer, device) for optimizer in optimizers.values()] for _ in range(turns)]
    print(f"{sum(param.numel() for param in params):,} parameters on {device}, median of {turns} turns")
    for index, name in enumerate(optimizers):
        seconds = statistics.median(times[index] for times in rounds)
        ratio = statistics.median(times[index] / times[0] for times in rounds)
        print(f"{name:<26}{seconds * 1e3:8.1f} ms {ratio:6.2f}x   first step {first[name]:.1f} s")


if __name__ == "__main__":
    main()
