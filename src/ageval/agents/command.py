"""Holds the `command` executor, and what it shares with other executors that start an outside program."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, StringConstraints, field_validator

from ageval.agents.protocol import AgentContext, Executor, Options, Turn
from ageval.documents import Invalid
from ageval.environments.commands import run
from ageval.environments.protocol import Environment
from ageval.errors import AgentFailure, AttemptError
from ageval.files import Entry
from ageval.transcript import Message

CommandLine = Annotated[str, StringConstraints(pattern=r"\S")] | Annotated[list[str], Field(min_length=1)]
"""Text for `sh -c`, or a program and its arguments."""
NOT_STARTED = (126, 127)
"""The exit codes for a program that is missing or cannot be run."""
_GATEWAY_VARIABLES = re.compile(r"(OPENAI|ANTHROPIC)_(API_KEY|BASE_URL|API_BASE)|AGEVAL_\w+")
_MAX_TAIL_CHARS = 400
_INSTRUCTION_FILE = "instruction.md"
_log = logging.getLogger(__name__)


class OutsideOptions(Options):
    install: str | None = None
    """A shell script that puts the agent into the image. It runs once, as root, and is cached as a layer."""
    env: dict[str, str] = {}
    """Further variables for the agent, taken as they are written."""

    @field_validator("env")
    @classmethod
    def _usable_names(cls, env: dict[str, str]) -> dict[str, str]:
        for name in env:
            if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
                raise Invalid(f"{name!r} is not a variable's name", fix="use letters, digits and _", at=(name,))
            if _GATEWAY_VARIABLES.fullmatch(name):
                fix = "remove it; the model's key and address belong in the profile's `api_key` and `base_url`"
                raise Invalid(f"{name} is set by ageval, and leads the agent to the gateway", fix=fix, at=(name,))
        return env


class CommandOptions(OutsideOptions):
    command: CommandLine
    """It gets the instruction on stdin, and in the file that `AGEVAL_INSTRUCTION_FILE` names."""


class CommandAgent:
    """Runs a command-line agent once for each turn, and takes its standard output as the answer."""

    def __init__(self, context: AgentContext, options: CommandOptions) -> None:
        # The gateway is slow to import, and reading a profile's options does not need it.
        from ageval.agents.gateway.service import Gateway

        self._environment = context.environment
        self._options = options
        self._gateway = Gateway(context)

    async def take_turn(self, turn: Turn) -> None:
        try:
            await self._gateway.serve_during(self._run(turn), turn)
        finally:
            await self._gateway.close()

    async def _run(self, turn: Turn) -> None:
        home = self._environment.layout.home
        instruction = (await instruction_from(turn.conversation.context(), self._environment)).encode()
        await self._environment.put([Entry(_INSTRUCTION_FILE, "file", instruction)], home)
        variables = self._options.env | {"AGEVAL_INSTRUCTION_FILE": f"{home}/{_INSTRUCTION_FILE}"}
        command = await self._gateway.command_for(argv_of(self._options.command, turn), variables)
        done = await run(self._environment, command, stdin=instruction)
        _log.debug("the agent's command exited with code %d", done.exit_code)
        if done.exit_code in NOT_STARTED and not self._gateway.requests.conversation.messages:
            cause = with_output_tail("the agent's command could not be started", done.stderr or done.stdout)
            raise AttemptError("agent_start_failed", cause)
        turn.conversation.messages.append(Message(role="assistant", content=done.stdout.strip(), step=turn.step))
        if done.exit_code:
            raise AgentFailure(with_output_tail(f"the agent exited with code {done.exit_code}", done.stderr))

    async def close(self) -> None:
        await self._gateway.close()


def argv_of(command: str | list[str], turn: Turn) -> list[str]:
    argv = ["/bin/sh", "-c", command] if isinstance(command, str) else command
    if turn.mocked_commands is None:
        return argv
    return ["/bin/sh", "-c", 'export PATH="$0:$PATH"; exec "$@"', turn.mocked_commands, *argv]


def with_output_tail(reason: str, stderr: str) -> str:
    last = " ".join(stderr[-_MAX_TAIL_CHARS:].split())
    return f"{reason}: {last}" if last else reason


async def instruction_from(messages: Sequence[Message], environment: Environment) -> str:
    """Join the messages into one text, for an agent that accepts only text. Copy attachments into the environment."""
    folder = f"{environment.layout.home}/attachments"
    if attachments := [part for message in messages for part in _attachments_of(message)]:
        await environment.put([Entry(_name_of(part), "file", Path(part["fixture"])) for part in attachments], folder)
    has_history = any(message.role in ("assistant", "tool") for message in messages)
    sections = []
    for message in messages:
        text = message.text
        if paths := [f"\n- {folder}/{_name_of(part)}" for part in _attachments_of(message)]:
            text += "\nFiles:" + "".join(paths)
        text += "".join(f"\n(called {call.name} with {call.arguments})" for call in message.tool_calls)
        if text.strip():
            sections.append(f"[{message.role}]\n{text}" if has_history else text)
    return "\n\n".join(sections)


def _attachments_of(message: Message) -> list[dict[str, Any]]:
    return [] if isinstance(message.content, str) else [part for part in message.content if "fixture" in part]


def _name_of(attachment: dict[str, Any]) -> str:
    return f"{attachment['sha256'][:8]}-{Path(attachment['filename']).name}"


EXECUTOR = Executor(
    CommandOptions, CommandAgent, shows_calls=False, needs_model=False, install=lambda options: options.install
)
