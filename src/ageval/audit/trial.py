"""One ordinary attempt, with the reference solution or a probe in the agent's seat and no live model anywhere."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass

from ageval.agents.executors import TOOL_LOOP, AgentContext, Options
from ageval.agents.oracle import SCRIPT
from ageval.attempt.cast import Player, player_for
from ageval.attempt.perform import perform
from ageval.attempt.plan import Plan
from ageval.attempt.venue import Venue
from ageval.attempt.work import Work
from ageval.audit.probe import Probe, ProbeModel, plant
from ageval.case.case import Case
from ageval.case.spec.case_file import JudgeBar
from ageval.dataset.binding import RoleProfile
from ageval.dataset.entries import without
from ageval.environments.leftovers import new_scratch_folder
from ageval.environments.protocol import Environment, EnvironmentSpec
from ageval.errors import AttemptError
from ageval.files import Entry, remove_tree
from ageval.models.protocol import Model, ModelSettings, Request
from ageval.records.models import Attempt, Phase
from ageval.transcript import Message

NEEDS_MODEL = "needs_model"
Look = Callable[[Environment], Awaitable[None]]
_LOOP = Player("probe", TOOL_LOOP, Options(), ModelSettings("probe"))


@dataclass(frozen=True)
class Trial:
    plan: Plan
    probe: Probe | None = None
    """None for the reference solution."""
    at_first_turn: Look | None = None
    when_done: Look | None = None
    """Called when the agent has finished, and before anything of the scoring is in its environment."""


def solving(plan: Plan) -> Plan:
    """Raises `InputError` if the solution cannot be read."""
    task = plan.task
    oracle = player_for(task, next(iter(task.roles), None), RoleProfile("oracle"), None)
    if oracle.script and task.case and has_judge(task.case):
        # The script may hold a judge's replies among the agent's, and no judge is going to ask for them.
        own = tuple(each for each in oracle.script.responses if '"dimensions"' not in each.content)
        oracle = dataclasses.replace(oracle, script=dataclasses.replace(oracle.script, responses=own))
    return _recast(plan, oracle)


def probing(plan: Plan, probe: Probe) -> Plan:
    inside = {path: text for path, text in probe.files.items() if not path.startswith("/")}
    if plan.task.roles or not inside:
        return _recast(plan, _LOOP)
    # Such a task gives no agent a turn, but it does apply a solution.
    files = (Entry(f"solution/{path}", "file", text.encode(), executable=True) for path, text in inside.items())
    task = dataclasses.replace(plan.task, entries=(*without(plan.task.entries, ["solution"]), *files))
    return solving(dataclasses.replace(plan, task=task))


def in_a_folder(plan: Plan) -> Plan:
    """Spares the agent's container, which is half the cost, unless commands of the task's would then run on the host.

    Scoring stays where it was.
    """
    agent = plan.agent
    only_writes = agent is _LOOP or (agent and agent.solution and all(each.name != SCRIPT for each in agent.solution))
    if only_writes and plan.environment.kind == "docker":
        return dataclasses.replace(plan, environment=EnvironmentSpec("local"))
    return plan


def has_judge(case: Case) -> bool:
    return any(step.assertions.judge for step in case.spec.steps)


def _recast(plan: Plan, agent: Player) -> Plan:
    task = plan.task
    cast = {role: _LOOP if _needs_model(player) else player for role, player in plan.cast.items()}
    if task.case and has_judge(task.case):
        task = dataclasses.replace(task, case=_without_judges(task.case))
    return dataclasses.replace(plan, task=task, agent=agent, cast=cast | dict.fromkeys(task.roles[:1], agent))


def _needs_model(player: Player) -> bool:
    """A role that no profile serves was given `nop` when the plan was made."""
    return player.script is None and player.solution is None


def _without_judges(case: Case) -> Case:
    spec = case.spec
    steps = [
        step.model_copy(update={"assertions": step.assertions.model_copy(update={"judge": None})})
        for step in spec.steps
    ]
    require = spec.outcome.require.model_copy(update={"judge": JudgeBar()})
    outcome = spec.outcome.model_copy(update={"require": require})
    return dataclasses.replace(case, spec=spec.model_copy(update={"steps": steps, "outcome": outcome}))


class Bench:
    """Makes the attempts of one audit, `concurrency` at a time. Nothing of them is stored."""

    def __init__(self, run_id: str, concurrency: int) -> None:
        self.venue = Venue(run_id)
        self._seats = asyncio.Semaphore(concurrency)

    async def attempt(self, trial: Trial, number: int = 1) -> Attempt:
        async with self._seats:
            scratch = new_scratch_folder()
            try:
                venue = _Lookout(self.venue)
                work = _TrialWork(trial.plan, venue, number, scratch, lambda model: model, trial=trial, lookout=venue)
                return dataclasses.replace(await perform(work), outputs=None)
            finally:
                await asyncio.to_thread(remove_tree, scratch)


class _Lookout(Venue):
    """Remembers the first environment of an attempt, which is the agent's."""

    def __init__(self, shared: Venue) -> None:
        vars(self).update(vars(shared))
        self.agents: Environment | None = None

    async def start(self, spec: EnvironmentSpec) -> Environment:
        environment = await super().start(spec)
        self.agents = self.agents or environment
        return environment


@dataclass(kw_only=True)
class _TrialWork(Work):
    trial: Trial
    lookout: _Lookout
    _turns: int = 0
    _probe: ProbeModel | None = None

    def model_of(self, role: str) -> Model:
        player = self.plan.cast[role]
        if player.script:
            return super().model_of(role)
        if self.trial.probe and role == self.plan.task.roles[0] and self.phase == "run":
            self._probe = self._probe or ProbeModel(self.trial.probe, self._begin_turn)
            return self._probe
        return _Absent(role)

    def seat(self, role: str, environment: Environment) -> AgentContext:
        if self.phase == "run":  # The same environment, but perhaps as another user.
            self.lookout.agents = environment
        return super().seat(role, environment)

    @contextlib.asynccontextmanager
    async def during(self, phase: Phase, seconds: float | None = None) -> AsyncIterator[None]:
        async with super().during(phase, seconds):
            if phase == "collect":
                await self._before_collecting()
            yield

    async def _before_collecting(self) -> None:
        assert self.lookout.agents is not None
        if self.trial.when_done:
            await self.trial.when_done(self.lookout.agents)
        if self.trial.probe and self.trial.probe.says and self.plan.task.roles and not self._turns:
            raise AttemptError("no_turn", f"the task never gave its first role, {self.plan.task.roles[0]!r}, a turn")

    async def _begin_turn(self) -> None:
        assert self.trial.probe is not None
        assert self.lookout.agents is not None
        self._turns += 1
        if self._turns == 1 and self.trial.at_first_turn:
            await self.trial.at_first_turn(self.lookout.agents)
        await plant(self.trial.probe.files, self.lookout.agents)


@dataclass(frozen=True)
class _Absent:
    role: str

    async def complete(self, request: Request) -> Message:
        raise AttemptError(NEEDS_MODEL, f"the role {self.role!r} needs a live model")
