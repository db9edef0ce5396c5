"""What differs between the set-ups of two runs, so that unlike runs are never taken for like ones."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ageval.records.attempt import AttemptResult
from ageval.records.run import RunHeader
from ageval.transcript import Record

_OBSERVED = ("environment", "network", "image_id", "scoring_image_id", "scored_in", "workspace_crossed")


class SetupDifference(Record):
    """A setting that differs between two runs. It is reported so that unlike runs are not mistaken for like ones."""

    name: str
    """Such as `model`, `limits.wall_time_seconds`, `image_id` or `task_digest`."""
    a: Any
    b: Any
    """None where a run has no such setting; a list where its attempts differ among themselves."""
    tasks: tuple[str, ...] = ()
    """The tasks that have this difference; empty if that is all of them."""


class Setups:
    """One run's set-up, task by task: what was planned, and what its attempts really had."""

    def __init__(self, header: RunHeader) -> None:
        self._header = header
        self._tasks = {task.id: task for task in header.tasks}
        self._seen: defaultdict[str, defaultdict[str, set[Any]]] = defaultdict(lambda: defaultdict(set))

    def watching(self, results: Iterable[AttemptResult]) -> Iterator[AttemptResult]:
        """Yield the results unchanged and note their set-up, so that the record is read only once."""
        for result in results:
            facts = {name: getattr(result.isolation, name, None) for name in _OBSERVED} | {"label": result.label}
            # An attempt that broke before scoring has default values that say nothing of the set-up.
            for name, value in facts.items() if result.status != "ERROR" else ():
                if value is not None:
                    self._seen[result.task_id][name].add(value)
            yield result

    def planned(self, task_id: str) -> dict[str, Any]:
        task, source = self._tasks[task_id], self._header.source
        return dict(_flattened(task.setup.model_dump(mode="json"))) | {
            "attempts": task.attempts,
            "task_digest": task.digest,
            "source": source.name,
            "source_version": source.version,
            "origin": self._header.origin and self._header.origin.kind,
            "ageval_version": self._header.ageval_version,
        }

    def observed(self, task_id: str) -> dict[str, Any]:
        return {name: sorted(seen) if len(seen) > 1 else min(seen) for name, seen in self._seen[task_id].items()}


def _setup_differences(a: Setups, b: Setups, task_ids: Sequence[str]) -> tuple[SetupDifference, ...]:
    found: dict[tuple[str, str, str], tuple[Any, Any, list[str]]] = {}
    for task_id in task_ids:
        seen_a, seen_b = a.observed(task_id), b.observed(task_id)
        both = sorted(seen_a.keys() & seen_b.keys())
        in_a = a.planned(task_id) | {name: seen_a[name] for name in both}
        in_b = b.planned(task_id) | {name: seen_b[name] for name in both}
        for name in in_a | in_b:
            if (left := in_a.get(name)) != (right := in_b.get(name)):
                found.setdefault((name, repr(left), repr(right)), (left, right, []))[2].append(task_id)
    return tuple(
        SetupDifference(name=name, a=left, b=right, tasks=() if len(tasks) == len(task_ids) else tuple(tasks))
        for (name, _, _), (left, right, tasks) in found.items()
    )


def _flattened(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if isinstance(value, dict) and (value or not prefix):
            yield from _flattened(value, f"{prefix}{name}.")
        else:  # An override to null is not the same as no override.
            yield f"{prefix}{name}", "null" if prefix and value is None else value
