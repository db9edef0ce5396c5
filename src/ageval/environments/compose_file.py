"""Reads a task's Compose file, and refuses what would reach beyond one attempt."""

from __future__ import annotations

import posixpath
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ageval.documents import Document, Keys, Spec
from ageval.environments.protocol import Compose
from ageval.errors import InputError
from ageval.files import Entry

_REFUSED_KEYS = ("privileged", "devices", "extends", "external_links", "volumes_from", "cgroup_parent")
_NAMESPACES = ("network_mode", "pid", "ipc", "uts", "userns_mode")


class _Shape(Spec, extra="allow"):
    """Only what is looked at here; Compose itself checks the rest."""

    services: dict[str, dict[str, Any] | None]
    networks: dict[str, dict[str, Any] | None] = {}
    volumes: dict[str, dict[str, Any] | None] = {}


def read_compose(path: Path, files: tuple[Entry, ...], folder: str) -> Compose:
    document = Document.read(path, code="invalid_schema")
    fix = "remove it: an attempt's services get their own network and volumes, and a copy of the task's files"
    problems = [
        document.problem(keys, f"{what} cannot be kept within one attempt", fix=fix, code="unsupported_capability")
        for keys, what in _beyond_the_attempt(document.parse(_Shape), folder)
    ]
    if problems:
        raise InputError(*problems)
    return Compose(document.data, files, folder)


def _beyond_the_attempt(shape: _Shape, folder: str) -> Iterator[tuple[Keys, str]]:
    if "include" in (shape.model_extra or ()):
        yield ("include",), "`include`"
    for section, parts in (("networks", shape.networks), ("volumes", shape.volumes)):
        for name, part in parts.items():
            yield from (
                ((section, name, key), f"`{key}`") for key in ("external", "driver_opts") if (part or {}).get(key)
            )
    for name, service in shape.services.items():
        for keys, what in _in_service(service or {}, folder):
            yield ("services", name, *keys), what


def _in_service(service: dict[str, Any], folder: str) -> Iterator[tuple[Keys, str]]:
    yield from (((key,), f"`{key}`") for key in _REFUSED_KEYS if service.get(key))
    for key in _NAMESPACES:
        value = str(service.get(key, "none"))
        if value not in ("none", "private", "shareable") and not value.startswith("service:"):
            yield (key,), f"`{key}: {value}`"
    for index, mount in enumerate(service.get("volumes") or ()):
        source = str(
            mount.get("source", "") if isinstance(mount, dict) else mount.split(":")[0] if ":" in str(mount) else ""
        )
        if _leaves_the_files(source, folder):
            yield ("volumes", index), f"a mount of {source}"
    build = service.get("build")
    if _leaves_the_files(
        context := str(build.get("context", ".") if isinstance(build, dict) else build or "."), folder
    ):
        yield ("build",), f"a build from {context}"


def _leaves_the_files(path: str, folder: str) -> bool:
    return path.startswith(("/", "~", "$")) or posixpath.normpath(f"{folder or '.'}/{path}").split("/")[0] == ".."
