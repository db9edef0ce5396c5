"""A role's agent: its profile, with `--set` and the flags applied and the variables looked up."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from ageval import secrets
from ageval.agents.protocol import Options
from ageval.dataset.profiles import VARIABLE, Profile, Sampling
from ageval.errors import InputError, Location, Problem
from ageval.files import Entry
from ageval.models.addresses import is_loopback, is_web_address, without_credentials
from ageval.models.config import ModelConfig, merge
from ageval.models.keys import NO_KEY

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
class RoleProfile:
    """The agent for one role, before a task's case adds its own model settings."""

    executor: str
    options: Options = field(default_factory=Options)
    model: ModelConfig = field(default_factory=ModelConfig)
    response_script: str | None = None
    """Absolute, or else sought in the task's folder and then in the source's root."""
    overlays: tuple[Entry, ...] = ()
    """With names that start at the agent's home folder."""
    label: str | None = None
    missing_variables: tuple[Problem, ...] = ()
    """Variables that the profile names and that are not set. They matter only if the model is called."""

    def script_for(self, task_folder: Path, root: Path) -> Path | None:
        if self.response_script is None:
            return None
        own = task_folder / self.response_script
        return own if own.is_file() else root / self.response_script


def apply_flags(profile: Profile, flags: Flags) -> Profile:
    """Return the profile with the agent and the script that the flags choose. `model_config_of` does the rest."""
    changes: dict[str, Any] = {}
    if flags.agent and flags.agent != profile.executor:
        changes |= {"executor": flags.agent, "options": {}, "extensions": [], "overlays": []}
    if flags.model or flags.base_url:
        changes["response_script"] = None
    if flags.response_script:
        changes["response_script"] = str(flags.response_script)
    if changes:
        changes |= {"label": None, "agent_ref": None}
    return profile.model_copy(update=changes)


def model_config_of(profile: Profile, flags: Flags) -> ModelConfig:
    """Merge the flags over the profile's model settings. The key and the address may still name variables."""
    config = ModelConfig(base_url=profile.base_url, api_key=profile.api_key, provider=_PROVIDERS.get(profile.executor))
    if model := profile.model:
        options = model.model_dump(include=set(Sampling.model_fields), exclude_none=True)
        options |= {"reasoning_effort": model.reasoning.effort} if model.reasoning and model.reasoning.effort else {}
        options |= {"api": model.api} if model.api != "chat" else {}
        options |= {"extra_body": model.extra} if model.extra else {}
        config = replace(
            config,
            name=model.id,
            provider=_provider_for(profile, model.id),
            timeout=min(filter(None, (model.timeout, model.watchdog)), default=None),
            cache_prompts=model.cache_prompts or None,
            price=model.price,
            options=options,
        ).standalone()
    chosen = ModelConfig(name=flags.model, base_url=flags.base_url)
    if flags.model and "/" in flags.model:
        chosen = replace(chosen, cleared=frozenset({"provider"}))
    elif flags.model:
        chosen = replace(chosen, provider=_provider_for(profile, flags.model))
    return merge(config, chosen)


def _provider_for(profile: Profile, model: str) -> str | None:
    is_claude = profile.options.get("entry") == "claude-code" and "/" not in model
    return "anthropic" if is_claude else _PROVIDERS.get(profile.executor)


def with_variables(
    config: ModelConfig, executor: str, variables: Mapping[str, str], at: Callable[[str], Location | None]
) -> tuple[ModelConfig, tuple[Problem, ...]]:
    """Look up the variables that the key and the address name. Also returns a problem for each that is missing."""
    missing: dict[str, Problem] = {}

    def value_of(key: str, text: str | None) -> str | None:
        if not (named := VARIABLE.fullmatch(text or "")):
            return text
        if not (value := variables.get(named[1], "").strip()):
            fix = f"export {named[1]}, or put it in the dataset's .env"
            missing[key] = Problem(f"`{key}` names {named[1]}, which is not set", fix, at(key), "missing_credential")
        return value or None

    fallback = variables.get(_ADDRESS_VARIABLES.get(executor, ""))
    base_url = value_of("base_url", config.base_url) if config.base_url else fallback or None
    api_key = value_of("api_key", config.api_key)
    secrets.remember(api_key or "")
    if base_url and not is_web_address(base_url):
        cause = "the variable that gives `base_url` does not hold an address"
        missing["base_url"] = Problem(cause, "start its value with http:// or https://", at("base_url"))
    elif base_url:
        secrets.remember(urlsplit(base_url).password or "")
        if is_loopback(base_url):
            missing.pop("api_key", None)
    # A profile that names its key's variable must never fall back on the provider's usual one.
    api_key = api_key or (NO_KEY if config.api_key else None)
    return replace(config, base_url=base_url, api_key=api_key), tuple(missing.values())


def for_executor(config: ModelConfig, profile: Profile, options: Options) -> ModelConfig:
    """Add the executor's defaults, and put the profile's settings into the form that the chosen provider takes."""
    stall = options.upstream_stall_seconds
    config = replace(config, retry_seconds=stall or None, max_retries=0 if stall == 0 else None)
    if not config.name and (default := _DEFAULT_MODELS.get(profile.executor)):
        config = replace(config, name=default).standalone()
    if not config.name:
        return replace(config, provider=None)
    if profile.executor in _PROVIDERS and config.provider and config.base_url:
        # A router's own names hold slashes, as in `openai/gpt-5`, and must reach it whole.
        config = replace(config, name=f"{config.provider}/{config.name}")
    call = dict(config.options)
    provider, _, rest = config.id.partition("/")
    if call.pop("api", None) == "responses":
        if provider not in ("openai", "azure"):
            cause = f"`api: responses` is OpenAI's, and the model is {config.id}"
            raise InputError.of(cause, fix="remove `api`", at=config.declared_at, code="model_config")
        config = replace(config, name=f"{provider}/responses/{rest}")
    elif profile.executor == "openai-http" and not (profile.model and "temperature" in profile.model.model_fields_set):
        call["temperature"] = 0
    if provider == "anthropic":
        # LiteLLM knows `extra_body` only where it speaks OpenAI's protocol; for Anthropic it passes keywords on.
        call |= call.pop("extra_body", {})
    return replace(config, options=call)


def shown_profile(profile: Profile, flags: Flags, config: ModelConfig) -> dict[str, Any]:
    """Return the profile as the flags left it, for the record. `config` must still name its variables."""
    shown: dict[str, Any] = profile.model_dump(mode="json", exclude_defaults=True) | {"executor": profile.executor}
    if flags.model:
        kept = {"price": config.price, "api": config.options.get("api"), "extra": config.options.get("extra_body")}
        model = {key: value for key, value in shown.get("model", {}).items() if kept.get(key, True)}
        shown["model"] = model | {"id": flags.model}
    shown |= {"api_key": config.api_key, "base_url": config.base_url and without_credentials(config.base_url)}
    return {key: value for key, value in shown.items() if value is not None}
