"""What a container is created with."""

from __future__ import annotations

import functools
import os
from typing import Any

from docker.types import DeviceRequest, LogConfig, Mount, Ulimit

from ageval.environments import leftovers
from ageval.environments.docker.engine import OWNER_LABEL, RUN_LABEL, api
from ageval.environments.docker.processes import CONSOLE_LOOP
from ageval.environments.protocol import EnvironmentSpec, Layout

ROOT = "/attempt"
DEFAULT_MEMORY_MB = 4096
DEFAULT_MAX_PROCESSES = 1024
IDLE = ["sh", "-c", "sleep infinity"]


def layout_of(spec: EnvironmentSpec, image_id: str) -> Layout:
    if spec.keep_image_defaults:
        return Layout(ROOT, spec.workdir or api().inspect_image(image_id)["Config"].get("WorkingDir") or "/", "/")
    return Layout(ROOT, str(spec.host_workspace or spec.workdir or f"{ROOT}/workspace"))


def user_of(spec: EnvironmentSpec) -> str | None:
    # Files that the container writes into a host folder must stay this user's own.
    return f"{os.getuid()}:{os.getgid()}" if spec.host_workspace else spec.user


def labels_of(spec: EnvironmentSpec) -> dict[str, str]:
    return {OWNER_LABEL: leftovers.owner(), RUN_LABEL: spec.run_id}


def guards_of(spec: EnvironmentSpec) -> dict[str, Any]:
    """Under names that the SDK and Compose share."""
    resources = spec.resources
    memory = (resources.memory_mb or DEFAULT_MEMORY_MB) << 20
    limits = {
        "mem_limit": memory,
        "memswap_limit": memory,
        "pids_limit": resources.max_processes or DEFAULT_MAX_PROCESSES,
    }
    # Whoever asks for root wants to install packages, which takes Docker's usual capabilities.
    if spec.user is None or spec.user.partition(":")[0] in ("root", "0"):
        return limits
    return limits | {"cap_drop": ["ALL"], "security_opt": ["no-new-privileges"]}


def cpus_of(spec: EnvironmentSpec) -> float | None:
    """The engine refuses a limit above what it has."""
    return min(spec.resources.cpus, _engine_cpus()) if spec.resources.cpus else None


def variables_of(spec: EnvironmentSpec, layout: Layout) -> dict[str, str]:
    return dict(spec.variables) if spec.keep_image_defaults else layout.variables() | dict(spec.variables)


def container_settings(spec: EnvironmentSpec, image_id: str, layout: Layout) -> dict[str, Any]:
    seconds, gpus = spec.resources.cpu_seconds, spec.resources.gpus
    mounts = [Mount(str(path), str(path), "bind", read_only=True) for path in spec.shown]
    if spec.host_workspace:
        mounts.append(Mount(str(spec.host_workspace), str(spec.host_workspace), "bind"))
    host = api().create_host_config(
        network_mode=spec.network,
        mounts=mounts or None,
        # The console carries files and reference answers, which must not land in the engine's logs.
        log_config=LogConfig(type="none"),
        init=False,
        nano_cpus=int((cpus_of(spec) or 0) * 1e9),
        ulimits=[Ulimit(name="cpu", soft=seconds, hard=seconds)] if seconds else None,
        device_requests=[DeviceRequest(count=gpus, capabilities=[["gpu"]])] if gpus else None,
        **guards_of(spec),
    )
    first_process: dict[str, Any] = {"command": IDLE, "working_dir": layout.workspace}
    if not spec.keep_image_defaults:
        first_process = {"entrypoint": ["sh", "-c", CONSOLE_LOOP], "stdin_open": True, "working_dir": "/"}
    return first_process | {
        "image": image_id,
        "user": user_of(spec),
        "hostname": "attempt",
        "environment": variables_of(spec, layout),
        "labels": labels_of(spec),
        "healthcheck": {"test": ["NONE"]},
        "host_config": host,
        # The client's proxy settings may hold a password.
        "use_config_proxy": False,
    }


@functools.cache
def _engine_cpus() -> int:
    return int(api().info()["NCPU"])
