"""What this machine has for running attempts, what it lacks, and how to get it."""

from __future__ import annotations

import functools
import importlib.util
import os
import platform
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ageval.dataset.variables import read_variables
from ageval.environments.cleanup import is_any_run_live, old_images, orphans
from ageval.environments.protocol import Removable
from ageval.environments.start import problem_with
from ageval.files import cache_folder, remove_tree
from ageval.models.keys import KEY_VARIABLES
from ageval.progress import reporter
from ageval.records.find import all_runs
from ageval.records.store import RunStore
from ageval.version import __version__

_EXTRAS = {"acp": ("acp", "`executor: acp`"), "cluster": ("distributed", "`run --scheduler`")}
_DAY = 24 * 60 * 60
_CACHES = ("assets", "datasets")
"""The cache folder can be set to one that also holds other things."""


@dataclass(frozen=True)
class Diagnostic:
    name: str
    ok: bool
    detail: str
    fix: str | None = None
    required: bool = False
    """Most runs cannot do without it."""


def examine() -> Iterator[Diagnostic]:
    yield Diagnostic("ageval", True, f"{__version__} on Python {platform.python_version()}")
    yield from _sandboxes()
    variables = read_variables(Path.cwd())
    keys = [name for names in KEY_VARIABLES.values() for name in names if variables.get(name)]
    fix = "set one, such as OPENAI_API_KEY; scripted runs and local servers need none"
    yield Diagnostic("model keys", bool(keys), ", ".join(keys) or "none is set", None if keys else fix)
    cache = next(folder for folder in (cache_folder(), *cache_folder().parents) if folder.exists())
    writable = os.access(cache, os.W_OK)
    fix = "set AGEVAL_CACHE_DIR to a folder that you can write to"
    yield Diagnostic("cache", writable, str(cache_folder()), None if writable else fix, required=True)
    yield _program("git", "datasets at git URLs", bool(shutil.which("git")), "install git")
    for extra, (module, use) in _EXTRAS.items():
        fix = f"in a clone of ageval, run `pip install '.[{extra}]'`"
        yield _program(f"{extra} extra", use, bool(importlib.util.find_spec(module)), fix)


def _sandboxes() -> Iterator[Diagnostic]:
    docker, bubblewrap = problem_with("docker"), problem_with("bubblewrap")
    if docker:
        yield Diagnostic("docker", False, docker.cause, docker.fix, required=bubblewrap is not None)
    else:
        from ageval.environments.docker.engine import api
        from ageval.environments.docker.images import BASE_IMAGE, find_image

        yield Diagnostic("docker", True, f"engine {api().version()['Version']}")
        made = find_image(BASE_IMAGE) is not None
        fix = "nothing: the first run makes it, in a minute or so"
        yield Diagnostic(
            "base image", made, BASE_IMAGE if made else f"{BASE_IMAGE} is not made yet", None if made else fix
        )
    yield Diagnostic(
        "bubblewrap",
        not bubblewrap,
        bubblewrap.cause if bubblewrap else "works",
        bubblewrap.fix if bubblewrap else None,
    )


def _program(name: str, use: str, is_there: bool, fix: str) -> Diagnostic:
    return Diagnostic(name, True, "installed") if is_there else Diagnostic(name, False, f"needed only for {use}", fix)


def removables(*, images: bool, cache: bool, runs: bool, older_than_days: float) -> Iterator[Removable]:
    seconds = older_than_days * _DAY
    yield from orphans()
    if runs:
        for store in all_runs():
            last_active = store.header.ended_at or store.header.started_at
            if not store.is_live() and last_active.timestamp() <= time.time() - seconds:
                yield Removable("run", store.header.id, functools.partial(_remove_run, store))
    if (images or cache) and is_any_run_live():
        reporter().warn("a run is going on and may need them, so images and caches are left alone")
        return
    if images:
        yield from old_images(seconds)
    for path in (path for name in _CACHES for path in (cache_folder() / name).glob("*")) if cache else ():
        if path.lstat().st_mtime <= time.time() - seconds:
            yield Removable("cache", str(path), functools.partial(_remove_path, path))


def _remove_run(store: RunStore) -> None:
    with store.exclusively():
        remove_tree(store.folder)


def _remove_path(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        remove_tree(path)
    else:
        path.unlink(missing_ok=True)
