"""Federated rounds: participants step on their own data, then average their weights (McMahan et al., 2017).

An outer optimizer takes the averaged change as a negative gradient, as in DiLoCo (Douillard et al., 2023).
"""

import dataclasses
import math
from typing import Any, TypeVar, cast

import torch
from lightning.fabric import Fabric
from torch import Tensor, nn

from args import FederatedArgs, RunArgs, UsageError
from optimist.causal_lm import CausalLM
from optimist.distributed.collectives import all_gather, read_all, sum_over_ranks, sync_errors
from optimist.distributed.strategy import Strategy
from optimist.interfaces import GradStats, Metrics
from optimist.utils import console
from optimist.utils.text import differences

T = TypeVar("T")

# Participants may differ in these. Anything else would put their collectives or their models out of step.
_LOCAL_OPTIONS = {"data", "out_dir", "resume", "tokenizer_dir", "checkpoint_dir", "initial_checkpoint_dir", "log"}
_LOCAL_OPTIONS |= {"logger_name", "accelerator", "devices", "compile"}
_LOCAL_TRAIN_OPTIONS = ("micro_batch_size", "activation_checkpointing", "max_time", "stall_timeout", "keep_checkpoints")


class Federated(Strategy):
    """Each rank is a participant with its own data, optimizer and checkpoints. They need no storage in common."""

    process_group_backend = "gloo"  # one participant may have a GPU, and another none
    state_key = "rounds"

    def __init__(self, fabric: Fabric, args: RunArgs) -> None:
        super().__init__(fabric, args)
        self.data_rank, self.data_ranks = 0, 1
        self.checkpoint_subdir = f"participant-{fabric.global_rank}" if fabric.global_rank else ""
        self.sync_interval = args.train.round_steps or 1
        self.round_targets: float = 0
        """The targets that this participant has trained on in this round."""
        self.outer_optimizer: torch.optim.Optimizer | None = None

    def setup(self, model: CausalLM, initialize: bool) -> dict[str, nn.Parameter]:
        with sync_errors(self.fabric):
            self._load_unsharded(model, initialize)
        # Fabric's setup_module would send rank 0's weights to the others.
        self.fabric.strategy.precision.convert_module(model).to(self.fabric.device)
        return dict(model.named_parameters())

    def set_trained_parameters(self, params: list[nn.Parameter]) -> None:
        super().set_trained_parameters(params)
        if self.args.federated.outer_optimizer:
            self.shared_weights = self._flat_weights()
            self.outer_optimizer = _make_outer_optimizer(self.shared_weights, self.args.federated)

    def finish_gradients(self, sums: Metrics, totals: GradStats, loss_scale: float) -> GradStats:
        """The figures of all participants together. The norm is the root mean square of theirs."""
        own = super().finish_gradients(sums, totals, loss_scale)
        everyone: list[GradStats] = all_gather(self.fabric, own)
        denominator = sum(each.denominator for each in everyone)
        active = sum(each.denominator > 0 for each in everyone)

        def mean(values: list[float]) -> float:
            weighted = (value * each.denominator for value, each in zip(values, everyone, strict=True))
            return sum(weighted) / (denominator or 1)

        names = dict.fromkeys(name for each in everyone for name in each.metrics)
        return own._replace(
            loss=mean([each.loss for each in everyone]),
            norm=math.sqrt(sum(each.norm**2 for each in everyone) / max(1, active)),
            denominator=denominator,
            tokens=sum(each.tokens for each in everyone),
            flops=sum(each.flops for each in everyone),
            metrics={name: mean([each.metrics.get(name, 0.0) for each in everyone]) for name in names},
        )

    def after_step(self, step: int, is_last: bool, applied: GradStats | None) -> None:
        if applied:
            self.round_targets += applied.local_denominator
        if step % self.sync_interval == 0 or is_last:
            self._average_weights()

    @torch.no_grad()
    def _average_weights(self) -> None:
        if self.args.federated.weighting == "tokens":
            weight = self.round_targets
        else:
            weight = 1.0 if self.round_targets > 0 else 0.0
        self.round_targets = 0
        total = sum_over_ranks(self.fabric, weight)[0]
        if not total:
            return
        mean = cast(Tensor, self.fabric.all_reduce(self._flat_weights().mul_(weight / total), reduce_op="sum"))
        if self.outer_optimizer:
            self.shared_weights.grad = self.shared_weights - mean
            self.outer_optimizer.step()
            mean = self.shared_weights
            self.shared_weights.grad = None
        params = self.trained_parameters
        for param, part in zip(params, mean.split([param.numel() for param in params]), strict=True):
            param.copy_(part.view_as(param))

    def sum(self, *values: float | Tensor) -> list[float]:
        return read_all(values)

    def gather_datasets(self, value: T) -> list[T]:
        return all_gather(self.fabric, value)

    def broadcast(self, value: T) -> T:
        return value

    def identity(self) -> dict[str, Any]:
        return {
            "participants": self.fabric.world_size,
            "global_batch_size": self.args.train.global_batch_size,
            "outer_optimizer": self.args.federated.outer_optimizer,
        }

    def check_ranks_agree(self, identity: dict[str, Any]) -> None:
        shared = {name: value for name, value in dataclasses.asdict(self.args).items() if name not in _LOCAL_OPTIONS}
        shared["train"] = {name: value for name, value in shared["train"].items() if name not in _LOCAL_TRAIN_OPTIONS}
        shared |= {name: value for name, value in identity.items() if name != "corpus"}
        first, *others = all_gather(self.fabric, shared)
        for rank, other in enumerate(others, start=1):
            found = differences(first, other)
            if found:
                raise UsageError(f"participant {rank} differs from participant 0: {'; '.join(found)}.")

    def check_start(self, step: int, total_steps: int) -> None:
        if step == 0:
            weights = self._flat_weights()
            first, *others = all_gather(self.fabric, weights[:: max(1, len(weights) // 1021)].cpu().clone())
            for rank, other in enumerate(others, start=1):
                if not torch.allclose(other, first, atol=1e-5):
                    raise UsageError(f"participant {rank} starts from other weights than participant 0.")
        with sync_errors(self.fabric):
            if self.args.fresh_optimizer and step % self.sync_interval and step < total_steps:
                raise UsageError("fresh_optimizer needs a checkpoint from the end of a round.")
            if self.round_targets and step >= total_steps:
                raise UsageError("the run would end in the middle of a round, before averaging. Give it one more step.")

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"targets": self.round_targets}
        if self.outer_optimizer:
            state |= {"shared": self.shared_weights, "outer": self.outer_optimizer.state_dict()["state"]}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.round_targets = state["targets"]
        if self.outer_optimizer:
            self.shared_weights.copy_(state["shared"])
            self.outer_optimizer.load_state_dict(self.outer_optimizer.state_dict() | {"state": state["outer"]})

    def _flat_weights(self) -> Tensor:
        return torch.cat([param.detach().flatten() for param in self.trained_parameters]).float()


def describe_rounds(args: RunArgs, participants: int) -> str:
    weighting = {"tokens": "by tokens", "equal": "equally"}[args.federated.weighting]
    line = f"federated: {console.plural(participants, 'participant')}, averaged {weighting} after every "
    line += console.plural(args.train.round_steps or 1, "step")
    if args.federated.outer_optimizer:
        line += f", through {args.federated.outer_optimizer}"
    return line


def _make_outer_optimizer(weights: Tensor, args: FederatedArgs) -> torch.optim.Optimizer:
    if args.outer_optimizer == "adam":
        return torch.optim.Adam([weights], args.outer_learning_rate, betas=(args.outer_momentum, 0.95))
    if args.outer_optimizer == "nesterov":
        return torch.optim.SGD([weights], args.outer_learning_rate, args.outer_momentum, nesterov=True)
    return torch.optim.SGD([weights], args.outer_learning_rate)
