"""The one agent protocol."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from ageval.errors import AgentFailure, AttemptError
from ageval.models.outages import noting_outages
from ageval.transcript import Conversation, ToolCall


@dataclass(frozen=True)
class Turn:
    conversation: Conversation
    """Ends with what the agent is to answer."""
    step: str | None = None
    """Goes into every message that the agent adds."""
    denial: Callable[[ToolCall], str | None] = lambda _: None
    """The reason why a call is not allowed; None if it is."""
    mocked_commands: str | None = None
    """A folder in the environment that must lead the PATH of whatever the agent runs."""
    max_rounds: int | None = None
    """For an outside agent: how often the model may call tools in this turn."""


class Agent(Protocol):
    async def take_turn(self, turn: Turn) -> None:
        """Work until there is an answer, appending each message as it happens. The last one is the assistant's.

        The caller keeps the clock, and cancels the turn when time is up. Raises as `Model.complete` does.
        """

    async def close(self) -> None:
        """End whatever the agent started. Safe to call twice."""


async def take_timed_turn(
    agent: Agent,
    turn: Turn,
    *,
    deadline: float | None,
    on_timeout: Callable[[], AgentFailure],
    on_outage: Callable[[AttemptError], None] = lambda _: None,
) -> None:
    """Run one turn, and stop it at `deadline`, a time on the event loop's clock.

    If time runs out during an outage of the model's provider, the agent is not to blame, so this raises the outage.
    Otherwise it raises `on_timeout()`. If the turn is cancelled from outside during an outage, `on_outage` is called
    before the cancellation goes on, because only this task knows about the outage.
    """
    with noting_outages() as outages:
        try:
            async with asyncio.timeout_at(deadline) as clock:
                await agent.take_turn(turn)
        except asyncio.CancelledError:
            if outages:
                on_outage(outages[0])
            raise
        except TimeoutError:
            if not clock.expired():
                raise
            raise (outages[0] if outages else on_timeout()) from None
