"""`model` and `execution`, which a workspace, a plugin and a case can each set."""

from __future__ import annotations

import functools
from typing import Annotated, Any, Self

from pydantic import ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from ageval.case.spec.fields import Name, refuse_near_misses
from ageval.documents import Invalid, ShorthandSpec, Spec
from ageval.models.config import NAMED_SETTINGS, ModelConfig, masked
from ageval.models.protocol import Price

_USUAL_OPTIONS = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "max_tokens", "max_completion_tokens", "reasoning_effort"),
    *("presence_penalty", "frequency_penalty", "tool_choice", "parallel_tool_calls", "extra_body", "extra_headers"),
    *("api_base", "num_retries"),
)
_SET_BY_THE_ENGINE = ("model", "messages", "tools", "stream")


class CaseModel(ShorthandSpec):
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
        refuse_near_misses(options, NAMED_SETTINGS + _USUAL_OPTIONS)
        for key in _SET_BY_THE_ENGINE:
            if options.get(key):
                fix = "did you mean 'name'?" if key == "model" else "remove it"
                raise Invalid(f"`{key}` cannot be set for a model", fix=fix, at=(key,))
        if options.get("api") not in (None, "chat", "responses"):
            raise Invalid(f"`api` cannot be {options['api']!r}", fix="write `chat` or `responses`", at=("api",))
        if self.base_url and self.api_base:
            raise Invalid("`base_url` and `api_base` are one setting", fix="keep one of them", at=("api_base",))
        masked(self.config.as_dict())
        return self

    @functools.cached_property
    def config(self) -> ModelConfig:
        written = {key: value for key, value in self if key in self.model_fields_set}
        return ModelConfig.of(**{"base_url" if key == "api_base" else key: value for key, value in written.items()})


class Repeat(ShorthandSpec):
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
