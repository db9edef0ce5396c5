"""`model` and `execution`, which a workspace, a plugin and a case can each set."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from ageval import secrets
from ageval.case.spec.fields import Name, refuse_near_misses
from ageval.documents import Abbreviated, Invalid, Spec
from ageval.errors import Location
from ageval.models.names import DEFAULT_MODEL, model_id, split_id
from ageval.models.protocol import SERVER_OPTIONS, ModelSettings, Price

_OURS = ("name", "provider", "base_url", "api_key", "timeout", "max_retries", "cache_prompts", "price")
_USUAL_OPTIONS = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "max_tokens", "max_completion_tokens", "reasoning_effort"),
    *("presence_penalty", "frequency_penalty", "tool_choice", "parallel_tool_calls", "extra_body", "extra_headers"),
    *("api_base", "num_retries"),
)
_SET_BY_THE_ENGINE = ("model", "messages", "tools", "stream")


class CaseModel(Abbreviated):
    """Further keys go to LiteLLM's completion call. Null removes a key that the workspace or plugin set."""

    model_config = ConfigDict(extra="allow")
    shorthand = "name"

    name: Name | None = None
    provider: str | None = None
    base_url: str | None = None
    api_base: str | None = None
    api_key: str | None = Field(default=None, repr=False)
    timeout: PositiveFloat | None = None
    max_retries: NonNegativeInt | None = None
    cache_prompts: bool | None = None
    price: Price | None = None

    @model_validator(mode="after")
    def _can_be_called(self) -> Self:
        options = self.model_extra or {}
        refuse_near_misses(options, _OURS + _USUAL_OPTIONS)
        for key in _SET_BY_THE_ENGINE:
            if options.get(key):
                fix = "did you mean 'name'?" if key == "model" else "remove it"
                raise Invalid(f"`{key}` cannot be set for a model", fix=fix, at=(key,))
        if options.get("api") not in (None, "chat", "responses"):
            raise Invalid(f"`api` cannot be {options['api']!r}", fix="write `chat` or `responses`", at=("api",))
        if self.base_url and self.api_base:
            raise Invalid("`base_url` and `api_base` are one setting", fix="keep one of them", at=("api_base",))
        masked(self.layer())
        return self

    def layer(self) -> dict[str, Any]:
        """The keys that were written, to be laid over other settings."""
        written = self.model_dump(exclude_unset=True)
        return {"base_url" if key == "api_base" else key: value for key, value in written.items()}


def laid_over(base: Mapping[str, Any], layer: Mapping[str, Any]) -> dict[str, Any]:
    """Key by key. But another model does not inherit a price, and another provider inherits nothing of a server's."""
    merged = {**base, **layer}
    before, after = (model_id(each.get("name") or DEFAULT_MODEL, each.get("provider")) for each in (base, merged))
    if not base.get("name") or before == after:
        return merged
    moves = split_id(before)[0] != split_id(after)[0] and not base.get("base_url")
    left_behind = ("price", "api_key", *SERVER_OPTIONS) if moves else ("price",)
    return {key: value for key, value in merged.items() if key in layer or key not in left_behind}


def settings_of(model: Mapping[str, Any], at: Location | None = None) -> ModelSettings:
    given = {key: value for key, value in model.items() if value is not None}
    return ModelSettings(
        name=model_id(given.get("name", DEFAULT_MODEL), given.get("provider")),
        base_url=given.get("base_url"),
        api_key=given.get("api_key"),
        options={key: value for key, value in given.items() if key not in _OURS},
        timeout_seconds=given.get("timeout", ModelSettings.timeout_seconds),
        max_retries=given.get("max_retries", ModelSettings.max_retries),
        cache_prompts=given.get("cache_prompts", False),
        price=Price(**given["price"]) if "price" in given else None,
        declared_at=at,
    )


def masked(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A model's settings, fit to be shown. What was hidden is from now on masked in all other output too."""
    shown = dict(settings)
    for key, value in settings.items():
        if isinstance(value, Mapping):
            shown[key] = masked(value)
        elif isinstance(value, str) and (
            secrets.SECRET_NAME.search(key.replace("-", "_")) or key.lower() == "authorization"
        ):
            secrets.remember(value.removeprefix("Bearer "))
            shown[key] = secrets.MASK
    return shown


class Repeat(Abbreviated):
    """Runs of the case with another model, whose settings are laid over the case's own."""

    shorthand = "model"

    model: CaseModel
    times: PositiveInt = 1
    label: Name | None = None


class Execution(Spec):
    timeout_seconds_per_step: PositiveFloat | None = 120
    max_tool_rounds_per_step: NonNegativeInt = 10
    repeat: Annotated[int, Field(ge=1, le=100_000)] | Annotated[list[Repeat], Field(min_length=1)] = 1
    repeat_concurrency: PositiveInt | None = None

    def layer(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in self.model_fields_set}
