"""Where a task expects its answer: what it declares, and what its reference solution was seen to write."""

from __future__ import annotations

import functools
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass

from ageval.attempt.collect import ArtifactCollector
from ageval.attempt.plan import Procedure
from ageval.audit.survey import Snapshot, collected_paths, name_of, text_of
from ageval.case.spec.mocks import Mocks
from ageval.checks.files import FileCheck
from ageval.checks.python import Python
from ageval.attempt.furnish import SETUP
from ageval.attempt.plan import Plan
from ageval.audit.survey import Survey, name_of, text_of
from ageval.case.mocks import Mocks
from ageval.checks.files import FileCheck
from ageval.checks.output import Python
from ageval.dataset.harbor.task import HarborTask
from ageval.dataset.task import Task
from ageval.files import Entry
from ageval.sources.source import TaskDefinition

_MOST_OUTPUTS = 100
_BY_PRODUCT = re.compile(r"(^|/)(\.git|\.cache|\.?venv|node_modules|__pycache__|\.pytest_cache)/")


@dataclass(frozen=True)
class Output:
    name: str
    before: str | None
    reference: str | None
    """What the solution left there; None if that is not known."""


@dataclass(frozen=True)
class Expected:
    task: TaskDefinition
    procedure: Procedure
    start: Snapshot
    prompts: tuple[str, ...]

    @functools.cached_property
    def declared(self) -> list[tuple[str, bool]]:
        """The names that scoring is said to read, each with whether it may be a folder."""
        return [(name_of(path, self.start.workspace), tree) for path, tree in _declared(self.task, self.procedure)]

    def may_be_output(self, name: str) -> bool:
        """Outside the workspace a solution also leaves packages and logs, so only what the task names counts."""
        if _BY_PRODUCT.search(name):
            return False
        folder = posixpath.dirname(name)
        is_named = name in self._task_text or (folder.count("/") > 1 and f"{folder}/" in " ".join(self.prompts))
        return not name.startswith("/") or self._is_declared(name) or (is_named and not name.startswith("/logs/"))

    def outputs(self, solved: Snapshot | None) -> list[Output]:
        before, after = self.start.files, solved.files if solved else {}
        given = {entry.name for stage in self.procedure.stages for entry in stage.setup.files}
        changed = [
            name
            for name, copy in after.items()
            if self.may_be_output(name) and (name not in before or text_of(before[name]) != text_of(copy))
            if name in before or name not in given
        ]
        declared = list(filter(self._is_declared, changed))
        names = changed if self.verdict_files else declared or changed
        names = names or [name for name, is_tree in self.declared if not is_tree and name not in after]
        if not solved:
            names += (name for name in before if name not in names and self._is_declared(name))
        names.sort(key=lambda name: (name.count("/"), name))
        return [
            Output(name, *(text_of(side[name]) if name in side else None for side in (before, after)))
            for name in names[:_MOST_OUTPUTS]
        ]

    @property
    def scoring_sees_other_files(self) -> bool:
        """False when nothing but single, declared files can have any effect on the verdict."""
        task, stage = self.task, self.procedure.stages[0]
        runs_code = task.has("run.py") or (task.case and any(isinstance(check, Python) for check in task.case.checks))
        gets_workspace = self.procedure.copies_workspace and stage.scorer
        collects = isinstance(stage.collector, ArtifactCollector) and stage.collector.rows
        return bool(runs_code or gets_workspace or collects or any(is_tree for _, is_tree in self.declared))

    @property
    def verdict_files(self) -> list[str]:
        """Return the files from which a scorer reads its verdict. Such a scorer may look anywhere in the container."""
        scorers = (stage.scorer for stage in self.procedure.stages if stage.scorer)
        return list(dict.fromkeys(path for scorer in scorers for path in scorer.verdict_files))

    @property
    def sandbox_makes_no_difference(self) -> bool:
        """Say whether an agent that only writes files would get the same verdict from a plain folder."""
        task, spec, setup = self.task, self.procedure.environment, self.procedure.stages[0].setup
        is_plain = task.case and not task.case.checks and task.case.spec.mocks == Mocks()
        is_customized = (
            not spec or spec.image or spec.compose or spec.workdir or spec.keep_image_defaults or setup.script_files
        )
        reaches_out = any(name.startswith("/") for name, _ in self.declared)
        return bool(is_plain) and not (is_customized or reaches_out or self.scoring_sees_other_files)

    def _is_declared(self, name: str) -> bool:
        inside = (f"{name}/".startswith(f"{path}/") for path, _ in self.declared)
        whole = (self.start.workspace, True) in self.declared and not name.startswith("/")
        return whole or any(inside)

    @functools.cached_property
    def _task_text(self) -> str:
        scoring = (entry for entry in self.task.answer_files() if not is_of_solution(entry))
        return "\n".join([*self.prompts, *(text_of(entry.source) for entry in scoring)])


def is_of_solution(entry: Entry) -> bool:
    return re.match(r"(steps/[^/]+/)?solution/", entry.name) is not None


def _declared(task: TaskDefinition, procedure: Procedure) -> Iterator[tuple[str, bool]]:
    yield from collected_paths(procedure)
    for check in task.case.checks if task.case else ():
        if isinstance(check, FileCheck) and check.type not in ("file_absent", "file_unchanged"):
            yield check.path, False
