"""The workers of a Dask cluster, as the machine that starts a run sees them."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import dataclasses
import logging
import pkgutil
import uuid
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import distributed
from distributed.comm.addressing import parse_address, parse_host_port

from ageval.environments.cleanup import new_scratch_folder
from ageval.errors import InputError, Problem, abbreviated_list
from ageval.files import remove_tree
from ageval.progress import reporter
from ageval.runs.cluster import worker
from ageval.runs.cluster.bundle import Bundle
from ageval.sources.planner import RunPlan
from ageval.version import __version__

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
