"""The kinds of environment. A new one is a module here with `start` and `problem`, and its name in `Kind`."""

from __future__ import annotations

import importlib
from typing import Protocol, cast

from ageval.environments.protocol import Environment, EnvironmentSpec, Kind
from ageval.errors import Problem


class _Provider(Protocol):
    async def start(self, spec: EnvironmentSpec) -> Environment: ...

    def problem(self) -> Problem | None: ...


async def start_environment(spec: EnvironmentSpec) -> Environment:
    """The caller closes it."""
    return await _provider(spec.kind).start(spec)


def problem_with(kind: Kind) -> Problem | None:
    """Why this machine cannot give that kind of environment, if it cannot."""
    return _provider(kind).problem()


def _provider(kind: Kind) -> _Provider:
    return cast(_Provider, importlib.import_module(f"ageval.environments.{kind}"))
