"""The `nop` executor does nothing. A task that it passes measures nothing."""

from __future__ import annotations

from ageval.agents.executors import Executor, Options
from ageval.agents.protocol import Turn
from ageval.transcript import Message


class Nop:
    async def take_turn(self, turn: Turn) -> None:
        turn.conversation.messages.append(Message(role="assistant", step=turn.step))

    async def close(self) -> None:
        pass


EXECUTOR = Executor(Options, lambda _seat, _options: Nop(), calls_model=False, runs_commands=False)
