"""What the scheduler needs to know about the work, whether it is a dataset's tasks or a plugin's cases."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from ageval.models.limits import Budget
from ageval.models.protocol import Model, ModelSettings
from ageval.records.models import Attempt, PlannedTask, Slot, Source


@dataclass(frozen=True)
class Assignment:
    """One attempt to make."""

    run_id: str
    slot: Slot
    model_for: Callable[[Model], Model] = lambda model: model
    """Gives the model to call in place of the suite's own: one that keeps a budget, say, or plays a recording."""
    budget: Budget | None = None
    """The run's, which `model_for` already keeps. A suite whose calls are made elsewhere must keep it itself."""


class Suite(Protocol):
    """Loaded and checked, with nothing yet paid for."""

    root: Path
    """The run's record goes below it."""
    source: Source
    tasks: Sequence[PlannedTask]
    options: Mapping[str, Any]
    """JSON from which the suite can be made again."""
    warnings: Sequence[str]

    def live_models(self) -> Sequence[ModelSettings]:
        """The models that will be called for real, so that keys and prices can be checked first."""

    async def attempt(self, assignment: Assignment) -> Attempt:
        """Raises only `RunStopped`: any other trouble is an attempt with status ERROR."""

    async def regrade(self, assignment: Assignment, stored: Attempt) -> Attempt:
        """Score what `stored` did with today's checks and evaluator. Leaves `stored.outputs` as it is."""

    async def close(self) -> None:
        """Wait for any clean-up that was left running."""
