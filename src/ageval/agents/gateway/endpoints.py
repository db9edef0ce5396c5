"""Answers one HTTP request from an agent."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace

import orjson
from pydantic import ValidationError

from ageval.agents.gateway.chat import ChatCall
from ageval.agents.gateway.dialect import Call, Json
from ageval.agents.gateway.ledger import Ledger
from ageval.agents.gateway.messages import MessagesCall
from ageval.agents.gateway.responses import ResponsesCall
from ageval.errors import AgentFailure
from ageval.models.protocol import CONTEXT_WINDOW, Model, ModelSettings, Request
from ageval.models.wire import MAX_DEPTH, nests_deeper_than
from ageval.transcript import Generation, ToolSchema

_CALLS: dict[str, type[Call]] = {"/chat/completions": ChatCall, "/responses": ResponsesCall, "/messages": MessagesCall}
_BYTES_PER_TOKEN = 4
MAX_VALUES = 500_000
"""In one request, counted roughly. Reading it holds up every other attempt."""


@dataclass(frozen=True)
class Answer:
    status: int
    body: bytes
    media_type: str = "application/json"

    @classmethod
    def of(cls, document: Json) -> Answer:
        return cls(200, json.dumps(document).encode())

    @classmethod
    def stream(cls, events: Iterable[Json | str]) -> Answer:
        return cls(200, "".join(map(_server_sent, events)).encode(), "text/event-stream")

    @classmethod
    def refusal(cls, status: int, message: str, code: str | None = None) -> Answer:
        """In a shape that the clients of both vendors read."""
        error = {"type": "invalid_request_error", "message": message, "code": code}
        return cls(status, json.dumps({"type": "error", "error": error}).encode())


def _server_sent(event: Json | str) -> str:
    if isinstance(event, str):
        return f"data: {event}\n\n"
    return (f"event: {event['type']}\n" if "type" in event else "") + f"data: {json.dumps(event)}\n\n"


class Endpoints:
    """Whichever model a request names, the attempt's model answers it."""

    def __init__(self, model: Model, settings: ModelSettings, ledger: Ledger) -> None:
        self.overflow: AgentFailure | None = None
        """Set while the context window is full. The agent is told, as it may shorten its history and go on."""
        self._model = model
        self._settings = settings
        self._ledger = ledger

    async def answer(self, path: str, body: bytes) -> Answer:
        """Raises as `Model.complete` does."""
        route = path.removeprefix("/v1")
        if route == "/models":
            model = {"id": self._settings.name, "object": "model", "type": "model", "created": 0, "owned_by": "ageval"}
            return Answer.of({"object": "list", "data": [model], "has_more": False})
        if route == "/messages/count_tokens":
            return Answer.of({"input_tokens": len(body) // _BYTES_PER_TOKEN})
        if route not in _CALLS:
            return Answer.refusal(404, f"the gateway serves only {', '.join(f'/v1{each}' for each in _CALLS)}")
        try:
            call = _read(_CALLS[route], body)
        except ValueError as error:
            return Answer.refusal(400, str(error))
        try:
            return await self._complete(call, caches=b'"cache_control"' in body)
        except AgentFailure as failure:
            if failure.limit != CONTEXT_WINDOW:
                raise
            self.overflow = failure
            # Agents recognise the condition by one vendor's words or by the other's code.
            return Answer.refusal(400, "prompt is too long: it exceeds the context window", "context_length_exceeded")

    async def _complete(self, call: Call, *, caches: bool) -> Answer:
        tools = call.offered_tools()
        request = Request(
            self._settings_for(call, tools, caches=caches),
            self._ledger.conversation.name,
            self._ledger.note_request(call.history(), tools),
            tools,
            call.reply_schema(),
        )
        reply = await self._model.complete(request)
        self._ledger.note_reply(reply)
        self.overflow = None
        generation = reply.generation or Generation(model=self._settings.name)
        answer = call.answer(reply, generation, len(self._ledger.conversation.messages))
        return Answer.stream(call.events(answer)) if call.stream else Answer.of(answer)

    def _settings_for(self, call: Call, tools: list[ToolSchema], *, caches: bool) -> ModelSettings:
        """What the profile sets wins over what the agent asks for."""
        asked = {"temperature": call.temperature, "top_p": call.top_p} | call.options()
        if not tools:
            asked |= {"tool_choice": None, "parallel_tool_calls": None}
        options = {name: value for name, value in asked.items() if value is not None} | dict(self._settings.options)
        return replace(self._settings, options=options, cache_prompts=caches or self._settings.cache_prompts)


def _read(kind: type[Call], body: bytes) -> Call:
    if body.count(b"{") + body.count(b"[") > MAX_VALUES:
        raise ValueError(f"a request may hold at most {MAX_VALUES:,} objects and lists")
    document = orjson.loads(body)
    if nests_deeper_than(MAX_DEPTH, document):
        raise ValueError(f"a request may nest at most {MAX_DEPTH} deep")
    try:
        return kind.model_validate(document)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        raise ValueError(f"{'.'.join(map(str, first['loc'])) or 'the request'}: {first['msg']}"[:1000]) from None
