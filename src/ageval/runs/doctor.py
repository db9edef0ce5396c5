"""What this machine has for running attempts, what it lacks, and how to get it."""

from __future__ import annotations

import importlib.util
import os
import platform
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ageval.environments.start import problem_with
from ageval.files import cache_folder
from ageval.models.keys import KEY_VARIABLES
from ageval.sources.variables import read_variables
from ageval.models.providers import KEY_VARIABLES
from ageval.version import __version__

_EXTRAS = {"acp": ("acp", "`executor: acp`"), "cluster": ("distributed", "`run --scheduler`")}


@dataclass(frozen=True)
class Finding:
    name: str
    ok: bool
    detail: str
    fix: str | None = None
    required: bool = False
    """Most runs cannot do without it."""


def examine() -> Iterator[Finding]:
    yield Finding("ageval", True, f"{__version__} on Python {platform.python_version()}")
    yield from _sandboxes()
    variables = read_variables(Path.cwd())
    keys = [name for names in KEY_VARIABLES.values() for name in names if variables.get(name)]
    fix = "set one, such as OPENAI_API_KEY; scripted runs and local servers need none"
    yield Finding("model keys", bool(keys), ", ".join(keys) or "none is set", None if keys else fix)
    cache = next(folder for folder in (cache_folder(), *cache_folder().parents) if folder.exists())
    writable = os.access(cache, os.W_OK)
    fix = "set AGEVAL_CACHE_DIR to a folder that you can write to"
    yield Finding("cache", writable, str(cache_folder()), None if writable else fix, required=True)
    yield _program("git", "datasets at git URLs", bool(shutil.which("git")), "install git")
    for extra, (module, use) in _EXTRAS.items():
        fix = f"in a clone of ageval, run `pip install '.[{extra}]'`"
        yield _program(f"{extra} extra", use, bool(importlib.util.find_spec(module)), fix)


def _sandboxes() -> Iterator[Finding]:
    docker, bubblewrap = problem_with("docker"), problem_with("bubblewrap")
    if docker:
        yield Finding("docker", False, docker.cause, docker.fix, required=bubblewrap is not None)
    else:
        from ageval.environments.docker.base_image import TAG
        from ageval.environments.docker.build import find_image
        from ageval.environments.docker.engine import api

        yield Finding("docker", True, f"engine {api().version()['Version']}")
        made = find_image(TAG) is not None
        fix = "nothing: the first run makes it, in a minute or so"
        yield Finding("base image", made, TAG if made else f"{TAG} is not made yet", None if made else fix)
    yield Finding(
        "bubblewrap",
        not bubblewrap,
        bubblewrap.cause if bubblewrap else "works",
        bubblewrap.fix if bubblewrap else None,
    )


def _program(name: str, use: str, is_there: bool, fix: str) -> Finding:
    return Finding(name, True, "installed") if is_there else Finding(name, False, f"needed only for {use}", fix)
