"""Models, objectives and callbacks as users write them. As a script, it trains with them on two ranks."""

import runpy
import sys
from pathlib import Path

import numpy as np
import torch

import optimist

TinyLM = runpy.run_path(Path(__file__).parents[1] / "examples/model.py")["TinyLM"]


class Weighted(optimist.CrossEntropy):
    """Its count is fractional, its metrics' names depend on the batch, and `prepare` builds new batches."""

    def prepare(self, model, batches, step):
        return [optimist.Batch(batch.inputs, np.roll(batch.inputs, -1, 1), batch.inputs.size) for batch in batches]

    def count(self, batch):
        return 0.001 * batch.target_count()

    def loss(self, hidden, head, batch, grad_scale):
        loss = 0.001 * super().loss(hidden, head, batch)[0]
        return loss, {f"starts_{batch.inputs[0, 0] % 3}": loss}  # for micro-batches of one sample


class WeightAverage(optimist.Callback):
    def __init__(self):
        self.state = {}

    def on_step_end(self, trainer, metrics):
        distance = torch.zeros(())
        for name, param in trainer.parameters.items():
            average = self.state.setdefault(name, {"average": param.detach().clone()})["average"]
            distance += (average.lerp_(param.detach(), 0.3) - param.detach()).square().sum()
        if trainer.strategy.shards:
            distance = trainer.fabric.all_reduce(distance, reduce_op="sum")
        metrics["distance"] = distance.item()

    def state_dict(self):
        return {"state": self.state}

    def load_state_dict(self, state):
        self.state = state["state"]


class MisplacedAverage(WeightAverage):
    def state_dict(self):
        return self.state


class WithSpare(TinyLM):
    find_unused_parameters = True

    def __init__(self):
        torch.manual_seed(0)
        super().__init__()
        self.spare = torch.nn.Linear(2, 2)


class DropsBatchesOnRank1(optimist.CrossEntropy):
    def prepare(self, model, batches, step):
        return [] if torch.distributed.get_rank() == 1 else batches


def train(tiny, out_dir, overrides=None, **parts):
    batch = {"train.global_batch_size": 3, "train.micro_batch_size": 1, "optim.eps": 1e-4}
    args = optimist.load_config("pretrain", tiny, overrides={"out_dir": out_dir, **batch, **(overrides or {})})
    return optimist.pretrain(args, **parts)


if __name__ == "__main__":
    tiny, ddp, fsdp = sys.argv[1], {"devices": 2, "strategy": "ddp"}, {"devices": 2, "strategy": "fsdp"}
    train(tiny, "weighted-ddp", ddp, objective=Weighted())
    train(tiny, "weighted-fsdp", fsdp, objective=Weighted())
    train(tiny, "spare-ddp", ddp, model=WithSpare())
    for overrides in (fsdp, fsdp, ddp, fsdp):  # one step each
        train(
            tiny, "average-parts", overrides | {"resume": "auto", "train.max_time": 1e-9}, callbacks=[WeightAverage()]
        )
    train(tiny, "misplaced", fsdp, callbacks=[MisplacedAverage()])
    train(tiny, "dropped", ddp, objective=DropsBatchesOnRank1())
