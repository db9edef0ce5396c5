"""Rates with intervals, and paired comparisons, computed from stored records."""

from ageval.stats.estimators import pass_at_k, pass_power_k

__all__ = ["pass_at_k", "pass_power_k"]
