"""The one agent protocol."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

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
