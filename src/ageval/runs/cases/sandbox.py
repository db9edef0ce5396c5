"""Where a plugin's `bash` runs."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

from ageval.case.spec.shell import FsMocks
from ageval.checks.files import FileCheck
from ageval.environments.protocol import EnvironmentSpec, Resources
from ageval.environments.start import choose_kind
from ageval.errors import InputError, Location
from ageval.records.find import runs_folder
from ageval.runs.cases.selection import PluginCase

_KINDS: dict[str, str] = {"none": "local", "linux-bubblewrap": "bubblewrap"}


class Sandboxes:
    def __init__(self, workspace_root: Path, without_skill: str | None) -> None:
        self._workspace_root = workspace_root
        self._without_skill = without_skill
        self._auto = functools.cache(functools.partial(choose_kind, "auto", prefer="bubblewrap"))

    def spec_for(self, each: PluginCase, *, live: bool) -> EnvironmentSpec | None:
        """None for a case that needs no workspace. Raises `InputError` if this machine cannot give what it needs."""
        case = each.case
        if not case.uses_bash:
            return EnvironmentSpec("local") if any(isinstance(check, FileCheck) for check in case.checks) else None
        fs = case.spec.mocks.fs or FsMocks()
        asked: str | Literal["auto"] = _KINDS.get(fs.backend, "auto")
        if asked == "auto":
            kind = self._auto(live_shell=live)
        else:
            kind = choose_kind(asked, live_shell=live, at=case.document.at("mocks", "fs", "backend"))
        if self._without_skill and kind == "local":
            cause = f"without a sandbox, the baseline's `bash` could read the skill {self._without_skill!r}"
            fix = "remove `backend: none`, and install bubblewrap or Docker"
            raise InputError.of(cause, fix=fix, at=Location(case.document.path))
        limits = (fs.limits.memory_mb, fs.limits.max_processes, fs.limits.cpu_seconds)
        memory_mb, max_processes, cpu_seconds = (math.ceil(limit) if limit else None for limit in limits)
        return EnvironmentSpec(
            kind,
            network="bridge" if fs.network else "none",
            resources=Resources(memory_mb=memory_mb, max_processes=max_processes, cpu_seconds=cpu_seconds),
            hidden=tuple(self._hidden(each)),
            # The model is told where these are, so it must find them there.
            shown=tuple(Path(part["fixture"]) for part in case.attachments() if part["delivery"] == "file_path_inline"),
        )

    def _hidden(self, each: PluginCase) -> Iterator[Path]:
        """The checks are in the plugin root, and earlier answers in the records."""
        root = each.plugin.home.root
        yield from (root, each.result_dir, runs_folder(root), runs_folder(self._workspace_root))
        if each.case.lifted_skill:
            # In both arms, which must differ in nothing else. A skill's history and other versions are the skill too.
            skill = each.plugin.home.skill(each.case.lifted_skill)
            places = [skill.folder, (skill.folder / skill.entry).resolve().parent]
            yield from (*places, root.parent / ".common-skills", self._workspace_root)
            yield from _repositories([root, *places])


def _repositories(folders: Sequence[Path]) -> set[Path]:
    return {parent for folder in folders for parent in (folder, *folder.parents) if (parent / ".git").exists()}
