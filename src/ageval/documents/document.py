"""A parsed file that can report the line of each value."""

from __future__ import annotations

import copy
import functools
import tomllib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import orjson
import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from ageval.documents import yaml_values
from ageval.documents.explain import explain, most_specific
from ageval.documents.lines import compose_yaml, find_in_yaml, toml_error_line, toml_key_line
from ageval.documents.spec import Invalid
from ageval.documents.text import read_text
from ageval.errors import InputError, Location, Problem

Keys = tuple[str | int, ...]
"""The path from the top of a document to one value."""
ModelT = TypeVar("ModelT", bound=BaseModel)

# JSON is not quite YAML 1.1, which refuses tab indents and escaped emoji, and reads 1e-05 as text.
_OTHER_PARSERS: dict[str, Callable[[str], Any]] = {".toml": tomllib.loads, ".json": orjson.loads}


@dataclass(frozen=True)
class Document:
    """The values of a YAML, TOML or JSON file, with the text that they were parsed from."""

    path: Path
    text: str
    data: Any
    code: str | None = None
    """The default error code of this document's problems."""

    @classmethod
    def read(cls, path: Path, *, code: str | None = None) -> Document:
        """Read a YAML file, or TOML or JSON if its name says so."""
        return cls.from_text(read_text(path, code=code), path, code=code)

    @classmethod
    def from_text(cls, text: str, path: Path, *, code: str | None = None) -> Document:
        try:
            data = _OTHER_PARSERS.get(path.suffix, yaml_values.parse)(text)
        except yaml_values.YamlProblem as error:
            raise InputError.of(error.cause, fix=error.fix, at=Location(path, error.line), code=code) from None
        except orjson.JSONDecodeError as error:
            cause, at = f"this is not valid JSON: {error.msg}", Location(path, error.lineno)
            raise InputError.of(cause, fix="correct the line", at=at, code=code) from None
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            at = Location(path, toml_error_line(error))
            raise InputError.of(f"this is not valid TOML: {error}", fix="correct the line", at=at, code=code) from None
        if data is None:
            raise InputError.of("the file is empty", fix="fill it in, or delete it", at=Location(path, 1), code=code)
        return cls(path, text, data, code)

    @classmethod
    def from_data(cls, data: Any, path: Path, code: str | None = None) -> Document:
        """Wrap values that were not parsed from text. Their problems name `path`, without a line."""
        return cls(path, "", data, code)

    def parse(
        self,
        model: type[ModelT],
        keys: Keys = (),
        *,
        context: Any = None,
        code_at: Callable[[Keys], str | None] = lambda _: None,
    ) -> ModelT:
        """Validate the value at `keys` as a `model`. Raises `InputError` with every mistake in it.

        Where the model wants text and YAML saw a number or a boolean, it gets the text as typed: `1.10`, `no`.
        `code_at` returns the error code for a mistake at the given keys.
        """
        data = self.data
        while True:
            try:
                return model.model_validate(_value_at(data, keys), context=context)
            except ValidationError as error:
                errors = [(self._existing(keys + detail["loc"]), detail) for detail in error.errors(include_url=False)]
            retyped = self._with_text_as_typed(data, [at for at, detail in errors if detail["type"] == "string_type"])
            if retyped is None:
                problems = sorted(
                    self._problems(errors, code_at), key=lambda problem: (problem.at and problem.at.line) or 0
                )
                raise InputError(*dict.fromkeys(problems))
            data = retyped

    def at(self, *keys: str | int) -> Location:
        """Return the location of the value at `keys`, or of its nearest ancestor that exists."""
        if not self.text or self.path.suffix == ".json":
            return Location(self.path)
        if self.path.suffix == ".toml":
            return Location(self.path, toml_key_line(self.text, keys))
        return Location(self.path, find_in_yaml(self._nodes, keys)[0])

    def as_typed(self, *keys: str | int) -> str:
        """Return the number or boolean at `keys` as it is spelt in the file."""
        value, node = _value_at(self.data, keys), find_in_yaml(self._nodes, keys)[1]
        spelling = node.value if isinstance(node, yaml.ScalarNode) else ""
        # `data` may have been given values that the text does not have.
        return spelling if spelling and repr(yaml_values.plain(spelling)) == repr(value) else str(value)

    def problem(self, keys: Keys, cause: str, *, fix: str, code: str | None = None) -> Problem:
        return Problem(cause, fix, self.at(*keys), code or self.code)

    def _problems(
        self, errors: list[tuple[Keys, ErrorDetails]], code_at: Callable[[Keys], str | None]
    ) -> Iterator[Problem]:
        for keys, alternatives in most_specific(errors):
            raised = alternatives[0].get("ctx", {}).get("error")
            if isinstance(raised, Invalid):
                yield self.problem(keys + raised.at, raised.cause, fix=raised.fix, code=raised.code or code_at(keys))
            else:
                cause, fix = explain(keys, alternatives)
                yield self.problem(keys, cause, fix=fix, code=code_at(keys))

    def _existing(self, location: Sequence[str | int]) -> Keys:
        """Drop the parts of pydantic's location that are not in the file, such as the names of union members."""
        value, keys = self.data, []
        for key in location:
            in_list = isinstance(value, list) and isinstance(key, int) and key < len(value)
            if in_list or (isinstance(value, dict) and key in value):
                value = value[key]
                keys.append(key)
        return tuple(keys)

    def _with_text_as_typed(self, data: Any, places: list[Keys]) -> Any:
        places = [keys for keys in places if keys and isinstance(_value_at(data, keys), int | float)]
        if not places or self.path.suffix in _OTHER_PARSERS:
            return None
        for keys in places:
            data = _replaced(data, keys, self.as_typed(*keys))
        return data

    @functools.cached_property
    def _nodes(self) -> yaml.Node:
        return compose_yaml(self.text)


def _value_at(data: Any, keys: Keys) -> Any:
    for key in keys:
        data = data[key]
    return data


def _replaced(data: Any, keys: Keys, value: Any) -> Any:
    """Return `data` with the value at `keys` replaced.

    The containers on that path are copied, because a YAML alias may share them with other places.
    """
    if not keys:
        return value
    changed = copy.copy(data)
    changed[keys[0]] = _replaced(data[keys[0]], keys[1:], value)
    return changed
