"""The top of a case file, its steps and its outcome."""

from __future__ import annotations

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, NonNegativeFloat, field_validator, model_validator

from ageval.case.spec.context import Context
from ageval.case.spec.fields import File, Name, refuse_empty, refuse_near_misses
from ageval.case.spec.messages import Injection, Template
from ageval.case.spec.mocks import Mocks
from ageval.case.spec.settings import CaseModel, Execution
from ageval.checks.base import ToolName
from ageval.checks.registry import THRESHOLDS, HardCheck, Tag
from ageval.documents import Invalid, ShorthandSpec, Spec, first_repeat
from ageval.patterns import ArgumentsPattern

Share = Annotated[float, Field(ge=0, le=1)]


class Dimension(Spec):
    """Further keys, such as `criteria`, are for the judge to read."""

    model_config = ConfigDict(extra="allow")

    name: Name
    weight: NonNegativeFloat = 1
    min_score: float = Field(default=1, ge=1, le=5)

    @model_validator(mode="after")
    def _no_misspelt_key(self) -> Self:
        refuse_near_misses(self.model_extra or (), ("weight", "min_score"))
        return self


class Judge(Spec):
    dimensions: list[Dimension] = Field(min_length=1)
    model: str | CaseModel | None = None
    """A name keeps the other settings of the case's model; a mapping stands alone."""
    temperature: NonNegativeFloat | None = 0
    run_if_hard_failed: bool = False

    @field_validator("model", mode="wrap")
    @classmethod
    def _name_stays_a_name(cls, written: Any, validate: Any) -> Any:
        model = written if isinstance(written, str) else validate(written)
        if model == "" or (isinstance(model, CaseModel) and not model.name):
            raise Invalid("the judge's model has no name", fix="add `name`")
        return model

    @model_validator(mode="after")
    def _can_be_scored(self) -> Self:
        _refuse_repeated([dimension.name for dimension in self.dimensions], "dimensions", "name")
        if not any(dimension.weight for dimension in self.dimensions):
            raise Invalid("every weight is 0", fix="give some dimension a weight", at=("dimensions",))
        return self


class Assertions(Spec):
    hard: list[HardCheck] = []
    judge: Judge | None = None

    @model_validator(mode="before")
    @classmethod
    def _nothing_left_empty(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.keys() <= {"hard", "judge"} and not any(data.values()):
            refuse_empty(data, "hard", "judge")
        return data


class Step(Spec):
    id: Name
    user: Template
    message_inject: list[Injection] = []
    assertions: Assertions = Field(default_factory=Assertions, alias="assert")

    @model_validator(mode="before")
    @classmethod
    def _nothing_left_empty(cls, data: Any) -> Any:
        refuse_empty(data, "assert")
        return data


class DenyRule(ShorthandSpec):
    shorthand = "name"

    name: ToolName
    arguments: ArgumentsPattern | None = None
    reason: Name = "this call is not allowed"


class HardBar(Spec):
    tags: dict[Tag, Share] = {}


class JudgeBar(Spec):
    overall_gte: Share | None = None
    each_dimension_gte: Share | None = None


def _all_pass_is_the_default(written: Any) -> Any:
    if isinstance(written, str) and written != "all_pass":
        raise Invalid(f"`hard_checks` cannot be {written!r}", fix="write `all_pass`, or a mapping with `tags`")
    return {} if written == "all_pass" else written


class Require(Spec):
    hard_checks: Annotated[
        HardBar, BeforeValidator(_all_pass_is_the_default, json_schema_input_type=Literal["all_pass"] | HardBar)
    ] = Field(default_factory=HardBar)
    tags: dict[Tag, Share] = {}
    judge: JudgeBar = Field(default_factory=JudgeBar)
    pass_rate_gte: Annotated[float, Field(gt=0, le=1)] | None = None
    """The share of the case's runs that must pass; all of them by default."""

    @model_validator(mode="after")
    def _must_pass_must_pass(self) -> Self:
        if self.thresholds["must_pass"] != 1:
            raise Invalid("the threshold of `must_pass` is always 1", fix="give such checks another tag")
        return self

    @property
    def thresholds(self) -> dict[str, float]:
        return THRESHOLDS | {str(tag): share for tag, share in (self.hard_checks.tags or self.tags).items()}


class Outcome(Spec):
    require: Require = Field(default_factory=Require)


class CaseFile(Spec):
    description: str = ""
    context: Context
    mocks: Mocks = Field(default_factory=Mocks)
    deny: list[DenyRule] = []
    steps: list[Step] = Field(min_length=1)
    outcome: Outcome = Field(default_factory=Outcome)
    model: CaseModel | None = None
    execution: Execution | None = None
    response_script: File | None = None

    @model_validator(mode="before")
    @classmethod
    def _nothing_left_empty(cls, data: Any) -> Any:
        refuse_empty(data, "outcome")
        return data

    @field_validator("description", mode="before")
    @classmethod
    def _trimmed(cls, written: Any) -> Any:
        if not isinstance(written, str):
            raise Invalid("`description` must be text", fix="write a sentence, in quotes if it looks like a number")
        return written.strip()

    @model_validator(mode="after")
    def _ids_differ(self) -> Self:
        _refuse_repeated([step.id for step in self.steps], "steps", "id")
        return self


def _refuse_repeated(names: list[str], where: str, key: str) -> None:
    if (index := first_repeat(names)) is not None:
        raise Invalid(f"two {where} have the {key} {names[index]!r}", fix="rename one", at=(where, index, key))
