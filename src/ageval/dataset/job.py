"""A job: where the chosen tasks run and who plays their roles, from profiles.yaml and the command line."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, cast

from ageval.agents.executors import MODULES, Options, executor_named
from ageval.dataset.binding import Access, Binding, Flags, access_of, rebound, settings_of
from ageval.dataset.dataset import Dataset
from ageval.dataset.layout import PROFILES
from ageval.dataset.leaks import leaks, own_keys
from ageval.dataset.overrides import Override, Overrides, with_value
from ageval.dataset.profiles import (
    ENVIRONMENTS,
    EnvironmentOptions,
    Profile,
    Profiles,
    ScoringOptions,
    is_web_address,
    read_profiles,
)
from ageval.dataset.task import Task
from ageval.documents import Document
from ageval.environments.protocol import Kind
from ageval.errors import InputError, Location, Problem, Problems, suggest
from ageval.files import Entry
from ageval.progress import reporter

_INHERITED_BY_SCORING = {"platform", "user", "python_version"}
_DOCKER_OPTIONS = ("image", "docker_image", "user", "platform", "python_version", "workdir")


@dataclass(frozen=True)
class Job:
    environment: Kind | Literal["auto"]
    """`auto` becomes `docker` here if a task or the job cannot do without it."""
    environment_at: Location | None
    options: EnvironmentOptions
    """`image` is set under either of its names, and `network` is the one to use."""
    isolated: bool
    scoring_options: ScoringOptions
    bindings: Mapping[str, Binding]
    overlay: dict[str, Any]
    """The job as a profiles document, in which variables are still names."""

    def require_variables(self) -> None:
        """Refuse a run whose live models lack a variable that their profile names."""
        if unset := [problem for binding in self.bindings.values() for problem in binding.access.unset]:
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
    flags = Flags(agent, model, base_url, response_script)
    problems = Problems()
    problems.add(*_bad_flags(flags, environment))
    if profile is not None and profile not in spec.agent_profiles:
        cause = f"there is no profile {profile!r}"
        problems.add(Problem(cause, suggest(profile, spec.agent_profiles), code="unknown_profile"))
    problems.raise_if_any()

    binder = _Binder(dataset, spec, document, (overrides or Overrides()).profiles, flags, profile)
    with problems.gathering():
        binder.bind(tasks)
    kind = cast('Kind | Literal["auto"]', environment or spec.environment)
    needs = [need for task in tasks for need in task.docker_needs()]
    isolated, options = spec.evaluate_host.isolated, spec.environment_options
    if kind == "auto" and (needs or isolated or options.egress or options.image or options.docker_image):
        kind = "docker"
    if kind in ("local", "bubblewrap"):
        fix = "use `environment: docker`, or pass `--environment docker`"
        problems.add(*(Problem(f"{need} needs Docker, not {kind}", fix, at, "invalid_schema") for need, at in needs))
        if kind == "local" and options.egress and document:
            problems.add(document.problem(("environment_options", "egress"), "`local` cannot limit egress", fix=fix))
        _warn_of_idle_options(kind, spec, network)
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
        isolated=isolated,
        scoring_options=scoring.model_copy(update={"network": network_of(scoring)}),
        bindings=binder.bindings,
        overlay=overlay | {"environment": kind, "agent_profiles": binder.overlay},
    )


def load_profiles(dataset: Dataset, path: Path | None = None) -> tuple[Profiles, Document | None]:
    """The file at `path`, or else the dataset's own, which it need not have."""
    if path is None and not (dataset.root / PROFILES).exists():
        return Profiles(), None
    if path is not None and not path.exists() and (dataset.root / path).exists():
        path = dataset.root / path
    return read_profiles(path or dataset.root / PROFILES)


def network_of(options: ScoringOptions) -> str:
    return "none" if options.egress else options.network


def _bad_flags(flags: Flags, environment: str | None) -> Iterator[Problem]:
    if flags.agent is not None and flags.agent not in MODULES:
        yield Problem(f"there is no agent {flags.agent!r}", suggest(flags.agent, MODULES))
    elif flags.agent and (flags.model or flags.response_script) and not executor_named(flags.agent).calls_model:
        yield Problem(f"the agent {flags.agent!r} calls no model", "leave out --model and --response-script")
    if environment is not None and environment not in ENVIRONMENTS:
        yield Problem(f"there is no environment {environment!r}", suggest(environment, ENVIRONMENTS))
    if flags.base_url is not None and not is_web_address(flags.base_url):
        yield Problem(f"--base-url {flags.base_url!r} is not an address", "start it with http:// or https://")
    if flags.response_script is not None and not flags.response_script.is_file():
        at = Location(flags.response_script)
        yield Problem("there is no such response script", "check the path", at, "missing_reference")


def _warn_of_idle_options(kind: str, spec: Profiles, network: str | None) -> None:
    given = spec.environment_options.model_fields_set
    idle = [name for name in _DOCKER_OPTIONS if name in given]
    if spec.evaluate_host.isolated:
        idle.append("evaluate_host")
    if kind == "local" and (network or ("network" in given and spec.environment_options.network)) == "none":
        idle.append("network")
    if idle:
        reporter().warn(f"the {kind} environment cannot honour {', '.join(f'`{name}`' for name in idle)}")


