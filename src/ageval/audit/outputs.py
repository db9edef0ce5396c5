"""Where a task expects its answer: what it declares, and what its reference solution was seen to write."""

from __future__ import annotations

import functools
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass

from ageval.attempt.furnish import SETUP
from ageval.attempt.plan import Plan
from ageval.audit.survey import Survey, name_of, text_of
from ageval.case.mocks import Mocks
from ageval.checks.files import FileCheck
from ageval.checks.output import Python
from ageval.dataset.harbor.task import HarborTask
from ageval.dataset.task import Task
from ageval.files import Entry

_MOST_OUTPUTS = 100
_BY_PRODUCT = re.compile(r"(^|/)(\.git|\.cache|\.?venv|node_modules|__pycache__|\.pytest_cache)/")
_HARBOR_ANSWERS = re.compile(r"(steps/[^/]+/)?(tests|solution)/")


@dataclass(frozen=True)
class Output:
    name: str
    before: str | None
    reference: str | None
    """What the solution left there; None if that is not known."""


@dataclass(frozen=True)
class Expected:
    plan: Plan
    start: Survey
    prompts: tuple[str, ...]

    @functools.cached_property
    def declared(self) -> list[tuple[str, bool]]:
        """The names that scoring is said to read, each with whether it may be a folder."""
        return [(name_of(path, self.start.workspace), tree) for path, tree in _declared(self.plan.task)]

    def may_be_output(self, name: str) -> bool:
        """Outside the workspace a solution also leaves packages and logs, so only what the task names counts."""
        if _BY_PRODUCT.search(name):
            return False
        folder = posixpath.dirname(name)
        is_named = name in self._task_text or (folder.count("/") > 1 and f"{folder}/" in " ".join(self.prompts))
        return not name.startswith("/") or self._is_declared(name) or (is_named and not name.startswith("/logs/"))

    def outputs(self, solved: Survey | None) -> list[Output]:
        before, after = self.start.files, solved.files if solved else {}
        steps = self.plan.task.steps if isinstance(self.plan.task, HarborTask) else ()
        given = {entry.name for step in steps for entry in step.files}
        changed = [
            name
            for name, copy in after.items()
            if self.may_be_output(name) and (name not in before or text_of(before[name]) != text_of(copy))
            if name in before or name not in given
        ]
        declared = list(filter(self._is_declared, changed))
        names = changed if isinstance(self.plan.task, HarborTask) else declared or changed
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
        task = self.plan.task
        runs_code = task.has("run.py") or (task.case and any(isinstance(each, Python) for each in task.case.checks))
        gets_workspace = self.plan.workspace_crosses and task.evaluator
        return bool(runs_code or gets_workspace or task.spec.evaluation.collect or any(t for _, t in self.declared))

    @property
    def sandbox_is_a_bystander(self) -> bool:
        """True when an agent that only writes files would get the same verdict from a plain folder."""
        task, spec = self.plan.task, self.plan.environment
        is_plain = task.case and not task.case.checks and task.case.spec.mocks == Mocks()
        is_furnished = spec.image or spec.compose or spec.workdir or spec.keep_image_defaults or task.has(SETUP)
        reaches_out = any(name.startswith("/") for name, _ in self.declared)
        return bool(is_plain) and not (is_furnished or reaches_out or self.scoring_sees_other_files)

    def _is_declared(self, name: str) -> bool:
        inside = (f"{name}/".startswith(f"{path}/") for path, _ in self.declared)
        whole = (self.start.workspace, True) in self.declared and not name.startswith("/")
        return whole or any(inside)

    @functools.cached_property
    def _task_text(self) -> str:
        scoring = (entry for entry in hidden_files(self.plan.task) if not is_of_solution(entry))
        return "\n".join([*self.prompts, *(text_of(entry.source) for entry in scoring)])


def hidden_files(task: Task) -> Iterator[Entry]:
    """The files that hold the answers, or say how they are checked."""
    for entry in task.entries:
        if isinstance(task, HarborTask):
            is_hidden = _HARBOR_ANSWERS.match(entry.name) is not None
        else:
            is_hidden = entry.name.startswith(("evaluation/", "solution/")) or entry.name == task.evaluator
        if is_hidden and entry.kind == "file":
            yield entry


def is_of_solution(entry: Entry) -> bool:
    return re.match(r"(steps/[^/]+/)?solution/", entry.name) is not None


def _declared(task: Task) -> Iterator[tuple[str, bool]]:
    if isinstance(task, HarborTask):
        for step in task.steps:
            yield from ((each.source, True) for each in step.artifacts if each.service == "main")
    for artifact in task.spec.artifacts.publishable:
        is_tree = artifact.kind == "tree"
        yield f"{artifact.path}/".removeprefix("workspace/") if is_tree else artifact.path, is_tree
    yield from ((row.path, True) for row in task.spec.evaluation.collect if row.path and row.service == "main")
    for check in task.case.checks if task.case else ():
        if isinstance(check, FileCheck) and check.type not in ("file_absent", "file_unchanged"):
            yield check.path, False
