"""Starts a container, and leaves none behind if that fails or is interrupted."""

from __future__ import annotations

import asyncio
import contextlib
import functools

from ageval.environments.docker import settings
from ageval.environments.docker.container import DockerEnvironment, Launched
from ageval.environments.docker.engine import api, failing_as, in_thread, remove_container
from ageval.environments.docker.images import image_id_for
from ageval.environments.protocol import EnvironmentSpec


async def start(spec: EnvironmentSpec) -> DockerEnvironment:
    if spec.compose:
        from ageval.environments.docker.compose import Project

        launch = (await in_thread(lambda: Project(spec))).launch
    else:
        launch = functools.partial(_launch, spec, await in_thread(lambda: image_id_for(spec)))
    launching = in_thread(launch)
    environment = None
    try:
        environment = DockerEnvironment(spec, await asyncio.shield(launching))
        await environment.make_layout()
    except BaseException:
        # After Ctrl-C the engine still finishes the container, so wait for it in order to remove it.
        with contextlib.suppress(Exception):
            await (environment or DockerEnvironment(spec, await launching)).close()
        raise
    return environment


def _launch(spec: EnvironmentSpec, image_id: str) -> Launched:
    if spec.host_workspace:
        spec.host_workspace.mkdir(parents=True, exist_ok=True)
    with failing_as("environment_start_failed"):
        layout = settings.layout_of(spec, image_id)
        container_id = api().create_container(**settings.container_settings(spec, image_id, layout))["Id"]
        try:
            streams = {"stdin": 1, "stdout": 1, "stderr": 1, "stream": 1}
            console = None if spec.keep_image_defaults else api().attach_socket(container_id, params=streams)
            api().start(container_id)
        except BaseException:
            remove_container(container_id)
            raise
    return Launched(container_id, image_id, layout, functools.partial(remove_container, container_id), console)
