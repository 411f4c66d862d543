"""How an optimizer is doing, measured over the whole model. It keeps four copies of the model, so it is opt-in."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from optim import Optimistic
from optim.hints import NONE
from optimist.data.sampler import Sampler
from optimist.distributed.collectives import sum_over_ranks
from optimist.distributed.strategy import Passes
from optimist.train.optimizer import OUTER_DECAY, TrainOptimizer

PREFIX = "diagnostics/"


class Diagnostics:
    """g is the clipped gradient. Δ is read off the weights' change, so it is known for any optimizer.

    Each vector is this rank's parameters, or its shards of them, end to end.
    """

    def __init__(self, interval: int, optimizer: TrainOptimizer, passes: Passes) -> None:
        self.interval, self.optimizer, self.passes = interval, optimizer, passes
        inner, params, shards = optimizer.inner, optimizer.params, passes.parallel.shards
        self.hinted = inner if isinstance(inner, Optimistic) and inner.hint != NONE else None
        if self.hinted:
            self.hinted.keeps_hints = True
        self.shares = None
        if shards:
            self.shares = _flat(torch.full_like(param, shards.share(param), dtype=torch.float32) for param in params)
        weights = _flat(params)
        self.memory = dict.fromkeys(("last_gradient", "gradient_sum", "last_update"), torch.zeros_like(weights))
        self.memory["last_weights"] = weights
        self.inner_product_sum = 0.0

    @torch.no_grad()
    def before_update(self, step: int, stream: Sampler, positions: range) -> dict[str, float]:
        params, memory = self.optimizer.params, self.memory
        weights = _flat(params)
        gradient = _flat(torch.zeros_like(param) if param.grad is None else param.grad for param in params)
        inner_product = self._dot(gradient, memory["last_update"])
        self.inner_product_sum += inner_product
        report = {}
        if step % self.interval == 0:
            report = {
                **self._hint_quality(gradient),
                "cosine_last_gradient": self._cosine(gradient, memory["last_gradient"]),
                "cosine_gradient_sum": self._cosine(gradient, memory["gradient_sum"]),
                "gradient_dot_last_update": inner_product,
                "gradient_dot_last_update_sum": self.inner_product_sum,
                "loss_change": self._loss_change(weights, stream, positions),
                "token_accuracy": self.passes.accuracy(stream, positions),
                "gradient_norm": self._norm(gradient),
                "weight_norm": self._norm(weights),
            }
        memory.update(last_gradient=gradient, gradient_sum=memory["gradient_sum"] + gradient, last_weights=weights)
        return {PREFIX + name: value for name, value in report.items()}

    @torch.no_grad()
    def after_update(self, step: int, scale: float) -> dict[str, float]:
        before, groups = self.memory["last_weights"], self.optimizer.inner.param_groups
        update = (_flat(self.optimizer.params) - before) / scale
        sizes = [sum(param.numel() for param in group["params"]) for group in groups]
        for group, part, weights in zip(groups, update.split(sizes), before.split(sizes), strict=True):
            part.add_(weights, alpha=group["lr"] * group.get(OUTER_DECAY, group.get("weight_decay")))
        self.memory["last_update"] = update
        if step % self.interval:
            return {}
        return {PREFIX + "update_norm": self._norm(update), PREFIX + "random_scale": scale}

    def state_dict(self) -> dict[str, Any]:
        parts = {key: self._by_parameter(vector) for key, vector in self.memory.items()}
        state = {name: {key: parts[key][index] for key in parts} for index, name in enumerate(self.optimizer.names)}
        return {"state": state, "inner_product_sum": self.inner_product_sum}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        device, self.inner_product_sum = self.passes.parallel.fabric.device, saved["inner_product_sum"]
        for key in self.memory:
            self.memory[key] = _flat(saved["state"][name][key].to(device) for name in self.optimizer.names)

    def _hint_quality(self, gradient: Tensor) -> dict[str, float]:
        if self.hinted is None:
            return {}
        hint = _flat(self.hinted.read_slot(param, "hint") for param in self.optimizer.params)
        distance = self._norm(gradient - hint)
        return {
            "hint_cosine": self._cosine(gradient, hint),
            "hint_distance": distance,
            "hint_inner_product": self._dot(gradient, hint),
            "hint_relative_error": distance / (self._norm(gradient) or math.nan),
        }

    def _loss_change(self, weights: Tensor, stream: Sampler, positions: range) -> float:
        """On this step's batch, from the last weights to these."""
        now, targets = self.passes.loss(stream, positions)
        torch._foreach_copy_(list(self.optimizer.params), self._by_parameter(self.memory["last_weights"]))
        before, _ = self.passes.loss(stream, positions)
        torch._foreach_copy_(list(self.optimizer.params), self._by_parameter(weights))
        return (now - before) / max(1, targets)

    def _by_parameter(self, vector: Tensor) -> list[Tensor]:
        params = self.optimizer.params
        parts = vector.split([param.numel() for param in params])
        return [part.view_as(param) for part, param in zip(parts, params, strict=True)]

    def _dot(self, a: Tensor, b: Tensor) -> float:
        if self.shares is None:
            return (a * b).sum().item()
        return sum_over_ranks(self.passes.parallel.fabric, (a * b * self.shares).sum())[0]

    def _norm(self, vector: Tensor) -> float:
        return math.sqrt(self._dot(vector, vector))

    def _cosine(self, a: Tensor, b: Tensor) -> float:
        return self._dot(a, b) / (self._norm(a) * self._norm(b) or math.nan)


def _flat(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().flatten() for tensor in tensors]).float()
