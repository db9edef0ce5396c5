"""A Dask cluster as the machine that starts a run sees it: its workers, and the runner that gives them attempts."""

from __future__ import annotations

import asyncio
import collections
import concurrent.futures
import contextlib
import dataclasses
import logging
import pkgutil
import uuid
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import distributed
from distributed import KilledWorker
from distributed.comm.addressing import parse_address, parse_host_port

from ageval.environments.cleanup import new_scratch_folder
from ageval.errors import InputError, Problem, RunStopped, abbreviated_list
from ageval.files import remove_tree
from ageval.models.pricing import check_ready
from ageval.models.protocol import Budget
from ageval.models.providers import NO_KEY
from ageval.progress import reporter
from ageval.records.models import Attempt, AttemptDetails, AttemptResult, ErrorInfo, Slot
from ageval.runs.cluster import Ledger, worker
from ageval.runs.cluster.budget import SharedBudget, scheduler_lost
from ageval.runs.cluster.bundle import Bundle, SerializedAttempt
from ageval.runs.execute import Assignment
from ageval.sources.planner import RunPlan
from ageval.version import __version__

_WATCH_SECONDS = 2
_SECONDS_WITHOUT_WORKERS = 300


class ClusterRunner:
    def __init__(self, plan: RunPlan, pool: WorkerPool, ledger: Ledger) -> None:
        self.capacity = pool.threads
        self._plan = plan
        self._pool = pool
        self._ledger = ledger
        self._budget: Budget | None = None
        self._shared_budget: SharedBudget | None = None
        self._run_id: str | None = None
        self._no_workers = asyncio.create_task(self._until_no_workers())
        self._closed = False

    def check_models(self, *, has_budget: bool) -> None:
        """Check the prices. The workers have checked their own keys."""
        models = [replace(settings, api_key=NO_KEY) for settings in self._plan.live_models()]
        check_ready(models, need_price=has_budget or self._plan.limits_cost)

    async def attempt(self, assignment: Assignment) -> Attempt:
        return await self._delegate(assignment, None)

    async def regrade(self, assignment: Assignment, stored: Attempt) -> Attempt:
        return await self._delegate(
            assignment, await asyncio.to_thread(SerializedAttempt.of, stored, self._pool.bundle.base)
        )

    async def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        self._no_workers.cancel()
        try:
            await self._pool.shutdown(self._run_id)
            if self._shared_budget and self._pool.client.status == "running":
                await self._update_budget()
                with contextlib.suppress(RunStopped):
                    await self._shared_budget.erase()
        finally:
            await self._pool.disconnect()

    async def _delegate(self, assignment: Assignment, stored: SerializedAttempt | None) -> Attempt:
        slot = assignment.slot
        self._run_id = assignment.run_id
        if assignment.budget and not self._shared_budget:
            self._budget = assignment.budget
            opening = self._ledger.opening = self._ledger.opening or dataclasses.replace(assignment.budget)
            self._shared_budget = SharedBudget(self._pool.client.scheduler, self._ledger.id, opening)
        try:
            while isinstance(answer := await self._submit(assignment, stored), str):
                if problems := await self._pool.initialize(answer):
                    raise RunStopped(f"on the worker {answer}, {problems[0].cause}", problems[0].fix)
        except KilledWorker as error:
            message = (
                f"{error.allowed_failures + 1} workers died during this attempt, the last {error.last_worker.address}"
            )
            return self._error(slot, "worker_lost", message)
        except OSError as error:
            raise scheduler_lost() from error
        await self._update_budget()
        if isinstance(answer, RunStopped):
            if self._budget:
                self._budget.check()  # A spent budget is no fault of the worker that noticed it.
            raise answer
        return await self._opened(answer, slot)

    async def _submit(
        self, assignment: Assignment, stored: SerializedAttempt | None
    ) -> SerializedAttempt | RunStopped | str:
        if self._pool.client.status != "running":
            raise scheduler_lost()
        key, budget = f"ageval-attempt-{uuid.uuid4().hex}", self._shared_budget.opening if self._shared_budget else None
        request = worker.AttemptRequest(
            key, self._pool.session_id, assignment.run_id, assignment.slot, budget, self._ledger.id, stored
        )
        future = self._pool.client.submit(worker.make_attempt, request, key=key, pure=False)
        answer = asyncio.create_task(_answer_of(future))
        try:
            await asyncio.wait([answer, self._no_workers], return_when=asyncio.FIRST_COMPLETED)
            return answer.result() if answer.done() else self._no_workers.result()
        finally:
            answer.cancel()
            # This stops the attempt if it is under way. If it has ended, Dask would repeat it when its worker died.
            future.release()

    async def _opened(self, serialized: SerializedAttempt, slot: Slot) -> Attempt:
        try:
            attempt = await asyncio.to_thread(serialized.open, self._pool.bundle.base, self._pool.scratch)
        except InputError as error:
            return self._error(slot, "record_refused", error.problems[0].cause)
        except OSError as error:
            raise RunStopped(f"cannot write in {self._pool.scratch}: {error.strerror}", "free some space") from error
        if (attempt.result.slot, attempt.result.task_digest) != (slot, self._plan.definitions[slot.task_id].digest):
            return self._error(slot, "record_refused", "the worker sent the record of another attempt")
        # A run of an earlier release goes on under the digests that it began with.
        result = attempt.result.model_copy(update={"task_digest": self._plan.tasks[slot.task_id].digest})
        return replace(attempt, result=result)

    async def _update_budget(self) -> None:
        """Bring the run's own budget up to date."""
        if self._shared_budget and self._budget:
            with contextlib.suppress(RunStopped):  # The attempt in hand is paid for, and is kept.
                balance = await self._shared_budget.balance()
                self._budget.spent = max(self._budget.spent, balance.spent)
                self._budget.unmetered_model = self._budget.unmetered_model or balance.unmetered_model

    async def _until_no_workers(self) -> RunStopped:
        """Return once the cluster has had no workers for a while. Dask itself would wait for ever."""
        waited = 0
        while waited < _SECONDS_WITHOUT_WORKERS:
            await asyncio.sleep(_WATCH_SECONDS)
            if self._pool.client.status != "running":
                return scheduler_lost()
            try:
                waited = 0 if await self._pool.client.nthreads() else waited + _WATCH_SECONDS
            except OSError:
                return scheduler_lost()
            if waited == _WATCH_SECONDS:
                reporter().warn(f"the cluster has no workers left; waiting {_SECONDS_WITHOUT_WORKERS} s for one")
        return RunStopped("the cluster has no workers left", "start some, and resume the run with --scheduler")

    def _error(self, slot: Slot, title: str, message: str) -> Attempt:
        result = AttemptResult(
            task_id=slot.task_id,
            number=slot.number,
            task_digest=self._plan.tasks[slot.task_id].digest,
            status="ERROR",
            reason=f"{title}: {message}",
            error=ErrorInfo(phase="run", title=title, message=message),
        )
        return Attempt(result, AttemptDetails())


