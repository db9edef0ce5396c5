"""The record of an agent's model calls. Every request repeats its history, and each message is stored once."""

from __future__ import annotations

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Iterable

from ageval.agents.loop import OutOfRounds
from ageval.agents.protocol import Turn
from ageval.errors import AgentFailure
from ageval.transcript import Conversation, Message, ToolCall, ToolSchema

MAX_BYTES = 128 << 20
_BYTES_PER_MESSAGE = 1024
"""About what an empty message takes in memory."""


class Ledger:
    def __init__(self, conversation: Conversation) -> None:
        self.conversation = conversation
        self.calls: dict[str, ToolCall] = {}
        """The tool calls that the model made in this turn, by id."""
        self.results: dict[str, str] = {}
        """What it was told of each."""
        self._copies: defaultdict[bytes, list[Message]] = defaultdict(list)
        self._offered: set[str] = set()
        self._bytes = 0
        self._turn = Turn(conversation)
        self._rounds = 0

    def begin_turn(self, turn: Turn) -> None:
        self._turn, self._rounds = turn, 0
        self.calls.clear()
        self.results.clear()

    def note_request(self, history: Iterable[Message], tools: Iterable[ToolSchema]) -> list[Message]:
        """The history, with the model's replies as it gave them: agents drop thinking blocks, which must go back."""
        if self._turn.max_rounds is not None and self._rounds > self._turn.max_rounds:
            raise OutOfRounds(self._turn.max_rounds)
        for tool in tools:
            if tool.name not in self._offered:
                self._count(len(tool.model_dump_json()))
                self._offered.add(tool.name)
                self.conversation.tools.append(tool)
        seen: Counter[bytes] = Counter()
        stored = []
        for message in history:
            digest, size = _fingerprint(message)
            copies = self._copies[digest]
            if seen[digest] == len(copies):
                self._count(size)
                if message.tool_call_id in self.calls:
                    self.results.setdefault(message.tool_call_id, message.text)
                copies.append(self._appended(message.model_copy(update={"given": message.role == "assistant"})))
            stored.append(copies[seen[digest]])
            seen[digest] += 1
        return stored

    def note_reply(self, reply: Message) -> None:
        self._copies[_fingerprint(reply)[0]].append(self._appended(reply))
        self._rounds += bool(reply.tool_calls)
        self.calls.update((call.id, call) for call in reply.tool_calls)

    def _appended(self, message: Message) -> Message:
        message = message.model_copy(update={"step": self._turn.step})
        self.conversation.messages.append(message)
        return message

    def _count(self, size: int) -> None:
        self._bytes += size + _BYTES_PER_MESSAGE
        if self._bytes > MAX_BYTES:
            raise AgentFailure(f"the agent sent the model more than {MAX_BYTES >> 20} MiB of distinct messages")


def _fingerprint(message: Message) -> tuple[bytes, int]:
    """Of what an agent is shown of a message and gives back; and its size."""
    content = message.text.strip() if message.role == "assistant" else message.content
    calls = [(call.id, call.name, call.arguments) for call in message.tool_calls]
    text = json.dumps([message.role, content, message.tool_call_id, calls], sort_keys=True)
    return hashlib.sha256(text.encode()).digest(), len(text) + sum(len(c.malformed or "") for c in message.tool_calls)
