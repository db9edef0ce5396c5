"""`ageval-attempt:base`: bash, coreutils, git, Python and pytest, with a user 10001 but no `USER` line."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import subprocess
from pathlib import Path

from docker.errors import APIError

from ageval.environments.docker.build import UNRESOLVED, build_image, find_image, pull_image
from ageval.environments.docker.engine import api
from ageval.environments.leftovers import scratch_folder
from ageval.errors import AttemptError
from ageval.files import walk
from ageval.progress import reporter

TAG = "ageval-attempt:base"
DEFAULT_PYTHON = "3.12"
_RECIPES = Path(__file__).with_name("base")
# A pattern that matches nothing is no error, and not every release has usr-is-merged.
_ESSENTIAL = ("?essential", "mawk", "?exact-name(usr-is-merged)")
_PACKAGES = (
    *("apt", "ca-certificates", "curl", "git", "passwd", "procps"),
    *("python-is-python3", "python3", "python3-pip", "python3-pytest", "python3-venv"),
)


def tag_for(python_version: str | None, platform: str | None) -> str:
    return "-".join([TAG, *(re.sub(r"[^\w.]", "-", part) for part in (python_version, platform) if part)])


def make(python_version: str | None, platform: str | None) -> str:
    """Starts from the public Python image where it can be pulled, and otherwise from this machine's apt sources."""
    tag = tag_for(python_version, platform)
    public = f"python:{python_version or DEFAULT_PYTHON}-slim-bookworm"
    try:
        if platform or not find_image(public):
            pull_image(public, platform)
    except AttemptError as error:
        if not shutil.which("apt-get"):
            raise AttemptError(UNRESOLVED, f"{error.message}; `docker load` an image named {tag}") from None
        reporter().notice(f"{public} cannot be pulled, so the base image is made from this machine's apt sources")
        return _from_packages(tag, python_version, platform)
    return build_image(f"FROM {public}\n{_recipe('public')}", [], tag=tag, label=tag, platform=platform)


def _recipe(name: str) -> str:
    return "".join((_RECIPES / f"{part}.Dockerfile").read_text(encoding="utf-8") for part in (name, "common"))


def _from_packages(tag: str, python_version: str | None, platform: str | None) -> str:
    """Needs no root and installs nothing here: apt only downloads, and the packages are set up inside the build."""
    with scratch_folder() as scratch:
        context = scratch / "context"
        _apt(scratch, context / "essential", "update", check=False)  # One dead third-party source must not matter.
        _apt(scratch, context / "essential", "install", *_ESSENTIAL)
        _apt(scratch, context / "packages", "install", *_ESSENTIAL, *_PACKAGES)
        for package in sorted((context / "essential").glob("*.deb")):
            (context / "packages" / package.name).unlink(missing_ok=True)
        python = next((context / "packages").glob("python3_*.deb")).name.split("_")[1]
        if python_version and not f"{python}.".startswith(f"{python_version}."):
            message = f"`python_version: {python_version}` needs an image that cannot be pulled; apt has only {python}"
            raise AttemptError(UNRESOLVED, message)
        _unpack_essential(context / "essential", context / "root")
        entries = walk(context, skip=lambda name: name in ("essential/partial", "packages/partial"), keep_junk=True)
        image_id = build_image(_recipe("packages"), entries, tag=tag, label=tag, platform=platform)
    # The first stage is twice the size of the image, and of no further use.
    for stage in api().images(quiet=True, filters={"label": "dev.ageval.stage=bootstrap"}):
        with contextlib.suppress(APIError):
            api().remove_image(stage)
    return image_id


def _apt(scratch: Path, downloads: Path, *arguments: str, check: bool = True) -> None:
    """Run apt as if nothing were installed, with all its state in `scratch`."""
    for folder in (downloads / "partial", scratch / "lists" / "partial", scratch / "cache"):
        folder.mkdir(parents=True, exist_ok=True)
    (scratch / "status").touch()
    # The host's hooks would act on the host's own package cache.
    (scratch / "apt.conf").write_text("#clear APT::Update::Post-Invoke;\n#clear APT::Update::Post-Invoke-Success;\n")
    options = {
        "Dir::State": scratch,
        "Dir::State::status": scratch / "status",
        "Dir::Cache": scratch / "cache",
        "Dir::Cache::archives": downloads,
        "Debug::NoLocking": "true",
        "Acquire::Retries": "2",
        "Acquire::Languages": "none",
        "APT::Sandbox::User": "root",
        "APT::Install-Recommends": "false",
        "APT::Get::Download-Only": "true",
    }
    flags = [f"--option={name}={value}" for name, value in options.items()]
    _run("apt-get", "--yes", "--config-file", scratch / "apt.conf", *flags, *arguments, check=check)


def _unpack_essential(packages: Path, root: Path) -> None:
    """Enough of a system, unconfigured, to run `dpkg` in."""
    for name in ("bin", "sbin", "lib", "lib64"):
        (root / "usr" / name).mkdir(parents=True)
        (root / name).symlink_to(f"usr/{name}")
    for package in packages.glob("*.deb"):
        _run("sh", "-c", 'dpkg-deb --fsys-tarfile "$0" | tar -xf - --keep-directory-symlink -C "$1"', package, root)


def _run(*command: str | Path, check: bool = True) -> None:
    variables = os.environ | {"LC_ALL": "C"}
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, env=variables)
    if check and done.returncode:
        raise AttemptError(UNRESOLVED, f"cannot make the base image from apt's packages: {done.stderr.strip()[-1000:]}")