async def _answer_of(future: Any) -> SerializedAttempt | RunStopped | str:
    try:
        answer: SerializedAttempt | RunStopped | str = await future
    except KilledWorker:
        raise
    except concurrent.futures.CancelledError:
        return scheduler_lost()
    except Exception as error:
        cause = f"a worker could not take an attempt ({type(error).__name__}: {error})"
        return RunStopped(cause, "see the workers' logs, and check that each has this version of ageval")
    return answer


_CHUNK_BYTES = 8 << 20
_MAX_SENT_AT_ONCE = 8
_MAX_WORKERS_NAMED = 3
_CONNECT_SECONDS = 10
_SHUTDOWN_SECONDS = 60
_VERSIONS = {
    "ageval": ("ageval.version:__version__", __version__),
    "Dask": ("distributed:__version__", distributed.__version__),
}


class WorkerPool:
    def __init__(self, client: Any, plan: RunPlan, bundle: Bundle) -> None:
        self.client = client
        self.session_id = uuid.uuid4().hex
        self.scratch = new_scratch_folder()
        self.threads = 0
        """How many attempts the workers that were there at the start can make at once."""
        self.bundle = bundle
        digests = {task.id: plan.definitions[task.id].digest for task in plan.recorded_tasks}
        environments = {task.id: task.setup.environment for task in plan.recorded_tasks}
        self._config = worker.WorkerConfig(self.session_id, bundle.digest, bundle.request, digests, environments)
        self._one_at_a_time: dict[str, asyncio.Lock] = collections.defaultdict(asyncio.Lock)
        self._sending = asyncio.Semaphore(_MAX_SENT_AT_ONCE)

    @classmethod
    async def connect(cls, plan: RunPlan, address: str) -> WorkerPool:
        """Connect, and make every worker ready. Raises `InputError` with all that is wrong with any of them."""
        bundle = Bundle(plan)
        pool = cls(await _client_of(address), plan, bundle)
        try:
            await pool._check_workers(address)
        except BaseException:
            await pool.shutdown(None)
            await pool.disconnect()
            raise
        return pool

    async def initialize(self, address: str) -> list[Problem]:
        """Load the run on a worker, and return all that keeps it from taking part. One that has left gives nothing."""
        try:
            async with self._one_at_a_time[address]:
                if problems := await _version_problems(lambda *call: self._call(address, *call)):
                    return problems
                if place := await self._call(address, worker.place_if_lacking, self.bundle.digest):
                    async with self._one_at_a_time[place], self._sending:
                        if await self._call(address, worker.place_if_lacking, self.bundle.digest):
                            await self._send_bundle(address)
                return list(await self._call(address, worker.initialize, self._config))
        except InputError as error:
            return list(error.problems)
        except Exception as error:
            if address not in await self.client.nthreads():
                return []
            return [Problem(f"the run cannot be loaded ({type(error).__name__}: {error})", "see that worker's log")]

    async def shutdown(self, run_id: str | None) -> None:
        """Return once the workers have stopped this run's attempts and cleaned up."""
        if self.client.status == "running":
            with contextlib.suppress(OSError):  # A timeout is one too.
                async with asyncio.timeout(_SHUTDOWN_SECONDS):
                    await self.client.run(worker.shutdown, self._config, run_id, on_error="ignore")

    async def disconnect(self) -> None:
        remove_tree(self.scratch)
        await self.client.close()

    async def _check_workers(self, address: str) -> None:
        if problems := await _version_problems(self.client.run_on_scheduler):
            raise InputError(
                *(dataclasses.replace(found, cause=f"on the scheduler, {found.cause}") for found in problems)
            )
        threads = await self.client.nthreads()
        if not threads:
            fix = f"start one on each machine that is to make attempts: dask worker {address}"
            raise InputError.of(f"the scheduler at {address} has no workers", fix=fix)
        with reporter().activity("loading the dataset on the workers"):
            found = await asyncio.gather(*map(self.initialize, threads))
        by_problem: dict[tuple[str, str, str | None], list[str]] = {}
        for name, problems in zip(threads, found, strict=True):
            for problem in problems:
                by_problem.setdefault((problem.cause, problem.fix, problem.code), []).append(name)
        if by_problem:
            raise InputError(
                *(
                    Problem(f"on {_named(names)}, {cause}", fix, code=code)
                    for (cause, fix, code), names in by_problem.items()
                )
            )
        self.threads = sum(threads.values())

    async def _send_bundle(self, address: str) -> None:
        with (await self._archive()).open("rb") as file:
            while True:
                offset, chunk = file.tell(), file.read(_CHUNK_BYTES)
                await self._call(address, worker.receive, self._config, offset, chunk)
                if not chunk:
                    return

    async def _archive(self) -> Path:
        path = self.scratch / "bundle.tar.gz"
        async with self._one_at_a_time[path.name]:
            if not path.exists():
                await asyncio.to_thread(self.bundle.write, partial := path.with_suffix(".partial"))
                partial.rename(path)
        return path

    async def _call(self, address: str, function: Callable[..., object], *arguments: object) -> Any:
        return (await self.client.run(function, *arguments, workers=[address]))[address]


