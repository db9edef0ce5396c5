"""How strong evidence must be when a run could have stopped after any round: Wang and Tsiatis's boundary.

At the share t of the planned rounds, the critical value is c * t ** (SHAPE - 0.5). The constant c is set so that equal
arms cross the boundary at some look with the chance `alpha`. Intervals and p-values that use it are called repeated
ones. They hold at every look at once, so they hold whatever made the run stop.
"""

from functools import cache
from math import ceil, erfc, exp, pi, sqrt
from statistics import NormalDist
from typing import NamedTuple

ALPHA = 0.05
SHAPE = 0.25
"""Halfway between O'Brien and Fleming's boundary (0), which seldom stops early, and Pocock's (0.5), which ends high."""
MAX_LOOKS = 20
"""A longer run is looked at after this many evenly spaced rounds, since every look raises the boundary."""


class Look(NamedTuple):
    """The point at which the data are examined. The default is the only look at an ordinary run."""

    rounds: int = 1
    max_rounds: int = 1
    experiments: int = 1
    """The number of separate stopping decisions that shaped the data. They share the chance of a false alarm."""

    @property
    def share(self) -> float:
        return min(1.0, max(self.rounds, 1) / self.max_rounds)

    @property
    def is_scheduled(self) -> bool:
        return self.rounds in {ceil(self.max_rounds * look / self._looks) for look in range(1, self._looks + 1)}

    def together_with(self, other: "Look") -> "Look":
        """Return the look for two runs that stopped in separate experiments."""
        return max(self, other, key=Look.critical_value)._replace(experiments=2)

    def critical_value(self, alpha: float = ALPHA) -> float:
        """Return the z beyond which a two-sided test rejects at this look."""
        return _constant(self._looks, alpha / self.experiments) / self._scale

    def p_value(self, z: float) -> float:
        """Return the smallest `alpha` at which `z` crosses the boundary at this look."""
        return min(1.0, self.experiments * _crossing_chance(self._looks, abs(z) * self._scale))

    @property
    def _looks(self) -> int:
        return min(self.max_rounds, MAX_LOOKS)

    @property
    def _scale(self) -> float:
        return float(self.share ** (0.5 - SHAPE))


@cache
def _constant(looks: int, alpha: float) -> float:
    """Find c between the critical value of one look and Bonferroni's for all looks."""
    low, high = (-NormalDist().inv_cdf(alpha / 2 / tests) for tests in (1, looks))
    while high - low > 1e-7:
        middle = (low + high) / 2
        low, high = (middle, high) if _crossing_chance(looks, middle) > alpha else (low, middle)
    return high


def _crossing_chance(looks: int, constant: float) -> float:
    """Return the chance that a sum of standard normal steps leaves the boundary at one of the looks.

    The density of the sums that have stayed inside is carried from look to look, by Simpson's rule.
    """
    if looks == 1 or constant > 10:  # So far out, the last look has nearly all of the chance.
        return erfc(constant / sqrt(2))
    inside, crossed = [(0.0, 1.0)], 0.0
    for look in range(1, looks + 1):
        edge = constant * sqrt(looks) * (look / looks) ** SHAPE
        crossed += sum(mass * erfc((edge - at) / sqrt(2)) for at, mass in inside)
        steps = 2 * ceil(2 * edge) + 8
        width = 2 * edge / steps
        weights = [1, *[4, 2] * (steps // 2 - 1), 4, 1]
        points = [(index * width - edge, weight * width / 3 / sqrt(2 * pi)) for index, weight in enumerate(weights)]
        inside = [(x, weight * sum(mass * exp(-((x - at) ** 2) / 2) for at, mass in inside)) for x, weight in points]
    return crossed
