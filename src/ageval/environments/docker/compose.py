"""Starts an environment with side services through the Compose command, on networks of its own."""

import contextlib
import copy
import functools
import json
import logging
import os
import shutil
import subprocess
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ageval.environments.cleanup import new_scratch_folder, scratch_folder
from ageval.environments.docker import images
from ageval.environments.docker.container import IDLE, Launched, cpus_of, labels_of, layout_of, restrictions_of
from ageval.environments.docker.engine import IMAGE_LABEL, api, failing_as, labelled
from ageval.environments.protocol import EnvironmentSpec
from ageval.errors import AttemptError, RunStopped
from ageval.files import copy_entries, remove_tree, tree_digest

MAIN = "main"
_PROJECT_LABEL = "com.docker.compose.project"
_START_SECONDS = 600
_FAILED = "environment_start_failed"
_log = logging.getLogger(__name__)


@functools.cache
def compose_command() -> list[str] | None:
    for command in (["docker", "compose"], ["docker-compose"]):
        if shutil.which(command[0]) and subprocess.run([*command, "version"], capture_output=True).returncode == 0:
            return command
    return None


class Project:
    """One attempt's Compose project. The constructor builds its images and `launch` starts it; both block."""

    def __init__(self, spec: EnvironmentSpec) -> None:
        assert spec.compose is not None
        self._spec = spec
        self._compose = spec.compose
        self._name = f"ageval-{uuid.uuid4().hex[:12]}"
        # Through JSON, so that services that share a YAML anchor are no longer one object.
        self._definition: dict[str, Any] = json.loads(json.dumps(spec.compose.definition))
        self._definition.pop("name", None)
        services = {name: service or {} for name, service in self._definition["services"].items()}
        self._services: dict[str, dict[str, Any]] = {MAIN: {}} | services
        self._definition["services"] = self._services
        with failing_as(_FAILED):
            self._find_images()

    def launch(self) -> Launched:
        scratch = new_scratch_folder()
        remove = functools.partial(self._remove, scratch)
        try:
            with failing_as(_FAILED):
                self._run(scratch, self._isolated(), "up", "--detach", "--no-build")
                containers = self._healthy_containers()
                image_id = api().inspect_container(containers[MAIN])["Image"]
                return Launched(containers[MAIN], image_id, layout_of(self._spec, image_id), remove, None, containers)
        except BaseException:
            with contextlib.suppress(Exception):
                remove()
            raise

    def _find_images(self) -> None:
        main = self._services[MAIN]
        if not self._spec.keep_image_defaults or not (main.get("image") or main.get("build")):
            main.pop("build", None)
            main["image"] = images.image_id_for(self._spec)
        if any(images.BASE_IMAGE in text for text in self._texts_naming_images()):
            images.base_id(self._spec)
        content = tree_digest(self._compose.files)
        for name, service in self._services.items():
            if "build" in service:
                build = service["build"] if isinstance(service["build"], dict) else {"context": service["build"]}
                tag = images.content_tag(content, build)
                service |= {"image": tag, "build": build | {"labels": {IMAGE_LABEL: tag}}}
                images.find_or_make_image(tag, f"Building the service {name}", functools.partial(self._build, name))

    def _texts_naming_images(self) -> Iterator[str]:
        yield json.dumps(self._services)
        for entry in self._compose.files:
            if entry.kind == "file" and "dockerfile" in entry.name.lower() and isinstance(entry.source, Path):
                yield entry.source.read_text(encoding="utf-8", errors="replace")

    def _build(self, service: str) -> str:
        with scratch_folder() as scratch:
            self._run(scratch, self._definition, "build", "--force-rm", service)
        return str(self._services[service]["image"])

    def _isolated(self) -> dict[str, Any]:
        spec, definition = self._spec, copy.deepcopy(self._definition)
        labels = labels_of(spec)
        for service in definition["services"].values():
            # Attempts run side by side, so nothing may claim a port or a name on the host.
            service.pop("ports", None)
            if (name := service.pop("container_name", None)) and not service.keys() & {"networks", "network_mode"}:
                service["networks"] = {"default": {"aliases": [name]}}
            service |= {"labels": _mapping(service.get("labels")) | labels, "restart": "no"}
        self._complete_main(definition["services"][MAIN])
        closed: dict[str, Any] = {}
        if spec.network == "none":
            # Without an address on the bridge, not even the host's own services can be reached.
            closed = {"internal": True, "driver_opts": {"com.docker.network.bridge.inhibit_ipv4": "true"}}
        definition["networks"] = {"default": None} | (definition.get("networks") or {})
        for section, added in (("networks", closed), ("volumes", {})):
            parts = definition.get(section) or {}
            unnamed = {name: {k: v for k, v in (part or {}).items() if k != "name"} for name, part in parts.items()}
            definition[section] = {name: part | {"labels": labels} | added for name, part in unnamed.items()}
        return definition

    def _complete_main(self, main: dict[str, Any]) -> None:
        spec = self._spec
        if spec.keep_image_defaults:
            main.setdefault("command", IDLE)
            main |= {"working_dir": spec.workdir} if spec.workdir else {}
            variables = spec.variables
        else:
            main |= {"entrypoint": IDLE, "command": [], "user": spec.user, "working_dir": "/", "init": False}
            variables = {**layout_of(spec, main["image"]).variables(), **spec.variables}
        escaped = {name: value.replace("$", "$$") for name, value in variables.items()}
        main["environment"] = _mapping(main.get("environment")) | escaped
        if "deploy" not in main:
            main |= {"cpus": cpus} if (cpus := cpus_of(spec)) else {}
            if spec.resources.gpus:
                devices = [{"count": spec.resources.gpus, "capabilities": ["gpu"]}]
                main["deploy"] = {"resources": {"reservations": {"devices": devices}}}
        for key, value in restrictions_of(spec).items():
            if not (spec.keep_image_defaults and main.keys() & {key, "deploy"}):
                main[key] = value

    def _run(self, scratch: Path, definition: dict[str, Any], *arguments: str) -> None:
        command = compose_command()
        if command is None:
            raise RunStopped("a task has a Compose file, and Compose is not installed", "install Docker Compose")
        copy_entries(self._compose.files, scratch / "files")
        folder, file = scratch / "files" / self._compose.folder, scratch / "compose.json"
        folder.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(definition), encoding="utf-8")
        # The file can name any variable, so Compose is given only the task's own, and no key.
        inherited = [name for name in os.environ if name.startswith("DOCKER_") or name in ("PATH", "HOME")]
        options = ["--project-name", self._name, "--project-directory", str(folder), "--file", str(file)]
        _log.debug("running Compose for %s: %s", self._name, " ".join(arguments))
        try:
            done = subprocess.run(
                [*command, *options, *arguments],
                env=dict(self._spec.variables) | {name: os.environ[name] for name in inherited},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=None if arguments[0] == "build" else _START_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise AttemptError(_FAILED, f"the services were not up after {_START_SECONDS} s") from None
        if done.returncode:
            api().ping()  # A lost engine stops the run.
            output = (done.stdout + done.stderr)[-1500:].strip()
            raise AttemptError(_FAILED, f"Compose could not {arguments[0]}:\n{output}")

    def _healthy_containers(self) -> dict[str, str]:
        deadline = time.monotonic() + _START_SECONDS
        while True:
            found = api().containers(all=True, filters={"label": f"{_PROJECT_LABEL}={self._name}"})
            named = {container["Labels"]["com.docker.compose.service"]: container for container in found}
            starting = [name for name, container in named.items() if "(health: starting)" in container["Status"]]
            broken = [name for name, container in named.items() if _is_broken(container["Status"])]
            if broken or (starting and time.monotonic() > deadline):
                name = (broken or starting)[0]
                logs = api().logs(named[name]["Id"], tail=15).decode(errors="replace")
                raise AttemptError(_FAILED, f"the service {name} is not well: {named[name]['Status']}\n{logs}".strip())
            if not starting:
                return {name: container["Id"] for name, container in named.items()}
            time.sleep(0.2)

    def _remove(self, scratch: Path) -> None:
        for item in labelled(f"{_PROJECT_LABEL}={self._name}"):
            item.remove()
        remove_tree(scratch)


def _is_broken(status: str) -> bool:
    return "(unhealthy)" in status or (status.startswith("Exited") and not status.startswith("Exited (0)"))


def _mapping(pairs: Any) -> dict[str, Any]:
    """Return labels or variables as a dict. Compose accepts both a mapping and a list of `NAME=value`."""
    if isinstance(pairs, list):
        return {name: value if equals else None for name, equals, value in (str(pair).partition("=") for pair in pairs)}
    return dict(pairs or {})
