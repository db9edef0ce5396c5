"""The one driver behind `ageval run`, `yama`, the Python interface and pytest.

`checked_arms` makes every check that can refuse a command, for all of its arms. Only then is a model called.
"""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path

from ageval.attempt.context import RunResources
from ageval.attempt.plan import remove_attempt_folders
from ageval.concurrency import task_group
from ageval.environments.cleanup import sweep_run
from ageval.environments.protocol import EnvironmentSpec
from ageval.errors import AttemptError, InputError, Location, Problem, Problems
from ageval.progress import WarningLog, reporter, reporting_to
from ageval.records.models import Attempt, RunHeader, Slot
from ageval.records.store import RunStore, find_run, new_run_id, runs_folder
from ageval.request import RunRequest
from ageval.runs.execute import (
    Assignment,
    AttemptRunner,
    LocalRunner,
    Observer,
    TaskConcurrency,
    execute,
    recorded_cost,
)
from ageval.runs.resume import plan_resumed_run, retry_attempt
from ageval.sources.planner import RunPlan, plan_run


@dataclass
class Arm:
    """One run that has passed every check."""

    plan: RunPlan
    runner: AttemptRunner
    warnings: WarningLog
    resumed: RunStore | None = None
    finished: set[Slot] = field(default_factory=set)
    """The attempts that a resumed run keeps."""


class RunListener:
    """Lets a command keep more of a run, or less, than its record."""

    def create_store(self, folder: Path, header: RunHeader) -> RunStore:
        """Make the record of a new run, which usually goes below `folder`."""
        return RunStore.create(folder, header)

    def arm_starts(self, arm: Arm) -> None:
        """Hear that a run is about to start or resume. Every check has passed by now."""

    def attempt_made(self, arm: Arm, attempt: Attempt) -> None:
        """Hear of an attempt before it is stored."""


async def start_run(request: RunRequest, observer: Observer, listener: RunListener | None = None) -> list[RunStore]:
    """Make the request's runs in turn, under one budget. One that does not finish is the last to be returned."""
    stores: list[RunStore] = []
    async with checked_arms(request) as arms:
        budget = request.budget
        for arm in arms:
            with reporting_to(arm.warnings):
                stores.append(await _run_arm(arm, budget, observer, listener or RunListener()))
            if stores[-1].header.status != "finished":
                break
            budget = budget and max(budget - recorded_cost(stores[-1]), 0)
    return stores


@asynccontextmanager
async def checked_arms(request: RunRequest, *, try_environments: bool = False) -> AsyncIterator[list[Arm]]:
    """Plan and check each run that the request asks for. Raises `InputError` if any of them could not start."""
    request.check()
    async with AsyncExitStack() as stack:
        # Arms mostly have the same warnings. Each keeps its own, and the user sees them once.
        stack.enter_context(reporting_to(WarningLog(reporter())))
        arms, problems = [await _plan_arm(arm, stack) for arm in request.arms()], Problems()
        for arm in arms:
            with problems.gathering(), reporting_to(arm.warnings):
                _check_models(arm)
        if try_environments:
            await _try_environments(arms, problems)
        problems.raise_if_any()
        yield arms


async def probe_run(request: RunRequest) -> dict[str, object]:
    """Make the checks of `start_run`, start each distinct environment once, and return what the run would use."""
    async with checked_arms(request, try_environments=not request.scheduler) as arms:
        plan = arms[-1].plan
    setups = [task.setup for task in plan.recorded_tasks]
    return {
        "dataset": plan.source.name,
        "tasks": len(setups),
        "attempts": sum(task.attempts for arm in arms for task in arm.plan.recorded_tasks) - len(arms[0].finished),
        "environment": ", ".join(sorted({setup.environment for setup in setups if setup.environment})) or None,
        "agents": sorted({setup.agent for setup in setups}),
        "models": sorted({settings.name for settings in plan.live_models()}),
        "lock": plan.recorded_source.lock,
        **({"attempts_at_once": arms[-1].runner.capacity} if request.scheduler else {}),
    }


def new_header(plan: RunPlan, **fields: object) -> RunHeader:
    planned = {"source": plan.recorded_source, "tasks": plan.recorded_tasks, "options": plan.request.to_options()}
    return RunHeader.model_validate({"id": new_run_id(), **planned, **fields})


async def _plan_arm(request: RunRequest, stack: AsyncExitStack) -> Arm:
    warnings, store = WarningLog(reporter()), None
    with reporting_to(warnings):
        if request.resume:
            near = Path(request.dataset) if request.dataset and Path(request.dataset).is_dir() else None
            store = find_run(request.resume, near)
            stack.enter_context(store.exclusively())
            store.header = RunStore.open(store.folder).header  # Whoever had the run until now may have changed it.
            plan = plan_resumed_run(store, request)
        else:
            plan = plan_run(request)
        runner: AttemptRunner = LocalRunner(plan)
        if request.scheduler:
            from ageval.runs.cluster import connect

            runner = await connect(plan, request.scheduler)
        stack.push_async_callback(runner.close)
        arm = Arm(plan, runner, warnings, store)
        if store:
            arm.finished = {r.slot for r in store.results() if not (request.retry_errors and r.status == "ERROR")}
    return arm


