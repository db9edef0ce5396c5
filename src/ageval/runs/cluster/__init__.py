"""Spreads a run's attempts over a Dask cluster. The record stays on the machine that started the run."""

import importlib

from ageval.errors import InputError
from ageval.runs.execute import AttemptRunner
from ageval.sources.planner import RunPlan


async def connect(plan: RunPlan, address: str) -> AttemptRunner:
    """Return a runner that uses the scheduler's workers. Raises `InputError` unless all of them are ready."""
    if plan.shared_script:
        cause = "the cases read the script of --response-script in turn, which they cannot do on several machines"
        raise InputError.of(cause, fix="give each case a `response_script` of its own, or leave out --scheduler")
    if importlib.util.find_spec("distributed") is None:
        fix = "install the extra; in a clone of ageval: pip install '.[cluster]'"
        raise InputError.of("--scheduler needs Dask, which is not installed", fix=fix)
    from ageval.runs.cluster.runner import ClusterRunner, WorkerPool

    return ClusterRunner(plan, await WorkerPool.connect(plan, address))
