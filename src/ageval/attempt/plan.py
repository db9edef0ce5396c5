"""Everything about a task's attempts that is settled, and checked, before the first one starts."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ageval.attempt import recipes
from ageval.attempt.cast import Player
from ageval.attempt.steps.settle import settled
from ageval.dataset.harbor.task import HarborTask
from ageval.dataset.job import Job
from ageval.dataset.task import Task
from ageval.environments.protocol import EnvironmentSpec
from ageval.files import sha256_of, tree_digest
from ageval.models.protocol import ModelSettings
from ageval.records.models import Setup

JUDGE_ROLE = "judge"
"""If a task declares this role, it also judges the task's case."""


@dataclass(frozen=True)
class Plan:
    task: Task
    agent: Player | None
    """The agent under test, who plays the first role."""
    cast: Mapping[str, Player]
    environment: EnvironmentSpec
    scoring: EnvironmentSpec
    named_scoring: Mapping[str, EnvironmentSpec]
    workspace_crosses: bool
    variables: Mapping[str, str] = dataclasses.field(repr=False)
    """The host's, for the few that an evaluator passes on by name."""

    @classmethod
    def of(
        cls,
        task: Task,
        job: Job,
        kind: str,
        *,
        agent: Player | None,
        cast: Mapping[str, Player],
        variables: Mapping[str, str],
    ) -> Plan:
        installs = tuple(dict.fromkeys(filter(None, (each.executor.install(each.options) for each in cast.values()))))
        if isinstance(task, HarborTask):
            task = settled(task, network=job.network_asked, host=variables, installs=installs)
            verifiers = (step.verifier.box or task.box for step in task.steps)
            return cls(task, agent, cast, task.box.spec, next(verifiers).spec, {}, False, variables)
        environment = recipes.agent_spec(task, job, kind)
        scoring = recipes.scoring_spec(task, job, environment)
        crosses = task.spec.evaluation.workspace
        if crosses is None:
            crosses = not (job.isolated or (task.case and task.spec.artifacts.publishable))
        environment = dataclasses.replace(environment, installs=installs)
        named = recipes.named_scoring_specs(task, scoring)
        return cls(task, agent, cast, environment, scoring, named, crosses, variables)

    @property
    def judge(self) -> Player | None:
        """Whose model judges the case; None if no model is at hand."""
        player = self.cast.get(JUDGE_ROLE, self.agent)
        return player if player and player.executor.calls_model else None

    def live_models(self) -> Iterator[ModelSettings]:
        yield from (player.settings for player in self.cast.values() if player.is_live)
        yield from self._live_judges()

    def setup(self) -> Setup:
        agent, spec = self.agent, self.environment
        others = {role: _model_of(player) for role, player in self.cast.items() if player is not agent}
        judges = {each.name for each in self._live_judges()}
        return Setup(
            agent=agent.name if agent else "run.py",
            model=agent.settings.name if agent and agent.is_live else None,
            scripted=agent is not None and agent.script is not None,
            sampling=dict(agent.settings.options) if agent and agent.is_live else {},
            judge=", ".join(sorted(judges)) or None,
            other_roles=others,
            environment=spec.kind,
            network="host" if spec.kind == "local" else spec.network,
            limits=self.task.spec.limits.model_dump(exclude_none=True),
            resources={name: value for name, value in dataclasses.asdict(spec.resources).items() if value},
            overrides=self.task.overrides,
            options=self._options(),
        )

    def _live_judges(self) -> list[ModelSettings]:
        """An agent that calls no model of ours is still judged by one."""
        judge, case = self.judge, self.task.case
        return case.judge_settings(judge.config) if case and judge and judge.script is None else []

    def _options(self) -> dict[str, Any]:
        spec = self.environment
        options: dict[str, Any] = {
            "image": spec.image if isinstance(spec.image, str) else None,
            "user": spec.user if spec.user != EnvironmentSpec.user else None,
            "workdir": spec.workdir,
            "platform": spec.platform,
            "python_version": spec.python_version,
            "scoring_network": self.scoring.network if self.scoring.network != "none" else None,
            "workspace_crosses": self.workspace_crosses,
        }
        for role, player in self.cast.items():
            options |= {
                f"{role}.base_url": player.settings.base_url if player.is_live else None,
                f"{role}.options": player.options.model_dump(mode="json", exclude_defaults=True),
                f"{role}.response_script": player.script and sha256_of(player.script.path),
                f"{role}.overlays": player.overlays and tree_digest(player.overlays),
            }
        return {name: value for name, value in options.items() if value}


def _model_of(player: Player) -> str:
    return player.settings.name if player.is_live else "script" if player.script else player.name
