"""What is allowed in a task, but is probably not what its author meant."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from ageval.dataset.fields import inside
from ageval.dataset.task import Task
from ageval.dataset.task_file import TaskFile
from ageval.documents import Document, Spec
from ageval.errors import Location, Problem

_SHELL_SCRIPT = re.compile(r"(steps/[^/]+/)?(tests/test|solution/solve|(environment|workdir)/setup)\.sh")


def task_warnings(task: Task) -> Iterator[Problem]:
    yield from _idle_keys(task.spec, task.document)
    yield from task.case.warnings if task.case else ()
    yield from _misnamed_files(task)
    yield from _windows_scripts(task)
    for index, row in enumerate(task.spec.evaluation.inputs):
        if row.package_path and (name := inside(row.package_path)) != "." and not task.has(name):
            at = task.document.at("evaluation", "inputs", index, "package_path")
            yield Problem(f"the task has no {row.package_path!r}", "correct the path, or remove the row", at)


def _misnamed_files(task: Task) -> Iterator[Problem]:
    def plain(name: str) -> str:
        return name.lower().replace(".yml", ".yaml").replace("docker-compose", "compose")

    absent = {plain(name): name for name in task.found_by_name if not task.has(name)}
    named = task.case.files if task.case else ()
    for entry in task.entries:
        if (meant := absent.get(plain(entry.name))) and entry.source not in named:
            at = Location(task.folder / entry.name)
            yield Problem("under this name the file is not used", f"rename it to {meant}", at)


def _windows_scripts(task: Task) -> Iterator[Problem]:
    for entry in task.entries:
        if entry.kind == "file" and isinstance(entry.source, Path) and _SHELL_SCRIPT.fullmatch(entry.name):
            with entry.source.open("rb") as file:
                if file.readline(1000).endswith(b"\r\n"):
                    fix = "save it with LF; `* -text` in .gitattributes stops git from converting it"
                    yield Problem("a shell cannot run a script with Windows line endings", fix, Location(entry.source))


def _idle_keys(spec: TaskFile, document: Document) -> Iterator[Problem]:
    """Keys that the format tolerates, and that do nothing."""
    places: list[tuple[tuple[str | int, ...], Spec]] = [(("artifacts",), spec.artifacts)]
    places += [(("agent_profiles", index), role) for index, role in enumerate(spec.agent_profiles)]
    for keys, part in places:
        for key in part.model_extra or ():
            yield Problem(f"the key {key!r} has no effect", "remove it, or make it a comment", document.at(*keys, key))
