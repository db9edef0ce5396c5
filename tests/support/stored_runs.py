"""Run records made from a sketch such as `{"task": "PPFE."}`: pass, fail, error, and a dot for unfinished."""

from ageval.records.models import Attempt, AttemptDetails, AttemptResult, PlannedTask, RunHeader, Setup, Source
from ageval.records.store import RunStore, new_run_id

STATUS = {"P": "PASS", "F": "FAIL", "E": "ERROR"}


def header_of(sketch, *, kind="dataset", path="/", setup=None, bars=None, digests=None, **fields):
    tasks = [
        PlannedTask(
            id=task,
            digest=(digests or {}).get(task, f"sha256:{task}"),
            attempts=len(marks),
            setup=setup or Setup(),
            min_pass_rate=(bars or {}).get(task),
        )
        for task, marks in sketch.items()
    ]
    source = Source(kind=kind, name="demo", path=str(path))
    return RunHeader(**{"id": new_run_id(), "source": source, "tasks": tasks, "status": "finished"} | fields)


def results_of(sketch, **fields):
    return [
        AttemptResult(
            task_id=task, number=number, task_digest=f"sha256:{task}", status=STATUS[mark], score=mark == "P", **fields
        )
        for task, marks in sketch.items()
        for number, mark in enumerate(marks, 1)
        if mark != "."
    ]


def stored(root, sketch, *, each=None, **header):
    store = RunStore.create(root / ".ageval" / "runs", header_of(sketch, path=root, **header))
    for result in results_of(sketch, **each or {}):
        store.save(Attempt(result, AttemptDetails()))
    return store
