"""A dataset's tasks as a `Suite` whose attempts are made elsewhere."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import dataclasses
import uuid
from collections.abc import Sequence
from typing import Any

from distributed import KilledWorker

from ageval.errors import InputError, RunStopped
from ageval.models.keys import NO_KEY
from ageval.models.limits import Budget
from ageval.models.protocol import ModelSettings
from ageval.progress import reporter
from ageval.records.models import Attempt, AttemptDetails, AttemptResult, ErrorInfo, Slot
from ageval.runs.cluster import worker
from ageval.runs.cluster.crew import Crew
from ageval.runs.cluster.ledger import Ledger, scheduler_lost
from ageval.runs.cluster.parcel import Parcel
from ageval.runs.suite import Assignment
from ageval.runs.task_suite import TaskSuite

_WATCH_SECONDS = 2
_SECONDS_WITHOUT_WORKERS = 300


class ClusterSuite:
    def __init__(self, local: TaskSuite, crew: Crew) -> None:
        self.root, self.source, self.tasks = local.root, local.source, local.tasks
        self.options, self.warnings = local.options, local.warnings
        self.capacity = crew.threads
        self._local = local
        self._crew = crew
        self._budget: Budget | None = None
        self._ledger: Ledger | None = None
        self._docker_run_id: str | None = None
        self._deserted = asyncio.create_task(self._until_deserted())
        self._closed = False

    def live_models(self) -> Sequence[ModelSettings]:
        """The workers have checked their own keys, so only prices are left to check."""
        models = (settings for plan in self._local.plans.values() for settings in plan.live_models())
        return [dataclasses.replace(settings, api_key=NO_KEY) for settings in models]

    async def attempt(self, assignment: Assignment) -> Attempt:
        return await self._delegate(assignment, None)

    async def regrade(self, assignment: Assignment, stored: Attempt) -> Attempt:
        return await self._delegate(assignment, await asyncio.to_thread(Parcel.of, stored, self._local.dataset.root))

    async def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        self._deserted.cancel()
        try:
            await self._crew.dismiss(self._docker_run_id)
            if self._ledger and self._crew.client.status == "running":
                await self._settle()
                with contextlib.suppress(RunStopped):
                    await self._ledger.erase()
        finally:
            await self._crew.disconnect()

    async def _delegate(self, assignment: Assignment, stored: Parcel | None) -> Attempt:
        slot = assignment.slot
        if self.options["environment"] == "docker":
            self._docker_run_id = assignment.run_id
        if assignment.budget and not self._ledger:
            self._budget = assignment.budget
            opening = dataclasses.replace(assignment.budget)
            self._ledger = Ledger(self._crew.client.scheduler, self._crew.engagement, opening)
        try:
            while isinstance(answer := await self._submit(assignment, stored), str):
                if problems := await self._crew.brief(answer):
                    raise RunStopped(f"on the worker {answer}, {problems[0].cause}", problems[0].fix)
        except KilledWorker as error:
            message = (
                f"{error.allowed_failures + 1} workers died during this attempt, the last {error.last_worker.address}"
            )
            return self._error(slot, "worker_lost", message)
        except OSError as error:
            raise scheduler_lost() from error
        await self._settle()
        if isinstance(answer, RunStopped):
            if self._budget:
                self._budget.check()  # A spent budget is no fault of the worker that noticed it.
            raise answer
        return await self._opened(answer, slot)

    async def _submit(self, assignment: Assignment, stored: Parcel | None) -> Parcel | RunStopped | str:
        if self._crew.client.status != "running":
            raise scheduler_lost()
        key, budget = f"ageval-attempt-{uuid.uuid4().hex}", self._ledger.opening if self._ledger else None
        order = worker.Order(key, self._crew.engagement, assignment.run_id, assignment.slot, budget, stored)
        future = self._crew.client.submit(worker.carry_out, order, key=key, pure=False)
        answer = asyncio.create_task(_answer_of(future))
        try:
            await asyncio.wait([answer, self._deserted], return_when=asyncio.FIRST_COMPLETED)
            return answer.result() if answer.done() else self._deserted.result()
        finally:
            answer.cancel()
            # This stops the attempt if it is under way. If it has ended, Dask would repeat it when its worker died.
            future.release()

    async def _opened(self, parcel: Parcel, slot: Slot) -> Attempt:
        try:
            attempt = await asyncio.to_thread(parcel.open, self._local.dataset.root, self._crew.scratch)
        except InputError as error:
            return self._error(slot, "record_refused", error.problems[0].cause)
        except OSError as error:
            raise RunStopped(f"cannot write in {self._crew.scratch}: {error.strerror}", "free some space") from error
        if (attempt.result.slot, attempt.result.task_digest) != (slot, self._local.plans[slot.task_id].task.digest):
            return self._error(slot, "record_refused", "the worker sent the record of another attempt")
        return attempt

    async def _settle(self) -> None:
        """Bring the run's own budget up to date."""
        if self._ledger and self._budget:
            with contextlib.suppress(RunStopped):  # The attempt in hand is paid for, and is kept.
                balance = await self._ledger.balance()
                self._budget.spent = max(self._budget.spent, balance.spent)
                self._budget.unmetered_model = self._budget.unmetered_model or balance.unmetered_model

    async def _until_deserted(self) -> RunStopped:
        """Dask would wait for ever for a worker."""
        waited = 0
        while waited < _SECONDS_WITHOUT_WORKERS:
            await asyncio.sleep(_WATCH_SECONDS)
            if self._crew.client.status != "running":
                return scheduler_lost()
            try:
                waited = 0 if await self._crew.client.nthreads() else waited + _WATCH_SECONDS
            except OSError:
                return scheduler_lost()
            if waited == _WATCH_SECONDS:
                reporter().warn(f"the cluster has no workers left; waiting {_SECONDS_WITHOUT_WORKERS} s for one")
        return RunStopped("the cluster has no workers left", "start some, and resume the run with --scheduler")

    def _error(self, slot: Slot, title: str, message: str) -> Attempt:
        result = AttemptResult(
            task_id=slot.task_id,
            number=slot.number,
            task_digest=self._local.plans[slot.task_id].task.digest,
            status="ERROR",
            reason=f"{title}: {message}",
            error=ErrorInfo(phase="run", title=title, message=message),
        )
        return Attempt(result, AttemptDetails())


async def _answer_of(future: Any) -> Parcel | RunStopped | str:
    try:
        answer: Parcel | RunStopped | str = await future
    except KilledWorker:
        raise
    except concurrent.futures.CancelledError:
        return scheduler_lost()
    except Exception as error:
        cause = f"a worker could not take an attempt ({type(error).__name__}: {error})"
        return RunStopped(cause, "see the workers' logs, and check that each has this version of ageval")
    return answer
