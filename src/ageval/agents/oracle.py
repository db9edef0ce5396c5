"""The `oracle` executor applies the task's reference solution. A task that it fails cannot be trusted."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ageval.agents.executors import AgentContext, Executor, Options
from ageval.agents.protocol import Turn
from ageval.environments import commands
from ageval.environments.protocol import Command, Environment
from ageval.files import Entry
from ageval.transcript import Message

RESPONSES = "responses.yaml"
"""A solution that has this file is played as a response script, by the ordinary tool loop."""
SCRIPT = "solve.sh"


async def apply_solution(environment: Environment, solution: Sequence[Entry], variables: Mapping[str, str]) -> str:
    """Run `solve.sh`, or else copy the solution over the workspace. Says what happened."""
    if not any(entry.name == SCRIPT for entry in solution):
        await environment.put(solution, environment.layout.workspace)
        return "Copied the reference solution over the workspace."
    folder = environment.layout.solution
    await environment.put(solution, folder)
    # Executed, not handed to a shell, so that its own first line chooses the interpreter.
    argv = ["bash", "-c", 'chmod +x "$0"; "$0" </dev/null', f"{folder}/{SCRIPT}"]
    ran = await commands.run(environment, Command(argv, variables=variables, needs_eof=False))
    return f"Ran {SCRIPT}, which ended with exit code {ran.exit_code}.\n{ran.output}".strip()


class Oracle:
    def __init__(self, seat: AgentContext, _options: Options) -> None:
        self._seat = seat
        self._solution = seat.solution

    async def take_turn(self, turn: Turn) -> None:
        solution, self._solution = self._solution, None
        said = await apply_solution(self._seat.environment, solution, self._seat.solution_variables) if solution else ""
        turn.conversation.messages.append(Message(role="assistant", content=said, step=turn.step))

    async def close(self) -> None:
        pass


EXECUTOR = Executor(Options, Oracle, calls_model=False)
