"""A step's artifacts: out of the agent's container, and back into a separate verifier's."""

from __future__ import annotations

import posixpath
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from ageval.attempt.collect import tree_of
from ageval.attempt.steps.boxes import as_root
from ageval.attempt.work import Work
from ageval.dataset.harbor.task import Step
from ageval.dataset.harbor.task_toml import ArtifactEntry
from ageval.environments import commands
from ageval.environments.cleanup import scratch_folder
from ageval.environments.protocol import Command, Container
from ageval.files import Entry, copy_entries, entry_at, walk


def folder_for(work: Work, step: Step) -> Path:
    return work.outputs / "artifacts" if step.name is None else work.outputs / "steps" / step.name


async def run_hooks(work: Work, container: Container, step: Step) -> None:
    for hook in step.verifier.hooks:
        place = container.service(hook.service).as_user(hook.user)
        shell = "bash" if hook.service == "main" else "sh"
        ran = await commands.run(place, Command([shell, "-c", hook.command]), timeout=hook.timeout_sec)
        ending = f"`{hook.command}` ended with exit code {ran.exit_code}\n" if ran.exit_code else ""
        work.log("collect", ran.output + ending)


async def save(work: Work, container: Container, step: Step) -> None:
    """What is missing is noted, and left for the verifier to judge."""
    folder = folder_for(work, step)
    folder.mkdir(parents=True, exist_ok=True)
    for artifact in _without_overlaps(step):
        source = posixpath.join(container.layout.workspace, artifact.source)
        with scratch_folder() as scratch:
            refused = await container.service(artifact.service).get(source, scratch / "copy")
            work.refused += (
                each.model_copy(update={"path": f"{source}/{each.path}".rstrip("/")}) for each in refused[:20]
            )
            if top := entry_at(scratch / "copy", artifact.saved_as):
                copy_entries([top, *tree_of(scratch / "copy", artifact.saved_as, artifact.exclude)], folder)
            elif not refused:
                work.log("collect", f"{source} is missing\n")


async def restore(work: Work, container: Container, step: Step) -> None:
    for artifact in _without_overlaps(step):
        saved = folder_for(work, step) / artifact.saved_as
        source = posixpath.normpath(posixpath.join(container.layout.workspace, artifact.source))
        if saved.is_dir():
            await as_root(container, '[ ! -d "$1" ] || rm -rf "$1"/* "$1"/.[!.]* "$1"/..?*', source)
            await container.put([Entry(".", "folder", mode=0o777), *walk(saved)], source)
        elif entry := entry_at(saved, posixpath.basename(source)):
            await container.put([entry], posixpath.dirname(source))


def _without_overlaps(step: Step) -> Iterator[ArtifactEntry]:
    taken: list[PurePosixPath] = []
    for artifact in step.artifacts:
        place = PurePosixPath(artifact.saved_as)
        if not any(place.is_relative_to(other) or other.is_relative_to(place) for other in taken):
            taken.append(place)
            yield artifact
