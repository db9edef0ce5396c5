"""A dataset's tasks as a `Suite`."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ageval import secrets
from ageval.attempt.cast import Player, player_for
from ageval.attempt.perform import perform, score_again
from ageval.attempt.plan import Plan
from ageval.attempt.venue import Venue
from ageval.attempt.work import Work
from ageval.case import lift
from ageval.dataset.binding import RoleProfile
from ageval.dataset.dataset import Dataset
from ageval.dataset.entries import without
from ageval.dataset.harbor.task import HarborTask
from ageval.dataset.job import Job, resolve_job
from ageval.dataset.lock import changes_since_lock
from ageval.dataset.opening import open_dataset
from ageval.dataset.overrides import parse_overrides
from ageval.dataset.task import Task
from ageval.environments.choice import choose_kind
from ageval.environments.leftovers import new_scratch_folder
from ageval.errors import InputError, Location, Problems, RunStopped, suggest
from ageval.files import Entry, remove_tree
from ageval.models.limits import parse_price
from ageval.models.protocol import ModelSettings
from ageval.progress import reporter
from ageval.records.models import Attempt, PlannedTask, Source
from ageval.runs.suite import Assignment
from ageval.runs.task_options import TaskOptions

DEFAULT_CONCURRENCY = 4
_MOST_CHANGES_LISTED = 20


class TaskSuite:
    """Making one loads and checks everything, and raises `InputError` with all that is wrong."""

    def __init__(self, options: TaskOptions) -> None:
        if options.attempts < 1:
            raise InputError.of(f"a task cannot have {options.attempts} attempts", fix="ask for 1 or more")
        overrides = parse_overrides(options.overrides)
        dataset = open_dataset(
            options.dataset, tasks=options.tasks, allow_prepare=options.allow_prepare, asset_dir=options.asset_dir
        )
        secrets.remember_variables(dataset.variables)
        tasks = dataset.load_tasks(dataset.select(options.tasks), overrides)
        self.root = dataset.home
        self.concurrency = dataset.manifest.defaults.max_concurrent_tasks or DEFAULT_CONCURRENCY
        self.dataset = dataset
        self.warnings: Sequence[str]
        self.source, self.warnings = _source_of(dataset, tasks, options)
        self._stamps = {task.id: _stamp(task.entries) for task in tasks}
        self._shared_stamp = _stamp(dataset.shared)
        tasks = _for_skill(tasks, options)
        flags = options.model_dump(include={"profiles", "model", "base_url", "response_script", "agent"})
        self._job = resolve_job(
            dataset, tasks, overrides=overrides, environment=options.environment, network=options.network, **flags
        )
        self.source = self.source.model_copy(update={"profiles": self._job.overlay})
        self.plans = _plans(dataset, tasks, self._job, options)
        kind = next(iter(self.plans.values())).environment.kind
        self.options: Mapping[str, Any] = options.stored(dataset.origin or str(dataset.root), kind)
        self.tasks: Sequence[PlannedTask] = [_planned(plan, options) for plan in self.plans.values()]
        self._venue: Venue | None = None
        self._scratch: Path | None = None

    def live_models(self) -> Sequence[ModelSettings]:
        self._job.require_variables()
        return [settings for plan in self.plans.values() for settings in plan.live_models()]

    async def attempt(self, assignment: Assignment) -> Attempt:
        async with self._work_on(assignment) as work:
            return self._set_aside(await perform(work))

    async def regrade(self, assignment: Assignment, stored: Attempt) -> Attempt:
        async with self._work_on(assignment) as work:
            return self._set_aside(await score_again(work, stored))

    async def close(self) -> None:
        if self._venue:
            await self._venue.close()
        if self._scratch:
            remove_tree(self._scratch)
        self._venue = self._scratch = None

    @contextlib.asynccontextmanager
    async def _work_on(self, assignment: Assignment) -> AsyncIterator[Work]:
        plan = self.plans[assignment.slot.task_id]
        self._venue = self._venue or Venue(assignment.run_id)
        scratch = new_scratch_folder()
        try:
            self._require_unchanged(plan.task)
            yield Work(plan, self._venue, assignment.slot.number, scratch, assignment.model_for)
            self._require_unchanged(plan.task)
        finally:
            await asyncio.to_thread(remove_tree, scratch)

    def _set_aside(self, attempt: Attempt) -> Attempt:
        """Move the outputs to where they outlive the attempt's scratch folder, until the store takes them."""
        if attempt.outputs is None:
            return attempt
        self._scratch = self._scratch or new_scratch_folder()
        return dataclasses.replace(attempt, outputs=attempt.outputs.rename(self._scratch / attempt.result.id))

    def _require_unchanged(self, task: Task) -> None:
        """Files are read when an attempt needs them, so an edit during the run would go under the old digest."""
        for stamp in (self._stamps[task.id], self._shared_stamp):
            if changed := next((path for path, mark in stamp.items() if _mark(path) != mark), None):
                raise RunStopped(f"{Location(changed)} changed during the run", "restore it and resume, or start anew")


