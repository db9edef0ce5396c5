"""`ageval tasks`."""

from __future__ import annotations

from ageval.cli import options
from ageval.cli.printing import print_json, wants_json


def tasks(
    dataset: options.SourceArgument = None,
    task: options.TasksOption = None,
    loader: options.LoaderOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """List the tasks of a dataset, or the cases of a plugin.

    \b
    Example:
      ageval tasks datasets/hello
    """
    from ageval.report.live import live_display
    from ageval.sources.discovery import reading_source

    request = options.request_of(dataset=dataset, tasks=task, loader=loader)
    with live_display(), reading_source(request) as source:
        ids = source.select(request.tasks)
        source.check_ids(ids)
    if wants_json(as_json):
        print_json({"count": len(ids), "dataset_id": source.name, "version": source.version, "tasks": ids})
    else:
        for task_id in ids:
            print(task_id if task_id.isprintable() else repr(task_id))
