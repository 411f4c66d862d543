"""The uncertainty of a measured accuracy."""

import math
import statistics

_Z = statistics.NormalDist().inv_cdf(0.975)


def wilson_interval(accuracy: float, count: int) -> tuple[float, float]:
    """Wilson's 95% interval. Unlike SciPy's, it takes ties as half right, and costs no import."""
    center = accuracy + _Z**2 / (2 * count)
    spread = _Z * math.sqrt(accuracy * (1 - accuracy) / count + _Z**2 / (4 * count**2))
    scale = 1 + _Z**2 / count
    return max(0.0, (center - spread) / scale), min(1.0, (center + spread) / scale)


def mean_interval(mean: float, mean_square: float, count: int) -> tuple[float, float]:
    """At 95%. Where the values are all 0 or 1, which their squares show, it is Wilson's."""
    if 0 <= mean <= 1 and math.isclose(mean, mean_square):
        return wilson_interval(mean, count)
    error = _Z * math.sqrt(max(0.0, mean_square - mean**2) / max(1, count - 1))
    return mean - error, mean + error
