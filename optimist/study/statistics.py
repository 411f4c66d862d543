"""Paired differences over seeds."""

import math
import statistics
from dataclasses import dataclass

from scipy import optimize, stats

ALPHA = 0.05
POWER = 0.8
NO_DIFFERENCE = "no detectable difference"


@dataclass(frozen=True)
class Difference:
    mean: float
    low: float
    high: float
    detectable: float
    """The smallest true difference that these seeds would detect four times in five, at the spread that they show."""

    @property
    def verdict(self) -> str:
        return "better" if self.high < 0 else "worse" if self.low > 0 else NO_DIFFERENCE


def paired_difference(losses: list[float], reference: list[float], family_size: int = 1) -> Difference:
    """Student's interval for the mean of `losses - reference`.

    By Bonferroni's correction, `family_size` such intervals all hold their true values with 95% confidence.
    """
    differences = [loss - other for loss, other in zip(losses, reference, strict=True)]
    freedom = len(differences) - 1
    mean, error = statistics.fmean(differences), statistics.stdev(differences) / math.sqrt(len(differences))
    critical = float(stats.t.isf(ALPHA / family_size / 2, freedom))
    shift = optimize.brentq(lambda shift: stats.nct.sf(critical, freedom, shift) - POWER, 0, 2 * critical + 3)
    return Difference(mean, mean - critical * error, mean + critical * error, shift * error)
