"""An earlier attempt's replies, given again."""

from __future__ import annotations

import time

from ageval.errors import AgentFailure
from ageval.models.protocol import Request
from ageval.transcript import Message, Transcript


class RecordedModel:
    """Gives each conversation its own replies in order. They keep their token counts, so limits fall as they did."""

    def __init__(self, transcript: Transcript) -> None:
        self._replies = {
            conversation.name: iter([message for message in conversation.messages if message.generation])
            for conversation in transcript.conversations
        }

    async def complete(self, request: Request) -> Message:
        reply = next(self._replies.get(request.conversation, iter(())), None)
        if reply is None or reply.generation is None:
            raise AgentFailure(f"the recording has no further reply for the conversation {request.conversation!r}")
        usage = reply.generation.usage.model_copy(update={"cost_usd": 0.0})
        generation = reply.generation.model_copy(
            update={"usage": usage, "started_at": time.time(), "seconds": 0.0, "retries": ()}
        )
        return reply.model_copy(update={"generation": generation, "step": None})
