"""Finds each role's profile, and binds it."""

from __future__ import annotations

import dataclasses
import difflib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ageval.agents.protocol import AGENTS, Options
from ageval.dataset.binding import (
    Flags,
    RoleProfile,
    apply_flags,
    for_executor,
    model_config_of,
    shown_profile,
    with_variables,
)
from ageval.dataset.dataset import Dataset
from ageval.dataset.layout import PROFILES
from ageval.dataset.leaks import leaks, own_keys
from ageval.dataset.overrides import Override, with_value
from ageval.dataset.profiles import (
    Profile,
    Profiles,
)
from ageval.dataset.task import Task
from ageval.documents import Document
from ageval.documents.document import ModelT
from ageval.errors import InputError, Location, Problem, Problems, suggest
from ageval.files import Entry
from ageval.models.config import ModelConfig
from ageval.progress import reporter


@dataclass
class Casting:
    dataset: Dataset
    spec: Profiles
    document: Document | None
    overrides: tuple[Override, ...]
    flags: Flags
    only_profile: str | None
    bindings: dict[str, RoleProfile] = dataclasses.field(default_factory=dict)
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
        for warning in self._doubts(list(casts)):
            reporter().warn(str(warning))

    def _doubts(self, roles: list[str]) -> Iterator[Problem]:
        """Whatever would let a run be taken for one of a model that it never called."""
        flags, profiles = self.flags, self.spec.agent_profiles
        if not roles and flags.choose_replies:
            yield Problem("no chosen task has a role, so no model is called", "declare one under `agent_profiles`")
        if flags.model and flags.response_script:
            yield Problem("the response script is played, and the model is not called", "leave out one of the two")
        if self.document is None or self.only_profile or flags:
            return
        unused = [key for key in profiles if key not in (*roles, "*")]
        for role in (role for role in roles if role not in profiles):
            for key in difflib.get_close_matches(role, unused, n=1, cutoff=0.75 if "*" in profiles else 0):
                at = self.document.at("agent_profiles", key)
                yield Problem(f"this profile does not serve the role {role!r}", "rename it, if it should", at)
        for key, profile in profiles.items():
            if key not in unused and profile.model and profile.response_script:
                at = self.document.at("agent_profiles", key, "response_script")
                yield Problem("this script is played, and the profile's model is not called", "remove one of them", at)

    def _bind(self, role: str, tasks: list[Task]) -> RoleProfile:
        key = self.only_profile or (role if role in self.spec.agent_profiles else "*")
        declared = self._overridden(role, self.spec.agent_profiles.get(key))
        leads = {task.roles[0] == role for task in tasks}
        flags = self.flags if declared is None or True in leads else Flags()
        if declared and flags and len(leads) > 1:
            cause = f"the flags rebind a task's first role, and {role!r} is first in only some of the chosen tasks"
            raise InputError.of(cause, fix="run the two groups apart, with --task", code="missing_binding")
        if declared is None and not flags:
            self._check_cases_can_choose(role, tasks)
        profile = apply_flags(declared or Profile(), flags)

        def at(*keys: str | int) -> Location | None:
            return self.document.at("agent_profiles", key, *keys) if self.document else None

        options = self._options(profile, key, role)
        calls_model = AGENTS.get(profile.executor).calls_model
        if not calls_model and flags.choose_replies:
            cause = f"the agent {profile.executor!r} calls no model"
            fix = "leave out --model, --base-url and --response-script, or pass --agent yama"
            raise InputError.of(cause, fix=fix, at=None if flags.agent else at("executor"))
        script = profile.response_script if calls_model else None
        model, missing = ModelConfig(), tuple[Problem, ...]()
        written = model_config_of(profile, flags)
        if calls_model:
            model = replace(written, declared_at=at("model") if profile.model and not flags.model else None)
            if script:
                model = replace(model, base_url=None, api_key=None)
            else:
                model, missing = with_variables(model, profile.executor, self.dataset.variables, at)
            model = for_executor(model, profile, options)
        model = replace(model, variables=self.dataset.variables)
        overlays = self._overlays(profile, key)
        binding = RoleProfile(profile.executor, options, model, script, overlays, profile.label, missing)
        for task in tasks:
            if (path := binding.script_for(task.folder, task.dataset_root)) and not path.is_file():
                cause = f"the response script {script!r} is neither in task {task.id!r} nor in the dataset's root"
                fix = "add it, give the profile a `model` in its place, or run with --model or --agent"
                raise InputError.of(cause, fix=fix, at=at("response_script"), code="missing_reference")
        self.overlay[role] = shown_profile(profile, flags, written)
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
        return _parse_overridden(Profile, data, role)

    def _options(self, profile: Profile, key: str, role: str) -> Options:
        model: type[Options] = AGENTS.get(profile.executor).options
        merged = dict(profile.options)
        for row in profile.extensions:
            if row.plugin == profile.executor:
                merged |= row.options
            elif row.options:
                reporter().warn(f"role {role!r} is not played by {row.plugin!r}, so that plugin's options do nothing")
        if overrides := [each for each in self.overrides if each.keys[:2] == (role, "options") and each.keys[2:]]:
            for override in overrides:
                merged = with_value(merged, override.keys[2:], override.json_value())
            return _parse_overridden(model, merged, role)
        keys = ("agent_profiles", key, "options")
        source = self.document or Document(self.dataset.root / PROFILES, "{}", {}, "invalid_schema")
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


def _parse_overridden(model: type[ModelT], data: dict[str, Any], role: str) -> ModelT:
    try:
        return Document(Path("--set"), "{}", data).parse(model)
    except InputError as error:
        name = f"--set /agent_profiles/{role}"
        found = (Problem(f"{name}: {each.cause}", each.fix, code="invalid_override") for each in error.problems)
        raise InputError(*found) from None
