"""Names the models that are called by default, and that help and templates show. `--help` imports this module."""

from typing import NamedTuple


class DefaultModels(NamedTuple):
    general: str
    """For a case or a judge that names no model."""
    openai_http: str
    """For the executor of that name, which asks for a temperature of 0."""


DEFAULT_MODELS = DefaultModels("gpt-6.2-sol", "gpt-5.4-mini")
FORMER_DEFAULT_MODELS = (DefaultModels("gpt-5", "gpt-4.1-mini"),)
"""The defaults of earlier releases, on which their runs are resumed. Add to this whenever a default changes."""
EXAMPLE_MODEL = f"openai/{DEFAULT_MODELS.general}"
"""In a command's help and in a template, this replaces the word EXAMPLE_MODEL."""
