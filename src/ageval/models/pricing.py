"""Works out what a reply cost, and checks before a run that its models can be called and priced."""

from collections.abc import Sequence
from typing import Any

from ageval import secrets
from ageval.errors import Problem, Problems
from ageval.models.config import split_id
from ageval.models.protocol import ModelSettings
from ageval.models.providers import import_litellm, key_problem
from ageval.transcript import Usage


def check_ready(settings: Sequence[ModelSettings], *, need_price: bool) -> None:
    """Check that the models can be called. Raises `InputError` for a missing key, or a needed price that is unknown."""
    if not settings:
        return
    secrets.remember_variables()
    problems = Problems()
    distinct = {
        (model.name, model.base_url, model.api_key, model.price, model.needs_price): model for model in settings
    }.values()
    problems.add(*filter(None, map(key_problem, distinct)))
    problems.add(*filter(None, (_price_problem(model) for model in distinct if need_price or model.needs_price)))
    problems.raise_if_any()
    import_litellm()


def _price_problem(settings: ModelSettings) -> Problem | None:
    if settings.price or _has_listed_price("/".join(split_id(settings.name))):
        return None
    cause = f"the price of the model {settings.name} is unknown, so its cost cannot be limited or checked"
    fix = "give US dollars for a million tokens: --price IN,OUT, or `price: {input: IN, output: OUT}` under `model`"
    return Problem(cause, fix, settings.declared_at)


def _has_listed_price(model: str) -> bool:
    litellm = import_litellm().result()
    try:
        return any(litellm.cost_per_token(model, prompt_tokens=1, completion_tokens=1))
    except Exception:  # LiteLLM raises the base class for a model that it does not know.
        return False


def usage_of(response: Any, settings: ModelSettings) -> Usage:
    """Return the tokens and the cost of one of LiteLLM's responses."""
    usage, price = getattr(response, "usage", None), settings.price
    if usage is None or not (usage.prompt_tokens or usage.completion_tokens):
        return Usage(calls=1, cost_usd=None)
    if price is None:
        cost = response._hidden_params.get("response_cost")
    else:
        cost = (usage.prompt_tokens * price.input + usage.completion_tokens * price.output) / 1e6
    return Usage(
        calls=1,
        input_tokens=usage.prompt_tokens,
        output_tokens=usage.completion_tokens,
        cache_read_tokens=getattr(usage.prompt_tokens_details, "cached_tokens", None) or 0,
        cache_write_tokens=getattr(usage, "cache_creation_input_tokens", None) or 0,
        reasoning_tokens=getattr(usage.completion_tokens_details, "reasoning_tokens", None) or 0,
        cost_usd=cost,
    )
