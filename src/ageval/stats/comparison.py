"""Compares two stored runs, paired by task: their pass rates and their set-ups."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import isclose
from typing import Any

from ageval.errors import InputError, abbreviated_list
from ageval.records.run import RunHeader
from ageval.records.store import RunStore
from ageval.stats.intervals import Interval
from ageval.stats.paired import MIN_TASKS, Verdict, paired_difference
from ageval.stats.setups import SetupDifference, Setups, _setup_differences
from ageval.stats.summary import RunSummary, TaskSummary, summarize
from ageval.transcript import Record


class Flip(Record):
    """A task whose pass rate changed."""

    task_id: str
    a: TaskSummary
    b: TaskSummary
    difference: float
    p_value: float
    """From this task's attempts alone, with no correction for the number of tasks tested."""


class Comparison(Record):
    verdict: Verdict
    """How B compares with A."""
    difference: float
    """B's pass rate minus A's, averaged over the tasks."""
    ci95: Interval
    p_value: float
    a: RunSummary
    b: RunSummary
    """Each run's figures over the tasks in common."""
    flipped: tuple[Flip, ...]
    """From the greatest loss to the greatest gain."""
    setup_differences: tuple[SetupDifference, ...]
    changed_tasks: tuple[str, ...]
    """The tasks whose digests differ."""
    only_in_a: tuple[str, ...]
    only_in_b: tuple[str, ...]
    notes: tuple[str, ...]
    """What a reader should know before trusting the verdict."""

    def to_json(self) -> dict[str, Any]:
        """Return the document that `compare --json` prints."""
        counts = {"planned", "passed", "failed", "errors", "unfinished"}
        document = self.model_dump(mode="json", exclude={"a": _NOT_COMPARED, "b": _NOT_COMPARED, "flipped": True})
        flipped = [
            flip.model_dump(include={"task_id": True, "difference": True, "p_value": True, "a": counts, "b": counts})
            for flip in self.flipped
        ]
        return document | {"n_tasks": len(self.a.tasks), "flipped": flipped}


_NOT_COMPARED = {"tasks", "exit_code", "min_pass_rate", "min_pass_rate_met"}


def compare_runs(a: RunStore, b: RunStore, *, allow_changed: bool = False) -> Comparison:
    """Test whether run `b` is better than run `a` on the tasks that they share.

    Raises `InputError` if they share no task or, unless `allow_changed`, if a shared task has changed.
    """
    digests_a, digests_b = ({task.id: task.digest for task in run.header.tasks} for run in (a, b))
    common = [task_id for task_id in digests_a if task_id in digests_b]
    runs = f"runs {a.header.id} and {b.header.id}"
    if not common:
        tasks_a, tasks_b = abbreviated_list(digests_a), abbreviated_list(digests_b)
        cause = f"{runs} have no task in common: one has {tasks_a}, the other {tasks_b}"
        raise InputError.of(cause, fix="compare two runs of the same tasks; `ageval runs` lists them")
    changed = [task_id for task_id in common if digests_a[task_id] != digests_b[task_id]]
    if changed and not allow_changed:
        names = abbreviated_list(changed)
        cause = f"between {runs}, the digest changed for {len(changed)} of {len(common)} tasks: {names}"
        raise InputError.of(cause, fix="run both on the same files, or add --allow-changed if the change is the point")
    setups_a, setups_b = Setups(a.header), Setups(b.header)
    summary_a = summarize(_narrowed(a.header, common), setups_a.watching(a.results(superseded=True)))
    summary_b = summarize(_narrowed(b.header, common), setups_b.watching(b.results(superseded=True)))
    pairs = list(zip(summary_a.tasks, summary_b.tasks, strict=True))
    test = paired_difference([(in_a.tally, in_b.tally) for in_a, in_b in pairs])
    flips = [_flip(in_a, in_b) for in_a, in_b in pairs if in_a.pass_rate.value != in_b.pass_rate.value]
    comparison = Comparison(
        verdict=test.verdict,
        difference=test.value,
        ci95=test.ci95,
        p_value=test.p_value,
        a=summary_a,
        b=summary_b,
        flipped=tuple(sorted(flips, key=lambda flip: flip.difference)),
        setup_differences=_setup_differences(setups_a, setups_b, common),
        changed_tasks=tuple(changed),
        only_in_a=tuple(task_id for task_id in digests_a if task_id not in digests_b),
        only_in_b=tuple(task_id for task_id in digests_b if task_id not in digests_a),
        notes=(),
    )
    return comparison.model_copy(update={"notes": tuple(_notes(comparison))})


def _narrowed(header: RunHeader, task_ids: Sequence[str]) -> RunHeader:
    tasks = {task.id: task for task in header.tasks}
    return header.model_copy(update={"tasks": tuple(tasks[task_id] for task_id in task_ids)})


def _flip(a: TaskSummary, b: TaskSummary) -> Flip:
    test = paired_difference([(a.tally, b.tally)])
    return Flip(task_id=a.id, a=a, b=b, difference=test.value, p_value=test.p_value)


def _notes(comparison: Comparison) -> Iterator[str]:
    a, b = comparison.a, comparison.b
    if a.run_id == b.run_id:
        yield "A and B are the same run."
    if comparison.changed_tasks:
        yield f"Changed between the runs, so not the same test: {abbreviated_list(comparison.changed_tasks)}."
    for name, side, alone in (("A", a, comparison.only_in_a), ("B", b, comparison.only_in_b)):
        if alone:
            yield f"Left out, being only in {name}: {abbreviated_list(alone)}."
        if side.errors:
            yield f"In {name}, {side.errors} of {side.planned} attempts ended in ERROR and count as not passed."
        if side.unfinished:
            yield f"In {name}, {side.unfinished} of {side.planned} attempts are unfinished and count as not passed."
    if len(a.tasks) == 1:
        yield "With one task, attempts are compared, and the verdict holds for that task alone."
    elif len(a.tasks) < MIN_TASKS and comparison.verdict == "inconclusive":
        yield f"{len(a.tasks)} tasks are too few to generalise from. Add tasks, or read each task's p-value."
    if not isclose(comparison.difference, b.pass_rate.value - a.pass_rate.value, abs_tol=1e-9):
        yield "Tasks have unequal numbers of attempts. The difference weighs tasks alike; pass rates weigh attempts."