def _check_models(arm: Arm) -> None:
    """Check keys and prices, unless a resumed run has no attempt left to make."""
    header = arm.resumed.header if arm.resumed else None
    if header is None or len(arm.finished) < header.planned:
        budgets = (arm.plan.request.budget, header and header.budget_usd)
        arm.runner.check_models(has_budget=any(budget is not None for budget in budgets))


async def _run_arm(arm: Arm, budget: float | None, observer: Observer, listener: RunListener) -> RunStore:
    plan, request, runner = arm.plan, arm.plan.request, arm.runner
    script = _SharedScript(plan)
    # Attempts that read one script in turn must also run in turn.
    concurrency, tasks_at_once = (1, 1) if plan.shared_script else (request.concurrency, request.tasks_at_once)
    given = {"concurrency": concurrency, "budget_usd": budget, "min_pass_rate": request.min_pass_rate}
    if request.scheduler or not arm.resumed:
        given["concurrency"] = concurrency or runner.capacity
    given = {name: value for name, value in given.items() if value is not None}

    async def make(assignment: Assignment) -> Attempt:
        attempt = await (retry_attempt(arm.resumed, runner, assignment) if arm.resumed else runner.attempt(assignment))
        script.note(attempt)
        listener.attempt_made(arm, attempt)
        return attempt

    with ExitStack() as locked:
        listener.arm_starts(arm)
        if store := arm.resumed:
            await asyncio.to_thread(sweep_run, store.header)
            store.update(status="running", stop_reason=None, **given)
        else:
            for folder in filter(None, (task.procedure.kept_workspaces for task in plan.tasks.values())):
                remove_attempt_folders(folder)
            header = new_header(plan, warnings=arm.warnings.warnings, **given)
            store = listener.create_store(runs_folder(plan.source.home), header)
            locked.enter_context(store.exclusively())
        kept = (result for result in store.results() if result.slot in arm.finished)
        observer.run_began(store.header, kept if arm.finished else ())
        slots = (slot for slot in store.header.slots() if slot not in arm.finished)
        limits = TaskConcurrency(plan.tasks, tasks_at_once)
        await execute(store, slots, make, runner=runner, limits=limits, observer=observer, warnings=arm.warnings)
        if store.header.status == "finished" and (problem := script.problem()):
            store.update(status="stopped", stop_reason=problem.cause)
            raise InputError(problem)
    return store


class _SharedScript:
    """Notices when a run leaves responses of its one script unused, which means that they went to the wrong calls."""

    def __init__(self, plan: RunPlan) -> None:
        # A baseline may well take another course than the script's.
        self._script = None if plan.request.without_skill else plan.shared_script
        self._used = 0
        self._first_failure = ""

    def note(self, attempt: Attempt) -> None:
        result, case = attempt.result, attempt.details.case
        self._used += result.usage.calls
        if case is None or case.cut_short:  # That leaves responses over too, but its own cause is the one to show.
            self._script = None
        elif result.status == "FAIL" and not self._first_failure:
            self._first_failure = f"; {result.task_id} failed: {case.reason}"

    def problem(self) -> Problem | None:
        if self._script is None or not (unused := len(self._script.responses) - self._used):
            return None
        cause = f"the cases ended with {unused} of the script's responses unused{self._first_failure}"
        fix = "remove them, or find the call that was not made: a judge is skipped after a failed check"
        return Problem(cause, fix, Location(self._script.path))


async def _try_environments(arms: Sequence[Arm], problems: Problems) -> None:
    """Start one environment for each image, which builds it. In a run, one that cannot start is an attempt's ERROR."""
    distinct = {
        (spec.kind, spec.image, spec.installs): (spec, arm.plan.definitions[task.id].folder)
        for arm in arms
        for task in arm.plan.tasks.values()
        for spec in task.procedure.environments()
    }
    resources = RunResources(new_run_id())
    turns = asyncio.Semaphore(arms[0].runner.capacity)

    async def try_one(spec: EnvironmentSpec, folder: Path) -> None:
        async with turns:
            try:
                resources.release(await resources.start(spec))
            except AttemptError as error:
                fix = "fix the Dockerfile or the environment's options, or make the image available to the engine"
                problems.add(Problem(error.message, fix, Location(folder), error.title))

    try:
        async with task_group() as group:
            for spec, folder in distinct.values():
                group.create_task(try_one(spec, folder))
    finally:
        await resources.close()
