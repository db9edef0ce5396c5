"""What a run and an attempt may spend. A limit stops the next call, so calls in flight can exceed it."""

from dataclasses import dataclass

from ageval.errors import AgentFailure, AttemptError, InputError, RunStopped
from ageval.models.protocol import Model, Price, Request
from ageval.transcript import Message, Usage


@dataclass
class Budget:
    """The money that all attempts of a run may spend together."""

    usd: float
    spent: float = 0.0
    unmetered_model: str | None = None
    """A model that gave a reply of unknown cost, after which `spent` is too low."""

    def check(self) -> None:
        if self.unmetered_model:
            cause = f"the budget cannot be kept: the cost of a reply from {self.unmetered_model} is unknown"
            raise RunStopped(cause, "a resumed run keeps its budget, so start a new one without --budget")
        if self.spent >= self.usd:
            cause = f"the budget of ${self.usd:g} is spent (${self.spent:.4f} so far)"
            raise RunStopped(cause, "resume the run with a larger --budget")


@dataclass(eq=False)
class Metered:
    """Wraps a model, and enforces one attempt's limits and the run's budget."""

    model: Model
    budget: Budget | None = None
    max_tokens: int | None = None
    max_cost_usd: float | None = None
    _tokens = 0
    _cost_usd = 0.0

    async def complete(self, request: Request) -> Message:
        if self.max_tokens is not None and self._tokens >= self.max_tokens:
            reason = f"the attempt used {self._tokens:,} tokens, and its limit is {self.max_tokens:,}"
            raise AgentFailure(reason, limit="max_tokens")
        if self.max_cost_usd is not None and self._cost_usd >= self.max_cost_usd:
            reason = f"the attempt cost ${self._cost_usd:.4f}, and its limit is ${self.max_cost_usd:g}"
            raise AgentFailure(reason, limit="max_cost_usd")
        if self.budget:
            self.budget.check()
        reply = await self.model.complete(request)
        if reply.generation:
            self._count(reply.generation.usage, reply.generation.model)
        return reply

    def _count(self, usage: Usage, model: str) -> None:
        self._tokens += usage.total_tokens
        if usage.cost_usd is not None:
            self._cost_usd += usage.cost_usd
            if self.budget:
                self.budget.spent += usage.cost_usd
            return
        if self.budget:
            self.budget.unmetered_model = model
        if self.max_cost_usd is not None:
            raise AttemptError("unknown_usage", f"max_cost_usd cannot be kept: a reply from {model} has no known cost")
        if self.max_tokens is not None and not usage.total_tokens:
            raise AttemptError("unknown_usage", f"max_tokens cannot be kept: {model} reported no token usage")


def parse_price(text: str) -> Price:
    """Parse `IN,OUT`, in US dollars for a million tokens."""
    try:
        for_input, for_output = map(float, text.split(","))
        return Price(input=for_input, output=for_output)
    except ValueError:
        fix = "give US dollars for a million input tokens and for a million output tokens, as in --price 1.25,10"
        raise InputError.of(f"{text!r} is not a price", fix=fix) from None
