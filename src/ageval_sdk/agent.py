"""Conversations with the agents that the task's roles are bound to."""

from __future__ import annotations

from ageval_sdk import _channel

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence
    from typing import Any


class AgentSession:
    """One conversation. It may be used with `async with`."""

    _opened = 0

    def __init__(self, profile_id: str, max_turns: int, actor_id: str | None, environment: str | None) -> None:
        AgentSession._opened += 1
        self.profile_id = profile_id
        self.max_turns = max_turns
        self.actor_id = actor_id
        self._key = {"session": AgentSession._opened, "role": profile_id, "environment": environment}
        self._turns = 0
        self._closed = False

    async def invoke(
        self,
        prompt: str = "",
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        messages: Sequence[Mapping[str, Any]] | None = None,
        request_id: str | None = None,
        **unknown: object,
    ) -> dict[str, Any]:
        """One turn. A model's failure is returned, in `ok` and `error`, not raised.

        With `tools` or `messages` it is one model call, and the calls in its reply are the task's to execute.
        """
        if unknown:
            raise ValueError(f"invoke() does not take {', '.join(unknown)}; settings belong in the profile")
        if self._closed:
            raise RuntimeError("the session is closed")
        if self._turns >= self.max_turns:
            raise RuntimeError(f"the session has had its {self.max_turns} turns; raise `max_turns`")
        self._turns += 1
        turn = self._turns
        reply = await _channel.call_async("invoke", **self._key, prompt=prompt, tools=tools, messages=messages)
        return {**reply, "turn": turn, "request_id": request_id, "provider_session_handle": None}

    async def record_observation(
        self,
        tool_call_id: str,
        *,
        content: Any,
        raw_output: Any = None,
        function_name: str | None = None,
        error: bool = False,
        invocation_id: str | None = None,
    ) -> dict[str, Any]:
        """Add the result of a call that the task executed. The call's id is enough to find its tool and turn."""
        observation = {"call_id": tool_call_id, "content": content, "raw_output": raw_output, "is_error": bool(error)}
        return dict(await _channel.call_async("observe", session=self._key["session"], **observation))

    async def close(self) -> None:
        if not self._closed:
            self._closed = True
            await _channel.call_async("close_session", session=self._key["session"])

    async def __aenter__(self) -> AgentSession:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class Agent:
    def __init__(self, attempt_id: str) -> None:
        self.attempt_id = attempt_id

    def session(
        self, profile_id: str, *, max_turns: int = 8, actor_id: str | None = None, environment: str | None = None
    ) -> AgentSession:
        """`profile_id` is one of the task's roles. In an evaluator, `environment` names a scoring environment."""
        return AgentSession(profile_id, max_turns, actor_id, environment)
