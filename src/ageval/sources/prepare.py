"""Makes a dataset ready: consent first, then its assets, then its script."""

from __future__ import annotations

import contextlib
import contextvars
import fnmatch
import os
import subprocess
import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from ageval.documents.text import decode
from ageval.errors import InputError, Problems
from ageval.files import write_atomically
from ageval.formats import layout
from ageval.formats.manifest import Asset
from ageval.progress import reporter
from ageval.sources import digests, trust
from ageval.sources.assets import exclusively, install_assets, is_in_place
from ageval.sources.native import Dataset

SCRIPT_SECONDS = 600
LAST_LINES_SHOWN = 10
_LONGEST_LINE = 4096
_MARKER = Path(".ageval", "prepared")


@dataclass(frozen=True)
class Preparation:
    downloaded: tuple[str, ...] = ()
    skipped: tuple[str, ...] = ()
    """The assets that were in place already."""
    script_ran: bool = False
    was_due: bool = False
    """There was work to do, for this command or another, so what was read of the dataset before is out of date."""


def prepare_dataset(
    dataset: Dataset,
    *,
    tasks: Sequence[str] = (),
    allowed: bool = False,
    asset_dir: Path | None = None,
    force: bool = False,
) -> Preparation:
    """With `tasks`, assets in other tasks' folders are left alone unless the script is to run."""
    if dataset.manifest.prepare:
        _require_consent(dataset, dataset.manifest.prepare, allowed)
    wanted = [asset for asset in dataset.manifest.assets if _serves(dataset.task_of(asset), tasks)]
    if not _script_is_due(dataset, force) and not _absent(dataset, wanted):
        return Preparation((), tuple(asset.path for asset in wanted), False)

    with exclusively(_state_folder(dataset) / "prepare.lock", "preparing this dataset"):
        # Whoever held the lock may have done the work.
        dataset = Dataset(dataset.root, dataset.origin)
        script = dataset.manifest.prepare if _script_is_due(dataset, force) else None
        wanted = dataset.manifest.assets if script else wanted
        absent = _absent(dataset, wanted)
        install_assets(dataset, absent, asset_dir)
        if script:
            (dataset.root / _MARKER).unlink(missing_ok=True)
            _run_script(dataset, script)
        dataset = Dataset(dataset.root, dataset.origin)
        if script:
            _check_assets_survived(dataset)
            write_atomically(dataset.root / _MARKER, _script_inputs(dataset))
    downloaded = dict.fromkeys(asset.path for asset in absent)
    skipped = tuple(asset.path for asset in wanted if asset.path not in downloaded)
    return Preparation(tuple(downloaded), skipped, script is not None, was_due=True)


def _require_consent(dataset: Dataset, script: str, allowed: bool) -> None:
    path, place = dataset.root / script, str(dataset.root)
    dataset.contents.check_inside(path)
    version = dataset.sha256(path) if path.is_file() else None
    before = trust.consented_version(place)
    if not (allowed or trust.is_trusted(dataset.manifest.dataset_id, place) or (version and version == before)):
        cause = f"{script} has changed since you allowed it" if before else f"the dataset wants to run {script}"
        fix = f"read {path}, and if you trust it, pass --allow-prepare; that is remembered until the script changes"
        cause += ", and it would run on this machine with your rights"
        raise InputError(dataset.document.problem(("prepare",), cause, fix=fix, code="prepare_not_allowed"))
    if version is None:
        raise _failure(dataset, f"there is no script {script}", "add it, or remove `prepare`")
    if allowed:
        trust.remember_consent(place, version)


def _serves(owner: str | None, patterns: Sequence[str]) -> bool:
    return owner is None or not patterns or any(owner == each or fnmatch.fnmatchcase(owner, each) for each in patterns)


def _absent(dataset: Dataset, assets: Sequence[Asset]) -> list[Asset]:
    problems = Problems()
    absent = []
    for asset in assets:
        with problems.gathering():
            if not is_in_place(dataset, asset):
                absent.append(asset)
    problems.raise_if_any()
    return absent


def _script_is_due(dataset: Dataset, force: bool) -> bool:
    if not dataset.manifest.prepare:
        return False
    marker = dataset.root / _MARKER
    if force or not marker.is_file() or not layout.has_tasks(dataset.tasks_root):
        return True
    return marker.read_bytes() != _script_inputs(dataset)


def _script_inputs(dataset: Dataset) -> bytes:
    """The script, the assets, and the root's Python, to which a script often hands its work."""
    script = dataset.contents.at(dataset.manifest.prepare or "")
    pins = {asset.path: asset.sha256 for asset in dataset.manifest.assets}
    return digests.digest_of(digests.listing_of([*script, *dataset.root_modules], dataset.sha256) | pins).encode()


def _state_folder(dataset: Dataset) -> Path:
    folder = dataset.root / _MARKER.parent
    dataset.contents.check_inside(folder)
    folder.mkdir(exist_ok=True)
    if not (folder / ".gitignore").exists():
        write_atomically(folder / ".gitignore", b"*\n")
    return folder


def _run_script(dataset: Dataset, script: str) -> None:
    last_lines: deque[str] = deque(maxlen=LAST_LINES_SHOWN)
    process = subprocess.Popen(
        _shell_command(dataset.root / script),
        cwd=dataset.root,
        env=os.environ | {"AGEVAL_DATASET_ROOT": str(dataset.root)},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    showing = threading.Thread(target=contextvars.copy_context().run, args=(_show, process.stdout, last_lines))
    showing.daemon = True
    try:
        with reporter().activity(f"running {script}"):
            showing.start()
            code = process.wait(SCRIPT_SECONDS)
        fault = f"was killed by signal {-code}" if code < 0 else f"exited with {code}" if code else None
    except subprocess.TimeoutExpired:
        fault = f"did not finish in {SCRIPT_SECONDS} s"
    finally:
        _end(process)
    # Bounded, because a program that the script left in the background keeps the pipe open.
    showing.join(timeout=2)
    if fault:
        output = "".join(f"\n  | {line}" for line in last_lines.copy())
        raise _failure(dataset, f"{script} {fault}{output}", "fix the script; it will run again next time")


def _shell_command(script: Path) -> list[str]:
    content = script.read_bytes()
    with contextlib.suppress(UnicodeDecodeError):
        if (text := decode(content)).encode() != content:
            # The shell would take a byte order mark and carriage returns for parts of commands.
            return ["/bin/sh", "-c", text, str(script)]
    return ["/bin/sh", str(script)]


def _show(output: IO[bytes], last_lines: deque[str]) -> None:
    with output:
        while line := output.readline(_LONGEST_LINE):
            last_lines.append(line.decode(errors="replace").rstrip())
            reporter().output(last_lines[-1])


def _end(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        import psutil

        children = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        for child in children:
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
        process.wait()


def _check_assets_survived(dataset: Dataset) -> None:
    problems = Problems()
    for asset in _absent(dataset, dataset.manifest.assets):
        keys = ("assets", dataset.manifest.assets.index(asset))
        cause = f"{dataset.manifest.prepare} changed or removed the asset {asset.path}"
        problems.add(dataset.document.problem(keys, cause, fix="let it work on a copy", code="asset_digest_mismatch"))
    problems.raise_if_any()


def _failure(dataset: Dataset, cause: str, fix: str) -> InputError:
    return InputError(dataset.document.problem(("prepare",), cause, fix=fix, code="prepare_failed"))
