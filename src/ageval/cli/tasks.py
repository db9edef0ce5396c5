"""`ageval tasks`."""

from __future__ import annotations

from ageval.cli import options
from ageval.cli.printing import print_json, wants_json


def tasks(dataset: options.Dataset = None, task: options.Tasks = None, json: options.Json = False) -> None:
    """List a dataset's tasks.

    \b
    Example:
      ageval tasks datasets/hello
    """
    from ageval.dataset.opening import find_dataset
    from ageval.dataset.review import check_are_tasks
    from ageval.report.live import live_display

    with live_display():
        found = find_dataset(dataset, tasks=task or (), runs_code=False)
        ids = found.select(task or ())
        check_are_tasks(found, ids)
    manifest = found.manifest
    if wants_json(json):
        print_json({"count": len(ids), "dataset_id": manifest.dataset_id, "version": manifest.version, "tasks": ids})
    else:
        for task_id in ids:
            print(task_id if task_id.isprintable() else repr(task_id))
