"""Finds the first value of a run that is not finite: at which step, of what kind, and in which parameter."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from optim import HintOverflowError
from optim.kernel import OWN_STATE_PREFIX
from optim.shards import tensor_norms
from optimist.callbacks.base import Callback, TrainerView
from optimist.distributed.collectives import all_gather, sum_over_ranks
from optimist.errors import DivergedError
from optimist.interfaces import GradStats, Metrics
from optimist.optimizers.wrapper import TrainOptimizer
from optimist.utils import console

_KINDS = ("loss", "gradient", "hint", "state", "update")  # in the order in which a step computes them


class Finding(NamedTuple):
    kind: str
    parameters: list[str]
    detail: str = ""
    """The hint, or the name of the state tensor."""

    def describe(self, step: int) -> str:
        what = {"hint": f"hint {self.detail}", "state": f"optimizer's state `{self.detail}`"}.get(self.kind, self.kind)
        if self.parameters:
            others = len(self.parameters) - 1
            what += f" of {self.parameters[0]}" + (f" (and of {console.plural(others, 'other')})" if others else "")
        elif self.kind == "gradient":
            what += "'s norm"
        return f"at step {step}, the {what} was not finite"


class DivergenceWatch(Callback):
    """It reads the weights and the optimizer state once after each step.

    A non-finite loss or gradient only skips its step. Non-finite weights end the run, unless the guard is on
    (`may_roll_back`) or a callback asks for a rollback in that step.
    """

    state_key = "divergence"

    def __init__(self, optimizer: TrainOptimizer, may_roll_back: bool) -> None:
        self.optimizer = optimizer
        self.may_roll_back = may_roll_back
        self.cause: str | None = None
        """Of the trouble that the run is in."""
        self.overflow: HintOverflowError | None = None
        self._watches_state = True
        self._judged_step = 0
        self.alarm: float | Tensor = 0.0
        """Whether the last update may have left a value that is not finite. Reading it would wait for the GPU."""
        self._arriving: float | Tensor = 0.0
        """Its copy on the host, which is valid once the host has next waited."""
        self._updated_step = 0

    def should_skip_step(self, trainer: TrainerView, grads: GradStats) -> None:
        is_lookahead = self._judged_step == trainer.state.step
        self._judged_step = trainer.state.step
        if grads.is_finite or self.cause:
            return
        if is_lookahead:
            finding = Finding("hint", [], "cheating")
        elif not math.isfinite(grads.loss):
            finding = Finding("loss", [])
        else:  # the backward pass reaches the last of them first
            names = _not_finite((name, param.grad) for name, param in self.optimizer.params.items())
            finding = Finding("gradient", self._in_model_order(trainer, names)[::-1])
        self._record(trainer, finding, trainer.state.step)
        console.warn(f"{self.cause}. Steps are skipped for as long as that lasts.")

    @torch.no_grad()
    def on_step_end(self, trainer: TrainerView, metrics: Metrics) -> None:
        if "skipped" in metrics:
            return
        self._updated_step = trainer.state.step
        watched = [tensor for _, tensor in _floating([*self._state_entries(), *self.optimizer.params.items()])]
        device = trainer.fabric.device
        norms = [norm.to(device) for norm in tensor_norms(watched)] if watched else [torch.zeros((), device=device)]
        self.alarm = 1.0 if self.overflow else ~torch.stack(norms).isfinite().all()
        self._arriving = (
            self.alarm.to("cpu", non_blocking=not self.alarm.is_mps) if torch.is_tensor(self.alarm) else 1.0
        )

    def check_last_update(self, trainer: TrainerView) -> None:
        """If it has not been judged yet. Call it once the host has waited for the GPU, and before the next update."""
        if self._updated_step:
            self.judge_update(
                trainer,
                bool(self._arriving),
                has_rollback=False,
            )

    def judge_update(self, trainer: TrainerView, any_alarm: bool, has_rollback: bool) -> None:
        """All ranks call it, once every callback has seen the step."""
        step, self._updated_step, self.alarm = self._updated_step, 0, 0.0
        if not step:
            return
        finding = self._inspect(trainer) if any_alarm else None  # a norm may overflow where no value does
        if not (any_alarm and sum_over_ranks(trainer.fabric, finding is not None)[0]):
            self.cause = None
            return
        is_fatal = any(all_gather(trainer.fabric, self.overflow is not None))
        is_lost = any(all_gather(trainer.fabric, bool(_not_finite(self.optimizer.params.items()))))
        finding = self._record(trainer, finding, step)
        if is_fatal or (is_lost and not (self.may_roll_back or has_rollback)):
            self._end_the_run(finding)
        self._watches_state = is_lost  # otherwise training goes on, and would warn at each step
        console.warn(f"{self.cause}." + ("" if is_lost else " Those weights may no longer move."))

    def _end_the_run(self, finding: Finding) -> NoReturn:
        cause, self.cause = self.cause, None
        raise DivergedError(f"{cause}. {self._advice(finding)}")

    def on_rollback(self, trainer: TrainerView) -> None:
        self.cause = None
        self._judged_step = 0

    def explain(self, error: DivergedError) -> None:
        """Starts its message with the first cause."""
        if self.cause:
            error.args = (f"{self.cause}. Then {error}",)

    def state_dict(self) -> dict[str, Any]:
        return {"cause": self.cause} if self.cause else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.cause = state["cause"]

    @torch.no_grad()
    def _inspect(self, trainer: TrainerView) -> Finding | None:
        params = self.optimizer.params
        state = self.optimizer.inner.state
        if self.overflow:
            overflowed = set(self.overflow.params)
            names = self._in_model_order(trainer, [name for name, param in params.items() if param in overflowed])
            hints = ((name, state[params[name]].get("hint")) for name in names)
            found = _not_finite((name, hint.float().square()) for name, hint in hints if hint is not None)
            return Finding("hint", found or names, str(self.overflow.hint))
        in_state = _not_finite(self._state_entries())
        if in_state:
            key = in_state[0][0]
            names = [name for other, name in in_state if other == key]
            return Finding("state", self._in_model_order(trainer, names), str(key).removeprefix(OWN_STATE_PREFIX))
        names = _not_finite(params.items())
        return Finding("update", self._in_model_order(trainer, names)) if names else None

    def _state_entries(self) -> Iterator[tuple[tuple[str, str], Any]]:
        for name, param in self.optimizer.params.items() if self._watches_state else ():
            state = self.optimizer.inner.state.get(param, {})
            yield from (((key, name), value) for key, value in state.items() if key != "update")

    def _in_model_order(self, trainer: TrainerView, names: list[str]) -> list[str]:
        order = {name: index for index, (name, _) in enumerate(trainer.model.named_parameters())}
        return sorted(names, key=lambda name: order.get(name, 0))

    def _record(self, trainer: TrainerView, own: Finding | None, step: int) -> Finding:
        """All ranks call it. Each may have found another part of it."""
        findings = [finding for finding in all_gather(trainer.fabric, own) if finding]
        first = min(findings, key=lambda finding: _KINDS.index(finding.kind))
        names = dict.fromkeys(name for each in findings if each[::2] == first[::2] for name in each.parameters)
        finding = first._replace(parameters=list(names))
        self.cause = finding.describe(step)
        details = {"value": finding.kind, "parameter": next(iter(names), None), "parameters": len(names)}
        if trainer.run_dir.is_writer:
            trainer.run_dir.record_event(
                "non_finite", step, **details, **({"name": finding.detail} if finding.detail else {})
            )
        return finding

    def _advice(self, finding: Finding) -> str:
        if finding.kind != "hint":
            return (
                "The loss and the gradient were finite, so look at the optimizer, or try a lower optim.learning_rate."
            )
        hint = next(hint for hint in self.optimizer.hints() if str(hint) == finding.detail)
        if not hint.numbers:
            return "It or its square overflowed, or it is NaN. Look for a division by zero: all state starts at 0."
        lower = ", or a lower optim.beta3" if "beta3" in hint.inputs else ""
        return f"The hint {hint} overflowed, or its square did. Choose a bounded hint{lower}."


def _floating(values: Iterable[tuple[Any, Any]]) -> Iterator[tuple[Any, Tensor]]:
    for key, value in values:
        if torch.is_tensor(value) and value.is_floating_point() and value.ndim and not value.is_sparse:
            yield key, value.detach()


def _not_finite(tensors: Iterable[tuple[Any, Any]]) -> list[Any]:
    """The keys of those that have such a value. Their norms tell in one pass which might."""
    by_device: dict[torch.device, list[tuple[Any, Tensor]]] = {}
    for key, tensor in _floating(tensors):
        by_device.setdefault(tensor.device, []).append((key, tensor))
    found = []
    for pairs in by_device.values():
        are_finite = torch.stack(tensor_norms([tensor for _, tensor in pairs])).isfinite().tolist()
        found += [
            key for (key, tensor), ok in zip(pairs, are_finite, strict=True) if not (ok or tensor.isfinite().all())
        ]
    return found
