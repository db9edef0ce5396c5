"""What runs on a Dask worker, in its event loop. Attempts go through the same `TaskSuite` as on one machine."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import os
import socket
import time
from dataclasses import dataclass
from typing import Any

from distributed import get_worker

from ageval import secrets
from ageval.environments import leftovers, sweep
from ageval.errors import AttemptError, InputError, Problem, RunStopped
from ageval.files import remove_tree
from ageval.models.limits import Budget
from ageval.records.models import Slot
from ageval.runs.cluster import bundle
from ageval.runs.cluster.ledger import Ledger, OnLedger
from ageval.runs.cluster.parcel import Parcel
from ageval.runs.lifecycle import require_models
from ageval.runs.suite import Assignment
from ageval.runs.task_options import TaskOptions
from ageval.runs.task_suite import TaskSuite

_CANCEL_POLL_SECONDS = 0.25
_SWEEP_SECONDS = 30
_IDLE_SECONDS = 600
"""How long a run whose command was killed stays loaded. One that is only slow gets briefed again."""


@dataclass(frozen=True)
class Briefing:
    engagement: str
    """Names one command's use of the cluster. A resumed run has a new one."""
    digest: str
    options: TaskOptions
    task_digests: dict[str, str]


@dataclass(frozen=True)
class Order:
    key: str
    """The Dask task's."""
    engagement: str
    run_id: str
    slot: Slot
    budget: Budget | None
    stored: Parcel | None
    """An attempt to score again, in place of making one."""


def place_if_lacking(digest: str) -> str | None:
    """None if the bundle is in the cache. Workers that share a cache give the same answer."""
    folder = bundle.folder_for(digest)
    if folder.is_dir():
        with contextlib.suppress(OSError):
            os.utime(folder)  # `ageval clean` goes by age.
        return None
    return f"{socket.gethostname()}:{folder}"


async def receive(briefing: Briefing, offset: int, chunk: bytes) -> None:
    """Take the next part of the bundle's archive. An empty one ends it."""
    archive = bundle.folder_for(briefing.digest).with_name(f".{leftovers.owner()}-{briefing.engagement}.tar.gz")

    def write() -> None:
        archive.parent.mkdir(parents=True, exist_ok=True)
        with archive.open("ab" if offset else "wb") as file:
            file.write(chunk)
        if not chunk:
            bundle.install(archive, briefing.digest)

    await asyncio.to_thread(write)


async def brief(briefing: Briefing, dask_worker: Any) -> list[Problem]:
    """Load the run, and give all that keeps this worker from taking part."""
    posts = _posts_of(dask_worker)
    if briefing.engagement in posts:
        return []
    try:
        suite = await asyncio.to_thread(_load, briefing)
    except InputError as error:
        return [dataclasses.replace(each, cause=secrets.redact(each.cause)) for each in error.problems]
    posts[briefing.engagement] = _Post(dask_worker, briefing.engagement, suite)
    return []


async def carry_out(order: Order) -> Parcel | RunStopped | str:
    """The Dask task. A worker that has not been briefed answers with its address."""
    worker = get_worker()
    post = _posts_of(worker).get(order.engagement)
    if post is None:
        return str(worker.address)
    try:
        return await post.carry_out(order)
    except RunStopped as stop:
        return RunStopped(secrets.redact(f"on the worker {worker.address}, {stop.cause}"), stop.fix)


async def dismiss(engagement: str, docker_run_id: str | None, dask_worker: Any) -> None:
    """Stop this run's attempts, and remove what they and any dead worker on this machine have left."""
    if post := _posts_of(dask_worker).get(engagement):
        await post.close()
    await asyncio.to_thread(_sweep, docker_run_id)


class _Post:
    """One run's state on one worker."""

    def __init__(self, worker: Any, engagement: str, suite: TaskSuite) -> None:
        self._worker = worker
        self._engagement = engagement
        self._suite = suite
        self._ledger: Ledger | None = None
        self._working: set[asyncio.Task[Parcel]] = set()
        self._docker_run_id: str | None = None
        self._last_active = time.monotonic()
        self._keeper = asyncio.create_task(self._keep_house())

    async def carry_out(self, order: Order) -> Parcel:
        if self._suite.options["environment"] == "docker":
            self._docker_run_id = order.run_id
        work = asyncio.create_task(self._perform(order))
        self._working.add(work)
        try:
            # Dask only marks a running task as cancelled, which it also does when the client dies.
            while not work.done() and self._worker.state.tasks[order.key].state != "cancelled":
                await asyncio.wait([work], timeout=_CANCEL_POLL_SECONDS)
        finally:
            await _stop(work)
            self._working.discard(work)
            self._last_active = time.monotonic()
        if work.cancelled():
            raise RunStopped("the attempt was cancelled", "resume the run")
        return work.result()

    async def close(self) -> None:
        self._keeper.cancel()
        await self._leave()

    async def _perform(self, order: Order) -> Parcel:
        assignment, root = Assignment(order.run_id, order.slot), self._suite.dataset.root
        if order.budget:
            ledger = self._ledger = self._ledger or Ledger(self._worker.scheduler, order.engagement, order.budget)
            (await ledger.balance()).check()
            assignment = Assignment(order.run_id, order.slot, lambda model: OnLedger(model, ledger))
        if order.stored:
            with leftovers.scratch_folder() as scratch:
                stored = await asyncio.to_thread(order.stored.open, root, scratch)
                attempt = await self._suite.regrade(assignment, stored)
        else:
            attempt = await self._suite.attempt(assignment)

        def pack() -> Parcel:
            try:
                return Parcel.of(attempt, root)
            finally:
                if attempt.outputs:
                    remove_tree(attempt.outputs)

        return await asyncio.to_thread(pack)

    async def _keep_house(self) -> None:
        while self._working or time.monotonic() - self._last_active < _IDLE_SECONDS:
            await asyncio.sleep(_SWEEP_SECONDS)
            await asyncio.to_thread(_sweep, self._docker_run_id)
        await self._leave()

    async def _leave(self) -> None:
        _posts_of(self._worker).pop(self._engagement, None)
        await asyncio.gather(*map(_stop, self._working))
        await self._suite.close()


def _posts_of(worker: Any) -> dict[str, _Post]:
    posts: dict[str, _Post] = vars(worker).setdefault("ageval_posts", {})
    return posts


def _load(briefing: Briefing) -> TaskSuite:
    suite = TaskSuite(bundle.options_at(bundle.folder_for(briefing.digest), briefing.options))
    digests = {task.id: task.digest for task in suite.tasks}
    if changed := [name for name, digest in briefing.task_digests.items() if digests.get(name) != digest]:
        cause = f"the cached copy of the dataset differs from the one that was sent, in {', '.join(changed[:5])}"
        raise InputError.of(cause, fix="run `ageval clean --cache` there", code="run_changed")
    require_models(suite, None)
    return suite


async def _stop(work: asyncio.Task[Parcel]) -> None:
    if not work.cancelling():  # A second cancellation would cut its clean-up short.
        work.cancel()
    await asyncio.wait([work])


def _sweep(docker_run_id: str | None) -> None:
    """Other workers on this machine may still be at work on the run, so only a dead one's containers go."""
    with contextlib.suppress(AttemptError, RunStopped, OSError):  # The next sweep tries again.
        for each in sweep.orphans(in_docker=docker_run_id is not None, run_id=docker_run_id):
            each.remove()
