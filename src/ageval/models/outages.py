"""Time that runs out while the provider is failing is not the agent's doing, and must not be scored as if it were."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from ageval.errors import AttemptError

_noted: ContextVar[list[AttemptError] | None] = ContextVar("outages", default=None)


@contextmanager
def noting_outages() -> Iterator[list[AttemptError]]:
    """Gathers an error for each model call within it that was cancelled while the provider held it up."""
    noted: list[AttemptError] = []
    token = _noted.set(noted)
    try:
        yield noted
    finally:
        _noted.reset(token)


def note_outage(model: str, fault: str) -> None:
    if (noted := _noted.get()) is not None:
        noted.append(AttemptError("provider_error", f"time ran out while waiting for {model}: {fault}"))
