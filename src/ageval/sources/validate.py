"""The full check behind `ageval lock` and `ageval pack`: all that can be known without running anything."""

from __future__ import annotations

import hashlib
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ageval.environments.compose_file import read_compose
from ageval.errors import Location, Problem, Problems
from ageval.files import Entry
from ageval.request import RunRequest
from ageval.sources.folders import TaskFolders
from ageval.sources.lock import Lock, make_lock
from ageval.sources.native import Dataset
from ageval.sources.native_task import COMPOSE, Task
from ageval.sources.overrides import Overrides
from ageval.sources.run_config import RunConfig, load_profiles, resolve_run_config
from ageval.sources.source import TaskDefinition

# Python elsewhere, as in data/, may be broken on purpose.
_TASK_CODE = re.compile(r"(lib/.*|[^/.][^/]*)\.py")
_COMMON_CODE = re.compile(r"(shared/lib/.*|(shared/)?[^/]*)\.py")
_RECIPES = {
    "environment_dockerfile": "environment/Dockerfile",
    "evaluation_dockerfile": "environment/evaluate.Dockerfile",
    "environment_compose": COMPOSE,
    "environment_setup": "environment/setup.sh",
    "case": "case.yaml",
}


@dataclass(frozen=True)
class Validation:
    dataset: TaskFolders
    tasks: list[TaskDefinition]
    config: RunConfig | None
    """None for a dataset that leaves its agents to the command line."""
    lock: Lock

    def summary(self, *, of_task: bool) -> dict[str, Any]:
        """Return what `lock --json` prints. `of_task` adds the facts about the one task that was asked for."""
        summary = self.lock.model_dump(include={"format", "dataset_id", "dataset_version", "package_digest"}) | {
            "digest": f"sha256:{hashlib.sha256(self.lock.to_bytes()).hexdigest()}",
            "environment": self.config.environment if self.config else self.lock.environment,
            "job_overlay": self.config.overlay if self.config else {},
            "task_digests": {task.id: task.digest for task in self.tasks},
        }
        return summary | self._facts(self.tasks[0]) if of_task and len(self.tasks) == 1 else summary

    def _facts(self, task: TaskDefinition) -> dict[str, Any]:
        references: dict[str, Any] = {key: name for key, name in _RECIPES.items() if task.has(name)}
        for file, reference in task.entry_points().items():
            references["run_entrypoint" if file == "run.py" else "evaluation_entrypoint"] = reference
        facts = {"task_id": task.id, "task_digest": task.digest, "resolved_references": references}
        references["artifacts"] = []
        if isinstance(task, Task) and isinstance(self.dataset, Dataset):
            references["artifacts"] = [artifact.model_dump() for artifact in task.spec.artifacts.publishable]
            if provenance := task.spec.provenance or self.dataset.manifest.provenance:
                facts["provenance"] = provenance.model_dump(exclude_none=True)
        return facts | {"parameters": task.parameters}


def validate_dataset(
    dataset: TaskFolders,
    patterns: Sequence[str] = (),
    *,
    overrides: Overrides | None = None,
    profiles: Path | None = None,
    profile: str | None = None,
) -> Validation:
    """Check the dataset. Raises `InputError` with every mistake. Tasks that `patterns` leave out need only be tasks."""
    overrides = overrides or Overrides()
    problems = Problems()
    ids = dataset.select(patterns)
    tasks = dataset.load_sound_tasks(ids, overrides, problems)
    with problems.gathering():
        dataset.check_ids(sorted(set(dataset.task_ids).difference(ids)))

    config = None
    with problems.gathering():
        if load_profiles(dataset, profiles)[1] or profile or overrides.profiles:
            config = resolve_run_config(dataset, tasks, RunRequest(profiles=profiles), overrides, only_profile=profile)
    compiler = _Compiler(dataset)
    with problems.gathering():
        problems.add(*compiler.problems(dataset.common_files, _COMMON_CODE, {}))
    for task in tasks:
        entry_points = {file: reference.partition(":")[2] for file, reference in task.entry_points().items()}
        problems.add(*compiler.problems(task.entries, _TASK_CODE, entry_points))
        if task.has(COMPOSE):
            with problems.gathering():
                read_compose(task.folder / COMPOSE, task.entries, "environment")
        with problems.gathering():
            _load_response_scripts(task, config)
    problems.raise_if_any()
    return Validation(dataset, tasks, config, make_lock(dataset, tasks))


def _load_response_scripts(task: TaskDefinition, config: RunConfig | None) -> None:
    roles = [config.roles[role] for role in task.roles] if config else []
    paths = [*(role.script_for(task.folder, task.root) for role in roles), task.solution_script]
    for path in dict.fromkeys(filter(None, paths)):
        from ageval.models.scripted import load_script

        load_script(path, task.parameters)


class _Compiler:
    """Generated tasks share most of their code, so each sound text is compiled once."""

    def __init__(self, dataset: TaskFolders) -> None:
        self._sha256 = dataset.sha256
        self._sound: set[tuple[str, str | None]] = set()

    def problems(
        self, entries: Sequence[Entry], names: re.Pattern[str], functions: dict[str, str]
    ) -> Iterator[Problem]:
        for entry in entries:
            if entry.kind == "file" and isinstance(entry.source, Path) and names.fullmatch(entry.name):
                key = (self._sha256(entry.source), functions.get(entry.name))
                if key not in self._sound and (problem := _compile(entry.source, key[1])):
                    yield problem
                else:
                    self._sound.add(key)


def _compile(path: Path, function: str | None) -> Problem | None:
    source = path.read_bytes()
    try:
        with warnings.catch_warnings(action="ignore"):
            code = compile(source, path, "exec", dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError) as error:
        cause = f"this is not valid Python {sys.version_info[0]}.{sys.version_info[1]}: {getattr(error, 'msg', error)}"
        fix = "save it as UTF-8" if b"\0" in source or "decode" in cause else "correct the line"
        return Problem(cause, fix, Location(path, getattr(error, "lineno", None) or None), "invalid_package")
    if function and function not in code.co_names and b"import *" not in source:
        return Problem(f"the file has no `{function}`", f"define `{function}`", Location(path), "missing_reference")
    return None
