"""Spreads a run's attempts over a Dask cluster. The record stays on the machine that started the run."""

from __future__ import annotations

import importlib.util
from typing import TYPE_CHECKING

from ageval.errors import InputError
from ageval.runs.suite import Suite
from ageval.runs.task_suite import TaskSuite

if TYPE_CHECKING:
    from ageval.runs.cluster.suite import ClusterSuite


async def connect(suite: Suite, address: str) -> ClusterSuite:
    """`suite`, with its attempts made by the scheduler's workers. Raises `InputError` unless all of them are ready."""
    if not isinstance(suite, TaskSuite):
        raise InputError.of("only a dataset's tasks can be spread over a cluster", fix="leave out --scheduler")
    if importlib.util.find_spec("distributed") is None:
        fix = "install the extra; in a clone of ageval: pip install '.[cluster]'"
        raise InputError.of("--scheduler needs Dask, which is not installed", fix=fix)
    from ageval.runs.cluster.crew import Crew
    from ageval.runs.cluster.suite import ClusterSuite

    return ClusterSuite(suite, await Crew.gather(suite, address))
