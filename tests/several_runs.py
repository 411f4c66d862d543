"""Carries out several runs on ranks that it forks, since importing takes longer than these runs.

The ranks get the variables that torchrun sets. Other tests use torchrun itself.
"""

import gc
import importlib
import json
import math
import os
import socket
import sys
from contextlib import contextmanager

import numpy as np
import torch
import torch.distributed as dist
from helpers import build_model
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

import optimist
from optimist import IGNORE_INDEX, Batch
from optimist.callbacks import loggers
from optimist.config.parse import parse
from optimist.config.schema import FINETUNE
from optimist.distributed.collectives import all_gather
from optimist.errors import ALSO_ON_RANK_0
from optimist.model.native.catalog import named_fields
from optimist.model.native.config import make_config


class Uneven:
    """Even samples have one target, and odd ones nine."""

    def __len__(self):
        return 100

    def batch(self, positions):
        ids = np.array([np.random.default_rng(position).integers(0, 64, 10) for position in positions])
        targets = ids[:, 1:].copy()
        targets[np.array(positions) % 2 == 0, 1:] = IGNORE_INDEX
        return Batch(ids[:, :-1].copy(), targets, 9 * len(ids))


def uneven_model():
    return build_model(make_config(named_fields("optimist-tiny") | dict(n_layer=1, n_embd=16), 64), 9, seed=0)


@contextmanager
def uneven_trainer(model, micro_batch_size):
    options = {"optim.max_norm": None, "train.max_seq_length": 9, "train.micro_batch_size": micro_batch_size}
    with optimist.start_run(optimist.load_config("pretrain", overrides=options), "pretrain") as run:
        yield optimist.Trainer(run, model, optimist.TrainingData(Uneven(), {}, 9, {"corpus": "uneven"}))


def uneven_gradient(samples, micro_batch_size):
    """The gradient, and how often it was reduced."""
    model, reductions = uneven_model(), []
    with uneven_trainer(model, micro_batch_size) as trainer:
        if ddp := trainer.strategy.ddp:
            ddp.register_comm_hook(None, lambda _, bucket: reductions.append(1) or allreduce_hook(None, bucket))
        trainer.compute_gradients(Uneven(), range(samples), samples)
    return [param.grad for param in model.parameters()], len(reductions)


def is_finite_after_a_nan_on_one_rank():
    model = uneven_model()
    model.lm_head.weight.register_hook(lambda grad: grad * math.nan if dist.get_rank() == 1 else grad)
    with uneven_trainer(model, 1) as trainer:
        return all_gather(trainer.fabric, trainer.compute_gradients(Uneven(), range(4), 4).is_finite)


def work(rank, ranks, port, lines, *then):
    variables = dict(RANK=rank, LOCAL_RANK=rank, GROUP_RANK=0, WORLD_SIZE=ranks, LOCAL_WORLD_SIZE=ranks)
    variables |= dict(MASTER_ADDR="127.0.0.1", MASTER_PORT=port, TORCHELASTIC_RUN_ID="tests")
    os.environ.update({name: str(value) for name, value in variables.items()})
    for words in json.loads(lines):
        try:
            if "finetune" in words[words.index("--config") + 1]:
                optimist.finetune(parse(words, schema=FINETUNE))
            else:
                optimist.pretrain(parse(words))
        except (optimist.UsageError, optimist.RunError) as error:
            if ALSO_ON_RANK_0 not in getattr(error, "__notes__", ()):
                print(f"error: {error}")
    if then == ("uneven",):
        gradients = {samples: uneven_gradient(samples, 1) for samples in (2, 7)}
        finite = is_finite_after_a_nan_on_one_rank()
        if os.environ["RANK"] == "0":
            torch.save(finite, "finite.pt")
            torch.save(gradients, "uneven.pt")


if __name__ == "__main__":
    for module in ("pretrain", "finetune", "optimist.distributed.pipeline"):
        importlib.import_module(module)
    gc.freeze()
    loggers.plot_losses = lambda folder: None
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    ranks = int(sys.argv[1])
    torch.multiprocessing.start_processes(work, (ranks, port, *sys.argv[2:]), ranks, start_method="fork")