@dataclass
class _Binder:
    dataset: Dataset
    spec: Profiles
    document: Document | None
    overrides: tuple[Override, ...]
    flags: Flags
    only_profile: str | None
    bindings: dict[str, Binding] = dataclasses.field(default_factory=dict)
    overlay: dict[str, Any] = dataclasses.field(default_factory=dict)

    def bind(self, tasks: Sequence[Task]) -> None:
        casts: dict[str, list[Task]] = {}
        for task in tasks:
            for role in task.roles:
                casts.setdefault(role, []).append(task)
        problems = Problems()
        for override in self.overrides:
            if override.keys[0] not in casts:
                problems.add(override.problem("no chosen task has this role", suggest(override.keys[0], casts)))
        for role, players in casts.items():
            with problems.gathering():
                self.bindings[role] = self._bind(role, players)
        problems.raise_if_any()

    def _bind(self, role: str, tasks: list[Task]) -> Binding:
        key = self.only_profile or (role if role in self.spec.agent_profiles else "*")
        declared = self._overridden(role, self.spec.agent_profiles.get(key))
        leads = {task.roles[0] == role for task in tasks}
        flags = self.flags if declared is None or True in leads else Flags()
        if declared and flags and len(leads) > 1:
            cause = f"the flags rebind a task's first role, and {role!r} is first in only some of the chosen tasks"
            raise InputError.of(cause, fix="run the two groups apart, with --task", code="missing_binding")
        if declared is None and not flags:
            self._check_cases_can_choose(role, tasks)
        profile = rebound(declared or Profile(), flags)

        def at(*keys: str | int) -> Location | None:
            return self.document.at("agent_profiles", key, *keys) if self.document else None

        options = self._options(profile, key)
        calls_model = executor_named(profile.executor).calls_model
        script = profile.response_script if calls_model else None
        access = access_of(profile, options, self.dataset.variables, at) if calls_model and not script else Access()
        model_at = None if flags.model or not profile.model else at("model")
        settings = settings_of(profile, access, named_by_flag=bool(flags.model), at=model_at) if calls_model else None
        binding = Binding(
            profile.executor, options, settings, script, self._overlays(profile, key), profile.label, access
        )
        for task in tasks:
            if (path := binding.script_for(task.folder, task.dataset_root)) and not path.is_file():
                cause = f"the response script {script!r} is neither in task {task.id!r} nor in the dataset's root"
                fix = "add it, or name a model with --model"
                raise InputError.of(cause, fix=fix, at=at("response_script"), code="missing_reference")
        self.overlay[role] = profile.model_dump(mode="json", exclude_defaults=True) | {"executor": profile.executor}
        return binding

    def _check_cases_can_choose(self, role: str, tasks: list[Task]) -> None:
        """A case brings a model of its own, or takes the default; any other role needs a profile."""
        for task in tasks:
            if task.spec.agent_profiles and (self.document or not task.case or task.roles[0] != role):
                keys = ("agent_profiles", task.roles.index(role))
                fix = f'give {role!r} or "*" a profile in {PROFILES}, or run with --model or --agent'
                cause = f"no profile serves the role {role!r}"
                raise InputError(task.document.problem(keys, cause, fix=fix, code="missing_binding"))

    def _overridden(self, role: str, profile: Profile | None) -> Profile | None:
        mine = [override for override in self.overrides if override.keys[0] == role]
        if not mine:
            return profile
        data = profile.model_dump(exclude_unset=True) if profile else {}
        for override in mine:
            if override.keys[1] in ("model", "base_url") and "response_script" not in (each.keys[1] for each in mine):
                data.pop("response_script", None)
            data = with_value(data, override.keys[1:], override.json_value())
        try:
            return Document(Path("--set"), json.dumps(data), data).parse(Profile)
        except InputError as error:
            name = f"--set /agent_profiles/{role}"
            found = (Problem(f"{name}: {each.cause}", each.fix, code="invalid_override") for each in error.problems)
            raise InputError(*found) from None

    def _options(self, profile: Profile, key: str) -> Options:
        merged = dict(profile.options)
        for row in profile.extensions:
            merged |= row.options
        keys = ("agent_profiles", key, "options")
        source = self.document or Document(self.dataset.root / PROFILES, "{}", {}, "invalid_schema")
        model: type[Options] = executor_named(profile.executor).options
        return dataclasses.replace(source, data=with_value({}, keys, merged)).parse(model, keys)

    def _overlays(self, profile: Profile, key: str) -> tuple[Entry, ...]:
        found: dict[str, Entry] = {}
        problems = Problems()
        for index, path in enumerate(profile.overlays):
            entries = self.dataset.contents.at(path)
            if not entries and self.document:
                keys, cause = ("agent_profiles", key, "overlays", index), f"the dataset has no {path}"
                problems.add(self.document.problem(keys, cause, fix="add it", code="missing_reference"))
            problems.add(*leaks(entries, own_keys(self.dataset.variables), by_shape=True))
            found |= {entry.name.removeprefix("overlays/"): entry for entry in entries if entry.name != "overlays"}
        problems.raise_if_any()
        return tuple(dataclasses.replace(entry, name=name) for name, entry in found.items())
