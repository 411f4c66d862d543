"""How an optimizer is doing, measured over the whole model. It keeps four copies of the model, so it is opt-in."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from optim import Optimistic
from optim.hints import NONE
from optimist.data.stream import Stream
from optimist.engine.optimizer import OUTER_DECAY, RunOptimizer
from optimist.engine.passes import Passes

PREFIX = "diagnostics/"


class Diagnostics:
    """g is the clipped gradient. Δ is read off the weights' change, so it is known for any optimizer."""

    def __init__(self, interval: int, optimizer: RunOptimizer, passes: Passes) -> None:
        self.interval, self.optimizer, self.passes = interval, optimizer, passes
        inner = optimizer.inner
        self.hinted = inner if isinstance(inner, Optimistic) and inner.hint != NONE else None
        if self.hinted:
            self.hinted.keeps_hints = True
        zeros = torch.zeros_like(_flat(optimizer.params))
        self.memory = dict.fromkeys(("last_gradient", "gradient_sum", "last_update"), zeros)
        self.memory |= {"last_weights": _flat(optimizer.params), "inner_product_sum": zeros.new_zeros(()).double()}

    @torch.no_grad()
    def before_update(self, step: int, stream: Stream, positions: range) -> dict[str, float]:
        params, memory = self.optimizer.params, self.memory
        weights = _flat(params)
        gradient = _flat(torch.zeros_like(param) if param.grad is None else param.grad for param in params)
        inner_product = gradient @ memory["last_update"]
        memory["inner_product_sum"] = memory["inner_product_sum"] + inner_product
        report: dict[str, Any] = {}
        if step % self.interval == 0:
            report = {
                **self._hint_quality(gradient),
                "cosine_last_gradient": _cosine(gradient, memory["last_gradient"]),
                "cosine_gradient_sum": _cosine(gradient, memory["gradient_sum"]),
                "gradient_dot_last_update": inner_product,
                "gradient_dot_last_update_sum": memory["inner_product_sum"],
                "loss_change": self._loss_change(weights, stream, positions),
                "token_accuracy": self.passes.accuracy(stream, positions),
                "gradient_norm": _norm(gradient),
                "weight_norm": _norm(weights),
            }
        memory |= {
            "last_gradient": gradient,
            "gradient_sum": memory["gradient_sum"] + gradient,
            "last_weights": weights,
        }
        return {PREFIX + name: float(value) for name, value in report.items()}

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
        return {PREFIX + "update_norm": _norm(update), PREFIX + "random_scale": scale}

    def state_dict(self) -> dict[str, Tensor]:
        return self.memory

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.memory = {name: tensor.to(self.passes.fabric.device) for name, tensor in state.items()}

    def _hint_quality(self, gradient: Tensor) -> dict[str, Any]:
        if self.hinted is None:
            return {}
        hint = _flat(self.hinted.read_slot(param, "hint") for param in self.optimizer.params)
        distance = _norm(gradient - hint)
        return {
            "hint_cosine": _cosine(gradient, hint),
            "hint_distance": distance,
            "hint_inner_product": gradient @ hint,
            "hint_relative_error": distance / (_norm(gradient) or math.nan),
        }

    def _loss_change(self, weights: Tensor, stream: Stream, positions: range) -> float:
        """On this step's batch, from the last weights to these."""
        now, targets = self.passes.loss(stream, positions)
        self._set_weights(self.memory["last_weights"])
        before, _ = self.passes.loss(stream, positions)
        self._set_weights(weights)
        return (now - before) / max(1, targets)

    def _set_weights(self, flat: Tensor) -> None:
        params = self.optimizer.params
        for param, values in zip(params, flat.split([param.numel() for param in params]), strict=True):
            param.copy_(values.view_as(param))


def _flat(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().flatten() for tensor in tensors]).float()


def _norm(vector: Tensor) -> float:
    return torch.linalg.vector_norm(vector, dtype=torch.float64).item()


def _cosine(a: Tensor, b: Tensor) -> float:
    return (a @ b).item() / (_norm(a) * _norm(b) or math.nan)
