"""The kinds of agent that a profile can name. A new one is a module with an `EXECUTOR`, and a line in `MODULES`."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from pydantic import NonNegativeFloat

from ageval.agents.protocol import Agent
from ageval.documents import Spec
from ageval.environments.protocol import Environment
from ageval.files import Entry
from ageval.models.protocol import Model, ModelSettings
from ageval.transcript import Transcript

MODULES = {
    "yama": "ageval.agents.shell_loop",
    "openai-http": "ageval.agents.single_call",
    "anthropic-http": "ageval.agents.single_call",
    "acp": "ageval.agents.acp",
    "command": "ageval.agents.command",
    "oracle": "ageval.agents.oracle",
    "nop": "ageval.agents.nop",
}


class Options(Spec):
    """The `options` that every executor takes in a profile."""

    upstream_stall_seconds: NonNegativeFloat | None = None
    """The most time to spend retrying one model call; 0 turns retries off."""


OptionsT = TypeVar("OptionsT", bound=Options)


@dataclass(frozen=True)
class Seat:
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
    make: Callable[[Seat, OptionsT], Agent]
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


def executor_named(name: str) -> Executor[Any]:
    executor: Executor[Any] = importlib.import_module(MODULES[name]).EXECUTOR
    return executor
