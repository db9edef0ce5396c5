"""Finds, pulls or builds the image that a spec asks for.

An image is built once, however many attempts wait for it, and is then found by a hash of its content. The default is
the base image, which has bash, coreutils, git, Python, pytest and a user 10001, but no `USER` line.
"""

import collections
import contextlib
import functools
import hashlib
import logging
import os
import re
import shutil
import subprocess
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from docker.errors import APIError, NotFound
from docker.utils.build import PatternMatcher
from filelock import FileLock

from ageval.documents import read_text
from ageval.environments import archive
from ageval.environments.cleanup import scratch_folder
from ageval.environments.docker.engine import IMAGE_LABEL, api, failing_as
from ageval.environments.protocol import Build, EnvironmentSpec, Removable
from ageval.errors import AttemptError
from ageval.files import Entry, cache_folder, tree_digest, walk
from ageval.progress import reporter

REPOSITORY = "ageval-task"
_FROM = re.compile(r"^\s*FROM\s+(?:--\S+\s+)*(\S+)", re.IGNORECASE | re.MULTILINE)
_COPIES = re.compile(r"^\s*(COPY|ADD|RUN\s+--mount)\b", re.IGNORECASE | re.MULTILINE)

_resolved: dict[object, str | AttemptError] = {}
_locks: dict[object, threading.Lock] = {}
UNRESOLVED = "environment_image_unresolved"
_DOCKERFILE = ".ageval.Dockerfile"
_LOG_LINES = 15
# The SDK supports only the classic builder, which lacks these features.
_NEEDS_BUILDKIT = re.compile(
    r"""^\s*(RUN\s+--|(COPY|ADD)\s+(--\S+\s+)*--(link|chmod|parents|exclude|checksum)|(RUN|COPY)\s.*<<-?["']?\w+)""",
    re.IGNORECASE | re.MULTILINE,
)
BASE_IMAGE = "ageval-attempt:base"
DEFAULT_PYTHON = "3.12"
_BASE_DOCKERFILES = Path(__file__).with_name("base")
# A pattern that matches nothing is no error, and not every release has usr-is-merged.
_ESSENTIAL = ("?essential", "mawk", "?exact-name(usr-is-merged)")
_PACKAGES = (
    *("apt", "ca-certificates", "curl", "git", "passwd", "procps"),
    *("python-is-python3", "python3", "python3-pip", "python3-pytest", "python3-venv"),
)
_log = logging.getLogger(__name__)


def image_id_for(spec: EnvironmentSpec) -> str:
    """Return the id of the spec's image, blocking while it is built or pulled.

    The answer never changes within a run, even if the tag is moved.
    """

    def resolve() -> str:
        with failing_as(UNRESOLVED):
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
    if spec.image is None or spec.image == BASE_IMAGE:
        return base_id(spec)
    if found := find_image(spec.image):
        return found
    with reporter().activity(f"Pulling {spec.image}"):
        return pull_image(spec.image, spec.platform)


def base_id(spec: EnvironmentSpec) -> str:
    tag = tag_for(spec.python_version, spec.platform)
    label = f"Making the base image {tag}; this happens once"
    make = functools.partial(_make_base, tag, spec.python_version, spec.platform)
    return _once((spec.run_id, tag), lambda: find_or_make_image(tag, label, make))


def _built(build: Build, spec: EnvironmentSpec) -> str:
    dockerfile = read_text(build.dockerfile)
    if BASE_IMAGE in dockerfile:
        base_id(spec)
        dockerfile = dockerfile.replace(BASE_IMAGE, tag_for(spec.python_version, spec.platform))
    context = _not_ignored(build.context) if _COPIES.search(dockerfile) else []
    return _cached_build(dockerfile, context, build.label, spec.platform)


def _with_installed(image_id: str, script: str, platform: str | None) -> str:
    user = api().inspect_image(image_id)["Config"].get("User") or "root"
    dockerfile = (
        f"FROM {image_id}\nUSER root\nCOPY install.sh /tmp/ageval-install.sh\n"
        f"RUN sh -e /tmp/ageval-install.sh && rm /tmp/ageval-install.sh\nUSER {user}\n"
    )
    context = [Entry("install.sh", "file", script.encode())]
    return _cached_build(dockerfile, context, "the agent's install step", platform)


def _cached_build(dockerfile: str, context: list[Entry], label: str, platform: str | None) -> str:
    content = tree_digest(context)

    def tag() -> str:
        parents = [find_image(name) for name in _FROM.findall(dockerfile) if "$" not in name and name != "scratch"]
        return content_tag(dockerfile, content, parents, platform)

    def build() -> str:
        image_id = build_image(dockerfile, context, tag=wanted, label=label, platform=platform)
        if (now := tag()) != wanted:  # The build pulled a parent, which from now on is part of the name.
            api().tag(image_id, *now.split(":"))
        return image_id

    wanted = tag()
    return find_or_make_image(wanted, f"Building {label}", build)


def content_tag(*content: object) -> str:
    return f"{REPOSITORY}:{hashlib.sha256(repr(content).encode()).hexdigest()[:32]}"


def find_or_make_image(tag: str, activity: str, make: Callable[[], str]) -> str:
    if found := find_image(tag):
        _log.debug("using the cached image %s", tag)
        return found
    locks = cache_folder() / "locks"
    locks.mkdir(parents=True, exist_ok=True)
    with reporter().activity(activity), FileLock(locks / re.sub(r"\W", "-", tag)):
        return find_image(tag) or make()


