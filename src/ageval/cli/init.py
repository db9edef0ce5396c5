"""`ageval init`."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import Annotated

import typer

from ageval.cli import options
from ageval.cli.printing import print_json


def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or existing folder.")],
    task: Annotated[str | None, typer.Option("--task", metavar="ID", help="The new task's name.")] = None,
    plugin: Annotated[
        bool, typer.Option("--plugin", help="Start a plugin: a skill, and a case that tests it.")
    ] = False,
    as_json: options.JsonOption = False,
) -> None:
    """Start a dataset that passes at once, or add a task to one.

    \b
    Example:
      ageval init demo && ageval run demo
    """
    from ageval.sources.scaffold import SCHEMA_FOLDER, start_dataset, start_plugin

    if plugin and task is not None:
        raise typer.BadParameter("a plugin has cases, not tasks", param_hint="--task")
    made = start_plugin(folder) if plugin else start_dataset(folder, task)
    place = shlex.quote(str(folder))
    next_command = {
        "dataset": f"ageval run {place}",
        "task": f"ageval run {place} --task {made.task_id} --agent oracle",
        "plugin": f"yama --plugin-root {place}",
    }[made.kind]
    if as_json:
        document = {"kind": made.kind, "root": folder.resolve(), "task_id": made.task_id, "files": made.files}
        print_json(document | {"next": next_command})
    else:
        listed = "".join(f"  {path}\n" for path in made.files if path.parent.name != SCHEMA_FOLDER)
        print(f"Wrote a {made.kind}:\n{listed}Next: {next_command}")
