"""A Harbor task, with every default and fallback of `task.toml` worked out."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from ageval.case.case import Case
from ageval.dataset.harbor.task_toml import ArtifactEntry, Healthcheck, Hook
from ageval.dataset.task import DEFAULT_ROLE, Task
from ageval.environments.protocol import EnvironmentSpec
from ageval.errors import Location
from ageval.files import Entry


@dataclass(frozen=True)
class Box:
    """A container, and what is done to it before it is used. Its variables may still name the host's."""

    spec: EnvironmentSpec
    files: tuple[Entry, ...]
    """For its working folder."""
    healthcheck: Healthcheck | None
    start_seconds: float


@dataclass(frozen=True)
class Verifier:
    box: Box | None
    """None if it runs in the agent's container."""
    tests: tuple[Entry, ...]
    """What goes into /tests; nothing if the image brings its own."""
    user: str | None
    seconds: float
    variables: Mapping[str, str]
    hooks: tuple[Hook, ...]


@dataclass(frozen=True)
class Step:
    name: str | None
    """None for the only step of a task that declares none."""
    case: Case
    user: str | None
    seconds: float | None
    files: tuple[Entry, ...]
    healthcheck: Healthcheck | None
    solution: Path | None
    artifacts: tuple[ArtifactEntry, ...]
    verifier: Verifier
    min_rewards: Mapping[str, float]


@dataclass(frozen=True)
class HarborTask(Task):
    """`case` is the first step's."""

    box: Box
    steps: tuple[Step, ...]
    solution_variables: Mapping[str, str]
    last_reward_counts: bool
    """Otherwise it is the mean over the steps."""
    network_conflict: Location | None
    """Where a phase asks for another network than its container has."""

    found_by_name = ("environment/Dockerfile", "environment/docker-compose.yaml", "solution/solve.sh")

    @property
    def roles(self) -> tuple[str, ...]:
        return (DEFAULT_ROLE,)

    @property
    def evaluator(self) -> None:
        return None

    def docker_needs(self) -> Iterator[tuple[str, Location]]:
        yield "a Harbor task", Location(self.document.path)