def unused_images(seconds: float) -> Iterator[Removable]:
    """Yield the old task images that no container uses. The base image stays, because it is slow to build."""

    def remove(tag: str) -> None:
        with contextlib.suppress(APIError):  # A container has begun to use it.
            api().remove_image(tag)

    used = {container["ImageID"] for container in api().containers(all=True)}
    for image in api().images(name=REPOSITORY, filters={"label": IMAGE_LABEL}):
        if image["Id"] not in used and image["Created"] <= time.time() - seconds:
            tags = (tag for tag in image["RepoTags"] or () if re.fullmatch(rf"{REPOSITORY}:[0-9a-f]{{32}}", tag))
            yield from (Removable("image", tag, functools.partial(remove, tag)) for tag in tags)


def _not_ignored(context: tuple[Entry, ...]) -> list[Entry]:
    ignore = next((entry.source for entry in context if entry.name == ".dockerignore"), None)
    if ignore is None or isinstance(ignore, bytes):
        return list(context)
    lines = [line.strip() for line in read_text(ignore).splitlines()]
    matcher = PatternMatcher([line for line in lines if line and not line.startswith("#")])
    is_ignored: Callable[[Any], bool] = matcher.matches  # It takes text, whatever its stubs say.
    return [entry for entry in context if entry.name != ".dockerignore" and not is_ignored(entry.name)]


def find_image(name: str) -> str | None:
    try:
        return str(api().inspect_image(name)["Id"])
    except NotFound:
        return None


def pull_image(name: str, platform: str | None) -> str:
    try:
        for event in api().pull(name, platform=platform, stream=True, decode=True):
            if "error" in event:
                raise AttemptError(UNRESOLVED, f"cannot pull {name}: {event['error']}")
    except APIError as error:
        raise AttemptError(UNRESOLVED, f"{name} is not here and cannot be pulled: {error.explanation}") from None
    return str(api().inspect_image(name)["Id"])


def build_image(dockerfile: str, context: Iterable[Entry], *, tag: str, label: str, platform: str | None) -> str:
    """Build an image and return its id. `label` names the build in an error."""
    # The ignore file keeps our copy of the Dockerfile out of a `COPY .`.
    own = [
        Entry(_DOCKERFILE, "file", dockerfile.encode()),
        Entry(".dockerignore", "file", f"{_DOCKERFILE}\n.dockerignore\n".encode()),
    ]
    with archive.pack([*context, *own]) as packed:
        build = _with_buildkit if _NEEDS_BUILDKIT.search(dockerfile) and shutil.which("docker") else _with_sdk
        _log.debug("building %s as %s", label, tag)
        if (log := build(packed, tag, platform)) is not None:
            raise AttemptError(UNRESOLVED, f"{label} did not build:\n{log.strip()}")
    return str(api().inspect_image(tag)["Id"])


def _with_sdk(context: IO[bytes], tag: str, platform: str | None) -> str | None:
    """Build with the classic builder. Return the end of the log if the build failed, and otherwise None."""
    log: collections.deque[str] = collections.deque(maxlen=_LOG_LINES)
    try:
        events = api().build(
            fileobj=context,
            custom_context=True,
            dockerfile=_DOCKERFILE,
            tag=tag,
            labels={IMAGE_LABEL: tag},
            platform=platform,
            rm=True,
            forcerm=True,
            decode=True,
            use_config_proxy=False,
        )
        for event in events:
            log.extend(filter(str.strip, re.sub(r"\x1b\[\d*m", "", event.get("stream", "")).splitlines()))
            if "error" in event:
                return "\n".join([*log, event["error"]])
    except APIError as error:
        return str(error.explanation)
    return None


def _with_buildkit(context: IO[bytes], tag: str, platform: str | None) -> str | None:
    command = ["docker", "build", "--progress=plain", "--file", _DOCKERFILE, "--tag", tag]
    command += [f"--label={IMAGE_LABEL}={tag}", *([f"--platform={platform}"] if platform else []), "-"]
    variables = os.environ | {"DOCKER_BUILDKIT": "1"}
    built = subprocess.run(command, stdin=context, capture_output=True, text=True, errors="replace", env=variables)
    return "\n".join(built.stderr.splitlines()[-_LOG_LINES:]) if built.returncode else None


def tag_for(python_version: str | None, platform: str | None) -> str:
    return "-".join([BASE_IMAGE, *(re.sub(r"[^\w.]", "-", part) for part in (python_version, platform) if part)])


def _make_base(tag: str, python_version: str | None, platform: str | None) -> str:
    """Build the base image from the public Python image or, if that cannot be pulled, from the host's apt sources."""
    public = f"python:{python_version or DEFAULT_PYTHON}-slim-bookworm"
    try:
        if platform or not find_image(public):
            pull_image(public, platform)
    except AttemptError as error:
        if not shutil.which("apt-get"):
            raise AttemptError(UNRESOLVED, f"{error.message}; `docker load` an image named {tag}") from None
        reporter().notice(f"{public} cannot be pulled, so the base image is made from this machine's apt sources")
        return _from_packages(tag, python_version, platform)
    return build_image(f"FROM {public}\n{_base_dockerfile('public')}", [], tag=tag, label=tag, platform=platform)


def _base_dockerfile(name: str) -> str:
    return "".join((_BASE_DOCKERFILES / f"{part}.Dockerfile").read_text(encoding="utf-8") for part in (name, "common"))


def _from_packages(tag: str, python_version: str | None, platform: str | None) -> str:
    """Build the base image from apt's packages.

    This needs no root and installs nothing on the host: apt only downloads, and the build sets the packages up.
    """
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
        image_id = build_image(_base_dockerfile("packages"), entries, tag=tag, label=tag, platform=platform)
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
    """Unpack, without configuring them, the packages that `dpkg` needs in order to run."""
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
