"""An ACP agent as one of ours: one process and one session, for as long as its turns end well."""

from __future__ import annotations

from ageval.agents.acp.options import AcpOptions
from ageval.agents.acp.recorder import Recorder
from ageval.agents.acp.session import Session
from ageval.agents.executors import AgentContext
from ageval.agents.gateway.service import Gateway
from ageval.agents.outside import argv_of, instruction_from
from ageval.agents.protocol import Turn
from ageval.errors import AgentFailure

_OWN_LIMITS = ("max_tokens", "max_turn_requests")


class AcpAgent:
    def __init__(self, seat: AgentContext, options: AcpOptions) -> None:
        self._environment = seat.environment
        self._options = options
        self._gateway = Gateway(seat)
        self._session: Session | None = None
        self._told = 0
        """How many of the conversation's messages the session knows."""

    async def take_turn(self, turn: Turn) -> None:
        recorder = Recorder(turn, self._gateway.ledger)
        try:
            stop_reason = await self._gateway.serve_during(self._prompt(turn, recorder), turn)
        except BaseException:
            recorder.finish(answered=False)
            # Asking it to cancel would leave the stopping to the agent. A later turn starts it again.
            await self.close()
            raise
        recorder.finish(answered=True)
        self._told = len(turn.conversation.messages)
        if stop_reason in _OWN_LIMITS:
            raise AgentFailure(f"the agent stopped at a limit of its own: {stop_reason}", limit=f"agent_{stop_reason}")

    async def _prompt(self, turn: Turn, recorder: Recorder) -> str | None:
        news = turn.conversation.messages[self._told :] if self._session else turn.conversation.context()
        instruction = await instruction_from(news, self._environment)
        if self._session is None:
            command = await self._gateway.command_for(argv_of(self._options.command_line(), turn), self._options.env)
            self._session = Session(await self._environment.spawn(command))
            await self._session.begin(self._environment.layout.workspace)
        return await self._session.prompt(
            instruction,
            recorder,
            idle_seconds=self._options.idle_timeout_seconds,
            last_busy=lambda: self._gateway.last_busy,
        )

    async def close(self) -> None:
        session, self._session = self._session, None
        try:
            if session is not None:
                await session.close()
        finally:
            await self._gateway.close()
