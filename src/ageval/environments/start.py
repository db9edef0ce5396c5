"""The kinds of environment. A new one is a module with `start` and `problem`, and a line in `MODULES`."""

from __future__ import annotations

import importlib
from typing import Protocol, cast

from ageval.environments.protocol import Environment, EnvironmentSpec, Kind
from ageval.errors import Problem

MODULES: dict[Kind, str] = {
    "docker": "ageval.environments.docker.launch",
    "bubblewrap": "ageval.environments.bubblewrap",
    "local": "ageval.environments.local",
}
"""In the order in which `auto` tries them."""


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
    return cast(_Provider, importlib.import_module(MODULES[kind]))
