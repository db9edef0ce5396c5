"""Finds the key and the address of a model's provider, and imports LiteLLM.

LiteLLM takes seconds to import, so it is imported once, in a thread, and only for live models.
"""

import asyncio
import functools
import ipaddress
import logging
import os
import re
import threading
import warnings
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any
from urllib.parse import urlsplit

from ageval import secrets
from ageval.errors import Problem, suggest
from ageval.models.config import split_id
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
# Otherwise it reads a `.env` above its own folder, and fetches prices, headers and tokenizers from the internet.
_OFFLINE = {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_OFFLINE_MODE": "True",
    "LITELLM_MODE": "PRODUCTION",
}


def key_for(settings: ModelSettings) -> str | None:
    """Return the key to pass, or None to let LiteLLM read the provider's variable. The key is masked from now on."""
    names = _key_variables(settings)
    if not settings.api_key and (own := _first_set(names, os.environ)):
        secrets.remember(own)
        return None
    if key := settings.api_key or _first_set(names, settings.variables):
        secrets.remember(key)
        return key
    return NO_KEY if _provider_of(settings) in KEY_VARIABLES and is_loopback(address_of(settings)) else None


def address_of(settings: ModelSettings) -> str | None:
    """Return the address of the server, or None for the provider's default."""
    provider = _provider_of(settings)
    names = _URL_VARIABLES.get(provider, (f"{provider.upper()}_API_BASE",))
    return settings.base_url or _first_set(names, os.environ) or _first_set(names, settings.variables)


def key_source(settings: ModelSettings) -> str:
    """Say where the key was set, for an error message."""
    if settings.api_key:
        return "the model's `api_key`, or the variable that it names"
    names = _key_variables(settings)
    return next((name for name in names if os.environ.get(name) or settings.variables.get(name)), names[0])


def key_problem(settings: ModelSettings) -> Problem | None:
    """Return what keeps the model from being called: an unknown provider, a bad address or a missing key."""
    if settings.base_url and not is_web_address(settings.base_url):
        cause = secrets.redact(f"the model's `base_url`, {settings.base_url!r}, is not an address")
        return Problem(cause, "start it with http:// or https://", settings.declared_at)
    if settings.api_key and settings.api_key.startswith("${"):
        fix = "remove `api_key`, and set the provider's usual variable"
        return Problem("in a case, `api_key` is the key itself and names no variable", fix, settings.declared_at)
    provider = _provider_of(settings)
    if provider not in KEY_VARIABLES and provider not in (known := _known_providers()):
        cause = f"the model {settings.name} names the provider {provider!r}, which LiteLLM does not have"
        own_server = f"write openai/{settings.name} for a server that speaks OpenAI's API"
        return Problem(cause, own_server if settings.base_url else suggest(provider, known), settings.declared_at)
    if key_for(settings) or is_loopback(address_of(settings)):
        return None
    if variables := KEY_VARIABLES.get(provider):
        missing = [] if _first_set(variables, os.environ) else [variables[0]]
    else:
        litellm = import_litellm().result()
        missing = litellm.validate_environment(settings.name, api_base=address_of(settings))["missing_keys"]
    if not missing:
        return None
    where = "the environment or in .env" if set(missing) <= set(_key_variables(settings)) else "the environment"
    fix = f"set {' and '.join(missing)} in {where}, or run without a model with --response-script"
    return Problem(f"there is no key for the model {settings.name}", fix, settings.declared_at, "missing_credential")


def _provider_of(settings: ModelSettings) -> str:
    return split_id(settings.name)[0]


def _known_providers() -> list[str]:
    litellm = import_litellm().result()
    built_in = (getattr(provider, "value", provider) for provider in litellm.provider_list)
    return list(dict.fromkeys([*KEY_VARIABLES, *built_in, *litellm.openai_compatible_providers]))


def _key_variables(settings: ModelSettings) -> tuple[str, ...]:
    provider = _provider_of(settings)
    return KEY_VARIABLES.get(provider, (f"{provider.upper()}_API_KEY",))


def _first_set(names: tuple[str, ...], variables: Mapping[str, str]) -> str | None:
    return next(filter(None, map(variables.get, names)), None)


def is_web_address(text: str) -> bool:
    try:
        parts = urlsplit(text)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def without_credentials(text: str) -> str:
    """Remove the user and password from every web address in the text."""
    return re.sub(r"(https?://)[^/\s]*@", r"\1", text)


def is_loopback(url: str | None) -> bool:
    try:
        host = urlsplit(url or "").hostname or ""
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


@functools.cache
def import_litellm() -> Future[Any]:
    """Start importing LiteLLM, once. The future's result is the module."""
    os.environ.update(_OFFLINE)
    future: Future[Any] = Future()
    # A running future cannot be cancelled, so a caller that gives up spoils it for no other.
    future.set_running_or_notify_cancel()
    threading.Thread(target=_import_into, args=(future,), name="import litellm", daemon=True).start()
    return future


async def get_litellm() -> Any:
    os.environ.update(_OFFLINE)  # Some are read at each call, and a test may have restored the variables since.
    future = import_litellm()
    return future.result() if future.done() else await asyncio.wrap_future(future)


async def wait_for_litellm() -> None:
    """Wait for the import if it has been started. Call this before an agent's clock starts."""
    if import_litellm.cache_info().currsize:
        await get_litellm()


def _import_into(future: Future[Any]) -> None:
    try:
        import litellm

        litellm.suppress_debug_info = True
        # Its log repeats the errors that we report ourselves, without masking keys.
        if "LITELLM_LOG" not in os.environ:
            logging.getLogger("LiteLLM").setLevel(logging.CRITICAL)
        # Pydantic's remarks on LiteLLM's own types are nothing that a user can act on.
        warnings.filterwarnings("ignore", message="Pydantic serializer warnings|.* is using the `ReadOnly` qualifier")
        future.set_result(litellm)
    except Exception as error:
        future.set_exception(error)
