"""The Python interface. `ageval` exports these names, and the command line calls them."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Callable, Coroutine, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict, TypeVar, Unpack

from pydantic import ValidationError

from ageval.dataset.opening import open_dataset
from ageval.errors import InputError, RunStopped
from ageval.records.find import all_runs, find_run
from ageval.records.models import RunHeader
from ageval.records.store import RunStore
from ageval.report.stored_run import Run
from ageval.runs.again import suite_of
from ageval.runs.lifecycle import UNOBSERVED, resume_run, run_suite
from ageval.runs.scheduler import Observer
from ageval.runs.task_options import TaskOptions
from ageval.runs.task_suite import DEFAULT_CONCURRENCY, TaskSuite
from ageval.stats.comparison import Comparison, compare_runs

T = TypeVar("T")


@dataclass(frozen=True)
class TaskInfo:
    id: str
    digest: str
    parameters: Mapping[str, Any]


@dataclass(frozen=True)
class DatasetInfo:
    id: str
    version: str
    root: Path
    source: str
    """The folder, archive or URL that it was loaded from."""
    tasks: tuple[TaskInfo, ...]


class RunOptions(TypedDict, total=False):
    """The flags of `ageval run`. One that is None counts as left out."""

    tasks: str | Sequence[str] | None
    parameters: Mapping[str, Any] | Sequence[str] | None
    """Values by dotted name, or assignments as `--set` takes them."""
    attempts: int | None
    concurrency: int | None
    profiles: str | Path | None
    model: str | None
    base_url: str | None
    response_script: str | Path | None
    agent: str | None
    environment: str | None
    network: str | None
    locked: bool | None
    allow_prepare: bool | None
    asset_dir: str | Path | None
    budget: float | None
    price: str | None
    min_pass_rate: float | None
    resume: Run | str | Path | None
    retry_errors: bool | None
    scheduler: str | None
    skill: str | None
    """Run only the tasks that offer this skill."""
    without_skill: str | None


def load(
    dataset: str | Path | None = None, *, allow_prepare: bool = False, asset_dir: str | Path | None = None
) -> DatasetInfo:
    """Prepare and check a dataset. Raises `InputError` with every mistake in it."""
    opened = open_dataset(dataset, allow_prepare=allow_prepare, asset_dir=Path(asset_dir) if asset_dir else None)
    tasks = tuple(TaskInfo(task.id, task.digest, task.parameters) for task in opened.load_tasks(opened.task_ids))
    manifest = opened.manifest
    return DatasetInfo(manifest.dataset_id, manifest.version, opened.root, opened.origin or str(opened.root), tasks)


def open_run(run: str | Path = "latest") -> Run:
    """`run` is an id, a unique prefix of one, `latest`, or a run's folder."""
    return Run(find_run(run))


def run(dataset: DatasetInfo | str | Path | None = None, **options: Unpack[RunOptions]) -> Run:
    """Run a dataset's tasks and wait for the result. It also works where an event loop runs, as in a notebook."""
    return _wait_for(run_async(dataset, **options))


async def run_async(dataset: DatasetInfo | str | Path | None = None, **options: Unpack[RunOptions]) -> Run:
    """As `run`. Cancelling it keeps the finished attempts, and leaves a run that can be resumed."""
    try:
        return Run(await start_run(dataset, options, UNOBSERVED))
    except RunStopped as stop:  # Once a run has begun, its header says why it stopped; this one could not begin.
        raise InputError.of(stop.cause, fix=stop.fix) from stop


def compare(
    a: Run | str | Path | None = None, b: Run | str | Path = "latest", *, allow_changed: bool = False
) -> Comparison:
    """Whether run `b` is better than run `a`, task by task. By default `a` is the last run of those tasks before it."""
    return compare_runs(*runs_to_compare(a, b), allow_changed=allow_changed)


