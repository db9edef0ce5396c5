"""Test AI agents and agent skills.

The names below, `ageval.effects`, `ageval.extensions`, `ageval.testing`, `ageval.stats.pass_at_k` and
`ageval.stats.pass_power_k` are the public interface. Every other module is internal.
"""

from ageval.version import __version__

# The command line and the pytest plugin import this package at every start, so nothing is loaded until it is used.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from ageval.api import DatasetInfo, TaskInfo, compare, load, open_run, run, run_async, run_matrix, run_matrix_async
    from ageval.errors import InputError
    from ageval.records.models import AttemptDetails, AttemptResult
    from ageval.report.stored_run import Run
    from ageval.stats.comparison import Comparison
    from ageval.stats.summary import RunSummary

__all__ = [
    "AttemptDetails",
    "AttemptResult",
    "Comparison",
    "DatasetInfo",
    "InputError",
    "Run",
    "RunSummary",
    "TaskInfo",
    "__version__",
    "compare",
    "load",
    "open_run",
    "run",
    "run_async",
    "run_matrix",
    "run_matrix_async",
]

_MODULES = {
    "AttemptDetails": "ageval.records.models",
    "AttemptResult": "ageval.records.models",
    "Comparison": "ageval.stats.comparison",
    "InputError": "ageval.errors",
    "Run": "ageval.report.stored_run",
    "RunSummary": "ageval.stats.summary",
}
"""Where the public names are that `ageval.api` does not define."""

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        import importlib

        if name in ("effects", "stats"):
            return importlib.import_module(f"ageval.{name}")
        if name in __all__:
            return getattr(importlib.import_module(_MODULES.get(name, "ageval.api")), name)
        raise AttributeError(f"module 'ageval' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "effects", "stats"]
