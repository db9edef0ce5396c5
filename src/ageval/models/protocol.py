"""The protocol that every model implements, and the record of calls that a provider's outage held up."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Protocol

from pydantic import NonNegativeFloat

from ageval.documents import Spec
from ageval.errors import AttemptError, Location
from ageval.transcript import Message, ToolSchema

CONTEXT_WINDOW = "context_window"
"""The limit that an agent has reached when its history no longer fits the model."""
_noted: ContextVar[list[AttemptError] | None] = ContextVar("outages", default=None)


class Price(Spec):
    """In US dollars for a million tokens."""

    input: NonNegativeFloat
    output: NonNegativeFloat


@dataclass(frozen=True)
class ModelSettings:
    name: str
    """A LiteLLM model id, such as `openai/gpt-5`."""
    base_url: str | None = None
    api_key: str | None = field(default=None, repr=False)
    """The key itself. Without one, the provider's usual variable is read."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """Further arguments of the completion call: `temperature`, `max_tokens`, `reasoning_effort`, `extra_body`."""
    timeout_seconds: float = 180
    max_retries: int = 4
    retry_seconds: float | None = None
    """The most time to spend on the retries of one call."""
    cache_prompts: bool = False
    """Add the marks that some providers need before they cache a prompt."""
    price: Price | None = None
    """For a model whose price LiteLLM does not know."""
    needs_price: bool = False
    """Whether a check asks what the calls cost."""
    variables: Mapping[str, str] = field(default_factory=dict, repr=False, compare=False)
    """A dataset's `.env`. The provider's key and address are read from it if the process has no such variable."""
    declared_at: Location | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Request:
    settings: ModelSettings
    conversation: str
    """The conversation's name, by which a recording finds its replies."""
    messages: Sequence[Message]
    """Valid only until `complete` returns: callers pass their own list, not a copy."""
    tools: Sequence[ToolSchema] = ()
    response_schema: Mapping[str, Any] | None = None
    """A JSON Schema for the reply, used where the provider can enforce one."""


class Model(Protocol):
    async def complete(self, request: Request) -> Message:
        """Return an assistant message whose `generation` is set.

        A cut-off reply or malformed arguments are results, not exceptions. Raises `AgentFailure` when a script or a
        limit runs out, `AttemptError` when the provider keeps failing, and `RunStopped` for a bad key or no budget.
        """


@contextmanager
def noting_outages() -> Iterator[list[AttemptError]]:
    """Collect an error for each model call that is cancelled while its provider is failing.

    Time that runs out in this way is not the agent's fault, and must not be scored as if it were.
    """
    noted: list[AttemptError] = []
    token = _noted.set(noted)
    try:
        yield noted
    finally:
        _noted.reset(token)


def note_outage(model: str, fault: str) -> None:
    if (noted := _noted.get()) is not None:
        noted.append(AttemptError("provider_error", f"time ran out while waiting for {model}: {fault}"))
