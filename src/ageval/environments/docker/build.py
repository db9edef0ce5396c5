"""Building and pulling images."""

from __future__ import annotations

import collections
import os
import re
import shutil
import subprocess
from collections.abc import Iterable
from typing import IO

from docker.errors import APIError, NotFound

from ageval.environments import archive
from ageval.environments.docker.engine import IMAGE_LABEL, api
from ageval.errors import AttemptError
from ageval.files import Entry

UNRESOLVED = "environment_image_unresolved"
_DOCKERFILE = ".ageval.Dockerfile"
_LOG_LINES = 15
# The SDK speaks only to the classic builder, which knows none of these.
_NEEDS_BUILDKIT = re.compile(
    r"""^\s*(RUN\s+--|(COPY|ADD)\s+(--\S+\s+)*--(link|chmod|parents|exclude|checksum)|(RUN|COPY)\s.*<<-?["']?\w+)""",
    re.IGNORECASE | re.MULTILINE,
)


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
    """Returns the image's id. `label` names the build in an error."""
    # The ignore file keeps our copy of the Dockerfile out of a `COPY .`.
    own = [
        Entry(_DOCKERFILE, "file", dockerfile.encode()),
        Entry(".dockerignore", "file", f"{_DOCKERFILE}\n.dockerignore\n".encode()),
    ]
    with archive.pack([*context, *own]) as packed:
        build = _with_buildkit if _NEEDS_BUILDKIT.search(dockerfile) and shutil.which("docker") else _with_sdk
        if (log := build(packed, tag, platform)) is not None:
            raise AttemptError(UNRESOLVED, f"{label} did not build:\n{log.strip()}")
    return str(api().inspect_image(tag)["Id"])


def _with_sdk(context: IO[bytes], tag: str, platform: str | None) -> str | None:
    """The end of the log if the build failed."""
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
