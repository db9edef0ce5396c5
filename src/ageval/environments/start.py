"""The kinds of environment, by name."""

from __future__ import annotations

from collections.abc import Iterable

from ageval.environments.protocol import Capabilities, Environment, EnvironmentProvider, EnvironmentSpec
from ageval.errors import Problem
from ageval.registry import Registry

ENVIRONMENTS: Registry[EnvironmentProvider] = Registry(
    "environment",
    group="ageval.environments",
    expects="ageval.environments.protocol:EnvironmentProvider",
    built_ins={name: f"ageval.environments.{name}:PROVIDER" for name in ("docker", "bubblewrap", "local")},
)
"""The built-ins are in the order in which `auto` tries them."""
AUTO = "auto"
DEFAULT_ENVIRONMENT = "docker"
HOST = "local"
"""The kind that runs the author's own code on this machine."""
LIGHT_SANDBOX = "bubblewrap"
"""What `auto` tries first where no image is needed, because it starts much faster."""


async def start_environment(spec: EnvironmentSpec) -> Environment:
    """Start an environment, which the caller must close."""
    return await ENVIRONMENTS.get(spec.kind).start(spec)


def problem_with(kind: str) -> Problem | None:
    """Say why this machine cannot start that kind of environment, if it cannot."""
    return ENVIRONMENTS.get(kind).problem()


def capabilities_of(kind: str) -> Capabilities:
    return ENVIRONMENTS.get(kind).capabilities


def first_kind_with(capabilities: Iterable[str]) -> str:
    """Return the first built-in kind that has all these capabilities, whether or not it works on this machine."""
    wanted = list(capabilities)
    return next(kind for kind in ENVIRONMENTS.built_ins if all(getattr(capabilities_of(kind), name) for name in wanted))
