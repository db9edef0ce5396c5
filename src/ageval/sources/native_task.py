"""A task of one of ageval's own datasets, and the procedure that its files describe."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from ageval.attempt.case_driver import CaseDriver
from ageval.attempt.collect import ArtifactCollector
from ageval.attempt.evaluator import EvaluatorScorer
from ageval.attempt.plan import Driver, Procedure, Solution, Stage
from ageval.attempt.script_driver import ScriptDriver
from ageval.attempt.setup import ScriptedSetup
from ageval.documents.document import Document
from ageval.documents.text import read_text
from ageval.environments.compose_file import read_compose
from ageval.environments.protocol import Build, EnvironmentSpec, Resources
from ageval.environments.start import capabilities_of
from ageval.errors import Location
from ageval.files import Entry, below, without
from ageval.formats.task_file import Reserved, TaskFile
from ageval.sources.source import DEFAULT_ROLE, Requirement, TaskChoices, TaskDefinition

COMPOSE = "environment/compose.yaml"
DOCKERFILE = "environment/Dockerfile"
SCORING_DOCKERFILE = "environment/evaluate.Dockerfile"
SETUP = "environment/setup.sh"
RESPONSES = "solution/responses.yaml"
_CAPABILITIES = {"uid_gid": "users", "path_views": "images", "compose": "compose"}
"""The fields of `Capabilities`, by their names in `requires.environment`. Every environment has the other names."""
_COPIES_SHARED = re.compile(r'^[ \t]*(?i:COPY|ADD)\b.*[ \t"](\.?/)?shared(/\S*)?("?,|[ \t]+\S)', re.MULTILINE)
"""Matches a line that copies from shared/. As a line's last word, `shared` would be the target."""


