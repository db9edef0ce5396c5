"""Holds the host's end of the gateway: it starts the relay, answers the agent's requests, and records them."""

import asyncio
import functools
import hashlib
import json
import logging
import secrets
import time
from collections import Counter, defaultdict
from collections.abc import Coroutine, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, TypeVar

import orjson
from pydantic import Field, ValidationError

from ageval.agents.gateway.chat import ChatCall
from ageval.agents.gateway.dialect import Call, Json, Wire
from ageval.agents.gateway.messages import MessagesCall
from ageval.agents.gateway.responses import ResponsesCall
from ageval.agents.loop import OutOfRounds
from ageval.agents.protocol import AgentContext, Turn
from ageval.environments.commands import Capture
from ageval.environments.protocol import Command, Process
from ageval.errors import AgentFailure, AttemptError
from ageval.models.config import split_id
from ageval.models.protocol import CONTEXT_WINDOW, ModelSettings, Request
from ageval.models.wire import MAX_DEPTH, nests_deeper_than, parse_json
from ageval.transcript import Conversation, Generation, Message, ToolCall, ToolSchema

MAX_REQUEST_BYTES = 32 << 20
MAX_CALLS_AT_ONCE = 16
T = TypeVar("T")
_CALLS: dict[str, type[Call]] = {"/chat/completions": ChatCall, "/responses": ResponsesCall, "/messages": MessagesCall}
_SAMPLING = ("temperature", "top_p", "max_tokens")
_BYTES_PER_TOKEN = 4
MAX_VALUES = 500_000
"""The rough limit of objects and lists in one request. Parsing a request blocks every other attempt."""
MAX_LOG_BYTES = 128 << 20
_BYTES_PER_MESSAGE = 1024
"""The approximate size of an empty message in memory."""
_log = logging.getLogger(__name__)


class _Frame(Wire):
    """The header of a request from the relay. The relay runs as the agent's user, so it is not trusted either."""

    id: int = Field(ge=0, lt=1 << 62)
    path: str
    size: int = Field(ge=0, le=MAX_REQUEST_BYTES)


@dataclass(frozen=True)
class HttpResponse:
    status: int
    body: bytes
    media_type: str = "application/json"

    @classmethod
    def of(cls, document: Json) -> Self:
        return cls(200, json.dumps(document).encode())

    @classmethod
    def stream(cls, events: Iterable[Json | str]) -> Self:
        return cls(200, "".join(map(_server_sent, events)).encode(), "text/event-stream")

    @classmethod
    def refusal(cls, status: int, message: str, code: str | None = None) -> Self:
        """Return an error in a shape that both OpenAI's and Anthropic's clients read."""
        error = {"type": "invalid_request_error", "message": message, "code": code}
        return cls(status, json.dumps({"type": "error", "error": error}).encode())


def _server_sent(event: Json | str) -> str:
    if isinstance(event, str):
        return f"data: {event}\n\n"
    return (f"event: {event['type']}\n" if "type" in event else "") + f"data: {json.dumps(event)}\n\n"


@functools.cache
def _guest_argv(python: str, program: str) -> tuple[str, ...]:
    return python, "-I", "-S", "-c", (Path(__file__).parent / "guest" / program).read_text(encoding="utf-8")


