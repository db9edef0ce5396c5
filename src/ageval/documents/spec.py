"""The base of every model that is read from a file that people write."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict, GetJsonSchemaHandler, StringConstraints, model_validator

Tags = list[Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]]


class Invalid(ValueError):
    """Raised by a validator. `at` leads from the value being validated to the offending one."""

    def __init__(self, cause: str, *, fix: str, code: str | None = None, at: tuple[str | int, ...] = ()) -> None:
        super().__init__(cause)
        self.cause = cause
        self.fix = fix
        self.code = code
        self.at = at


@dataclass(frozen=True)
class UnknownKey:
    """Replaces the value of an unknown key, to carry the valid keys into pydantic's error."""

    valid: tuple[str, ...]


class Spec(BaseModel):
    """Frozen and strict: an unknown key is an error, `true` is not 1, and `"false"` is not a boolean.

    A key with nothing after it counts as left out, unless its field admits null.
    """

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        strict=True,
        defer_build=True,
        allow_inf_nan=False,
        serialize_by_alias=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _mark_unknown_and_empty_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        takes_null = _keys(cls)
        if data.keys() <= takes_null.keys() and None not in data.values():
            return data
        forbids = cls.model_config.get("extra") == "forbid"
        return {
            key: UnknownKey(tuple(takes_null)) if forbids and key not in takes_null else value
            for key, value in data.items()
            if value is not None or takes_null.get(key, True)
        }


class ShorthandSpec(Spec):
    """A mapping that may be written as the bare value of one of its keys."""

    shorthand: ClassVar[str | None] = None
    only_short: ClassVar[bool] = False

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, data: Any) -> Any:
        is_short = cls.shorthand and (cls.only_short or not isinstance(data, dict))
        return {cls.shorthand: data} if is_short and not isinstance(data, cls) else data

    @classmethod
    def __get_pydantic_json_schema__(cls, core_schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        schema = handler(core_schema)
        definition = handler.resolve_ref_schema(schema)
        if cls.shorthand and "properties" in definition:
            forms = [definition["properties"][cls.shorthand], *([] if cls.only_short else [dict(definition)])]
            definition.clear()
            definition["anyOf"] = forms
        return schema


def first_repeat(names: Iterable[object]) -> int | None:
    """Return the index of the first name that repeats an earlier one, or None."""
    first: dict[object, int] = {}
    return next((index for index, name in enumerate(names) if first.setdefault(name, index) != index), None)


@functools.cache
def _keys(model: type[Spec]) -> dict[str, bool]:
    """Map each key of the model to whether it accepts null."""
    return {field.alias or name: _admits_null(field.annotation) for name, field in model.model_fields.items()}


def _admits_null(annotation: Any) -> bool:
    if annotation in (Any, object, type(None)) or getattr(annotation, "__name__", "") == "JsonValue":
        return True
    is_union = "Union" in type(annotation).__name__
    return is_union and any(map(_admits_null, annotation.__args__))
