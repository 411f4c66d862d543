"""Two forms of a scaling law. Both are fitted by the Huber loss of the log residuals (Besiroglu et al., 2024)."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize, special

HUBER_DELTA = 1e-3
LOGS, EXPONENTS = (-20.0, 20.0), (0.01, 3.0)


class AdditiveLaw(NamedTuple):
    """L = E + A / N^α + B / D^β"""

    E: float
    A: float
    B: float
    alpha: float
    beta: float

    def loss(self, parameters: Any, tokens: Any) -> Any:
        return self.E + self.A / parameters**self.alpha + self.B / tokens**self.beta

    def best_size(self, flops: float) -> float:
        """With 6 FLOPs for each parameter and token."""
        total = self.alpha + self.beta
        log_size = (math.log(self.alpha * self.A / (self.beta * self.B)) + self.beta * math.log(flops / 6)) / total
        return math.exp(min(100, max(0, log_size)))


class CoupledLaw(NamedTuple):
    """L = B (A / N^α + 1 / D)^β"""

    A: float
    B: float
    alpha: float
    beta: float

    def loss(self, parameters: Any, tokens: Any) -> Any:
        return self.B * (self.A / parameters**self.alpha + 1 / tokens) ** self.beta

    def best_size(self, flops: float) -> float:
        """The loss is lowest where the sum in the parentheses is."""
        return AdditiveLaw(0, self.A, 1, self.alpha, 1).best_size(flops)


Law = AdditiveLaw | CoupledLaw


class Fit(ABC):
    """Its variables refer to the runs' mean size and length, which keeps the problem well conditioned."""

    BOUNDS: tuple[tuple[float, float], ...]

    def __init__(self, runs: np.ndarray) -> None:
        """`runs` has the columns parameters, tokens and loss."""
        logs = np.log(runs)
        self.center = logs[:, :2].mean(0)
        self.offsets, self.log_loss = (logs[:, :2] - self.center).T, logs[:, 2]

    def best(self) -> np.ndarray:
        results = [self.refined(np.array(start), np.ones_like(self.log_loss)) for start in self._starts()]
        return min(results, key=lambda result: result.fun).x

    def refined(self, start: np.ndarray, weights: np.ndarray) -> Any:
        options = {"ftol": 1e-13, "gtol": 1e-10, "maxiter": 2000}
        return optimize.minimize(
            self._objective, start, (weights,), "L-BFGS-B", jac=True, bounds=self.BOUNDS, options=options
        )

    @abstractmethod
    def as_law(self, values: np.ndarray) -> Law: ...

    @abstractmethod
    def _starts(self) -> Iterable[tuple[float, ...]]: ...

    @abstractmethod
    def _predict(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each run's log loss, and its derivatives, with a row for each variable."""

    def _objective(self, values: np.ndarray, weights: np.ndarray) -> tuple[float, np.ndarray]:
        predicted, derivatives = self._predict(values)
        residuals = predicted - self.log_loss
        gradient = derivatives @ (weights * residuals.clip(-HUBER_DELTA, HUBER_DELTA))
        return float(weights @ special.huber(HUBER_DELTA, residuals)) / HUBER_DELTA, gradient / HUBER_DELTA


class AdditiveFit(Fit):
    """Hoffmann et al.'s (2022) form. The variables are the logs of the three terms, and the two exponents."""

    BOUNDS = (LOGS, LOGS, LOGS, EXPONENTS, EXPONENTS)

    def as_law(self, values: np.ndarray) -> Law:
        factors = np.exp(values[1:3] + values[3:] * self.center)
        return AdditiveLaw(math.exp(values[0]), *factors.tolist(), *values[3:].tolist())

    def _starts(self) -> Iterable[tuple[float, ...]]:
        floors = self.log_loss.min() - np.array([0.2, 1])
        terms = self.log_loss.mean() + np.log([0.05, 0.3])
        exponents = (0.2, 0.5, 1.0)
        return itertools.product(floors, terms, terms, exponents, exponents)

    def _predict(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        terms = np.exp([np.full_like(self.log_loss, values[0]), *(values[1:3, None] - values[3:, None] * self.offsets)])
        total = terms.sum(0)
        shares = terms / total
        return np.log(total), np.concatenate([shares, -shares[1:] * self.offsets])


class CoupledFit(Fit):
    """Kaplan et al.'s (2020) form. The variables are the logs of the two terms' ratio and of a scale, then α and β."""

    BOUNDS = (LOGS, LOGS, EXPONENTS, EXPONENTS)

    def as_law(self, values: np.ndarray) -> Law:
        log_ratio, log_scale, alpha, beta = values.tolist()
        log_size, log_tokens = self.center
        return CoupledLaw(
            math.exp(log_ratio + alpha * log_size - log_tokens), math.exp(log_scale + beta * log_tokens), alpha, beta
        )

    def _starts(self) -> Iterable[tuple[float, ...]]:
        return itertools.product((-2.0, 0.0, 2.0), [self.log_loss.mean()], (0.5, 1.0), (0.05, 0.2))

    def _predict(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        log_ratio, log_scale, alpha, beta = values
        sizes, lengths = self.offsets
        log_size_term = log_ratio - alpha * sizes
        log_sum = np.logaddexp(log_size_term, -lengths)
        slope = beta * np.exp(log_size_term - log_sum)
        return log_scale + beta * log_sum, np.array([slope, np.ones_like(slope), -slope * sizes, log_sum])
