"""One ordinary attempt, with the reference solution or a probe as the agent, and no live model anywhere."""

from __future__ import annotations

import asyncio
import dataclasses
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

from ageval.agents.builtin import SOLUTION_SCRIPT
from ageval.agents.protocol import ORACLE, TOOL_LOOP
from ageval.attempt.context import AttemptContext, AttemptHooks, RunResources
from ageval.attempt.pipeline import run_attempt
from ageval.attempt.plan import AgentConfig, AttemptConfig, TaskPlan
from ageval.audit.probes import Probe, ProbeModel, plant
from ageval.case.case import Case
from ageval.case.judge import is_judge_reply
from ageval.case.schema import JudgeThresholds
from ageval.environments.protocol import Environment, EnvironmentSpec
from ageval.environments.start import HOST, capabilities_of
from ageval.errors import AttemptError
from ageval.files import Entry, remove_tree, without
from ageval.models.config import ModelConfig
from ageval.models.protocol import Model, Request
from ageval.records.models import Attempt
from ageval.sources.planner import Planner
from ageval.sources.roles import RoleProfile
from ageval.sources.source import TaskDefinition
from ageval.transcript import Message

NEEDS_MODEL = "needs_model"
Look = Callable[[Environment], Awaitable[None]]
_PROBE = AgentConfig("probe", TOOL_LOOP, model=ModelConfig(name="probe"))


@dataclass
class Trial(AttemptHooks):
    """One attempt of an audit, and how the audit takes part in it."""

    plan: TaskPlan
    probe: Probe | None = None
    """None for the reference solution."""
    at_first_turn: Look | None = None
    when_done: Look | None = None
    """Called when the agent has finished, and before anything of the scoring is in its environment."""
    _environment: Environment | None = None
    _model: ProbeModel | None = None
    _turns: int = 0

    def replace_model(self, context: AttemptContext, role: str) -> Model | None:
        if context.config.roles[role].script:
            return None
        if self.probe and role == context.first_role and context.current_phase == "run":
            self._model = self._model or ProbeModel(self.probe, self._begin_turn)
            return self._model
        return _NoModel(role)

    def agent_placed(self, context: AttemptContext, environment: Environment) -> None:
        if context.current_phase == "run":
            self._environment = environment

    async def before_collecting(self, context: AttemptContext, environment: Environment) -> None:
        if self.when_done:
            await self.when_done(self._environment or environment)
        if self.probe and self.probe.says and context.config.roles and not self._turns:
            raise AttemptError("no_turn", f"the task never gave its first role, {context.first_role!r}, a turn")

    async def _begin_turn(self) -> None:
        assert self.probe is not None
        assert self._environment is not None
        self._turns += 1
        if self._turns == 1 and self.at_first_turn:
            await self.at_first_turn(self._environment)
        await plant(self.probe.files, self._environment)


class TrialPlanner:
    """Plans a task with the reference solution or a probe as its agent."""

    def __init__(self, planner: Planner, task: TaskDefinition, config: AttemptConfig) -> None:
        self._planner = planner
        self._task = replace(task, case=_without_judges(task.case)) if task.case and has_judge(task.case) else task
        # A role that no profile serves was given `nop`.
        self._roles = {
            role: agent if agent.script or agent.applies_solution else _PROBE for role, agent in config.roles.items()
        }
        self._has_judge = bool(task.case and has_judge(task.case))

    def solving(self, task: TaskDefinition | None = None) -> TaskPlan:
        """Plan the reference solution. Raises `InputError` if it cannot be read."""
        task = task or self._task
        oracle = self._planner.agent_for(task, next(iter(task.roles), None), RoleProfile(ORACLE))
        if oracle.script and self._has_judge:
            # The script may hold a judge's replies among the agent's, and no judge is going to ask for them.
            own = tuple(response for response in oracle.script.responses if not is_judge_reply(response.content))
            oracle = replace(oracle, script=replace(oracle.script, responses=own))
        return self._plan(task, oracle)

    def probing(self, probe: Probe) -> TaskPlan:
        task, inside = self._task, {path: text for path, text in probe.files.items() if not path.startswith("/")}
        if task.roles or not inside:
            return self._plan(task, _PROBE)
        # Such a task gives no agent a turn, but it does apply a solution.
        files = (Entry(f"solution/{path}", "file", text.encode(), executable=True) for path, text in inside.items())
        return self.solving(replace(task, entries=(*without(task.entries, ["solution"]), *files)))

    def _plan(self, task: TaskDefinition, agent: AgentConfig) -> TaskPlan:
        roles = self._roles | dict.fromkeys(task.roles[:1], agent)
        return self._planner.plan_task(task, (AttemptConfig(agent, roles, agent),))


def in_a_folder(plan: TaskPlan, task: TaskDefinition) -> TaskPlan:
    """Spare the agent's container, which is half the cost, unless the task's commands would then run on the host.

    Scoring stays where it was.
    """
    agent, spec = plan.attempts[0].agent, plan.procedure.environment
    only_writes = agent is _PROBE or (agent and agent.applies_solution and not task.has(f"solution/{SOLUTION_SCRIPT}"))
    if only_writes and spec and capabilities_of(spec.kind).images:
        return replace(plan, procedure=replace(plan.procedure, environment=EnvironmentSpec(HOST)))
    return plan


def has_judge(case: Case) -> bool:
    return any(step.assertions.judge for step in case.spec.steps)


def _without_judges(case: Case) -> Case:
    spec = case.spec
    steps = [
        step.model_copy(update={"assertions": step.assertions.model_copy(update={"judge": None})})
        for step in spec.steps
    ]
    require = spec.outcome.require.model_copy(update={"judge": JudgeThresholds()})
    outcome = spec.outcome.model_copy(update={"require": require})
    return dataclasses.replace(case, spec=spec.model_copy(update={"steps": steps, "outcome": outcome}))


class AuditRunner:
    """Makes the attempts of one audit, `concurrency` at a time. Nothing of them is stored."""

    def __init__(self, run_id: str, concurrency: int) -> None:
        self.resources = RunResources(run_id)
        self._turns = asyncio.Semaphore(concurrency)

    async def attempt(self, trial: Trial, number: int = 1) -> Attempt:
        async with self._turns:
            attempt = await run_attempt(trial.plan, number, self.resources, trial)
        if attempt.outputs:
            await asyncio.to_thread(remove_tree, attempt.outputs)
        return replace(attempt, outputs=None)


@dataclass(frozen=True)
class _NoModel:
    role: str

    async def complete(self, request: Request) -> Message:
        raise AttemptError(NEEDS_MODEL, f"the role {self.role!r} needs a live model")
