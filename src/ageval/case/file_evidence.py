"""How the host reads the workspace for file checks: through a copy that follows no link, never through the shell."""

from __future__ import annotations

import posixpath
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ageval.checks.evidence import Found
from ageval.checks.files import FileCheck
from ageval.documents.text import decode
from ageval.environments.leftovers import scratch_folder
from ageval.environments.protocol import Environment
from ageval.errors import AttemptError
from ageval.files import sha256_of, tree_digest, walk

MOST_BYTES_READ = 64 << 20
MOST_CHARACTERS_STORED = 256 << 10


async def digests_before(environment: Environment | None, checks: Iterable[FileCheck]) -> dict[str, str]:
    paths = dict.fromkeys(check.path for check in checks if check.needs_before)
    return {path: (await _look(environment, path, text=False)).digest for path in paths}


async def look(environment: Environment | None, checks: list[FileCheck], before: Mapping[str, str]) -> dict[str, Found]:
    texts = {check.path for check in checks if check.needs_text}
    paths = dict.fromkeys(check.path for check in checks)
    found = {path: await _look(environment, path, text=path in texts) for path in paths}
    return {path: each.model_copy(update={"digest_before": before.get(path)}) for path, each in found.items()}


def storable(files: Mapping[str, Found]) -> dict[str, Any]:
    too_long = {path for path, found in files.items() if len(found.text or "") > MOST_CHARACTERS_STORED}
    return {
        path: found.model_dump(exclude_defaults=True, exclude={"text"} if path in too_long else None)
        for path, found in files.items()
    }


def look_again(checks: list[FileCheck], stored: Mapping[str, Any], workspace: Path | None) -> dict[str, Found]:
    """What the record says was there. `workspace` fills the gaps, if it is the one that this step left."""
    files = {path: Found(**fields) for path, fields in stored.items()}
    for check in checks:
        found = files.get(check.path)
        if found is None or (check.needs_text and found.kind == "file" and found.text is None):
            copy = workspace and workspace / check.path
            if workspace is None or copy is None or not copy.resolve().is_relative_to(workspace.resolve()):
                raise _not_recorded(check)
            before = found and found.digest_before
            found = files[check.path] = _found_at(copy, text=True).model_copy(update={"digest_before": before})
        if check.needs_before and found.digest_before is None:
            raise _not_recorded(check)
    return files


def _not_recorded(check: FileCheck) -> AttemptError:
    return AttemptError("not_recorded", f"the record lacks what `{check.type}` needs of {check.path}; use `replay`")


async def _look(environment: Environment | None, path: str, *, text: bool) -> Found:
    if environment is None:
        raise AttemptError("environment_missing", f"there is no workspace in which to look for {path}")
    with scratch_folder() as scratch:
        copy = scratch / "copy"
        refused = await environment.get(posixpath.normpath(f"{environment.layout.workspace}/{path}"), copy)
        if whole := [each.reason for each in refused if each.path in ("", ".")]:
            return Found(kind="other", note=f"something that {whole[0]}")
        return _found_at(copy, text=text, left_out=[each.path for each in refused])


def _found_at(copy: Path, *, text: bool, left_out: Iterable[str] = ()) -> Found:
    if copy.is_symlink():
        return Found(kind="other", note="a link")
    if copy.is_dir():
        return Found(kind="folder", digest="\n".join([tree_digest(walk(copy)), *left_out]))
    if not copy.is_file():
        return Found()
    if text and copy.stat().st_size > MOST_BYTES_READ:
        return Found(kind="other", note=f"a file larger than {MOST_BYTES_READ >> 20} MiB")
    return Found(kind="file", digest=sha256_of(copy), text=decode(copy.read_bytes(), lenient=True) if text else None)
