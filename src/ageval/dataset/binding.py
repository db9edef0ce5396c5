"""A role's agent: its profile, with `--set` and the flags applied and the variables looked up."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from ageval import secrets
from ageval.agents.executors import Options
from ageval.dataset.profiles import VARIABLE, ModelChoice, Profile, Sampling
from ageval.errors import InputError, Location, Problem
from ageval.files import Entry
from ageval.models.addresses import is_loopback, is_web_address
from ageval.models.keys import NO_KEY
from ageval.models.names import model_id
from ageval.models.protocol import SERVER_OPTIONS, ModelSettings

_PROVIDERS = {"openai-http": "openai", "anthropic-http": "anthropic"}
_DEFAULT_MODELS = {"openai-http": "gpt-4.1-mini"}
_ADDRESS_VARIABLES = {"openai-http": "AGEVAL_OPENAI_BASE_URL", "anthropic-http": "AGEVAL_ANTHROPIC_BASE_URL"}


@dataclass(frozen=True)
class Flags:
    agent: str | None = None
    model: str | None = None
    base_url: str | None = None
    response_script: Path | None = None

    def __bool__(self) -> bool:
        return any(dataclasses.astuple(self))

    @property
    def choose_replies(self) -> bool:
        return bool(self.model or self.base_url or self.response_script)


@dataclass(frozen=True)
class Access:
    """How to reach a model, whichever one it turns out to be."""

    base_url: str | None = None
    api_key: str | None = field(default=None, repr=False)
    stall_seconds: float | None = None
    variables: Mapping[str, str] = field(default_factory=dict, repr=False)
    unset: tuple[Problem, ...] = ()
    """Variables that the profile names and that are missing, which matters only once the model is called."""

    def applied_to(self, settings: ModelSettings) -> ModelSettings:
        return dataclasses.replace(
            settings,
            base_url=self.base_url or settings.base_url,
            api_key=self.api_key or settings.api_key,
            variables=self.variables,
            retry_seconds=self.stall_seconds or settings.retry_seconds,
            max_retries=0 if self.stall_seconds == 0 else settings.max_retries,
        )


@dataclass(frozen=True)
class Binding:
    executor: str
    options: Options
    settings: ModelSettings | None
    """None if nothing names a model; `settings_for` then completes a case's own."""
    response_script: str | None
    """Absolute, or else sought in the task's folder and then in the dataset's root."""
    overlays: tuple[Entry, ...]
    """With names that start at the agent's home folder."""
    label: str | None
    access: Access = Access()

    def settings_for(self, own: ModelSettings) -> ModelSettings:
        """The model to call, where `own` is what the case, or the default, would have."""
        if self.settings is None:
            return self.access.applied_to(own)
        # The profile says which model and where. What it leaves unsaid of how to call it, the case may say.
        options = {name: value for name, value in own.options.items() if name not in SERVER_OPTIONS}
        has_timeout = self.settings.timeout_seconds != ModelSettings.timeout_seconds
        return dataclasses.replace(
            self.settings,
            options=options | dict(self.settings.options),
            timeout_seconds=(self.settings if has_timeout else own).timeout_seconds,
            max_retries=self.settings.max_retries and own.max_retries,
            cache_prompts=self.settings.cache_prompts or own.cache_prompts,
            needs_price=own.needs_price,
        )

    def script_for(self, task_folder: Path, dataset_root: Path) -> Path | None:
        if self.response_script is None:
            return None
        own = task_folder / self.response_script
        return own if own.is_file() else dataset_root / self.response_script


def rebound(profile: Profile, flags: Flags) -> Profile:
    """The profile as the flags leave it, but for the name of its model."""
    changes: dict[str, Any] = {}
    if flags.agent and flags.agent != profile.executor:
        changes |= {"executor": flags.agent, "options": {}, "extensions": [], "overlays": []}
    if flags.model or flags.base_url:
        changes["response_script"] = None
    if flags.base_url:
        changes["base_url"] = flags.base_url
    if flags.response_script:
        # One that is not in the current folder is sought in each task's, so that every task can have its own.
        script = flags.response_script
        changes["response_script"] = str(script.absolute() if script.is_file() else script)
    if flags.model:
        kept = profile.model.model_dump(exclude_unset=True, exclude={"price"}) if profile.model else {}
        was = _name(profile, profile.model.id) if profile.model else f"{_PROVIDERS.get(profile.executor)}/"
        moves = "/" in flags.model and not was.startswith(("None/", flags.model.partition("/")[0] + "/"))
        if moves and not profile.base_url:
            # One provider's key and special settings must not be sent to another.
            changes["api_key"] = None
            kept = {key: value for key, value in kept.items() if key not in ("api", "extra")}
        changes["model"] = ModelChoice.model_validate(kept | {"id": flags.model})
    if changes:
        changes |= {"label": None, "agent_ref": None}
    return profile.model_copy(update=changes)


