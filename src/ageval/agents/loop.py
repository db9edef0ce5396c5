"""The one tool loop: ask the model, carry out its calls, and ask again until it answers."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Iterable, Sequence

from ageval.agents.protocol import Turn
from ageval.agents.tools import Returned, Tool, error_result, result_message
from ageval.errors import AgentFailure
from ageval.models.protocol import Model, ModelSettings, Request
from ageval.transcript import Message, ToolCall

ROUNDS_IN_A_TASK = 100
# A scripted model and plain mocks never wait, and would otherwise keep timeouts and Ctrl-C from being noticed.
_ROUNDS_BETWEEN_PAUSES = 20


class OutOfRounds(AgentFailure):
    def __init__(self, rounds: int) -> None:
        reason = f"the agent was still calling tools after {rounds} rounds"
        super().__init__(reason, limit="max_tool_rounds_per_step")


class ToolLoop:
    """An `Agent`. The model is called at most `max_rounds` + 1 times in a turn."""

    def __init__(
        self,
        model: Model,
        settings: ModelSettings,
        tools: Iterable[Tool],
        *,
        max_rounds: int,
        show_exit_code: bool,
        after_round: Callable[[Sequence[ToolCall]], Iterable[Message]] = lambda _: (),
    ) -> None:
        self._model = model
        self._settings = settings
        self._tools = {tool.schema.name: tool for tool in tools}
        self._schemas = [tool.schema for tool in self._tools.values()]
        self._max_rounds = max_rounds
        self._show_exit_code = show_exit_code
        self._after_round = after_round

    async def take_turn(self, turn: Turn) -> None:
        conversation = turn.conversation
        conversation.tools = self._schemas
        for number in range(1, self._max_rounds + 2):
            request = Request(self._settings, conversation.name, conversation.context(), self._schemas)
            reply = await self._model.complete(request)
            conversation.messages.append(reply.model_copy(update={"step": turn.step}))
            if not reply.tool_calls:
                return
            cut_off = reply.generation is not None and reply.generation.finish_reason == "length"
            for call in reply.tool_calls:
                conversation.messages.append(await self._result_of(call, turn, cut_off=cut_off))
            # Only now, since providers refuse any other message between the results of one round.
            conversation.messages.extend(self._after_round(reply.tool_calls))
            if number % _ROUNDS_BETWEEN_PAUSES == 0:
                await asyncio.sleep(0)
        raise OutOfRounds(self._max_rounds)

    async def close(self) -> None:
        """The tools belong to whoever made them."""

    async def _result_of(self, call: ToolCall, turn: Turn, *, cut_off: bool) -> Message:
        if fault := self._fault_in(call, cut_off=cut_off):
            return result_message(call, Returned(error_result(*fault, retryable=True)), turn.step)
        if reason := turn.denial(call):
            return result_message(call, Returned(error_result("TOOL_DENIED", reason)), turn.step, denied=True)
        began = time.perf_counter()
        returned = await self._tools[call.name].call(call)
        seconds = time.perf_counter() - began
        return result_message(call, returned, turn.step, seconds=seconds, show_exit_code=self._show_exit_code)

    def _fault_in(self, call: ToolCall, *, cut_off: bool) -> tuple[str, str] | None:
        if cut_off:
            return "CALL_CUT_OFF", "the reply reached the output limit, so this call was not run; make a shorter one"
        if call.name not in self._tools:
            return "UNKNOWN_TOOL", f"there is no tool {call.name!r}; the tools are: {', '.join(self._tools) or 'none'}"
        if call.malformed is not None:
            return "INVALID_ARGUMENTS", "the arguments are not a JSON object"
        return None
