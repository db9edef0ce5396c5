"""Compares two stored runs, paired by task: their pass rates and their set-ups."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from math import acos, copysign, cos, erfc, inf, isclose, pi, sqrt
from typing import Any, Literal, NamedTuple

from ageval.errors import InputError, abbreviated_list
from ageval.records.models import AttemptResult, RunHeader
from ageval.records.store import RunStore
from ageval.stats.intervals import Interval, Tally, Z
from ageval.stats.summary import RunSummary, TaskSummary, summarize
from ageval.transcript import Record

_NOT_COMPARED = {"tasks", "exit_code", "min_pass_rate", "min_pass_rate_met"}
Verdict = Literal["better", "worse", "inconclusive"]
PSEUDO_FLIPS = 0.1
"""Flipped tasks that are added to the variance only, because a few small changes may hide a large one."""
CONTINUITY = 0.25
"""A correction, in attempts, that brings the normal approximation near the exact mid-p value when few tasks differ."""
MIN_TASKS = 5
"""With fewer, even a flip of every task from fail to pass is hardly significant, or not at all."""
_OBSERVED = ("environment", "network", "image_id", "scoring_image_id", "scored_in", "workspace_crossed")


class Flip(Record):
    """A task whose pass rate changed."""

    task_id: str
    a: TaskSummary
    b: TaskSummary
    difference: float
    p_value: float
    """From this task's attempts alone, with no correction for the number of tasks tested."""


class SetupDifference(Record):
    """A setting that differs between two runs. It is reported so that unlike runs are not mistaken for like ones."""

    name: str
    """Such as `model`, `limits.wall_time_seconds`, `image_id` or `task_digest`."""
    a: Any
    b: Any
    """None where a run has no such setting; a list where its attempts differ among themselves."""
    tasks: tuple[str, ...] = ()
    """The tasks that have this difference; empty if that is all of them."""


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


class Difference(NamedTuple):
    value: float
    ci95: Interval
    p_value: float
    verdict: Verdict


def paired_difference(pairs: Sequence[tuple[Tally, Tally]]) -> Difference:
    """Test the mean over tasks of B's rate minus A's, by Tango's score test.

    With one attempt for each task this is McNemar's test. With more, a task that moved part of the way counts as
    part of a flip, and the variance shrinks as the changes do. A single task is compared attempt against attempt.

    The interval holds every difference that the test does not reject, and the p-value is the test's at a difference
    of zero. So the verdict, the interval and the p-value cannot disagree.
    """
    if len(pairs) == 1:
        return _between_attempts(*pairs[0])
    changes = [b.passed / b.planned - a.passed / a.planned for a, b in pairs]
    tasks = len(changes)
    gained, lost = sum(max(change, 0) for change in changes), sum(max(-change, 0) for change in changes)
    dispersion = (sum(change * change for change in changes) + PSEUDO_FLIPS) / (gained + lost + PSEUDO_FLIPS)

    def variance(difference: float) -> float:
        linear = (2 * tasks - gained + lost) * difference - gained - lost
        discriminant = linear * linear + 8 * tasks * lost * difference * (1 - difference)
        likeliest_loss = (sqrt(max(0.0, discriminant)) - linear) / (4 * tasks)
        return dispersion * (2 * likeliest_loss + difference * (1 - difference)) / tasks

    step = 1 / (tasks * min(tally.planned for pair in pairs for tally in pair))
    return _score_test(round((gained - lost) / tasks, 15), variance, step)


def _between_attempts(a: Tally, b: Tally) -> Difference:
    """Compare two independent rates by Miettinen and Nurminen's score test."""
    rate_a, rate_b, ratio = a.passed / a.planned, b.passed / b.planned, a.planned / b.planned
    attempts = a.planned + b.planned

    def variance(difference: float) -> float:
        # The likeliest rate of B, given the difference, is a root of this cubic.
        x2 = -(1 + ratio + rate_b + ratio * rate_a + difference * (ratio + 2)) / (1 + ratio)
        x1 = (difference**2 + difference * (2 * rate_b + ratio + 1) + rate_b + ratio * rate_a) / (1 + ratio)
        x0 = -rate_b * difference * (1 + difference) / (1 + ratio)
        v = x2**3 / 27 - x2 * x1 / 6 + x0 / 2
        u = copysign(sqrt(max(0.0, x2**2 / 9 - x1 / 3)), v)
        angle = (pi + acos(min(1.0, v / u**3))) / 3 if u**3 else 0.0
        p_b = 2 * u * cos(angle) - x2 / 3
        p_a = p_b - difference
        return (p_a * (1 - p_a) / a.planned + p_b * (1 - p_b) / b.planned) * attempts / (attempts - 1)

    return _score_test(rate_b - rate_a, variance, 1 / min(a.planned, b.planned))


def _score_test(observed: float, variance: Callable[[float], float], step: float) -> Difference:
    """Invert a score test to get an interval, a p-value and a verdict.

    `variance(d)` is the variance of `observed` if the true difference is d. One attempt moves `observed` by `step`.
    """

    def distance(difference: float) -> float:
        gap, spread = abs(observed - difference) - CONTINUITY * step, variance(difference)
        return 0.0 if gap <= 0 else gap / sqrt(spread) if spread > 0 else inf

    def bound(rejected: float) -> float:
        accepted = observed
        for _ in range(50):
            middle = (accepted + rejected) / 2
            accepted, rejected = (accepted, middle) if distance(middle) > Z else (middle, rejected)
        return accepted

    z = distance(0.0)
    verdict: Verdict = "inconclusive" if z <= Z else "better" if observed > 0 else "worse"
    return Difference(observed, (bound(-1.0), bound(1.0)), erfc(z / sqrt(2)), verdict)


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
