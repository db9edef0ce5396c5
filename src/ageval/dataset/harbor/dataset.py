"""One Harbor task, or a folder of them, as a dataset. A task's id is its folder's name."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from pathlib import Path

from ageval.dataset import digests, layout
from ageval.dataset.contents import Contents
from ageval.dataset.dataset import Dataset
from ageval.dataset.harbor.task_toml import idle_keys
from ageval.dataset.harbor.translate import Translation
from ageval.dataset.manifest import Manifest
from ageval.dataset.overrides import Overrides
from ageval.dataset.task import Task
from ageval.documents import Document
from ageval.errors import InputError, Location, Problem
from ageval.files import Entry
from ageval.progress import reporter

TASK_TOML = layout.HARBOR_TASK
_SIGNS_OF_A_TASK = (TASK_TOML, "instruction.md", "tests", "environment", "solution", "steps")


class _Contents(Contents):
    def of_task(self, folder: Path) -> tuple[Entry, ...]:
        """A task that is its own dataset holds the dataset's files too."""
        return tuple(entry for entry in super().of_task(folder) if entry.name not in (layout.LOCK, layout.PROFILES))


class HarborDataset(Dataset):
    def _read(self) -> None:
        self.is_one_task = (self.root / TASK_TOML).is_file()
        name = re.sub(r"[^a-z0-9]+", "-", self.root.name.lower())[:100].strip("-") or "tasks"
        self.manifest = Manifest(format="ageval.dataset/1", dataset_id=f"harbor/{name}", version="local")
        self.document = Document(self.root, "{}", {})
        self.tasks_root = self.root.parent if self.is_one_task else self.root
        self.contents = _Contents(self.root, self.tasks_root)
        self.shared = self.root_modules = ()
        self._warned: set[str] = set()

    @functools.cached_property
    def task_ids(self) -> list[str]:
        if self.is_one_task:
            return [self.root.name]
        folders = [Path(child.path) for child in layout.task_entries(self.root) if child.is_dir()]
        tasks = [folder.name for folder in folders if any((folder / name).exists() for name in _SIGNS_OF_A_TASK)]
        for folder in folders:
            if folder.name not in tasks and layout.is_harbor(folder):
                cause = "the tasks in this folder lie a level too deep, and are left out"
                reporter().warn(str(Problem(cause, "run this folder by itself, or move them up", Location(folder))))
        return tasks

    def check_is_task(self, task_id: str) -> None:
        self._task_document(self.tasks_root / task_id)

    def package_digest(self) -> str:
        return digests.digest_of(
            {name: self._digest_of_task(self.contents.of_task(self.tasks_root / name)) for name in self.task_ids}
        )

    def _is_task(self, name: str) -> bool:
        return name in self.task_ids

    def _load(self, task_id: str, overrides: Overrides, common_is_sound: bool) -> Task:
        folder = self.tasks_root / task_id
        document, entries = self._task_document(folder), self.contents.of_task(folder)
        translation = Translation(folder, entries, document)
        for warning in idle_keys(translation.toml, document):
            # A benchmark's tasks tend to share a template, and once is enough.
            if warning.cause not in self._warned:
                self._warned.add(warning.cause)
                reporter().warn(str(Problem(warning.cause, warning.fix, warning.at)))
        return translation.task(self.root, self._digest_of_task(entries))

    def _digest_of_task(self, entries: Sequence[Entry]) -> str:
        return self.digest_of(digests.listing_of(entries, self.sha256))

    def _task_document(self, folder: Path) -> Document:
        if not (folder / TASK_TOML).is_file():
            fix = "add it, or start the folder's name with a dot to have it skipped"
            raise InputError.of(f"the task has no {TASK_TOML}", fix=fix, at=Location(folder), code="invalid_package")
        return Document.read(folder / TASK_TOML, code="invalid_schema")
