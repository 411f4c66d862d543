"""The time of one optimizer step over pythia-70m's tensors, beside torch's fused AdamW. The optimizers take turns.

Then the default optimizer's share of a training step of pythia-14m.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
from memory import built_trainer

from optim import FTRL, OFTRL, OMuon, OSoap
from optim.soap import EARLY_STEPS, REFRESH_INTERVAL
from optimist import keep_freed_memory
from optimist.model.native.catalog import named_fields
from optimist.model.native.config import make_config
from optimist.model.native.gpt import GPT
from optimist.model.native.spec import empty_model
from optimist.utils.cpu import has_bf16, is_amd_with_avx512


def orthogonalizing(optimizer_class: type[OMuon], model: GPT, **options: int) -> OMuon:
    """With the products that a run takes on this CPU at its faster precision."""
    roles, groups = model.parameter_roles(), []
    for role in dict.fromkeys(roles.values()):
        params = [model.get_parameter(name) for name in roles if roles[name] == role]
        groups.append({"params": params, "orthogonalize": role == "matrices", "precondition": role == "head"})
    optimizer = optimizer_class(groups, weight_decay=0.01, **options)
    optimizer.cpu_products = "bf16" if has_bf16() else "onednn" if is_amd_with_avx512() else "torch"
    return optimizer


STUDIED_SHAPES = ((2, 3, 96, 256), (4, 4, 176, 464), (6, 4, 256, 688))  # layers, heads, width and MLP width
OPTIMIZERS = {
    "torch's fused AdamW": lambda model: torch.optim.AdamW(model.parameters(), fused=True),
    "OFTRL, hint 0": lambda model: OFTRL(model.parameters(), hint_method=0, weight_decay=0.01),
    "OFTRL, hint 1 (stored)": lambda model: OFTRL(model.parameters(), hint_method=1, weight_decay=0.01),
    "FTRL": lambda model: FTRL(model.parameters(), weight_decay=0.01),
    "omuon": lambda model: orthogonalizing(OMuon, model),
    "omuon, ns_steps 3": lambda model: orthogonalizing(OMuon, model, ns_steps=3),
    "omuon, ns_steps 2": lambda model: orthogonalizing(OMuon, model, ns_steps=2),
    "osoap": lambda model: orthogonalizing(OSoap, model),
    "OFTRL, hint 0, unfused": lambda model: OFTRL(model.parameters(), weight_decay=0.01, fused=False),
}


def timed(step: Callable[[], object]) -> float:
    started = time.perf_counter()
    step()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - started


def print_steps(turns: int) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    keep_freed_memory()
    model = empty_model(make_config(named_fields("pythia-70m")), 8)
    model.materialize(0, torch.device(device), torch.float32)
    params = list(model.parameters())
    for param in params:
        param.grad = torch.randn_like(param)
    optimizers = {name: build(model) for name, build in OPTIMIZERS.items()}
    first = {name: timed(optimizer.step) for name, optimizer in optimizers.items()}
    rounds = [[timed(optimizer.step) for optimizer in optimizers.values()] for _ in range(turns)]
    print(f"{sum(param.numel() for param in params):,} parameters on {device}, median of {turns} turns")
    for index, name in enumerate(optimizers):
        seconds = statistics.median(times[index] for times in rounds)
        ratio = statistics.median(times[index] / times[0] for times in rounds)
        print(f"{name:<26}{seconds * 1e3:8.1f} ms {ratio:6.2f}x   first step {first[name]:.1f} s")


def print_share_of_a_training_step() -> None:
    flags = "--model_name pythia-14m --train.max_seq_length 256 --train.global_batch_size 64 --train.max_steps 100"
    with built_trainer(f"{flags} --train.micro_batch_size auto --compile auto") as trainer:
        rounds = []
        for _ in range(4):
            step = timed(trainer.train_step)
            for param in trainer.parameters.values():
                param.grad = torch.randn_like(param)
            rounds.append((timed(trainer.optimizer.step), step))
    own, step = map(statistics.median, zip(*rounds[1:], strict=True))
    name = trainer.args.optim.name
    print(f"{name} takes {own * 1e3:.0f} of the {step * 1e3:.0f} ms of a step of 16,384 tokens: {own / step:.1%}")


def print_osoap_beside_omuon() -> None:
    """After the early steps, in turns that each have one refresh of the eigenbasis."""
    for layers, heads, width, mlp in STUDIED_SHAPES:
        shape = dict(n_layer=layers, n_head=heads, n_embd=width, intermediate_size=mlp, vocab_size=1024)
        flags = " ".join(f"--model_config.{name} {value}" for name, value in shape.items())
        flags += " --train.max_seq_length 64 --train.global_batch_size 32 --train.micro_batch_size 32"
        flags += " --train.max_steps 100 --optim.name"
        with built_trainer(f"{flags} osoap") as osoap, built_trainer(f"{flags} omuon") as omuon:
            for trainer, steps in ((osoap, EARLY_STEPS), (omuon, 1)):
                for _ in range(steps):
                    trainer.train_step()
            turns = [
                [sum(timed(trainer.train_step) for _ in range(REFRESH_INTERVAL)) for trainer in (osoap, omuon)]
                for _ in range(3)
            ]
        ratio = statistics.median(own / other for own, other in turns)
        print(f"Width {width}: a step of 2,048 tokens takes {ratio:.3f} times as long with osoap", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=15)
    parser.add_argument("--whole-steps", action="store_true", help="instead compares osoap with omuon in training")
    if (options := parser.parse_args()).whole_steps:
        return print_osoap_beside_omuon()
    print_steps(options.turns)
    print_share_of_a_training_step()


if __name__ == "__main__":
    main()
