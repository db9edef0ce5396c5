"""Any command-line agent: one process for each turn, whose standard output is the answer."""

from __future__ import annotations

from ageval.agents.executors import AgentContext, Executor
from ageval.agents.gateway.service import Gateway
from ageval.agents.outside import (
    NOT_STARTED,
    CommandLine,
    OutsideOptions,
    argv_of,
    instruction_from,
    with_last_words,
)
from ageval.agents.protocol import Turn
from ageval.environments.commands import run
from ageval.errors import AgentFailure, AttemptError
from ageval.files import Entry
from ageval.transcript import Message

_INSTRUCTION_FILE = "instruction.md"


class CommandOptions(OutsideOptions):
    command: CommandLine
    """It gets the instruction on stdin, and in the file that `AGEVAL_INSTRUCTION_FILE` names."""


class CommandAgent:
    def __init__(self, seat: AgentContext, options: CommandOptions) -> None:
        self._environment = seat.environment
        self._options = options
        self._gateway = Gateway(seat)

    async def take_turn(self, turn: Turn) -> None:
        try:
            await self._gateway.serve_during(self._run(turn), turn)
        finally:
            await self._gateway.close()

    async def _run(self, turn: Turn) -> None:
        home = self._environment.layout.home
        instruction = (await instruction_from(turn.conversation.context(), self._environment)).encode()
        await self._environment.put([Entry(_INSTRUCTION_FILE, "file", instruction)], home)
        variables = self._options.env | {"AGEVAL_INSTRUCTION_FILE": f"{home}/{_INSTRUCTION_FILE}"}
        command = await self._gateway.command_for(argv_of(self._options.command, turn), variables)
        done = await run(self._environment, command, stdin=instruction)
        if done.exit_code in NOT_STARTED and not self._gateway.ledger.conversation.messages:
            cause = with_last_words("the agent's command could not be started", done.stderr or done.stdout)
            raise AttemptError("agent_start_failed", cause)
        turn.conversation.messages.append(Message(role="assistant", content=done.stdout.strip(), step=turn.step))
        if done.exit_code:
            raise AgentFailure(with_last_words(f"the agent exited with code {done.exit_code}", done.stderr))

    async def close(self) -> None:
        await self._gateway.close()


EXECUTOR = Executor(
    CommandOptions, CommandAgent, shows_calls=False, needs_model=False, install=lambda options: options.install
)
