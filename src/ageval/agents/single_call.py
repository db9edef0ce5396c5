"""The `openai-http` and `anthropic-http` executors: a turn is one model call, and touches no environment."""

from __future__ import annotations

import dataclasses

from pydantic import PositiveInt

from ageval.agents.executors import AgentContext, Executor, Options
from ageval.agents.protocol import Turn
from ageval.models.protocol import Request

_ANTHROPIC_MAX_TOKENS = 4096


class SingleCallOptions(Options):
    max_tokens: PositiveInt | None = None
    """The longest reply. Anthropic's models get 4096 unless told otherwise."""
    anthropic_version: str | None = None
    """Sent as the `anthropic-version` header."""


class SingleCall:
    """Offers the conversation's tools, and leaves the calls in the reply for whoever asked."""

    def __init__(self, seat: AgentContext, options: Options) -> None:
        self._model = seat.model
        self._settings = seat.settings
        if isinstance(options, SingleCallOptions):
            added = dict(seat.settings.options)
            if options.max_tokens:
                added["max_tokens"] = options.max_tokens
            elif seat.settings.name.startswith("anthropic/"):
                added.setdefault("max_tokens", _ANTHROPIC_MAX_TOKENS)
            if options.anthropic_version:
                added["extra_headers"] = {"anthropic-version": options.anthropic_version}
            self._settings = dataclasses.replace(seat.settings, options=added)

    async def take_turn(self, turn: Turn) -> None:
        conversation = turn.conversation
        request = Request(self._settings, conversation.name, conversation.context(), conversation.tools)
        reply = await self._model.complete(request)
        conversation.messages.append(reply.model_copy(update={"step": turn.step}))

    async def close(self) -> None:
        pass


EXECUTOR = Executor(SingleCallOptions, SingleCall, runs_commands=False)
