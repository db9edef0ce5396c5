"""Finds stored runs."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator
from pathlib import Path

from ageval.errors import InputError, suggest
from ageval.progress import reporter
from ageval.records.store import RunStore

RUNS = Path(".ageval", "runs")
_log = logging.getLogger(__name__)


def runs_folder(root: Path) -> Path:
    """Return the folder for new runs of the dataset or plugin at `root`."""
    return Path(os.environ.get("AGEVAL_RUNS_DIR") or root / RUNS).absolute()


def run_folders(start: Path | None = None) -> list[Path]:
    """List the runs of `start`, of the folders above it and of those up to two levels below it, newest first."""
    start = (start or Path.cwd()).absolute()
    places = [folder / RUNS for folder in (start, *start.parents)]
    places += [child / RUNS for child in _subfolders(start)]
    places += [grandchild / RUNS for child in _subfolders(start) for grandchild in _subfolders(child)]
    found = {run.resolve() for place in {*places, runs_folder(start)} for run in _subfolders(place)}
    headers = [run / "run.json" for run in found if (run / "run.json").is_file()]
    return [header.parent for header in sorted(headers, key=lambda path: path.stat().st_mtime_ns, reverse=True)]


def all_runs(start: Path | None = None) -> list[RunStore]:
    """Open the runs near `start`, newest first. A run that cannot be read is left out with a warning."""
    stores = []
    for folder in run_folders(start):
        try:
            stores.append(RunStore.open(folder))
        except InputError as error:
            reporter().warn(str(error))
    return sorted(stores, key=lambda store: store.header.started_at, reverse=True)


def find_run(reference: str | Path, start: Path | None = None) -> RunStore:
    """Open the run that `reference` names: an id, a unique prefix of one, `latest`, or a run's folder."""
    if Path(reference, "run.json").is_file():
        return RunStore.open(Path(reference))
    folders = run_folders(start)
    _log.debug("looking for run %s among %d stored near %s", reference, len(folders), start or Path.cwd())
    if not folders:
        fix = "go to the dataset or plugin that was run, or give the run's folder"
        raise InputError.of(f"there is no stored run here, so {str(reference)!r} names none", fix=fix)
    if reference == "latest":
        return next(iter(all_runs(start)), None) or RunStore.open(folders[0])
    matches = [folder for folder in folders if reference and folder.name.startswith(str(reference))]
    if len(matches) == 1:
        return RunStore.open(matches[0])
    if matches:
        names = ", ".join(folder.name for folder in matches)
        raise InputError.of(f"{str(reference)!r} fits several runs: {names}", fix="type more of the id")
    names_fix = suggest(str(reference), ["latest", *(folder.name for folder in folders)])
    raise InputError.of(f"there is no run {str(reference)!r}", fix=f"{names_fix} (`ageval runs` lists them)")


def _subfolders(folder: Path) -> Iterator[Path]:
    try:
        with os.scandir(folder) as children:
            yield from (Path(child) for child in children if not child.name.startswith(".") and child.is_dir())
    except OSError:
        return