class Gateway:
    """Serves the attempt's model to one outside agent, through a relay that runs in its environment."""

    def __init__(self, context: AgentContext) -> None:
        self.requests = RequestLog(context.transcript.begin("gateway", "gateway"))
        self._context = context
        self._settings = context.settings
        self._relay: Process | None = None
        self._key = f"gateway-{secrets.token_hex(12)}"
        self._socket = ""
        self._tasks: set[asyncio.Task[Any]] = set()
        self._failure: BaseException | None = None
        self._failed = asyncio.Event()
        self._overflow: AgentFailure | None = None
        """Set while the context window is full. The agent is told, as it may shorten its history and go on."""
        self._open_calls: set[asyncio.Task[Any]] = set()
        self._answered_at = 0.0

    @property
    def last_busy(self) -> float:
        """Return the time, on the monotonic clock, at which the agent last waited for the model."""
        return time.monotonic() if self._open_calls else self._answered_at

    async def command_for(self, argv: Sequence[str], variables: Mapping[str, str]) -> Command:
        """Return a command that runs `argv` with the gateway's address and key. Start the relay if necessary."""
        if self._relay is None:
            await self._start_relay()
        environment = self._context.environment
        model = split_id(self._settings.name)[1]
        gateway_variables = {"OPENAI_API_KEY": self._key, "ANTHROPIC_API_KEY": self._key, "AGEVAL_MODEL": model}
        launch = [*_guest_argv(environment.python, "launch.py"), f"{environment.layout.home}/{self._socket}"]
        return Command([*launch, *argv], variables={**variables, **gateway_variables})

    async def serve_during(self, work: Coroutine[Any, Any, T], turn: Turn) -> T:
        """Return the result of `work`, or raise as soon as a model call fails.

        Left to itself, an agent would hide the failure or retry it for ever.
        """
        self.requests.begin_turn(turn)
        working, failing = asyncio.create_task(work), asyncio.create_task(self._failed.wait())
        try:
            await asyncio.wait((working, failing), return_when=asyncio.FIRST_COMPLETED)
            # An agent may give up on a call. Its end shows what it cost, and whether the provider was at fault.
            unanswered, answered = set(self._open_calls), len(self.requests.conversation.messages)
            if unanswered and not self._failure:
                await asyncio.wait(unanswered, return_when=asyncio.FIRST_EXCEPTION)
        finally:
            working.cancel()
            failing.cancel()
            await asyncio.gather(working, failing, return_exceptions=True)
        if failure := self._failure or self._overflow:
            raise failure
        late = (message.generation for message in self.requests.conversation.messages[answered:])
        if fault := next((generation.retries[-1] for generation in late if generation and generation.retries), None):
            raise AttemptError("provider_error", f"the agent gave up while {self._settings.name} was failing: {fault}")
        return working.result()

    async def close(self) -> None:
        """Stop the relay. The gateway can be started again afterwards."""
        tasks, relay, self._relay = list(self._tasks), self._relay, None
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        self._failure = self._overflow = None
        self._failed.clear()
        if relay is not None:
            await relay.kill()

    async def _start_relay(self) -> None:
        environment, self._socket = self._context.environment, f".gateway.{secrets.token_hex(4)}"
        variables = {"AGEVAL_GATEWAY_KEY": self._key, "AGEVAL_GATEWAY_MAX_BYTES": str(MAX_REQUEST_BYTES)}
        argv = [*_guest_argv(environment.python, "relay.py"), self._socket]
        relay = self._relay = await environment.spawn(Command(argv, environment.layout.home, variables))
        stderr = Capture(2000)
        draining = self._start(stderr.drain(relay.stderr))
        if (greeting := await relay.stdout.readline()) != b"ready\n":
            await relay.kill()
            await draining
            cause = (stderr.text or greeting.decode(errors="replace")).strip()
            raise AttemptError("gateway_start_failed", f"the model gateway needs Python 3.9 or later: {cause}")
        self._start(self._serve(relay))

    def _start(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._ended)
        return task

    def _ended(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._failure = self._failure or error
            self._failed.set()

    async def _serve(self, relay: Process) -> None:
        slots, writing = asyncio.Semaphore(MAX_CALLS_AT_ONCE), asyncio.Lock()

        async def answer(frame: _Frame, body: bytes) -> None:
            self._open_calls.add(answering := self._start(self._answer(frame.path, body)))
            try:
                result = await answering
            finally:
                self._open_calls.remove(answering)
                self._answered_at = time.monotonic()
            _log.debug("the gateway answered %.80r with status %d", frame.path, result.status)
            head = {"id": frame.id, "status": result.status, "type": result.media_type, "size": len(result.body)}
            async with writing:
                await relay.write(orjson.dumps(head) + b"\n" + result.body)
            slots.release()

        while await slots.acquire():
            try:
                frame = _Frame.model_validate_json(await relay.stdout.readline())
                body = await relay.stdout.readexactly(frame.size)
            except (ValueError, EOFError):
                reason = "the model gateway's relay was ended or disturbed from inside the environment"
                raise AgentFailure(reason) from None
            self._start(answer(frame, body))

    async def _answer(self, path: str, body: bytes) -> HttpResponse:
        """Answer a request with the attempt's model, whichever one it names. Raises what `Model.complete` does."""
        route = path.removeprefix("/v1")
        if route == "/models":
            model = {"id": self._settings.name, "object": "model", "type": "model", "created": 0, "owned_by": "ageval"}
            return HttpResponse.of({"object": "list", "data": [model], "has_more": False})
        if route == "/messages/count_tokens":
            return HttpResponse.of({"input_tokens": len(body) // _BYTES_PER_TOKEN})
        if route not in _CALLS:
            return HttpResponse.refusal(404, f"the gateway serves only {', '.join(f'/v1{known}' for known in _CALLS)}")
        try:
            call = _read(_CALLS[route], body)
        except ValueError as error:
            return HttpResponse.refusal(400, str(error))
        try:
            return await self._complete(call, caches=b'"cache_control"' in body)
        except AgentFailure as failure:
            if failure.limit != CONTEXT_WINDOW:
                raise
            self._overflow = failure
            # Agents recognise the condition by one vendor's words or by the other's code.
            message = "prompt is too long: it exceeds the context window"
            return HttpResponse.refusal(400, message, "context_length_exceeded")

    async def _complete(self, call: Call, *, caches: bool) -> HttpResponse:
        tools = call.offered_tools()
        request = Request(
            self._settings_for(call, tools, caches=caches),
            self.requests.conversation.name,
            self.requests.note_request(call.history(), tools),
            tools,
            call.reply_schema(),
        )
        reply = await self._context.model.complete(request)
        self.requests.note_reply(reply)
        self._overflow = None
        generation = reply.generation or Generation(model=self._settings.name)
        answer = call.answer(reply, generation, len(self.requests.conversation.messages))
        return HttpResponse.stream(call.events(answer)) if call.stream else HttpResponse.of(answer)

    def _settings_for(self, call: Call, tools: list[ToolSchema], *, caches: bool) -> ModelSettings:
        """Merge the agent's settings with the profile's, which take precedence."""
        asked = {"temperature": call.temperature, "top_p": call.top_p} | call.options()
        if not tools:
            asked |= {"tool_choice": None, "parallel_tool_calls": None}
        options = {name: value for name, value in asked.items() if value is not None} | dict(self._settings.options)
        # The agent chose these for the model that it thinks it is calling.
        defaults = (*self._settings.defaults, *(name for name in _SAMPLING if name not in self._settings.options))
        caches = caches or self._settings.cache_prompts
        return replace(self._settings, options=options, defaults=defaults, cache_prompts=caches)


def _read(kind: type[Call], body: bytes) -> Call:
    if body.count(b"{") + body.count(b"[") > MAX_VALUES:
        raise ValueError(f"a request may hold at most {MAX_VALUES:,} objects and lists")
    document = parse_json(body)
    if nests_deeper_than(MAX_DEPTH, document):
        raise ValueError(f"a request may nest at most {MAX_DEPTH} deep")
    try:
        return kind.model_validate(document)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        raise ValueError(f"{'.'.join(map(str, first['loc'])) or 'the request'}: {first['msg']}"[:1000]) from None


class RequestLog:
    """Records an agent's model calls. Every request repeats the history, but each message is stored once."""

    def __init__(self, conversation: Conversation) -> None:
        self.conversation = conversation
        self.calls: dict[str, ToolCall] = {}
        """The tool calls that the model made in this turn, by id."""
        self.results: dict[str, str] = {}
        """The result that the model was sent for each of those calls."""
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
        """Record a request, and return its history with the model's replies in their original form.

        Agents drop thinking blocks, which the provider needs back.
        """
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
        if self._bytes > MAX_LOG_BYTES:
            raise AgentFailure(f"the agent sent the model more than {MAX_LOG_BYTES >> 20} MiB of distinct messages")


def _fingerprint(message: Message) -> tuple[bytes, int]:
    """Return a hash of the fields that an agent echoes, and the message's size in bytes."""
    content = message.text.strip() if message.role == "assistant" else message.content
    calls = [(call.id, call.name, call.arguments) for call in message.tool_calls]
    text = json.dumps([message.role, content, message.tool_call_id, calls], sort_keys=True)
    return hashlib.sha256(text.encode()).digest(), len(text) + sum(len(c.malformed or "") for c in message.tool_calls)
