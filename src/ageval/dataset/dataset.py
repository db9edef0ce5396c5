"""A dataset on disk. Nothing is read before it is asked for, so one task costs the same among thousands."""

from __future__ import annotations

import dataclasses
import fnmatch
import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from ageval.dataset import digests, layout
from ageval.dataset.contents import Contents
from ageval.dataset.doubts import task_warnings
from ageval.dataset.manifest import Asset, read_manifest
from ageval.dataset.overrides import Overrides
from ageval.dataset.task import Task, read_reserved, read_task_document, task_problems
from ageval.dataset.task_file import TaskFile
from ageval.dataset.variables import read_variables
from ageval.errors import InputError, Location, Problem, Problems, suggest
from ageval.files import Entry, sha256_of
from ageval.progress import reporter

MOST_WARNINGS_SHOWN = 10


class Dataset:
    """A snapshot: what has been read or hashed once is not looked at again."""

    def __init__(self, root: Path, origin: str | None = None) -> None:
        self.root = root.resolve()
        self.origin = origin
        """The archive or URL that `root` is a cached copy of."""
        self.sha256 = functools.cache(sha256_of)
        self._read()

    def _read(self) -> None:
        self.manifest, self.document = read_manifest(self.root)
        self.tasks_root = self.root / self.manifest.tasks.root
        self.contents = Contents(self.root, self.tasks_root)

    @property
    def home(self) -> Path:
        """Where runs belong: with the dataset, unless that is a copy in the cache."""
        return Path.cwd() if self.origin else self.root

    @functools.cached_property
    def variables(self) -> Mapping[str, str]:
        """The process's environment, over `.env`. A fetched dataset's own could send the user's keys elsewhere."""
        return read_variables(self.home)

    @functools.cached_property
    def task_ids(self) -> list[str]:
        children = layout.task_entries(self.tasks_root)
        problems = Problems()
        for child in children:
            if not child.is_dir():
                fix = "move it elsewhere, or start its name with a dot"
                at = Location(Path(child.path))
                problems.add(Problem("only task folders belong here", fix, at, "invalid_package"))
        if not children:
            fix = "add one with `ageval init`" if not self.manifest.prepare else "run `ageval prepare` to generate them"
            problems.add(Problem("the dataset has no tasks", fix, Location(self.tasks_root), "invalid_package"))
        names = [child.name for child in children]
        problems.add(*layout.clash_problems(self.tasks_root, names))
        problems.raise_if_any()
        return names

    @functools.cached_property
    def shared(self) -> tuple[Entry, ...]:
        if problems := list(layout.shared_problems(self.root)):
            raise InputError(*problems)
        return self.contents.at("shared")

    @functools.cached_property
    def root_modules(self) -> tuple[Entry, ...]:
        return self.contents.root_modules()

    @functools.cached_property
    def common_listing(self) -> digests.Listing:
        """All that lies outside the tasks' folders and can change their scores."""
        script = self.contents.at(self.manifest.prepare) if self.manifest.prepare else ()
        pins = {asset.path: f"file:{asset.sha256}" for asset in self.manifest.assets if not self.task_of(asset)}
        unpinned = [entry for entry in (*self.shared, *self.root_modules, *script) if entry.name != "shared"]
        return pins | digests.listing_of(unpinned, self.sha256)

    def task_of(self, asset: Asset) -> str | None:
        """The task in whose folder the asset lies."""
        within = asset.path.removeprefix(f"{self.manifest.tasks.root}/")
        return within.partition("/")[0] if within != asset.path and "/" in within else None

    def select(self, patterns: Sequence[str]) -> list[str]:
        """The ids that `patterns` name or match, sorted; all of them if there is no pattern."""
        chosen: set[str] = set()
        problems = Problems()
        for pattern in patterns:
            if self._is_task(pattern):
                chosen.add(pattern)
            elif matches := [name for name in self.task_ids if fnmatch.fnmatchcase(name, pattern)]:
                chosen.update(matches)
            else:
                at = Location(self.tasks_root)
                problems.add(
                    Problem(f"no task matches {pattern!r}", suggest(pattern, self.task_ids), at, "unknown_task")
                )
        problems.raise_if_any()
        return sorted(chosen) if patterns else self.task_ids

    def load_tasks(self, ids: Sequence[str], overrides: Overrides | None = None) -> list[Task]:
        """Raises `InputError` with every mistake in these tasks."""
        problems = Problems()
        tasks = self.load_sound_tasks(ids, overrides or Overrides(), problems)
        problems.raise_if_any()
        return tasks

    def load_sound_tasks(self, ids: Sequence[str], overrides: Overrides, problems: Problems) -> list[Task]:
        """For a caller with more to check before it gives up. The tasks are fit to run only if no problem is added."""
        tasks = []
        common_is_sound = False
        with problems.gathering():
            common_is_sound = bool(self._common_digest)
        for task_id in ids:
            with problems.gathering():
                tasks.append(self._load(task_id, overrides, common_is_sound))
        if len(tasks) == len(ids):
            problems.add(*overrides.unused([task.spec.parameters for task in tasks]))
        warnings = [warning for task in tasks for warning in task_warnings(task)]
        for warning in warnings[:MOST_WARNINGS_SHOWN]:
            reporter().warn(str(warning))
        if len(warnings) > MOST_WARNINGS_SHOWN:
            reporter().warn(f"... and {len(warnings) - MOST_WARNINGS_SHOWN} more like these")
        return tasks

    def check_is_task(self, task_id: str) -> None:
        """Only that its folder has a task file that names it, and leaves the name `shared` alone."""
        problems = Problems()
        problems.add(*layout.shadowing_problems(self.tasks_root / task_id))
        with problems.gathering():
            read_task_document(self.tasks_root / task_id)
        problems.raise_if_any()

    def _is_task(self, name: str) -> bool:
        return layout.is_task_name(name) and os.path.isdir(self.tasks_root / name)  # noqa: PTH112 - Never raises.

    def digest_of(self, listing: digests.Listing) -> str:
        """The digest of the task whose folder has this listing."""
        return digests.task_digest(listing, self._common_digest)

    def package_digest(self) -> str:
        folders = (f"{self.manifest.tasks.root}/{task_id}" for task_id in self.task_ids)
        return digests.package_digest(self.root, folders, self.sha256)

    @functools.cached_property
    def _common_digest(self) -> str:
        return digests.digest_of(self.common_listing)

    def _load(self, task_id: str, overrides: Overrides, common_is_sound: bool) -> Task:
        folder = self.tasks_root / task_id
        problems = Problems()
        entries: tuple[Entry, ...] = ()
        with problems.gathering():
            entries = self.contents.of_task(folder)
        with problems.gathering():
            document = read_task_document(folder)
            spec = document.parse(TaskFile)
            parameters, applied = overrides.apply(spec.parameters)
            reserved = read_reserved(document, parameters)
        if problems:
            children = ((entry.name, entry.kind == "folder") for entry in entries if "/" not in entry.name)
            problems.add(*layout.unknown_path_problems(folder, children, "evaluator.py"))
            problems.raise_if_any()
        task = Task(
            id=task_id,
            folder=folder,
            dataset_root=self.root,
            spec=spec,
            document=document,
            parameters=parameters,
            overrides=applied,
            reserved=reserved,
            digest=self.digest_of(digests.listing_of(entries, self.sha256)) if common_is_sound else "",
            entries=entries,
            shared=self.shared if common_is_sound else (),
            root_modules=self.root_modules if common_is_sound else (),
            case=None,
        )
        problems.add(*task_problems(task))
        if task.has("case.yaml"):
            from ageval.case.load import load_task_case

            with problems.gathering():
                case = load_task_case(folder, self.root, parameters, has_evaluator=bool(task.evaluator))
                task = dataclasses.replace(task, case=case)
        problems.raise_if_any()
        return task
