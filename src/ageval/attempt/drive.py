"""The run phase: the task's case, or its `run.py`, puts the agent to work."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from typing import Any

from ageval.agents.executors import TOOL_LOOP, AgentContext
from ageval.attempt.mirror import Mirror
from ageval.attempt.plan import JUDGE_ROLE
from ageval.attempt.script import SDK, WORKER, Refusal, ScriptRaised, call_script
from ageval.attempt.sessions import Sessions
from ageval.attempt.work import Work
from ageval.case.case import Case
from ageval.case.play import regrade_case, run_case
from ageval.case.stage import CaseContext
from ageval.environments.protocol import Command, Environment, EnvironmentSpec
from ageval.errors import AgentFailure
from ageval.files import Entry
from ageval.models import lazy_litellm
from ageval.records.models import CaseResult


async def drive(work: Work, environment: Environment, before: Sequence[Entry]) -> None:
    (work.outputs / "artifacts").mkdir(parents=True)
    deadline = await deadline_in(work.plan.task.spec.limits.wall_time_seconds)
    if work.plan.task.has("run.py"):
        await _Script(work, environment, before, deadline).run()
    else:
        await _play_own_case(work, environment, deadline)


async def deadline_in(seconds: float | None) -> float | None:
    """Starts the agent's clock, which must not count the time that LiteLLM takes to load."""
    await lazy_litellm.settled()
    return asyncio.get_running_loop().time() + seconds if seconds else None


async def recheck_case(work: Work) -> None:
    if work.plan.task.case and work.case:
        workspace = work.outputs / "workspace"
        stage = _stage(work)
        work.case = await regrade_case(
            work.plan.task.case, work.case, stage, workspace=workspace if workspace.is_dir() else None
        )


async def play_case(work: Work, case: Case, seat: AgentContext, deadline: float | None) -> CaseResult:
    player = work.plan.cast[seat.role]
    # The case brings a tool loop of its own, with its tools and mocks.
    agent = None if player.executor_name == TOOL_LOOP else player.executor.make(seat, player.options)
    try:
        return await run_case(case, _stage(work, environment=seat.environment, agent=agent, deadline=deadline))
    finally:
        if agent:
            await agent.close()


async def _play_own_case(work: Work, environment: Environment, deadline: float | None) -> CaseResult:
    task = work.plan.task
    assert task.case is not None
    seat = work.seat(task.roles[0], environment)
    work.case = await play_case(work, task.case, seat, deadline)
    work.limit = work.case.limit or work.limit
    judged_only = not task.evaluator and not task.case.checks and task.case.judge_settings(task.case.model)
    if judged_only and work.plan.judge is None:
        work.failure = "only a judge could pass this task, and none was asked"
    return work.case


def _stage(work: Work, **playing: Any) -> CaseContext:
    plan, role = work.plan, work.plan.task.roles[0]
    judge_role = JUDGE_ROLE if JUDGE_ROLE in plan.cast else role
    applies_solution = plan.cast[role].solution is not None
    return CaseContext(
        model=work.model_of(role),
        settings=plan.cast[role].settings,
        transcript=work.transcript,
        role=role,
        judge_model=work.model_of(judge_role),
        judge_config=plan.cast[judge_role].config,
        run_index=work.number,
        skip_conversation_checks=applies_solution,
        skip_judge=plan.judge is None or (applies_solution and bool(plan.task.evaluator)),
        **playing,
    )


class _Script:
    """`run.py` is the author's code: it runs on the host, as a Makefile would."""

    def __init__(self, work: Work, environment: Environment, before: Sequence[Entry], deadline: float | None) -> None:
        self._work = work
        self._environment = environment
        self._deadline = deadline
        self._mirror = Mirror(environment, work.scratch / "workspace", before)
        self._sessions = Sessions(work, self._environment_named, self._mirror)
        self._playing: asyncio.Task[CaseResult] | None = None

    async def run(self) -> None:
        work = self._work
        host = await work.venue.start(EnvironmentSpec("local", host_workspace=self._mirror.folder))
        try:
            async with asyncio.timeout_at(self._deadline):
                terminal = await self._call(host)
            work.logs["run.py"] += f"[{terminal}]" if terminal else ""
        except TimeoutError:
            work.limit = "wall_time_seconds"
            if self._playing:  # It has the same deadline, and grades what there is.
                await self._playing
        except ScriptRaised as raised:
            self._sessions.raise_hidden_fault()
            if not self._is_the_agents_doing(raised):
                raise
        finally:
            if self._playing and self._playing.cancel():
                await asyncio.wait([self._playing])
            await host.close()
            await self._sessions.close()
        self._sessions.raise_hidden_fault()
        await self._mirror.push()

    async def _call(self, host: Environment) -> str | None:
        work, task = self._work, self._work.plan.task
        path = [str(task.folder), str(task.dataset_root)]
        artifacts = str(work.outputs / "artifacts")
        variables = {"AGEVAL_ATTEMPT_ID": work.id, "AGEVAL_ARTIFACTS": artifacts, "PYTHONPATH": ":".join(path)}
        job = {
            "entrypoint": "run:run",
            "path": path,
            "parameters": dict(task.parameters),
            "attempt_id": work.id,
            "trial_id": f"{task.id}#{work.number}",
            "run_id": work.venue.run_id,
            "workspace": str(self._mirror.folder),
            "artifacts": artifacts,
        }
        process = await host.spawn(Command([host.python, "-u", str(SDK / WORKER)], variables=variables))
        methods = {**self._sessions.methods, "run_case": self._run_case}
        terminal: str | None = await call_script(process, job, methods, "run.py", work.logs)
        return terminal

    def _is_the_agents_doing(self, raised: ScriptRaised) -> bool:
        """A script may trip over what the agent left undone. That is a verdict, not a reason for another try."""
        work = self._work
        for refused in self._mirror.refused:
            if f"{self._mirror.folder}/{refused.path}" in raised.message:
                work.failure = f"{refused.path} {refused.reason}"
        agent_acted = work.invocations or work.case
        if agent_acted and raised.title == "FileNotFoundError" and f"{self._mirror.folder}/" in raised.message:
            missing = raised.message.partition(f"{self._mirror.folder}/")[2].rstrip("'")
            work.failure = work.failure or f"the agent left no {missing}"
        return bool(work.limit or work.failure or (work.case and work.case.status != "PASS"))

    async def _environment_named(self, name: str | None) -> Environment:
        if name is not None:
            raise Refusal("`environment` names a scoring environment, which only an evaluator can use")
        return self._environment

    async def _run_case(self) -> dict[str, Any]:
        work = self._work
        if work.plan.task.case is None or self._playing:
            raise Refusal("the case has already been played" if self._playing else "the task has no case.yaml")
        await self._mirror.push()
        self._playing = asyncio.create_task(_play_own_case(work, self._environment, self._deadline))
        result = await asyncio.shield(self._playing)
        try:
            await self._mirror.pull()
        except AgentFailure as failure:
            work.failure = failure.reason
        answers = [message.text for message in work.transcript.messages if message.role == "assistant" and message.step]
        return case_for_scripts(result) | {"text": answers[-1] if answers else ""}


def case_for_scripts(result: CaseResult) -> dict[str, Any]:
    return result.model_dump(mode="json", include={"status", "reason", "steps"}) | {"passed": result.status == "PASS"}
