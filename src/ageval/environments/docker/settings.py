"""What a container is created with."""

from __future__ import annotations

import functools
import os
from typing import Any

from docker.types import DeviceRequest, LogConfig, Ulimit

from ageval.environments import leftovers
from ageval.environments.docker.engine import OWNER_LABEL, RUN_LABEL, api
from ageval.environments.docker.processes import CONSOLE_LOOP
from ageval.environments.protocol import EnvironmentSpec, Layout, Resources

ROOT = "/attempt"
DEFAULT_MEMORY_MB = 4096
DEFAULT_MAX_PROCESSES = 1024


def layout_of(spec: EnvironmentSpec) -> Layout:
    return Layout(ROOT, str(spec.host_workspace or spec.workdir or f"{ROOT}/workspace"))


def user_of(spec: EnvironmentSpec) -> str | None:
    # Files that the container writes into a host folder must stay this user's own.
    return f"{os.getuid()}:{os.getgid()}" if spec.host_workspace else spec.user


def container_settings(spec: EnvironmentSpec, image_id: str) -> dict[str, Any]:
    # Whoever asks for root wants to install packages, which takes Docker's usual capabilities.
    privileged = spec.user is None or spec.user.partition(":")[0] in ("root", "0")
    host = api().create_host_config(
        network_mode=spec.network,
        cap_drop=None if privileged else ["ALL"],
        security_opt=None if privileged else ["no-new-privileges"],
        binds={spec.host_workspace: {"bind": str(spec.host_workspace), "mode": "rw"}} if spec.host_workspace else None,
        # The console carries files and reference answers, which must not land in the engine's logs.
        log_config=LogConfig(type="none"),
        init=False,
        **_limits(spec.resources),
    )
    return {
        "image": image_id,
        "entrypoint": ["sh", "-c", CONSOLE_LOOP],
        "command": [],
        "stdin_open": True,
        "user": user_of(spec),
        "working_dir": "/",
        "hostname": "attempt",
        "environment": layout_of(spec).variables() | dict(spec.variables),
        "labels": {OWNER_LABEL: leftovers.owner(), RUN_LABEL: spec.run_id},
        "healthcheck": {"test": ["NONE"]},
        "host_config": host,
        # The client's proxy settings may hold a password.
        "use_config_proxy": False,
    }


def _limits(resources: Resources) -> dict[str, Any]:
    memory = (resources.memory_mb or DEFAULT_MEMORY_MB) << 20
    seconds = resources.cpu_seconds
    return {
        "mem_limit": memory,
        "memswap_limit": memory,
        "pids_limit": resources.max_processes or DEFAULT_MAX_PROCESSES,
        "nano_cpus": int(min(resources.cpus, _engine_cpus()) * 1e9) if resources.cpus else None,
        "ulimits": [Ulimit(name="cpu", soft=seconds, hard=seconds)] if seconds else None,
        "device_requests": [DeviceRequest(count=resources.gpus, capabilities=[["gpu"]])] if resources.gpus else None,
    }


@functools.cache
def _engine_cpus() -> int:
    """The engine refuses a limit above what it has."""
    return int(api().info()["NCPU"])
