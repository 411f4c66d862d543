"""Optimizer diagnostics, measured over the whole model. They keep four copies of it, so they are opt-in."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from optim import Optimistic, random_scale
from optim.catalog import DECOUPLED_DECAY_KEY
from optim.hints import NONE
from optimist.callbacks.base import Callback, TrainerView
from optimist.causal_lm import to_device
from optimist.distributed.collectives import sum_over_ranks
from optimist.interfaces import Batch, Head, Metrics

PREFIX = "diagnostics/"


class Diagnostics(Callback):
    """g is the clipped gradient. The update Δ is taken from the change of the weights, so any optimizer has one.

    Each vector is this rank's parameters, or its shards of them, concatenated.
    """

    state_key = "diagnostics"

    def __init__(self, interval: int, trainer: TrainerView) -> None:
        self.interval = interval
        self.fabric = trainer.fabric
        self.names = list(trainer.parameters)
        self.params = list(trainer.parameters.values())
        self.hinted: dict[Tensor, Optimistic] = {}
        """The optimizer of each parameter that has a hint."""
        for part in getattr(trainer.optimizer, "optimizers", [trainer.optimizer]):
            if not isinstance(part, Optimistic):
                continue
            for group in part.param_groups:
                if part.hint_of(group) != NONE:
                    part.keeps_hints = True
                    self.hinted |= dict.fromkeys(group["params"], part)
        self.shard_weights = None
        shards = trainer.strategy.shards
        if shards:
            self.shard_weights = _flat(
                torch.full_like(param, shards.weight_in_sums(param), dtype=torch.float32) for param in self.params
            )
        weights = _flat(self.params)
        self.vectors = dict.fromkeys(("last_gradient", "gradient_sum", "last_update"), torch.zeros_like(weights))
        self.vectors["last_weights"] = weights
        self.inner_product_sum = 0.0

    @torch.no_grad()
    def on_before_optimizer_step(self, trainer: TrainerView, metrics: Metrics) -> None:
        vectors = self.vectors
        weights = _flat(self.params)
        gradient = _flat(torch.zeros_like(param) if param.grad is None else param.grad for param in self.params)
        inner_product = self._dot(gradient, vectors["last_update"])
        self.inner_product_sum += inner_product
        if trainer.state.step % self.interval == 0:
            correct, targets = trainer.evaluate_batch(_count_correct, micro_batch_size=1)  # it forms the full logits
            report = {
                **self._hint_quality(gradient),
                "cosine_last_gradient": self._cosine(gradient, vectors["last_gradient"]),
                "cosine_gradient_sum": self._cosine(gradient, vectors["gradient_sum"]),
                "gradient_dot_last_update": inner_product,
                "gradient_dot_last_update_sum": self.inner_product_sum,
                "loss_change": self._loss_change(trainer, weights),
                "token_accuracy": correct / max(1, targets),
                "gradient_norm": self._norm(gradient),
                "weight_norm": self._norm(weights),
            }
            if trainer.args.log.diagnostics_per_layer:
                report |= self._gradients_per_layer(gradient)
            metrics.update({PREFIX + name: value for name, value in report.items()})
        vectors.update(last_gradient=gradient, gradient_sum=vectors["gradient_sum"] + gradient, last_weights=weights)

    @torch.no_grad()
    def on_step_end(self, trainer: TrainerView, metrics: Metrics) -> None:
        if "skipped" in metrics:
            return
        before = self.vectors["last_weights"]
        groups = trainer.optimizer.param_groups
        scale = random_scale(trainer.args.optim.random_scaling, trainer.args.seed, trainer.state.step)
        update = (_flat(self.params) - before) / scale
        sizes = [sum(param.numel() for param in group["params"]) for group in groups]
        for group, part, weights in zip(groups, update.split(sizes), before.split(sizes), strict=True):
            part.add_(weights, alpha=group["lr"] * group.get(DECOUPLED_DECAY_KEY, group.get("weight_decay")))
        self.vectors["last_update"] = update
        if trainer.state.step % self.interval == 0:
            metrics.update({PREFIX + "update_norm": self._norm(update), PREFIX + "random_scale": scale})
            if trainer.args.log.diagnostics_per_layer:
                for name, *squares in zip(
                    self.names, *self._dots_per_layer((update, update), (before, before)), strict=True
                ):
                    metrics[f"{PREFIX}update_ratio/{name}"] = math.sqrt(squares[0] / (squares[1] or math.nan))

    def state_dict(self) -> dict[str, Any]:
        parts = {key: self._unflatten(vector) for key, vector in self.vectors.items()}
        state = {name: {key: parts[key][index] for key in parts} for index, name in enumerate(self.names)}
        return {"state": state, "inner_product_sum": self.inner_product_sum}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.inner_product_sum = state["inner_product_sum"]
        for key in self.vectors:
            self.vectors[key] = _flat(state["state"][name][key].to(self.fabric.device) for name in self.names)

    def _hint_quality(self, gradient: Tensor) -> dict[str, float]:
        """Over the parameters that have a hint."""
        if not self.hinted:
            return {}
        hint = self._hints()
        if len(self.hinted) < len(self.params):
            parts = zip(self.params, self._unflatten(gradient), strict=True)
            gradient = _flat(part * (1 if param in self.hinted else 0) for param, part in parts)
        distance = self._norm(gradient - hint)
        return {
            "hint_cosine": self._cosine(gradient, hint),
            "hint_distance": distance,
            "hint_inner_product": self._dot(gradient, hint),
            "hint_relative_error": distance / (self._norm(gradient) or math.nan),
        }

    def _hints(self) -> Tensor:
        hinted = self.hinted
        return _flat(hinted[p].read_slot(p, "hint") if p in hinted else torch.zeros_like(p) for p in self.params)

    def _gradients_per_layer(self, gradient: Tensor) -> dict[str, float]:
        hint = self._hints()
        report = {}
        error = gradient - hint
        sums = self._dots_per_layer((gradient, gradient), (hint, hint), (gradient, hint), (error, error))
        for name, param, gradients, hints, product, errors in zip(self.names, self.params, *sums, strict=True):
            report[f"gradient_norm/{name}"] = math.sqrt(gradients)
            if param in self.hinted:
                report[f"hint_cosine/{name}"] = product / (math.sqrt(gradients * hints) or math.nan)
                report[f"hint_relative_error/{name}"] = math.sqrt(errors / (gradients or math.nan))
        return report

    def _dots_per_layer(self, *pairs: tuple[Tensor, ...]) -> list[list[float]]:
        """For each pair of vectors, their inner product within each parameter."""
        products = (a * b if self.shard_weights is None else a * b * self.shard_weights for a, b in pairs)
        sums = [[part.sum() for part in self._unflatten(product)] for product in products]
        if self.shard_weights is None:
            return [torch.stack(each).tolist() for each in sums]
        return [sum_over_ranks(self.fabric, *each) for each in sums]

    def _loss_change(self, trainer: TrainerView, weights: Tensor) -> float:
        """On this step's batch, from the last weights to these."""
        now, targets = trainer.evaluate_batch()
        torch._foreach_copy_(list(self.params), self._unflatten(self.vectors["last_weights"]))
        before, _ = trainer.evaluate_batch()
        torch._foreach_copy_(list(self.params), self._unflatten(weights))
        return (now - before) / max(1, targets)

    def _unflatten(self, vector: Tensor) -> list[Tensor]:
        parts = vector.split([param.numel() for param in self.params])
        return [part.view_as(param) for part, param in zip(parts, self.params, strict=True)]

    def _dot(self, a: Tensor, b: Tensor) -> float:
        if self.shard_weights is None:
            return (a * b).sum().item()
        return sum_over_ranks(self.fabric, (a * b * self.shard_weights).sum())[0]

    def _norm(self, vector: Tensor) -> float:
        return math.sqrt(self._dot(vector, vector))

    def _cosine(self, a: Tensor, b: Tensor) -> float:
        return self._dot(a, b) / (self._norm(a) * self._norm(b) or math.nan)


def _count_correct(hidden: Tensor, head: Head, batch: Batch) -> Tensor:
    return (head(hidden).argmax(-1) == to_device(batch.targets, hidden.device)).sum()


def _flat(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().flatten() for tensor in tensors]).float()
