"""Finds a kind of environment by name, chooses one for `auto`, and starts it."""

import logging
from collections.abc import Iterable

from ageval.environments.protocol import Capabilities, Environment, EnvironmentProvider, EnvironmentSpec
from ageval.errors import InputError, Location, Problem
from ageval.progress import reporter
from ageval.registry import Registry

ENVIRONMENTS: Registry[EnvironmentProvider] = Registry(
    "environment",
    group="ageval.environments",
    expects="ageval.environments.protocol:EnvironmentProvider",
    built_ins={name: f"ageval.environments.{name}:PROVIDER" for name in ("docker", "bubblewrap", "local")},
)
"""The built-ins are in the order in which `auto` tries them. The last one works everywhere."""
AUTO = "auto"
DEFAULT_ENVIRONMENT = "docker"
HOST = "local"
"""The kind that runs the author's own code on this machine."""
LIGHT_SANDBOX = "bubblewrap"
"""What `auto` tries first where no image is needed, because it starts much faster."""
_log = logging.getLogger(__name__)


async def start_environment(spec: EnvironmentSpec) -> Environment:
    """Start an environment, which the caller must close."""
    environment = await ENVIRONMENTS.get(spec.kind).start(spec)
    _log.debug("started a %s environment with the workspace %s", spec.kind, environment.layout.workspace)
    return environment


def problem_with(kind: str) -> Problem | None:
    """Say why this machine cannot start that kind of environment, if it cannot."""
    with ENVIRONMENTS.calling(kind):
        return ENVIRONMENTS.get(kind).problem()


def capabilities_of(kind: str) -> Capabilities:
    return ENVIRONMENTS.get(kind).capabilities


def first_kind_with(capabilities: Iterable[str]) -> str:
    """Return the first built-in kind that has all these capabilities, whether or not it works on this machine."""
    wanted = list(capabilities)
    return next(kind for kind in ENVIRONMENTS.built_ins if all(getattr(capabilities_of(kind), name) for name in wanted))


def choose_kind(asked: str, *, live_shell: bool, prefer: str | None = None, at: Location | None = None) -> str:
    """Return the kind of environment to use, or raise `InputError` if it does not work on this machine.

    `auto` takes the first built-in kind that works, trying `prefer` first, and never takes an extension. `live_shell`
    says that a live model will run commands, in which case `auto` refuses a kind that is not a sandbox.
    """
    code = "environment_preflight_failed"
    if asked != AUTO:
        if problem := problem_with(asked):
            raise InputError.of(problem.cause, fix=f"{problem.fix}, or choose another environment", at=at, code=code)
        return asked
    for kind in sorted(ENVIRONMENTS.built_ins, key=lambda kind: kind != prefer):
        if not (problem := problem_with(kind)):
            break
        _log.debug("auto skips %s: %s", kind, problem.cause)
    is_sandbox = capabilities_of(kind).sandbox
    if live_shell and not is_sandbox:
        cause = "a live model needs a sandbox for its shell, and neither Docker nor bubblewrap works here"
        fix = "install one (`ageval doctor` says how), or accept the risk with `--environment local` or `backend: none`"
        raise InputError.of(cause, fix=fix, at=at, code=code)
    reporter().notice(f"auto chose the {kind} environment" + ("" if is_sandbox else ", which isolates nothing"))
    return kind
