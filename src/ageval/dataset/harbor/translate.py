"""From a Harbor task's folder to a `HarborTask`."""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ageval.case.load import instruction_case
from ageval.dataset.entries import below
from ageval.dataset.harbor.history import history_of
from ageval.dataset.harbor.task import Box, HarborTask, Step, Verifier
from ageval.dataset.harbor.task_toml import ArtifactEntry, EnvironmentTable, StepTable, TaskToml
from ageval.dataset.task_file import Reserved, TaskFile
from ageval.documents import Document, Keys, read_text
from ageval.environments.compose_file import read_compose
from ageval.environments.protocol import Build, EnvironmentSpec, Resources
from ageval.errors import InputError, Location, Problem, Problems
from ageval.files import Entry
from ageval.progress import reporter

_COMPOSE = "docker-compose.yaml"
_IGNORE = ".harborignore"
_NETWORKS = {"public": "bridge", "no-network": "none"}
_CANARY = re.compile(r"\s*(#.*canary.*|<!--.*canary.*-->)\s*", re.IGNORECASE)


class Translation:
    def __init__(self, folder: Path, entries: tuple[Entry, ...], document: Document) -> None:
        self._folder = folder
        self._entries = entries
        self._names = {entry.name for entry in entries}
        self._document = document
        self.toml = document.parse(TaskToml)

    def task(self, root: Path, digest: str) -> HarborTask:
        toml, problems = self.toml, Problems()
        steps: list[Step] = []
        with problems.gathering():
            box = self._box(toml.environment, "environment")
        for table in tuple(toml.steps) or (None,):
            with problems.gathering():
                steps.append(self._step(table, is_first=not steps))
        problems.raise_if_any()
        about = " - ".join(filter(None, [toml.task.name, toml.task.description])) if toml.task else None
        limits = {"wall_time_seconds": 0, "environment_seconds": round(box.start_seconds), "evaluate_seconds": 0}
        spec = {"format": "ageval.task/1", "task_id": self._folder.name, "description": about, "limits": limits}
        return HarborTask(
            id=self._folder.name,
            folder=self._folder,
            dataset_root=root,
            spec=TaskFile.model_validate(spec),
            document=self._document,
            parameters={},
            overrides={},
            reserved=Reserved(
                cpus=toml.environment.cpus, memory_mb=toml.environment.megabytes, gpus=toml.environment.gpus
            ),
            digest=digest,
            entries=self._entries,
            shared=(),
            root_modules=(),
            case=steps[0].case,
            box=box,
            steps=tuple(steps),
            solution_variables={"DEBIAN_FRONTEND": "noninteractive", **toml.solution.env},
            last_reward_counts=toml.multi_step_reward_strategy == "final",
            network_conflict=next(
                (self._document.at(*keys, "network_mode") for keys in self._network_conflicts()), None
            ),
        )

    def _box(self, table: EnvironmentTable, folder: str, image: str | None = None) -> Box:
        files, image = below(self._entries, folder), image or table.docker_image
        has_dockerfile, has_compose = (f"{folder}/{name}" in self._names for name in ("Dockerfile", _COMPOSE))
        if not (image or has_dockerfile or has_compose):
            fix = f"add {folder}/Dockerfile, or set `docker_image`"
            raise InputError(self._missing("the task has no image", fix))
        dockerfile = self._folder / folder / "Dockerfile"
        spec = EnvironmentSpec(
            "docker",
            image=image
            or (Build(dockerfile, files, f"{self._folder.name}/{folder}/Dockerfile") if has_dockerfile else None),
            network=_NETWORKS[table.network],
            user=None,
            workdir=table.workdir,
            keep_image_defaults=True,
            compose=read_compose(self._folder / folder / _COMPOSE, files, "") if has_compose else None,
            variables=table.env,
            resources=Resources(cpus=table.cpus or None, memory_mb=table.megabytes or None, gpus=table.gpus),
        )
        return Box(spec, () if has_dockerfile or has_compose else files, table.healthcheck, table.build_timeout_sec)

    def _step(self, table: StepTable | None, *, is_first: bool) -> Step:
        toml, prefix = self.toml, f"steps/{table.name}/" if table else ""
        problems = Problems()
        with problems.gathering():
            case = instruction_case(self._instruction(prefix), self._folder, step_id=table.name if table else "task")
            if is_first and f"{prefix}trajectory.json" in self._names:
                case = dataclasses.replace(
                    case, history=(*case.history, *history_of(self._folder / prefix / "trajectory.json"))
                )
        with problems.gathering():
            verifier = self._verifier(table, prefix)
        problems.raise_if_any()
        solution = next((name for name in (f"{prefix}solution", "solution") if name in self._names), None)
        floor = table.min_reward if table else None
        return Step(
            name=table.name if table else None,
            case=case,
            user=(table and table.agent.user) or toml.agent.user,
            seconds=(table and table.agent.timeout_sec) or toml.agent.timeout_sec,
            files=below(self._entries, f"{prefix}workdir") if table else (),
            healthcheck=table.healthcheck if table else None,
            solution=self._folder / solution if solution and f"{solution}/solve.sh" in self._names else None,
            artifacts=(ArtifactEntry(source="/logs/artifacts"), *toml.artifacts, *(table.artifacts if table else ())),
            verifier=verifier,
            min_rewards={} if floor is None else floor if isinstance(floor, dict) else {"reward": floor},
        )

    def _instruction(self, prefix: str) -> str:
        if f"{prefix}instruction.md" not in self._names:
            raise InputError(self._missing(f"the task has no {prefix}instruction.md", "add it"))
        lines = read_text(self._folder / prefix / "instruction.md").splitlines(keepends=True)
        if lines and _CANARY.fullmatch(lines[0]):
            lines = list(itertools.dropwhile(lambda line: not line.strip() or _CANARY.fullmatch(line), lines))
        if not any(map(str.strip, lines)):
            at = Location(self._folder / prefix / "instruction.md")
            reporter().warn(str(Problem("the agent is told nothing", "write the instruction", at)))
        return "".join(lines)

    def _verifier(self, step: StepTable | None, prefix: str) -> Verifier:
        common = self.toml.verifier
        own = step.verifier if step else common
        tests = {
            entry.name: entry for folder in ("tests", f"{prefix}tests") for entry in uploaded(self._entries, folder)
        }
        box = None
        if (own.mode or common.mode) == "separate":
            box, brings_tests = self._verifier_box(step, prefix)
            if network := own.network_mode or common.network_mode:
                box = dataclasses.replace(box, spec=dataclasses.replace(box.spec, network=_NETWORKS[network]))
            tests = {} if brings_tests else tests
        if "test.sh" not in tests and (box is None or not brings_tests):
            raise InputError(self._missing(f"the task has no {prefix}tests/test.sh", "add it"))
        hooks = sorted([*common.collect, *(own.collect if step else ())], key=lambda hook: hook.service != "main")
        return Verifier(
            box, tuple(tests.values()), own.user or common.user, own.timeout_sec, common.env | own.env, tuple(hooks)
        )

    def _verifier_box(self, step: StepTable | None, prefix: str) -> tuple[Box, bool]:
        """The box, and whether its image must bring the tests."""
        toml = self.toml
        levels = [*([(step.verifier, f"{prefix}tests")] if step else []), (toml.verifier, "tests")]
        table = next((verifier.environment for verifier, _ in levels if verifier.environment), toml.environment)
        imageless = table.model_copy(update={"docker_image": None})
        for verifier, folder in levels:
            if verifier.environment and (image := verifier.environment.docker_image):
                return self._box(imageless, "", image), True
            if self._names & {f"{folder}/Dockerfile", f"{folder}/{_COMPOSE}"}:
                return self._box(imageless, folder), True
        return self._box(imageless, "environment", toml.environment.docker_image), False

    def _network_conflicts(self) -> Iterator[Keys]:
        toml = self.toml
        levels: list[tuple[Keys, Any]] = [((), toml), *((("steps", i), step) for i, step in enumerate(toml.steps))]
        for keys, level in levels:
            is_shared = (level.verifier.mode or toml.verifier.mode) != "separate"
            for phase in ("agent", "verifier") if is_shared else ("agent",):
                if getattr(level, phase).network_mode not in (None, toml.environment.network):
                    yield (*keys, phase)

    def _missing(self, cause: str, fix: str) -> Problem:
        return Problem(cause, fix, Location(self._folder), "missing_reference")


def uploaded(entries: tuple[Entry, ...], folder: str) -> tuple[Entry, ...]:
    """The contents of `folder`, less what its `.harborignore` files name, and less those files."""
    kept = below(entries, folder)
    for ignore in [entry for entry in kept if entry.name.rpartition("/")[2] == _IGNORE]:
        from pathspec import GitIgnoreSpec

        assert isinstance(ignore.source, Path)
        base, rules = (
            ignore.name.removesuffix(_IGNORE),
            GitIgnoreSpec.from_lines([*read_text(ignore.source).splitlines(), _IGNORE]),
        )
        kept = tuple(
            entry
            for entry in kept
            if not (
                entry.name.startswith(base)
                and rules.match_file(entry.name[len(base) :] + "/" * (entry.kind == "folder"))
            )
        )
    return kept