def runs_to_compare(a: Run | str | Path | None, b: Run | str | Path) -> tuple[RunStore, RunStore]:
    judged = _store_of(b)
    if a is not None:
        return _store_of(a), judged
    later = judged.header
    for store in all_runs():
        each = store.header
        is_alike = each.source.name == later.source.name and _task_ids(each) == _task_ids(later)
        # A run that was cut short would make any change look like a gain, and a replay tried nothing new.
        if is_alike and each.started_at < later.started_at and each.status == "finished" and not each.origin:
            return store, judged
    cause = f"no finished run of the same tasks came before run {later.id}"
    raise InputError.of(cause, fix="name the run to compare it with; `ageval runs` lists them")


async def start_run(dataset: DatasetInfo | str | Path | None, options: RunOptions, observer: Observer) -> RunStore:
    asked = task_options_in(dataset, options)
    concurrency, budget, gate = options.get("concurrency"), options.get("budget"), options.get("min_pass_rate")
    if concurrency is not None and concurrency < 1:
        raise InputError.of(f"{concurrency} attempts cannot run at once", fix="ask for 1 or more")
    if gate is not None and not 0 <= gate <= 1:
        raise InputError.of(f"the pass rate {gate} can never be met, or never missed", fix="give a share from 0 to 1")
    retry_errors = bool(options.get("retry_errors"))
    store = None
    if resume := options.get("resume"):
        store = _store_of(resume, Path(asked["dataset"]) if Path(asked.get("dataset", "-")).is_dir() else None)
    elif retry_errors:
        raise InputError.of("--retry-errors needs a run whose errors to retry", fix="add --resume RUN")
    suite = suite_of(store, **asked) if store else TaskSuite(TaskOptions.model_validate(asked))
    if address := options.get("scheduler"):
        from ageval.runs.cluster import connect

        suite = await connect(suite, address)
        concurrency = concurrency or suite.capacity
    try:
        if store:
            return await resume_run(
                store,
                suite,
                concurrency=concurrency,
                observer=observer,
                budget=budget,
                retry_errors=retry_errors,
                min_pass_rate=gate,
            )
        concurrency = concurrency or (isinstance(suite, TaskSuite) and suite.concurrency) or DEFAULT_CONCURRENCY
        return await run_suite(suite, concurrency=concurrency, observer=observer, budget=budget, min_pass_rate=gate)
    finally:
        await suite.close()


def task_options_in(dataset: DatasetInfo | str | Path | None, options: RunOptions) -> dict[str, Any]:
    """Only those that were given, so that a resumed run keeps the rest."""
    if unknown := options.keys() - RunOptions.__optional_keys__:
        raise TypeError(f"run() got an unexpected keyword argument {min(unknown)!r}")
    asked = {name: value for name, value in options.items() if name in TaskOptions.model_fields and value is not None}
    if dataset is not None:
        asked["dataset"] = dataset.source if isinstance(dataset, DatasetInfo) else str(dataset)
    if isinstance(asked.get("tasks"), str):
        asked["tasks"] = [asked["tasks"]]
    if isinstance(parameters := options.get("parameters"), Mapping):
        asked["overrides"] = [
            f"/parameters/{name.replace('.', '/')}={json.dumps(value)}" for name, value in parameters.items()
        ]
    elif parameters:
        asked["overrides"] = parameters
    try:
        TaskOptions.model_validate(asked)
    except ValidationError as error:
        fault = error.errors()[0]
        raise InputError.of(f"`{fault['loc'][0]}` cannot be {fault['input']!r}", fix=fault["msg"].lower()) from None
    return asked


def _task_ids(header: RunHeader) -> set[str]:
    return {task.id for task in header.tasks}


def _store_of(run: Run | str | Path, near: Path | None = None) -> RunStore:
    return find_run(run.folder if isinstance(run, Run) else run, near)


def _wait_for(work: Coroutine[Any, Any, T]) -> T:
    """On a thread of its own, since this one may already be running a loop. Ctrl-C cancels it and waits."""
    cancel: Future[Callable[[], object]] = Future()

    async def main() -> T:
        task, loop = asyncio.ensure_future(work), asyncio.get_running_loop()
        cancel.set_result(lambda: loop.call_soon_threadsafe(task.cancel))
        return await task

    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(asyncio.run, main())
        try:
            return running.result()
        except KeyboardInterrupt:
            cancel.result()()
            raise
        except InputError as error:  # It says all there is to say, which a notebook would bury under our frames.
            raise error.with_traceback(None) from None
