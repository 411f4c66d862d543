"""Under torchrun, carries out several runs in one launch, since starting processes takes longer than these runs."""

import gc
import json
import math
import sys

import numpy as np
import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from args import UsageError
from finetune import finetune
from optimist.config.parse import parse
from optimist.config.schema import FINETUNE
from optimist.data.sampler import IGNORE_INDEX, Batch
from optimist.distributed.collectives import all_gather
from optimist.distributed.data_parallel import Parallel
from optimist.distributed.strategy import Passes
from optimist.errors import RunError
from optimist.model.native.catalog import named_fields
from optimist.model.native.config import make_config
from optimist.model.weights import build_model
from optimist.train import trainer as loop
from pretrain import pretrain


class Uneven:
    """Even samples have one target, and odd ones nine."""

    def batch(self, positions):
        ids = np.array([np.random.default_rng(position).integers(0, 64, 10) for position in positions])
        targets = ids[:, 1:].copy()
        targets[np.array(positions) % 2 == 0, 1:] = IGNORE_INDEX
        return Batch(ids[:, :-1].copy(), targets, 9 * len(ids))


def uneven_model():
    return build_model(make_config(named_fields("optimist-tiny") | dict(n_layer=1, n_embd=16), 64), 9, seed=0)


def uneven_gradient(fabric, samples, micro_batch_size):
    """The gradient, and how often it was reduced."""
    model, reductions = uneven_model(), []
    wrapped = fabric.setup_module(model)
    if fabric.world_size > 1:
        wrapped._forward_module.register_comm_hook(
            None, lambda _, bucket: reductions.append(1) or allreduce_hook(None, bucket)
        )
    Passes(Parallel(fabric, model, wrapped), list(model.parameters()), micro_batch_size, None).gradient(
        Uneven(), range(samples)
    )
    return [param.grad for param in model.parameters()], len(reductions)


def is_finite_after_a_nan_on_one_rank(fabric):
    model = uneven_model()
    model.lm_head.weight.register_hook(lambda grad: grad * math.nan if fabric.global_rank == 1 else grad)
    passes = Passes(Parallel(fabric, model, fabric.setup_module(model)), list(model.parameters()), 1, None)
    return all_gather(fabric, passes.gradient(Uneven(), range(4)).is_finite)


if __name__ == "__main__":
    gc.freeze()
    loop.plot_losses = lambda folder: None
    destroy, dist.destroy_process_group = dist.destroy_process_group, lambda group=None: group and destroy(group)
    for words in json.loads(sys.argv[1]):
        try:
            is_finetuning = "finetune" in words[words.index("--config") + 1]
            finetune(parse(words, schema=FINETUNE)) if is_finetuning else pretrain(parse(words))
        except (UsageError, RunError) as error:
            print(f"error: {error}")
        except SystemExit:  # the other ranks leave the message to the first
            pass
    fabric = Fabric(accelerator="cpu", devices=dist.get_world_size(), strategy="ddp")
    fabric.launch()
    gradients = {samples: uneven_gradient(fabric, samples, 1) for samples in (2, 7)}
    finite = is_finite_after_a_nan_on_one_rank(fabric)
    if dist.get_rank() == 0:
        torch.save(finite, "finite.pt")
        torch.save(gradients, "uneven.pt")
    destroy()
