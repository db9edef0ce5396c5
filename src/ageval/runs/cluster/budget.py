"""One budget for many machines.

Each worker writes its own total into the scheduler's metadata after every reply, and reads everyone's before every
call. So what a dead worker spent stays counted, and the scheduler runs no code of ours for it.
"""

import asyncio
import dataclasses
import uuid
from dataclasses import dataclass
from typing import Any

from ageval.errors import RunStopped
from ageval.models.protocol import Budget, Metered, Model, Request
from ageval.transcript import Message


class SharedBudget:
    """`opening` is the budget as it stood before any worker had made a call."""

    def __init__(self, scheduler: Any, ledger_id: str, opening: Budget) -> None:
        self.opening = opening
        self._scheduler = scheduler
        self._keys = ["ageval-spending", ledger_id]
        self._account = uuid.uuid4().hex
        self._spent = 0.0
        self._unmetered_model: str | None = None
        self._writing = asyncio.Lock()

    async def balance(self) -> Budget:
        accounts = (await self._ask("get_metadata", keys=self._keys, default=None) or {}).values()
        return dataclasses.replace(
            self.opening,
            spent=self.opening.spent + sum(spent for spent, _ in accounts),
            unmetered_model=next((model for _, model in accounts if model), None),
        )

    async def enter(self, cost: float, unmetered_model: str | None) -> None:
        self._spent += cost
        self._unmetered_model = self._unmetered_model or unmetered_model
        async with self._writing:  # Or an older total could overtake a newer one.
            account = [self._spent, self._unmetered_model]
            await self._ask("set_metadata", keys=[*self._keys, self._account], value=account)

    async def erase(self) -> None:
        await self._ask("set_metadata", keys=self._keys, value=None)

    async def _ask(self, operation: str, **arguments: object) -> Any:
        try:
            return await getattr(self._scheduler, operation)(**arguments)
        except OSError as error:
            raise scheduler_lost() from error


@dataclass
class BudgetedModel:
    """A model whose calls count against the run's budget."""

    model: Model
    shared_budget: SharedBudget

    async def complete(self, request: Request) -> Message:
        budget = await self.shared_budget.balance()
        before = budget.spent
        try:
            return await Metered(self.model, budget=budget).complete(request)
        finally:  # A call that fails may have been billed too.
            await asyncio.shield(self.shared_budget.enter(budget.spent - before, budget.unmetered_model))


def scheduler_lost() -> RunStopped:
    return RunStopped("the scheduler stopped answering", "start it again, and resume the run with --scheduler")
