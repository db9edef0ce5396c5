"""What runs on a Dask worker, in its event loop. Attempts go through the same `LocalRunner` as on one machine."""

import asyncio
import contextlib
import dataclasses
import os
import socket
import time
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from distributed import get_worker

from ageval import secrets
from ageval.environments import cleanup
from ageval.errors import AttemptError, InputError, Problem, RunStopped, abbreviated_list
from ageval.files import remove_tree
from ageval.models.protocol import Budget
from ageval.records.models import Slot
from ageval.request import RunRequest
from ageval.runs.cluster import bundle
from ageval.runs.cluster.budget import BudgetedModel, SharedBudget
from ageval.runs.cluster.bundle import SerializedAttempt
from ageval.runs.execute import Assignment, LocalRunner
from ageval.sources.planner import plan_run

_CANCEL_POLL_SECONDS = 0.25
_SWEEP_SECONDS = 30
_IDLE_SECONDS = 600
"""How long a run whose command was killed stays loaded. One that is only slow is initialized again."""


@dataclass(frozen=True)
class WorkerConfig:
    session_id: str
    """Names one command's use of the cluster. A resumed run has a new one."""
    digest: str
    request: RunRequest
    task_digests: dict[str, str]
    environments: dict[str, str | None]


@dataclass(frozen=True)
class AttemptRequest:
    key: str
    """The Dask task's."""
    session_id: str
    run_id: str
    slot: Slot
    budget: Budget | None
    ledger_id: str
    stored: SerializedAttempt | None
    """An attempt to score again, in place of making one."""


def place_if_lacking(digest: str) -> str | None:
    """Name the place where the bundle is missing, or return None. Workers that share a cache give the same answer."""
    folder = bundle.folder_for(digest)
    if folder.is_dir():
        with contextlib.suppress(OSError):
            os.utime(folder)  # `ageval clean` goes by age.
        return None
    return f"{socket.gethostname()}:{folder}"


async def receive(config: WorkerConfig, offset: int, chunk: bytes) -> None:
    """Take the next part of the bundle's archive. An empty one ends it."""
    archive = bundle.folder_for(config.digest).with_name(f".{cleanup.owner()}-{config.session_id}.tar.gz")

    def write() -> None:
        archive.parent.mkdir(parents=True, exist_ok=True)
        with archive.open("ab" if offset else "wb") as file:
            file.write(chunk)
        if not chunk:
            bundle.install(archive, config.digest)

    await asyncio.to_thread(write)


async def initialize(config: WorkerConfig, dask_worker: Any) -> list[Problem]:
    """Load the run, and give all that keeps this worker from taking part."""
    sessions = _sessions_of(dask_worker)
    if config.session_id in sessions:
        return []
    try:
        runner = await asyncio.to_thread(_load, config)
    except InputError as error:
        return [dataclasses.replace(found, cause=secrets.redact(found.cause)) for found in error.problems]
    sessions[config.session_id] = WorkerSession(dask_worker, config, runner)
    return []


async def make_attempt(request: AttemptRequest) -> SerializedAttempt | RunStopped | str:
    """Make an attempt, as a Dask task. A worker that has not been initialized answers with its address."""
    worker = get_worker()
    session = _sessions_of(worker).get(request.session_id)
    if session is None:
        return str(worker.address)
    try:
        return await session.make_attempt(request)
    except RunStopped as stop:
        return RunStopped(secrets.redact(f"on the worker {worker.address}, {stop.cause}"), stop.fix)


async def shutdown(config: WorkerConfig, run_id: str | None, dask_worker: Any) -> None:
    """Stop this run's attempts, and remove what they and any dead worker on this machine have left."""
    if session := _sessions_of(dask_worker).get(config.session_id):
        await session.close()
    await asyncio.to_thread(_sweep, set(filter(None, config.environments.values())), run_id)