def _stamp(entries: Iterable[Entry]) -> dict[Path, tuple[int, int] | None]:
    return {
        each.source: _mark(each.source) for each in entries if each.kind == "file" and isinstance(each.source, Path)
    }


def _mark(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def _source_of(dataset: Dataset, tasks: list[Task], options: TaskOptions) -> tuple[Source, list[str]]:
    whole = options.locked or not options.tasks
    changes = changes_since_lock(dataset, tasks, whole=whole)
    at, warnings = Location(dataset.root / "ageval.lock"), []
    if options.locked and changes is None:
        raise InputError.of("--locked needs a lock file", fix="run `ageval lock`", at=at, code="missing_reference")
    if changes:
        more = [f"and {len(changes) - _MOST_CHANGES_LISTED} more"] if len(changes) > _MOST_CHANGES_LISTED else []
        cause = "\n    ".join(["the dataset has changed since it was locked:", *changes[:_MOST_CHANGES_LISTED], *more])
        if options.locked:
            raise InputError.of(cause, fix="restore the files, or run `ageval lock`", at=at, code="stale_lock")
        warnings.append(cause)
        reporter().warn(cause)
    source = Source(
        kind="harbor" if isinstance(tasks[0], HarborTask) else "dataset",
        name=dataset.manifest.dataset_id,
        version=dataset.manifest.version,
        path=str(dataset.root),
        package_digest=dataset.package_digest() if whole else None,
        lock="absent" if changes is None else "stale" if changes else "current",
    )
    return source, warnings


def _for_skill(tasks: list[Task], options: TaskOptions) -> list[Task]:
    if skill := options.skill:
        offered = sorted({name for task in tasks if task.case for name in task.case.skill_names})
        if skill not in offered:
            fix = suggest(skill, offered) if offered else "list it under `context.skills` in a task's case.yaml"
            raise InputError.of(f"no task offers the skill {skill!r}", fix=fix)
        tasks = [task for task in tasks if task.case and skill in task.case.skill_names]
        tasks = [dataclasses.replace(task, case=task.case and lift.with_skill(task.case, skill)) for task in tasks]
    if skill := options.without_skill:
        # Its files go too, or an image that copies the task's folder would bring them back.
        folders = (f"prompts/skills/{skill}", f"shared/skills/{skill}")
        tasks = [
            dataclasses.replace(
                task,
                case=task.case and lift.without_skill(task.case, skill),
                entries=without(task.entries, folders),
                shared=without(task.shared, folders),
            )
            for task in tasks
        ]
    return tasks


def _plans(dataset: Dataset, tasks: list[Task], job: Job, options: TaskOptions) -> dict[str, Plan]:
    price = parse_price(options.price) if options.price else None
    problems = Problems()
    casts: dict[str, dict[str, Player]] = {}
    agents: dict[str, Player | None] = {}
    for task in tasks:
        with problems.gathering():
            cast = casts[task.id] = {role: player_for(task, role, job.bindings[role], price) for role in task.roles}
            agents[task.id] = next(iter(cast.values()), None)
            if not cast and options.agent in ("oracle", "nop"):
                agents[task.id] = player_for(task, None, RoleProfile(options.agent), None)
    problems.raise_if_any()
    live_shell = any(each.needs_sandbox for cast in casts.values() for each in cast.values())
    if options.scheduler:  # The workers' machines decide, and they must all give the same.
        kind = "docker" if job.environment == "auto" else job.environment
    else:
        kind = choose_kind(job.environment, live_shell=live_shell, at=job.environment_at)
    return {
        task.id: Plan.of(task, job, kind, agent=agents[task.id], cast=casts[task.id], variables=dataset.variables)
        for task in tasks
    }


def _planned(plan: Plan, options: TaskOptions) -> PlannedTask:
    task, setup = plan.task, plan.setup()
    description: Any = task.spec.description
    return PlannedTask(
        id=task.id,
        digest=task.digest,
        attempts=options.attempts,
        min_pass_rate=task.case.min_pass_rate if task.case else None,
        setup=setup.model_copy(update={"without_skills": (options.without_skill,) if options.without_skill else ()}),
        description=description.strip() if isinstance(description, str) else "",
    )