def access_of(
    profile: Profile, options: Options, variables: Mapping[str, str], at: Callable[[str], Location | None]
) -> Access:
    missing: dict[str, Problem] = {}

    def value_of(key: str, text: str | None) -> str | None:
        if not (named := VARIABLE.fullmatch(text or "")):
            return text
        if not (value := variables.get(named[1], "").strip()):
            fix = f"export {named[1]}, or put it in the dataset's .env"
            missing[key] = Problem(f"`{key}` names {named[1]}, which is not set", fix, at(key), "missing_credential")
        return value or None

    fallback = variables.get(_ADDRESS_VARIABLES.get(profile.executor, ""))
    base_url = value_of("base_url", profile.base_url) if profile.base_url else fallback or None
    api_key = value_of("api_key", profile.api_key)
    secrets.remember(api_key or "")
    if base_url and not is_web_address(base_url):
        cause = "the variable that gives `base_url` does not hold an address"
        missing["base_url"] = Problem(cause, "start its value with http:// or https://", at("base_url"))
    elif base_url:
        secrets.remember(urlsplit(base_url).password or "")
        if is_loopback(base_url):
            missing.pop("api_key", None)
    # A profile that names its key's variable must never fall back on the provider's usual one.
    api_key = api_key or (NO_KEY if profile.api_key else None)
    return Access(base_url, api_key, options.upstream_stall_seconds, variables, tuple(missing.values()))


def settings_of(profile: Profile, access: Access, *, named_by_flag: bool, at: Location | None) -> ModelSettings | None:
    default = _DEFAULT_MODELS.get(profile.executor)
    model = profile.model or (ModelChoice(id=default) if default else None)
    if model is None:
        return None
    if named_by_flag and "/" in model.id:
        name = model_id(model.id)
    elif profile.executor in _PROVIDERS and access.base_url:
        # A router's own names hold slashes, as in `openai/gpt-5`, and must reach it whole.
        name = f"{_PROVIDERS[profile.executor]}/{model.id}"
    else:
        name = _name(profile, model.id)
    provider, _, rest = name.partition("/")
    if model.api == "responses":
        if provider not in ("openai", "azure"):
            cause = f"`api: responses` is OpenAI's, and the model is {name}"
            raise InputError.of(cause, fix="remove `api`", at=at, code="model_config")
        name = f"{provider}/responses/{rest}"
    timeouts = [seconds for seconds in (model.timeout, model.watchdog) if seconds]
    settings = ModelSettings(
        name,
        options=_call_options(model, profile.executor, provider),
        timeout_seconds=min(timeouts, default=ModelSettings.timeout_seconds),
        cache_prompts=model.cache_prompts,
        price=model.price,
        declared_at=at,
    )
    return access.applied_to(settings)


def _name(profile: Profile, model: str) -> str:
    provider = _PROVIDERS.get(profile.executor)
    if profile.options.get("entry") == "claude-code" and "/" not in model:
        provider = "anthropic"
    return model_id(model, provider)


def _call_options(model: ModelChoice, executor: str, provider: str) -> dict[str, Any]:
    options = model.model_dump(include=set(Sampling.model_fields), exclude_none=True)
    if executor == "openai-http" and model.api == "chat" and "temperature" not in model.model_fields_set:
        options["temperature"] = 0
    if model.reasoning and model.reasoning.effort:
        options["reasoning_effort"] = model.reasoning.effort
    if model.extra:
        # LiteLLM knows `extra_body` only where it speaks OpenAI's protocol; for Anthropic it passes keywords on.
        options |= model.extra if provider == "anthropic" else {"extra_body": model.extra}
    return options