async def _client_of(address: str) -> Any:
    """Connect to the scheduler. Certificates come from Dask's own configuration."""
    try:
        scheme, location = parse_address(address)
        is_address = scheme in ("tcp", "tls") and 0 < parse_host_port(location)[1] < 1 << 16
    except ValueError:
        is_address = False
    if not is_address:
        raise InputError.of(f"{address!r} is not a scheduler's address", fix="write tcp://HOST:8786 or tls://HOST:8786")
    # Dask would print tracebacks for the faults that are explained here.
    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    warnings.filterwarnings("ignore", category=distributed.versions.VersionMismatchWarning)
    client = None
    try:
        client = distributed.Client(address, asynchronous=True, set_as_default=False, timeout=_CONNECT_SECONDS)
        with reporter().activity(f"connecting to {address}"):
            return await client
    except BaseException as error:
        if client:
            await client.close()
        if not isinstance(error, Exception):
            raise
        fix = "check that `dask scheduler` runs there"
        if scheme == "tls":
            fix += ", and that `distributed.comm.tls` in Dask's configuration names the CA, a certificate and its key"
        cause = f"cannot connect to the scheduler at {address}: {error.__cause__ or error}"
        raise InputError.of(cause, fix=fix) from None


async def _version_problems(call: Callable[..., Any]) -> list[Problem]:
    """Compare versions through the standard library, because a function of ours may be missing there, or differ."""
    problems = []
    for program, (name, ours) in _VERSIONS.items():
        try:
            theirs = await call(pkgutil.resolve_name, name)
        except ImportError:
            theirs = None
        if theirs != ours:
            cause = f"{program} is {f'version {theirs}' if theirs else 'not installed'}, and here it is {ours}"
            pins = f"ageval-toolchain=={__version__} distributed=={distributed.__version__}"
            problems.append(Problem(cause, f"run `pip install {pins}` there, and start it again"))
    return problems


def _named(workers: list[str]) -> str:
    return f"the worker{'s' if len(workers) > 1 else ''} {abbreviated_list(sorted(workers), _MAX_WORKERS_NAMED)}"
