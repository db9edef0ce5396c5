"""From the name that a user writes to a LiteLLM model id."""

from __future__ import annotations

import os

DEFAULT_MODEL = "gpt-5"
_OPENAI_FAMILIES = ("gpt-", "chatgpt-", "o1", "o3", "o4")


def model_id(name: str, provider: str | None = None) -> str:
    """A bare name is OpenAI's, reached through OpenRouter when that is the only key at hand."""
    if provider := provider or os.environ.get("YAMA_MODEL_PROVIDER"):
        return f"{provider}/{name.removeprefix(f'{provider}/')}"
    if "/" in name:
        return name
    has_openrouter_key = os.environ.get("OPENROUTER_API_KEY") or os.environ.get("OR_API_KEY")
    if has_openrouter_key and not os.environ.get("OPENAI_API_KEY"):
        return f"openrouter/openai/{name}" if name.startswith(_OPENAI_FAMILIES) else f"openrouter/{name}"
    return f"openai/{name}"


def split_id(model: str) -> tuple[str, str]:
    """The provider, and its own name for the model. `openai/responses/gpt-5` is LiteLLM's way to choose an API."""
    provider, slash, name = model.partition("/")
    return (provider, name.removeprefix("responses/")) if slash else ("openai", model)
