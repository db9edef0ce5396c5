"""Finds and removes what killed runs left behind. It touches nothing that lacks our mark or has a living owner."""

from __future__ import annotations

import contextlib
import functools
import re
import time
from collections.abc import Callable, Iterator
from typing import Any

from ageval.environments import leftovers
from ageval.environments.protocol import Removable
from ageval.environments.start import problem_with
from ageval.files import remove_tree
from ageval.records.models import RunHeader


def orphans(*, in_docker: bool = True, run_id: str | None = None) -> Iterator[Removable]:
    """With `run_id`, other runs' containers are left out."""
    yield from _orphans_on_the_host()
    if in_docker and not problem_with("docker"):
        from ageval.environments.docker.engine import OWNER_LABEL, RUN_LABEL

        label = f"{RUN_LABEL}={run_id}" if run_id else OWNER_LABEL
        yield from _in_docker(label, lambda labels: leftovers.is_orphan(labels.get(OWNER_LABEL, "")))


def sweep_run(header: RunHeader) -> None:
    """For whoever holds the run's lock, and so knows that all of its containers are orphans."""
    found = list(_orphans_on_the_host())
    if any(task.setup.environment == "docker" for task in header.tasks) and not problem_with("docker"):
        from ageval.environments.docker.engine import RUN_LABEL

        found += _in_docker(f"{RUN_LABEL}={header.id}", lambda _: True)
    for each in found:
        each.remove()


def old_images(seconds: float) -> Iterator[Removable]:
    """Task images that no container uses. The base image stays, since it is slow to make."""
    if problem_with("docker"):
        return
    from docker.errors import APIError

    from ageval.environments.docker.engine import IMAGE_LABEL, api
    from ageval.environments.docker.images import REPOSITORY

    def remove(tag: str) -> None:
        with contextlib.suppress(APIError):  # A container has begun to use it.
            api().remove_image(tag)

    used = {container["ImageID"] for container in api().containers(all=True)}
    for image in api().images(name=REPOSITORY, filters={"label": IMAGE_LABEL}):
        if image["Id"] not in used and image["Created"] <= time.time() - seconds:
            tags = (tag for tag in image["RepoTags"] or () if re.fullmatch(rf"{REPOSITORY}:[0-9a-f]{{32}}", tag))
            yield from (Removable("image", tag, functools.partial(remove, tag)) for tag in tags)


def _orphans_on_the_host() -> Iterator[Removable]:
    for process_id in leftovers.marked_processes(leftovers.is_orphaned_scratch):
        yield Removable("process", str(process_id), lambda: leftovers.kill_marked(leftovers.is_orphaned_scratch))
    for folder in leftovers.orphaned_folders():
        yield Removable("folder", str(folder), functools.partial(remove_tree, folder))


def _in_docker(label: str, is_wanted: Callable[[dict[str, Any]], bool]) -> Iterator[Removable]:
    from ageval.environments.docker.engine import failing_as, labelled

    def quietly(remove: Callable[[], None]) -> None:
        with failing_as("environment_cleanup_failed"):
            remove()

    with failing_as("environment_cleanup_failed"):
        found = list(labelled(label))
    for kind, name, labels, remove in found:
        if is_wanted(labels):
            yield Removable(kind, name, functools.partial(quietly, remove))
