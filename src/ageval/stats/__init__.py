"""Rates with intervals, and paired comparisons, computed from stored records."""

import math

__all__ = ["pass_at_k", "pass_power_k"]


def pass_at_k(n: int, c: int, k: int) -> float:
    """Estimate the chance that at least one of `k` attempts passes, for a task that passed `c` of `n`.

    The estimate is unbiased: 1 - C(n-c, k) / C(n, k).
    """
    _check(n, c, k)
    ways = math.comb(n, k)
    return (ways - math.comb(n - c, k)) / ways


def pass_power_k(n: int, c: int, k: int) -> float:
    """Estimate the chance that all of `k` attempts pass, for a task that passed `c` of `n`.

    The estimate is unbiased: C(c, k) / C(n, k).
    """
    _check(n, c, k)
    return math.comb(c, k) / math.comb(n, k)


def _check(n: int, c: int, k: int) -> None:
    if not 0 <= c <= n:
        raise ValueError(f"the passes c={c} must be from 0 to the attempts n={n}")
    if not 1 <= k <= n:
        raise ValueError(f"k={k} must be from 1 to the attempts n={n}")
