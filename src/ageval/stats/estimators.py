"""Unbiased estimates for one task that passed `c` of `n` attempts."""

from math import comb


def pass_at_k(n: int, c: int, k: int) -> float:
    """The chance that at least one of `k` attempts passes: 1 - C(n-c, k) / C(n, k)."""
    _check(n, c, k)
    ways = comb(n, k)
    return (ways - comb(n - c, k)) / ways


def pass_power_k(n: int, c: int, k: int) -> float:
    """The chance that all of `k` attempts pass: C(c, k) / C(n, k)."""
    _check(n, c, k)
    return comb(c, k) / comb(n, k)


def _check(n: int, c: int, k: int) -> None:
    if not 0 <= c <= n:
        raise ValueError(f"the passes c={c} must be from 0 to the attempts n={n}")
    if not 1 <= k <= n:
        raise ValueError(f"k={k} must be from 1 to the attempts n={n}")
