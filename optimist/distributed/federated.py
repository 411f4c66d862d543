"""Federated rounds: participants step alone, then average their weights (McMahan et al., 2017).

An outer optimizer takes the averaged change as a negative gradient, as in DiLoCo (Douillard et al., 2023).
"""

import dataclasses
import math
from typing import Any, TypeVar, cast

import torch
from lightning.fabric import Fabric
from torch import Tensor

from args import FederatedArgs, RunArgs, UsageError
from optimist.data.sources import rank_data
from optimist.distributed.collectives import all_gather, sum_over_ranks
from optimist.distributed.strategy import Gradient
from optimist.distributed.topology import find_topology
from optimist.engine.resuming import differences

Args = TypeVar("Args", bound=RunArgs)

# Participants may differ in these. Anything else would put their collectives or their models out of step.
_OWN_ARGUMENTS = {"data", "out_dir", "resume", "tokenizer_dir", "checkpoint_dir", "initial_checkpoint_dir", "log"}
_OWN_ARGUMENTS |= {"logger_name", "accelerator", "devices", "compile"}
_OWN_TRAIN_ARGUMENTS = ("micro_batch_size", "activation_checkpointing", "max_time", "stall_timeout", "keep_checkpoints")


class Rounds:
    def __init__(self, fabric: Fabric, args: FederatedArgs, steps: int, params: list[torch.nn.Parameter]) -> None:
        self.fabric, self.args, self.steps, self.params = fabric, args, steps, params
        self.targets = 0
        """Those that this participant has trained on in this round."""
        self.outer = None
        if args.outer_optimizer:
            self.shared = self._flat_weights()
            self.outer = _outer_optimizer(self.shared, args)

    def check_same_start(self) -> None:
        weights = self._flat_weights()
        first, *others = all_gather(self.fabric, weights[:: max(1, len(weights) // 1021)].cpu().clone())
        for rank, other in enumerate(others, start=1):
            if not torch.allclose(other, first, atol=1e-5):
                raise UsageError(f"participant {rank} starts from other weights than participant 0.")

    def pooled(self, own: Gradient) -> Gradient:
        """The step's figures over all participants. The norm is the root mean square of theirs."""
        sums = own.loss * own.targets, own.norm**2, own.targets > 0, own.targets, own.tokens
        loss, squares, active, targets, tokens = sum_over_ranks(self.fabric, *sums)
        return Gradient(loss / max(1, targets), math.sqrt(squares / max(1, active)), int(targets), int(tokens))

    @torch.no_grad()
    def average(self) -> None:
        weight = self.targets if self.args.weighting == "tokens" else min(1, self.targets)
        self.targets = 0
        if not (total := sum_over_ranks(self.fabric, weight)[0]):
            return
        mean = cast(Tensor, self.fabric.all_reduce(self._flat_weights().mul_(weight / total), reduce_op="sum"))
        if self.outer:
            self.shared.grad = self.shared - mean
            self.outer.step()
            mean, self.shared.grad = self.shared, None
        for param, part in zip(self.params, mean.split([param.numel() for param in self.params]), strict=True):
            param.copy_(part.view_as(param))

    def state_dict(self) -> dict[str, Any]:
        outer = {"shared": self.shared, "outer": self.outer.state_dict()["state"]} if self.outer else {}
        return {"targets": self.targets, **outer}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.targets = saved["targets"]
        if self.outer:
            self.shared.copy_(saved["shared"])
            self.outer.load_state_dict(self.outer.state_dict() | {"state": saved["outer"]})

    def _flat_weights(self) -> Tensor:
        return torch.cat([param.detach().flatten() for param in self.params]).float()


def _outer_optimizer(weights: Tensor, args: FederatedArgs) -> torch.optim.Optimizer:
    if args.outer_optimizer == "adam":
        return torch.optim.Adam([weights], args.outer_learning_rate, betas=(args.outer_momentum, 0.95))
    nesterov = args.outer_optimizer == "nesterov"
    return torch.optim.SGD([weights], args.outer_learning_rate, args.outer_momentum * nesterov, nesterov=nesterov)


def with_own_data(args: Args, fabric: Fabric) -> Args:
    if args.strategy != "federated":
        return args
    return dataclasses.replace(
        args, data=rank_data(args.data, fabric.global_rank, fabric.world_size, find_topology(args).devices)
    )


def check_participants_agree(fabric: Fabric, args: RunArgs, identity: dict[str, Any]) -> None:
    settings = {name: value for name, value in dataclasses.asdict(args).items() if name not in _OWN_ARGUMENTS}
    settings["train"] = {name: value for name, value in settings["train"].items() if name not in _OWN_TRAIN_ARGUMENTS}
    settings |= {name: value for name, value in identity.items() if name != "corpus"}
    first, *others = all_gather(fabric, settings)
    for rank, other in enumerate(others, start=1):
        if found := differences(first, other):
            raise UsageError(f"participant {rank} differs from participant 0: {'; '.join(found)}.")