class WorkerSession:
    """One run's state on one worker."""

    def __init__(self, worker: Any, config: WorkerConfig, runner: LocalRunner) -> None:
        self._worker = worker
        self._session_id = config.session_id
        self._runner = runner
        self._root = bundle.root_for(config.digest)
        self._kinds = set(filter(None, config.environments.values()))
        self._shared_budget: SharedBudget | None = None
        self._working: set[asyncio.Task[SerializedAttempt]] = set()
        self._run_id: str | None = None
        self._last_active = time.monotonic()
        self._cleaner = asyncio.create_task(self._clean_up_regularly())

    async def make_attempt(self, request: AttemptRequest) -> SerializedAttempt:
        self._run_id = request.run_id
        work = asyncio.create_task(self._make(request))
        self._working.add(work)
        try:
            # Dask only marks a running task as cancelled, which it also does when the client dies.
            while not work.done() and self._worker.state.tasks[request.key].state != "cancelled":
                await asyncio.wait([work], timeout=_CANCEL_POLL_SECONDS)
        finally:
            await _stop(work)
            self._working.discard(work)
            self._last_active = time.monotonic()
        if work.cancelled():
            raise RunStopped("the attempt was cancelled", "resume the run")
        return work.result()

    async def close(self) -> None:
        self._cleaner.cancel()
        await self._end()

    async def _make(self, request: AttemptRequest) -> SerializedAttempt:
        assignment, root = Assignment(request.run_id, request.slot), self._root
        if request.budget:
            shared_budget = self._shared_budget = self._shared_budget or SharedBudget(
                self._worker.scheduler, request.ledger_id, request.budget
            )
            (await shared_budget.balance()).check()
            assignment = Assignment(
                request.run_id, request.slot, model=lambda model: BudgetedModel(model, shared_budget)
            )
        if request.stored:
            with cleanup.scratch_folder() as scratch:
                stored = await asyncio.to_thread(request.stored.open, root, scratch)
                attempt = await self._runner.regrade(assignment, stored)
        else:
            attempt = await self._runner.attempt(assignment)

        def pack() -> SerializedAttempt:
            try:
                return SerializedAttempt.of(attempt, root)
            finally:
                if attempt.outputs:
                    remove_tree(attempt.outputs)

        return await asyncio.to_thread(pack)

    async def _clean_up_regularly(self) -> None:
        while self._working or time.monotonic() - self._last_active < _IDLE_SECONDS:
            await asyncio.sleep(_SWEEP_SECONDS)
            await asyncio.to_thread(_sweep, self._kinds, self._run_id)
        await self._end()

    async def _end(self) -> None:
        _sessions_of(self._worker).pop(self._session_id, None)
        await asyncio.gather(*map(_stop, self._working))
        await self._runner.close()


def _sessions_of(worker: Any) -> dict[str, WorkerSession]:
    sessions: dict[str, WorkerSession] = vars(worker).setdefault("ageval_sessions", {})
    return sessions


def _load(config: WorkerConfig) -> LocalRunner:
    plan = plan_run(bundle.request_at(config.digest, config.request))
    here = {task.id: task for task in plan.recorded_tasks}
    if changed := [
        name for name, digest in config.task_digests.items() if name not in here or here[name].digest != digest
    ]:
        cause = f"the cached copy of the dataset differs from the one that was sent, in {abbreviated_list(changed)}"
        raise InputError.of(cause, fix="run `ageval clean --cache` there", code="run_changed")
    for name, kind in config.environments.items():
        if here[name].setup.environment != kind:
            cause = f"{name} would run in {here[name].setup.environment}, and the run is planned for {kind}"
            raise InputError.of(cause, fix=f"install {kind} there, or choose one for all with --environment")
    runner = LocalRunner(plan)
    runner.check_models(has_budget=False)
    return runner


async def _stop(work: asyncio.Task[SerializedAttempt]) -> None:
    if not work.cancelling():  # A second cancellation would cut its clean-up short.
        work.cancel()
    await asyncio.wait([work])


def _sweep(kinds: Collection[str], run_id: str | None) -> None:
    """Remove what dead workers have left. Other workers on this machine may still be at work on the run."""
    with contextlib.suppress(AttemptError, RunStopped, OSError):  # The next sweep tries again.
        for orphan in cleanup.orphans(kinds if run_id else (), run_id):
            orphan.remove()