@dataclass(frozen=True, kw_only=True)
class Task(TaskDefinition):
    spec: TaskFile
    document: Document
    reserved: Reserved
    """The parameters that ageval itself acts on."""
    root_modules: tuple[Entry, ...] = ()

    @property
    def roles(self) -> tuple[str, ...]:
        declared = tuple(role.id for role in self.spec.agent_profiles)
        return declared or ((DEFAULT_ROLE,) if self.has("case.yaml") else ())

    def role_declared_at(self, role: str) -> Location | None:
        return self.document.at("agent_profiles", self.roles.index(role)) if self.spec.agent_profiles else None

    @property
    def resources(self) -> Resources:
        asked = self.reserved
        return Resources(cpus=asked.cpus or None, memory_mb=asked.memory_mb or None, gpus=asked.gpus)

    @property
    def evaluator(self) -> str | None:
        """Return the evaluator's file, from the task's folder. A task that has a case may do without."""
        return self.spec.evaluation.script if self.has(self.spec.evaluation.script) else None

    @property
    def solution_script(self) -> Path | None:
        return self.folder / RESPONSES if self.has(RESPONSES) else None

    @property
    def has_solution_files(self) -> bool:
        return any(entry.name.startswith("solution/") for entry in self.entries)

    @property
    def solution_forms(self) -> str:
        return f"solution/solve.sh, {RESPONSES}, or the finished files"

    def requirements(self) -> Iterator[Requirement]:
        for index, name in enumerate(self.spec.requires.environment):
            if name in _CAPABILITIES:
                at = self.document.at("requires", "environment", index)
                yield Requirement(f"the capability {name!r}", (_CAPABILITIES[name],), at)
        if self.has(COMPOSE):
            yield Requirement("compose.yaml", ("compose",), Location(self.folder / COMPOSE))
        if self.spec.evaluation.environments:
            yield Requirement(
                "a named scoring environment", ("images",), self.document.at("evaluation", "environments")
            )

    def image_settings(self) -> Iterator[str]:
        yield from filter(self.has, (DOCKERFILE, SCORING_DOCKERFILE))
        yield from (name for name in ("cpus", "memory_mb", "gpus", "verifier_gpus") if getattr(self.reserved, name))
        if self.spec.evaluation.docker_image:
            yield "evaluation.docker_image"

    def entry_points(self) -> dict[str, str]:
        points = {"run.py": "run:run", self.spec.evaluation.script: self.spec.evaluation.entrypoint}
        return {file: reference for file, reference in points.items() if self.has(file)}

    def answer_files(self) -> Iterator[Entry]:
        for entry in self.entries:
            if entry.kind == "file" and (
                entry.name.startswith(("evaluation/", "solution/")) or entry.name == self.evaluator
            ):
                yield entry

    def without_skill(self, name: str) -> Self:
        """Also remove the skill's files, or an image that copies the task's folder would bring them back."""
        folders = (f"prompts/skills/{name}", f"shared/skills/{name}")
        task = super().without_skill(name)
        return replace(task, entries=without(self.entries, folders), shared=without(self.shared, folders))

    def procedure(self, choices: TaskChoices) -> Procedure:
        spec, evaluation, agent = self.spec, self.spec.evaluation, choices.agent
        environment = self._agent_environment(choices)
        copies_workspace = evaluation.workspace
        if copies_workspace is None:
            copies_workspace = not (choices.config.isolated or (self.case and spec.artifacts.publishable))
        solution = Solution(below(self.entries, "solution"))
        # With no role to take, the oracle has no turn in which to act.
        solves_at_once = self.reserved.harbor_oracle or (not self.roles and agent and agent.applies_solution)
        setup = ScriptedSetup(
            seconds=self.limits.environment_seconds,
            files=below(self.entries, "data"),
            script_files=below(self._visible_files, "environment") if self.has(SETUP) else (),
            solution=solution.files if solves_at_once else None,
            image_has_files=bool(environment.workdir),
        )
        collector = ArtifactCollector(
            spec.artifacts.publishable,
            evaluation.collect,
            scores_workspace=copies_workspace and bool(self.evaluator),
            bare_names_first=self.case is None,
        )
        scorer = self._scorer(choices, environment) if self.evaluator else None
        stage = Stage(self._driver(solution), setup, collector, scorer)
        return Procedure(environment, (stage,), copies_workspace=copies_workspace)

    @property
    def _visible_files(self) -> tuple[Entry, ...]:
        """Return the task's files without those that hold answers or say how it is scored."""
        scoring = (self.spec.evaluation.script, "evaluator.py", SCORING_DOCKERFILE, "environment/evaluate")
        return without(self.entries, ("evaluation", "solution", "case.yaml", *scoring))

    def _driver(self, solution: Solution) -> Driver:
        seconds = self.limits.wall_time_seconds
        case_driver = CaseDriver(self.case, seconds, solution, has_scorer=bool(self.evaluator)) if self.case else None
        if case_driver and not self.has("run.py"):
            return case_driver
        return ScriptDriver(
            (self.folder, self.root), seconds, self.reserved.agent_timeout_seconds, solution, case_driver
        )

    def _agent_environment(self, choices: TaskChoices) -> EnvironmentSpec:
        spec = choices.config.environment_spec(choices.kind(), hidden=(self.root,), installs=choices.installs)
        if not capabilities_of(spec.kind).images:
            return spec
        image = spec.image or (self._build(DOCKERFILE, self._visible_files) if self.has(DOCKERFILE) else None)
        compose = read_compose(self.folder / COMPOSE, self._visible_files, "environment") if self.has(COMPOSE) else None
        return replace(spec, image=image, resources=self.resources, compose=compose)

    def _scorer(self, choices: TaskChoices, agent: EnvironmentSpec) -> EvaluatorScorer:
        evaluation, files = self.spec.evaluation, without(self.entries, ["solution"])
        spec = choices.config.scoring_spec(agent)
        if capabilities_of(spec.kind).images:
            own = self._build(SCORING_DOCKERFILE, files) if self.has(SCORING_DOCKERFILE) else None
            resources = replace(self.resources, gpus=self.reserved.verifier_gpus)
            spec = replace(spec, image=evaluation.docker_image or own or agent.image, resources=resources)
        named = {}
        for name, recipe in evaluation.environments.items():
            context = files if recipe.context in (None, ".") else below(files, str(recipe.context))
            named[name] = replace(spec, image=recipe.docker_image or self._build(str(recipe.dockerfile), context))
        return EvaluatorScorer(
            evaluation=evaluation,
            artifacts=self.spec.artifacts.publishable,
            environment=spec,
            named_environments=named,
            root=self.root,
            task_folder=self.folder,
            task_files=files,
            common_files=(self.shared, self.root_modules),
            seconds=self.limits.evaluate_seconds,
            turn_seconds=self.reserved.agent_timeout_seconds,
            host_variables=choices.host_variables,
        )

    def _build(self, dockerfile: str, context: tuple[Entry, ...]) -> Build:
        path = self.folder / dockerfile
        # Only a Dockerfile that names shared/ can get it, so that `COPY .` does not bring it in by accident.
        shared = self.shared if _COPIES_SHARED.search(re.sub(r"\\\s*\n", " ", read_text(path))) else ()
        return Build(path, (*context, *shared), f"{self.id}/{dockerfile}")
