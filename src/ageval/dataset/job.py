"""A job: where the chosen tasks run and who plays their roles, from profiles.yaml and the command line."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ageval.agents.protocol import AGENTS
from ageval.dataset.binding import Flags, RoleProfile
from ageval.dataset.casting import Casting
from ageval.dataset.dataset import Dataset
from ageval.dataset.layout import PROFILES
from ageval.dataset.overrides import Overrides
from ageval.dataset.profiles import (
    EnvironmentOptions,
    Profiles,
    ScoringOptions,
    read_profiles,
)
from ageval.dataset.task import Task
from ageval.documents import Document
from ageval.environments.start import AUTO, ENVIRONMENTS
from ageval.errors import InputError, Location, Problem, Problems, blank_flags, suggest
from ageval.models.addresses import is_web_address
from ageval.progress import reporter

_INHERITED_BY_SCORING = {"platform", "user", "python_version"}
_DOCKER_OPTIONS = ("image", "docker_image", "user", "platform", "python_version", "workdir")


@dataclass(frozen=True)
class Job:
    environment: str
    """`auto` becomes `docker` here if a task or the job cannot do without it."""
    environment_at: Location | None
    options: EnvironmentOptions
    """`image` is set under either of its names, and `network` is the one to use."""
    network_asked: str | None
    """The network that a flag or the profiles named, which wins over a Harbor task's own."""
    isolated: bool
    scoring_options: ScoringOptions
    bindings: Mapping[str, RoleProfile]
    overlay: dict[str, Any]
    """The job as a profiles document, in which variables are still names."""

    def require_variables(self) -> None:
        """Refuse a run whose live models lack a variable that their profile names."""
        if unset := [problem for binding in self.bindings.values() for problem in binding.missing_variables]:
            raise InputError(*dict.fromkeys(unset))


def resolve_job(
    dataset: Dataset,
    tasks: Sequence[Task],
    *,
    profiles: Path | None = None,
    overrides: Overrides | None = None,
    model: str | None = None,
    base_url: str | None = None,
    response_script: Path | None = None,
    agent: str | None = None,
    environment: str | None = None,
    network: str | None = None,
    profile: str | None = None,
) -> Job:
    """`profile` names one profile to serve every role. No key needs to be set."""
    spec, document = load_profiles(dataset, profiles)
    if response_script and response_script.is_file():
        response_script = response_script.absolute()
    flags = Flags(agent, model, base_url, response_script)
    problems = Problems()
    problems.add(*_bad_flags(flags, environment), *blank_flags(model=model, network=network))
    if profile is not None and profile not in spec.agent_profiles:
        cause = f"there is no profile {profile!r}"
        problems.add(Problem(cause, suggest(profile, spec.agent_profiles), code="unknown_profile"))
    problems.raise_if_any()

    casting = Casting(dataset, spec, document, (overrides or Overrides()).profiles, flags, profile)
    with problems.gathering():
        casting.bind(tasks)
    kind = environment or spec.environment
    needs = [need for task in tasks for need in task.docker_needs()]
    isolated, options = spec.evaluate_host.isolated, spec.environment_options
    if kind == "auto" and (needs or isolated or options.egress or options.image or options.docker_image):
        kind = "docker"
    if kind not in ("docker", "auto"):
        fix = "use `environment: docker`, or pass `--environment docker`"
        problems.add(*(Problem(f"{need} needs Docker, not {kind}", fix, at, "invalid_schema") for need, at in needs))
        if kind == "local" and options.egress and document:
            problems.add(document.problem(("environment_options", "egress"), "`local` cannot limit egress", fix=fix))
        _warn_of_idle_options(kind, spec, network, tasks)
    problems.raise_if_any()

    scoring = spec.evaluate_host.environment_options or ScoringOptions.model_validate(
        options.model_dump(include=_INHERITED_BY_SCORING)
    )
    options = options.model_copy(
        update={"image": options.image or options.docker_image, "network": network or network_of(options)}
    )
    overlay = spec.model_copy(update={"environment": kind, "environment_options": options}).model_dump(
        mode="json", exclude_defaults=True, exclude={"agent_profiles"}
    )
    return Job(
        environment=kind,
        environment_at=document.at("environment") if document and not environment else None,
        options=options,
        network_asked=options.network
        if network or spec.environment_options.model_fields_set & {"network", "egress"}
        else None,
        isolated=isolated,
        scoring_options=scoring.model_copy(update={"network": network_of(scoring)}),
        bindings=casting.bindings,
        overlay=overlay | {"environment": kind, "agent_profiles": casting.overlay},
    )


def load_profiles(dataset: Dataset, path: Path | None = None) -> tuple[Profiles, Document | None]:
    """The file at `path`, or else the dataset's own, which it need not have."""
    if path is None and not (dataset.root / PROFILES).exists():
        if (misnamed := dataset.root / "profiles.yml").exists():
            reporter().warn(
                str(Problem("under this name the file is not used", f"rename it to {PROFILES}", Location(misnamed)))
            )
        return Profiles(), None
    if path is not None and not path.exists() and (dataset.root / path).exists():
        path = dataset.root / path
    return read_profiles(path or dataset.root / PROFILES)


def network_of(options: ScoringOptions) -> str:
    return "none" if options.egress else options.network


def _bad_flags(flags: Flags, environment: str | None) -> Iterator[Problem]:
    if flags.agent is not None and flags.agent not in AGENTS:
        yield Problem(f"there is no agent {flags.agent!r}", suggest(flags.agent, AGENTS.names()))
    if environment not in (None, AUTO) and environment not in ENVIRONMENTS:
        yield Problem(
            f"there is no environment {environment!r}", suggest(str(environment), [*ENVIRONMENTS.names(), AUTO])
        )
    if flags.base_url is not None and not is_web_address(flags.base_url):
        yield Problem(f"--base-url {flags.base_url!r} is not an address", "start it with http:// or https://")
    if (
        flags.response_script is not None
        and flags.response_script.is_absolute()
        and not flags.response_script.is_file()
    ):
        at = Location(flags.response_script)
        yield Problem("there is no such response script", "check the path", at, "missing_reference")


def _warn_of_idle_options(kind: str, spec: Profiles, network: str | None, tasks: Sequence[Task]) -> None:
    given = spec.environment_options.model_fields_set
    idle = [name for name in _DOCKER_OPTIONS if name in given]
    if spec.evaluate_host.isolated:
        idle.append("evaluate_host")
    if kind == "local" and (network or ("network" in given and spec.environment_options.network)) == "none":
        idle.append("network")
    idle += dict.fromkeys(name for task in tasks for name in task.docker_settings())
    if idle:
        reporter().warn(f"the {kind} environment cannot honour {', '.join(f'`{name}`' for name in idle)}")
