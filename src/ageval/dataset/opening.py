"""From what the user typed for DATASET to a dataset that is ready to run."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Sequence
from pathlib import Path

from ageval.dataset import consent, layout
from ageval.dataset.dataset import Dataset
from ageval.dataset.layout import MANIFEST
from ageval.dataset.prepare import prepare_dataset
from ageval.errors import InputError, Location
from ageval.models.providers import is_web_address, without_credentials


def open_dataset(
    source: str | Path | None, *, tasks: Sequence[str] = (), allow_prepare: bool = False, asset_dir: Path | None = None
) -> Dataset:
    """`tasks` help to find the dataset when there is no `source`, and spare the other tasks' assets."""
    dataset = find_dataset(source, tasks=tasks, allow_code=allow_prepare)
    return prepare_dataset(dataset, tasks=tasks, allowed=allow_prepare, asset_dir=asset_dir).dataset


def find_dataset(
    source: str | Path | None, *, tasks: Sequence[str] = (), allow_code: bool = False, runs_code: bool = True
) -> Dataset:
    """Not yet prepared. A caller that only reads it needs no consent for one from a URL."""
    if source is None:
        return _nearest(tasks)
    if isinstance(source, str) and re.match(r"[a-z][a-z0-9+]*://", source):
        return _from_url(source, allow_code, runs_code)
    path = Path(source)
    if path.name in (MANIFEST, layout.HARBOR_TASK):
        return _dataset_at(path.parent)
    if path.is_file():
        from ageval.dataset.fetch import from_archive

        return _dataset_at(from_archive(path, str(path)).root, str(path.absolute()))
    if not path.exists():
        fix = "give a dataset's folder, an archive or a URL"
        raise InputError.of("there is no such file or folder", fix=fix, at=Location(path), code="invalid_package")
    if (path / "task.yaml").is_file() and (root := _enclosing_root(path.resolve())):
        fix = f"give its dataset, and pick the task: {Location(root)} --task {path.resolve().name}"
        raise InputError.of("this is one task, not a dataset", fix=fix, at=Location(path), code="invalid_package")
    return _dataset_at(path)


def _dataset_at(root: Path, origin: str | None = None) -> Dataset:
    if layout.is_harbor(root):
        from ageval.dataset.harbor.dataset import HarborDataset

        return HarborDataset(root, origin)
    return Dataset(root, origin)


def _from_url(url: str, allow_code: bool, runs_code: bool) -> Dataset:
    from ageval.dataset.fetch import fetch

    place = without_credentials(url)
    if url.startswith(("http:", "https:")) and not is_web_address(url):
        raise InputError.of(f"{place} is not an address", fix="check its host and port", code="invalid_package")
    # A dataset chooses its own id, so only its address can be on the trusted list.
    may_run = allow_code or consent.is_trusted(place)
    before = consent.consented_version(place)
    fix = "read it first, and if you trust it, pass --allow-prepare; that is remembered until it changes"
    if runs_code and not may_run and before is None:
        cause = f"code from {place} would run on this machine with your rights"
        raise InputError.of(cause, fix=fix, code="prepare_not_allowed")
    fetched = fetch(url)
    if runs_code and not may_run and before != fetched.version:
        cause = f"{place} has changed since you allowed its code to run; its new files are in {fetched.root}"
        raise InputError.of(cause, fix=fix, code="prepare_not_allowed")
    if allow_code:
        consent.remember_consent(place, fetched.version)
    return _dataset_at(fetched.root, place)


def _enclosing_root(start: Path) -> Path | None:
    return next((folder for folder in (start, *start.parents) if (folder / MANIFEST).is_file()), None)


def _nearest(tasks: Sequence[str]) -> Dataset:
    if root := _enclosing_root(Path.cwd()):
        return Dataset(root)
    if layout.is_harbor(Path.cwd()):
        return _dataset_at(Path.cwd())
    roots = sorted(manifest.parent for manifest in Path("datasets").glob(f"*/{MANIFEST}"))
    if not roots:
        fix = "name a dataset, go into one, or start one with `ageval init DIR`"
        raise InputError.of(f"there is no {MANIFEST} here or above", fix=fix, code="invalid_package")
    fitting = roots if len(roots) == 1 else [root for root in roots if _has_tasks(root, tasks)]
    if len(fitting) == 1:
        return Dataset(fitting[0])
    named = ", ".join(map(repr, tasks))
    fix = f"name one of: {', '.join(map(str, fitting or roots))}"
    if not fitting:
        raise InputError.of(f"no dataset under ./datasets has {named}", fix=fix, code="unknown_task")
    cause = (
        f"several datasets under ./datasets have {named}" if tasks else "there are several datasets under ./datasets"
    )
    raise InputError.of(cause, fix=fix, code="invalid_package")


def _has_tasks(root: Path, patterns: Sequence[str]) -> bool:
    try:
        tasks_root = Dataset(root).tasks_root
    except InputError:  # It is reported if this dataset is the one.
        tasks_root = root / "tasks"
    names = [child.name for child in layout.task_entries(tasks_root)]
    return all(pattern in names or fnmatch.filter(names, pattern) for pattern in patterns)
