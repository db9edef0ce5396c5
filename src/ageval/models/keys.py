"""Which key a model is called with."""

from __future__ import annotations

import ipaddress
import os
from urllib.parse import urlsplit

from ageval import secrets
from ageval.errors import Problem
from ageval.models import library
from ageval.models.protocol import ModelSettings

# The common providers are listed here so that a missing key is refused without waiting for LiteLLM's import.
KEY_VARIABLES = {
    "openai": ("OPENAI_API_KEY",),
    "anthropic": ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
    "openrouter": ("OPENROUTER_API_KEY", "OR_API_KEY"),
    "gemini": ("GEMINI_API_KEY", "GOOGLE_API_KEY"),
    "deepseek": ("DEEPSEEK_API_KEY",),
    "groq": ("GROQ_API_KEY",),
    "mistral": ("MISTRAL_API_KEY",),
    "xai": ("XAI_API_KEY",),
}
_URL_VARIABLES = {
    "openai": ("OPENAI_BASE_URL", "OPENAI_API_BASE"),
    "anthropic": ("ANTHROPIC_API_BASE", "ANTHROPIC_BASE_URL"),
}
# Client libraries insist on some key, even for a server that reads none.
NO_KEY = "none"


def provider_of(settings: ModelSettings) -> str:
    provider, slash, _ = settings.name.partition("/")
    return provider if slash else "openai"


def key_for(settings: ModelSettings) -> str | None:
    """The key to pass; None leaves it to LiteLLM to read the provider's variable. Either way it is masked from now."""
    if settings.api_key:
        secrets.remember(settings.api_key)
        return settings.api_key
    if key := _first_set(KEY_VARIABLES.get(provider_of(settings), ())):
        secrets.remember(key)
        return None
    return NO_KEY if provider_of(settings) in KEY_VARIABLES and _is_on_loopback(settings) else None


def key_source(settings: ModelSettings) -> str:
    """Where the user will find the key, for an error."""
    variables = KEY_VARIABLES.get(provider_of(settings), ())
    if in_use := [name for name in variables if settings.api_key in (None, os.environ.get(name) or "")]:
        return next(filter(os.environ.get, in_use), in_use[0])
    return "the model's api_key" if settings.api_key else "the provider's key"


def key_problem(settings: ModelSettings) -> Problem | None:
    if key_for(settings) or _is_on_loopback(settings):
        return None
    if variables := KEY_VARIABLES.get(provider_of(settings)):
        missing = [] if _first_set(variables) else [variables[0]]
    else:
        litellm = library.loading().result()
        missing = litellm.validate_environment(settings.name, api_base=settings.base_url)["missing_keys"]
    if not missing:
        return None
    fix = f"set {' and '.join(missing)} in the environment or in .env, or run without a model with --response-script"
    return Problem(f"there is no key for the model {settings.name}", fix, settings.declared_at, "missing_credential")


def base_url_of(settings: ModelSettings) -> str | None:
    return settings.base_url or _first_set(_URL_VARIABLES.get(provider_of(settings), ()))


def _first_set(variables: tuple[str, ...]) -> str | None:
    return next(filter(None, map(os.environ.get, variables)), None)


def _is_on_loopback(settings: ModelSettings) -> bool:
    try:
        host = urlsplit(base_url_of(settings) or "").hostname or ""
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
