"""The kinds of agent that a profile can name."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from pydantic import NonNegativeFloat

from ageval.agents.protocol import Agent
from ageval.documents import Spec
from ageval.environments.protocol import Environment
from ageval.files import Entry
from ageval.models.protocol import Model, ModelSettings
from ageval.registry import Registry
from ageval.transcript import Transcript

TOOL_LOOP = "yama"
"""The built-in tool loop. In a case, the case's own tools and mocks take the place of its one `bash`."""
ORACLE = "oracle"
NOP = "nop"
AGENTS: Registry[Executor[Any]] = Registry(
    "agent",
    group="ageval.agents",
    expects="ageval.agents.executors:Executor",
    built_ins={
        TOOL_LOOP: "ageval.agents.shell_loop:EXECUTOR",
        "openai-http": "ageval.agents.single_call:EXECUTOR",
        "anthropic-http": "ageval.agents.single_call:EXECUTOR",
        "acp": "ageval.agents.acp:EXECUTOR",
        "command": "ageval.agents.command:EXECUTOR",
        ORACLE: "ageval.agents.oracle:EXECUTOR",
        NOP: "ageval.agents.nop:EXECUTOR",
    },
)


class Options(Spec):
    """The `options` that every executor takes in a profile."""

    upstream_stall_seconds: NonNegativeFloat | None = None
    """The most time to spend retrying one model call; 0 turns retries off."""


OptionsT = TypeVar("OptionsT", bound=Options)


@dataclass(frozen=True)
class AgentContext:
    """What an agent is given for one session."""

    role: str
    environment: Environment
    model: Model
    settings: ModelSettings
    transcript: Transcript
    """For conversations beside the one that the agent is handed at each turn."""
    solution: tuple[Entry, ...] | None = None
    """The task's reference solution. Only `oracle` gets it."""
    solution_variables: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Executor(Generic[OptionsT]):
    options: type[OptionsT]
    make: Callable[[AgentContext, OptionsT], Agent]
    calls_model: bool = True
    needs_model: bool = True
    """False if it may never call one, so that no key is asked for unless a model is named."""
    runs_commands: bool = True
    shows_calls: bool = True
    """Its tool calls are in the transcript, and can be denied."""
    install: Callable[[OptionsT], str | None] = lambda _: None
    """A shell script that puts the agent into the task's image. It runs once, as root, and is cached as a layer."""
    check: Callable[[OptionsT], None] = lambda _: None
    """Raises `InputError` if this machine lacks what the executor needs."""
