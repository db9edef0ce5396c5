"""Which image a spec means. Each is built once, however many attempts wait for it, and is then found by content."""

from __future__ import annotations

import hashlib
import re
import threading
from collections.abc import Callable
from typing import Any

from docker.utils.build import PatternMatcher
from filelock import FileLock

from ageval.documents import read_text
from ageval.environments.docker import base_image
from ageval.environments.docker.build import build_image, find_image, pull_image
from ageval.environments.docker.engine import api, failing_as
from ageval.environments.protocol import Build, EnvironmentSpec
from ageval.errors import AttemptError
from ageval.files import Entry, cache_folder, tree_digest
from ageval.progress import reporter

REPOSITORY = "ageval-task"
_FROM = re.compile(r"^\s*FROM\s+(?:--\S+\s+)*(\S+)", re.IGNORECASE | re.MULTILINE)
_COPIES = re.compile(r"^\s*(COPY|ADD|RUN\s+--mount)\b", re.IGNORECASE | re.MULTILINE)

_resolved: dict[object, str | AttemptError] = {}
_locks: dict[object, threading.Lock] = {}


def image_id_for(spec: EnvironmentSpec) -> str:
    """Blocks. Within a run the answer never changes, even if the tag is moved meanwhile."""

    def resolve() -> str:
        with failing_as("environment_image_unresolved"):
            image_id = _resolve(spec)
            for script in spec.installs:
                image_id = _with_installed(image_id, script, spec.platform)
            return image_id

    return _once((spec.run_id, spec.image, spec.installs, spec.platform, spec.python_version), resolve)


def _once(key: object, resolve: Callable[[], str]) -> str:
    with _locks.setdefault(key, threading.Lock()):
        if key not in _resolved:
            try:
                _resolved[key] = resolve()
            except AttemptError as error:
                _resolved[key] = error
    if isinstance(found := _resolved[key], AttemptError):
        raise AttemptError(found.title, found.message)
    return found


def _resolve(spec: EnvironmentSpec) -> str:
    if isinstance(spec.image, Build):
        return _built(spec.image, spec)
    if spec.image in (None, base_image.TAG):
        return base_id(spec)
    assert spec.image is not None
    if found := find_image(spec.image):
        return found
    with reporter().activity(f"Pulling {spec.image}"):
        return pull_image(spec.image, spec.platform)


def base_id(spec: EnvironmentSpec) -> str:
    tag = base_image.tag_for(spec.python_version, spec.platform)
    label = f"Making the base image {tag}; this happens once"
    return _once(
        (spec.run_id, tag),
        lambda: unless_there(tag, label, lambda: base_image.make(spec.python_version, spec.platform)),
    )


def _built(build: Build, spec: EnvironmentSpec) -> str:
    dockerfile = read_text(build.dockerfile)
    if base_image.TAG in dockerfile:
        base_id(spec)
        dockerfile = dockerfile.replace(base_image.TAG, base_image.tag_for(spec.python_version, spec.platform))
    context = _not_ignored(build.context) if _COPIES.search(dockerfile) else []
    return _cached_build(dockerfile, context, build.label, spec.platform)


def _with_installed(image_id: str, script: str, platform: str | None) -> str:
    user = api().inspect_image(image_id)["Config"].get("User") or "root"
    dockerfile = (
        f"FROM {image_id}\nUSER root\nCOPY install.sh /tmp/ageval-install.sh\n"
        f"RUN sh -e /tmp/ageval-install.sh && rm /tmp/ageval-install.sh\nUSER {user}\n"
    )
    return _cached_build(
        dockerfile, [Entry("install.sh", "file", script.encode())], "the agent's install step", platform
    )


def _cached_build(dockerfile: str, context: list[Entry], label: str, platform: str | None) -> str:
    content = tree_digest(context)

    def tag() -> str:
        parents = [find_image(name) for name in _FROM.findall(dockerfile) if "$" not in name and name != "scratch"]
        return (
            f"{REPOSITORY}:{hashlib.sha256(repr((dockerfile, content, parents, platform)).encode()).hexdigest()[:32]}"
        )

    def build() -> str:
        image_id = build_image(dockerfile, context, tag=wanted, label=label, platform=platform)
        if (now := tag()) != wanted:  # The build pulled a parent, which from now on is part of the name.
            api().tag(image_id, *now.split(":"))
        return image_id

    wanted = tag()
    return unless_there(wanted, f"Building {label}", build)


def unless_there(tag: str, activity: str, make: Callable[[], str]) -> str:
    if found := find_image(tag):
        return found
    locks = cache_folder() / "locks"
    locks.mkdir(parents=True, exist_ok=True)
    with reporter().activity(activity), FileLock(locks / re.sub(r"\W", "-", tag)):
        return find_image(tag) or make()


def _not_ignored(context: tuple[Entry, ...]) -> list[Entry]:
    ignore = next((entry.source for entry in context if entry.name == ".dockerignore"), None)
    if ignore is None or isinstance(ignore, bytes):
        return list(context)
    lines = [line.strip() for line in read_text(ignore).splitlines()]
    matcher = PatternMatcher([line for line in lines if line and not line.startswith("#")])
    is_ignored: Callable[[Any], bool] = matcher.matches  # It takes text, whatever its stubs say.
    return [entry for entry in context if entry.name != ".dockerignore" and not is_ignored(entry.name)]
