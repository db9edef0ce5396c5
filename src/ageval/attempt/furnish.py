"""Makes a fresh environment into the one that the task describes."""

from __future__ import annotations

from collections.abc import Sequence

from ageval.agents.builtin import apply_solution
from ageval.attempt.recipes import kept_from_agent
from ageval.attempt.work import Work
from ageval.dataset.entries import below, without
from ageval.environments import commands
from ageval.environments.protocol import Command, Environment
from ageval.errors import AttemptError
from ageval.files import Entry, walk

SETUP = "environment/setup.sh"


async def furnish(work: Work, environment: Environment) -> Sequence[Entry]:
    """Returns the workspace as the agent will find it."""
    plan, task, layout = work.plan, work.plan.task, environment.layout
    before: Sequence[Entry] = below(task.entries, "data")
    await environment.put(before, layout.workspace)
    await environment.put([entry for player in plan.cast.values() for entry in player.overlays], layout.home)
    if task.has(SETUP):
        await _run_setup(work, environment)
    # With no role to play, the oracle has no turn in which to act.
    solves_now = task.reserved.harbor_oracle or (not task.roles and plan.agent and plan.agent.solution)
    if solves_now:
        work.logs["solution"] = await apply_solution(
            environment, below(task.entries, "solution"), work.parameter_variables
        )
    if task.has(SETUP) or solves_now or plan.environment.workdir:
        await environment.get(layout.workspace, work.scratch / "before")
        before = list(walk(work.scratch / "before"))
    return before


async def _run_setup(work: Work, environment: Environment) -> None:
    task = work.plan.task
    folder = f"{environment.layout.root}/environment"
    await environment.put(below(without(task.entries, kept_from_agent(task)), "environment"), folder)
    ran = await commands.run(environment, Command(["sh", "setup.sh"], cwd=folder, variables=work.parameter_variables))
    work.logs["setup.sh"] = ran.output
    if ran.exit_code:
        hint = "; it has Windows line endings" if b"\r\n" in (task.folder / SETUP).read_bytes() else ""
        message = f"setup.sh ended with exit code {ran.exit_code}{hint}\n{ran.output[-1000:]}"
        raise AttemptError("environment_setup_failed", message.strip())
