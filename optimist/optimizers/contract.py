"""What an optimizer or a hint must do to give the run that was asked for, checked on a small problem."""

import copy
import dataclasses
import io
import math
import pickle
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from args import OptimArgs, UsageError
from optim import O2NC, ContractError, HintOverflowError, plugins
from optim.catalog import OPTIMIZERS
from optim.hints import find_hint
from optimist.causal_lm import Role
from optimist.optimizers.elementwise import why_not_elementwise
from optimist.optimizers.wrapper import TrainOptimizer

LEARNING_RATES = (1e-2, 1e-3, 1e-1, 1e-4, 1.0)
DESCENT_STEPS = 60
DESCENT_RATIO = 0.7
STEPS = 12  # past the first update of a preconditioner
PASSED, FAILED, SKIPPED = "ok", "FAILED", "skipped"
_ROLES: dict[str, Role] = {"0.weight": "matrices", "2.weight": "embeddings", "0.bias": "vectors", "2.bias": "vectors"}


class CheckResult(NamedTuple):
    name: str
    status: str
    detail: str = ""


class Problem:
    """A regression for a network of two layers, which it trains as a run would."""

    def __init__(self, args: OptimArgs, dtype: torch.dtype = torch.float32, fused: bool = False) -> None:
        torch.manual_seed(0)
        # bitsandbytes quantizes only tensors of 4,096 elements or more.
        self.model = nn.Sequential(nn.Linear(64, 72), nn.Tanh(), nn.Linear(72, 3)).to(dtype)
        self.inputs = torch.randn(32, 64).to(dtype)
        self.targets = self.inputs[:, :3].tanh()
        self.optimizer = TrainOptimizer(args, dict(self.model.named_parameters()), _ROLES, fused)
        self.modified: set[str] = set()
        """The parameters whose gradient a step has changed."""
        self.steps = 0

    def loss(self) -> Tensor:
        return (self.model(self.inputs) - self.targets).square().mean()

    def train(self, steps: int, scale: float = 1.0, without: Tensor | None = None) -> "Problem":
        """`without` is a parameter that gets no gradient."""
        for self.steps in range(self.steps + 1, self.steps + steps + 1):  # noqa: B020
            torch.manual_seed(self.steps)  # as a run does, for an optimizer that draws random numbers
            self.loss().backward()
            if without is not None:
                without.grad = None
            if self.optimizer.needs_lookahead:
                with self.optimizer.inner.lookahead():  # type: ignore[attr-defined]
                    self.loss().backward()
            grads = {name: (p.grad, p.grad.clone()) for name, p in self.optimizer.params.items() if p.grad is not None}
            self.optimizer.step(scale)
            self.modified |= {name for name, pair in grads.items() if not _equal(*pair)}
            self.optimizer.inner.zero_grad()
        return self

    def weights(self) -> dict[str, Tensor]:
        return copy.deepcopy(self.model.state_dict())

    def resumed_as(self, other: "Problem") -> "Problem":
        file = io.BytesIO()
        with self.optimizer.evaluation_mode():
            torch.save([self.model.state_dict(), self.optimizer.state_dict()], file)
        weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        other.model.load_state_dict(weights)
        other.optimizer.load_state_dict(state)
        other.steps = self.steps
        return other


def with_subject(args: OptimArgs, name: str) -> OptimArgs:
    """The arguments for checking an optimizer, or a hint in `args`' optimizer."""
    try:
        is_hint = name not in OPTIMIZERS and not isinstance(
            plugins.load(name) if "." in name else find_hint(name), type
        )
    except ValueError as error:
        raise UsageError(f"{name} is neither an optimizer nor a hint: {error}.") from error
    if not is_hint:
        return dataclasses.replace(args, name=name)
    if "." in name and not plugins.names_a_file(name):
        raise UsageError(f"{name} is no optimizer class. Name a hint as file.py:function.")
    return dataclasses.replace(args, hint_method=name)


