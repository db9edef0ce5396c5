"""`.env`, which holds keys for the host's use. Task code never sees it."""

from __future__ import annotations

import io
import os
from pathlib import Path

from ageval import secrets
from ageval.documents import read_text
from ageval.errors import Location, Problem, Problems


def read_variables(root: Path) -> dict[str, str]:
    """The process's environment wins, then the dataset's `.env`, then the current folder's."""
    variables = dict(os.environ)
    for path in dict.fromkeys([root / ".env", Path.cwd() / ".env"]):
        if path.is_file():
            variables = _read(path) | variables
    secrets.remember_variables(variables)
    return variables


def _read(path: Path) -> dict[str, str]:
    from dotenv.parser import parse_stream

    variables: dict[str, str] = {}
    problems = Problems()
    for line in parse_stream(io.StringIO(read_text(path))):
        if line.error:
            typed = line.original.string
            at = Location(path, line.original.line + typed[: len(typed) - len(typed.lstrip())].count("\n"))
            problems.add(Problem("the line cannot be read", "write NAME=value, and close any quotes", at))
        elif line.key and line.value is not None:
            variables.setdefault(line.key, line.value)
    problems.raise_if_any()
    return variables
