import functools
import os
import shutil
import subprocess

import pytest
from hypothesis import HealthCheck, settings

pytest_plugins = ["pytester"]

settings.register_profile(
    "quick", max_examples=60, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@functools.cache
def docker_works():
    import docker

    try:
        return docker.from_env().ping()
    except (docker.errors.DockerException, OSError):
        return False


@functools.cache
def bubblewrap_works():
    command = ["bwrap", "--ro-bind", "/", "/", "--unshare-all", "--proc", "/proc", "true"]
    return bool(shutil.which("bwrap")) and subprocess.run(command, capture_output=True).returncode == 0


NEEDS = {
    "docker": (docker_works, "no Docker engine answers"),
    "bubblewrap": (bubblewrap_works, "bwrap is missing or cannot make a sandbox"),
    "browser": (lambda: shutil.which("chromium"), "chromium is not on the PATH"),
}


def pytest_runtest_setup(item):
    for marker, (is_there, reason) in NEEDS.items():
        if item.get_closest_marker(marker) and not is_there():
            (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


@pytest.fixture(autouse=True)
def throwaway_user(tmp_path_factory, monkeypatch):
    """No test sees the developer's cache, consents, keys or settings."""
    for name in list(os.environ):
        if name.startswith(("AGEVAL_", "YAMA_", "OPENAI_", "ANTHROPIC_")) or name.endswith("_API_KEY"):
            monkeypatch.delenv(name)
    home = tmp_path_factory.mktemp("user")
    monkeypatch.setenv("AGEVAL_CACHE_DIR", str(home / "cache"))
    monkeypatch.setenv("AGEVAL_STATE_DIR", str(home / "state"))
    monkeypatch.setattr("ageval.secrets._known", ())