def check_contract(
    args: OptimArgs, learning_rates: tuple[float, ...] = LEARNING_RATES, compiles: bool = False
) -> Iterator[CheckResult]:
    """Raises `UsageError` if the optimizer cannot be built.

    Without `compiles`, the fused step is traced and its graph is run, which saves the C++ compiler's half a minute.
    """
    args = dataclasses.replace(args, learning_rate=min(learning_rates), min_lr=None)
    parts = Problem(args).optimizer.parts
    is_ours = any(isinstance(part, O2NC) for part in parts)
    try:
        modified = Problem(args).train(3).modified
    except ContractError as error:
        broken = {"in place": _INPUTS, "not declared": _STATE}
        yield CheckResult(
            next((name for words, name in broken.items() if words in str(error)), _SHAPE), FAILED, str(error)
        )
        return
    except Exception as error:  # it is the user's code
        yield CheckResult("takes a step", FAILED, _describe(error))
        return
    yield CheckResult(_INPUTS, FAILED, _CHANGES_GRAD) if modified else CheckResult(_INPUTS, PASSED)
    yield (
        CheckResult(_STATE, PASSED) if is_ours else CheckResult(_STATE, SKIPPED, "only `optim`'s subclasses declare it")
    )

    descent, learning_rate = _check_descent(args, learning_rates)
    yield descent
    args = dataclasses.replace(args, learning_rate=learning_rate)
    yield _run("resumes exactly", lambda: _check_resuming(args))
    yield _run("gives the same result sharded", lambda: _check_shards(args, is_ours))
    yield _run(
        "gives the same result fused",
        lambda: _check_fusion(args, compiles) if is_ours else (SKIPPED, "it is never fused"),
    )


_CHANGES_GRAD = "step() changes .grad in place. A run can still use it, since it discards the gradient after each step"
_INPUTS = "leaves its inputs alone"
_STATE = "writes only declared state"
_SHAPE = "returns a tensor like the gradient"


def _run(name: str, check: Callable[[], tuple[str, str]]) -> CheckResult:
    try:
        return CheckResult(name, *check())
    except Exception as error:
        return CheckResult(name, FAILED, _describe(error))


def _check_descent(args: OptimArgs, learning_rates: tuple[float, ...]) -> tuple[CheckResult, float]:
    outcomes = []
    for learning_rate in learning_rates:
        problem = Problem(dataclasses.replace(args, learning_rate=learning_rate))
        before = problem.loss().item()
        try:
            with problem.train(DESCENT_STEPS).optimizer.evaluation_mode():
                after = problem.loss().item()
        except Exception as error:
            outcomes.append((math.inf, _describe(error)))
            continue
        detail = f"from {before:.3g} to {after:.3g} in {DESCENT_STEPS} steps at a learning rate of {learning_rate:g}"
        if after < DESCENT_RATIO * before:
            return CheckResult("descends", PASSED, detail), learning_rate
        outcomes.append((after if math.isfinite(after) else math.inf, detail))
    return CheckResult("descends", FAILED, f"at best, {min(outcomes)[1]}"), min(learning_rates)


def _check_resuming(args: OptimArgs) -> tuple[str, str]:
    def in_new_process() -> Problem:
        plugins.forget_files()
        return Problem(args)

    whole = in_new_process().train(2 * STEPS)
    try:
        resumed = in_new_process().train(STEPS).resumed_as(in_new_process()).train(STEPS)
    except (pickle.PickleError, AttributeError):
        return FAILED, "its state has objects other than tensors and plain values, which a checkpoint cannot load"
    if all(_equal(weight, resumed.weights()[name]) for name, weight in whole.weights().items()):
        return PASSED, ""
    return (
        FAILED,
        "a resumed run ends elsewhere. Keep all state in `state` or `slots`, and none in attributes or globals",
    )


def _check_shards(args: OptimArgs, is_ours: bool) -> tuple[str, str]:
    reasons = [why_not_elementwise(group.args) for group in Problem(args).optimizer.groups]
    reason = next(filter(None, reasons), None)
    if reason is None:
        return PASSED, ""
    if is_ours:
        return (
            FAILED,
            f"{reason}. `update` and a hint must be elementwise. What needs the full tensor goes in `reshape`",
        )
    return SKIPPED, f"it is not elementwise, so runs refuse to shard it: {reason}"


def _check_fusion(args: OptimArgs, compiles: bool) -> tuple[str, str]:
    stance = torch.compiler.set_stance(force_backend=None if compiles else "aot_eager")
    with stance, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        start = Problem(args).weights()
        fused = Problem(args, fused=True).train(3).weights()
    plain = Problem(args).train(3).weights()
    found, expected = (
        torch.cat([(weights[name] - start[name]).flatten() for name in start]) for weights in (fused, plain)
    )
    # A few elements may sit on a threshold, such as that of a sign.
    if (~torch.isclose(found, expected, rtol=1e-2, atol=1e-2 * expected.abs().mean().item())).float().mean() > 0.01:
        return FAILED, "the weights differ. A fused step sees each tensor flattened, so it must not depend on its shape"
    unfused = [str(each.message) for each in caught if "runs unfused" in str(each.message)]
    return (SKIPPED, unfused[0]) if unfused else (PASSED, "")


def _equal(one: Tensor, other: Tensor) -> bool:
    return torch.equal(one.nan_to_num(), other.nan_to_num())


def _describe(error: Exception) -> str:
    message = " ".join(str(error).split())[:300]
    return message if isinstance(error, ContractError | HintOverflowError) else f"{type(error).__name__}: {message}"
