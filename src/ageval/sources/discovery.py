"""From what the user typed to the loader that reads it."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ageval.errors import InputError, Location
from ageval.formats import layout
from ageval.formats.layout import MANIFEST
from ageval.formats.manifest import read_manifest
from ageval.models.providers import is_web_address, without_credentials
from ageval.progress import reporter
from ageval.registry import add_import_folder, extensions_refused
from ageval.request import RunRequest
from ageval.sources import trust
from ageval.sources.archive import is_our_archive
from ageval.sources.folders import TaskFolders
from ageval.sources.source import LOADERS, TaskSource

_URL = re.compile(r"[a-z][a-z0-9+]*://")
_ALLOW = "read it first, and if you trust it, pass --allow-prepare; that is remembered until it changes"


def find_source(request: RunRequest) -> tuple[str, TaskSource]:
    """Return the name of the loader, and the source that the request points at. It is not yet prepared."""
    if request.folder:
        from ageval.sources.plugin import PluginSource

        return "plugin", PluginSource(request.folder, request=request)
    return _open(*_locate(request, runs_code=True), request.loader)


@contextmanager
def reading_source(request: RunRequest) -> Iterator[TaskSource]:
    """Open a source only to read it. One from a URL then needs no consent, but loads no extension without it."""
    path, origin = _locate(request, runs_code=False)
    with ExitStack() as stack:
        if origin and _URL.match(origin) and not (request.allow_prepare or trust.is_trusted(origin)):
            stack.enter_context(extensions_refused(f"{origin} is not allowed to run code", _ALLOW))
        yield _open(path, origin, request.loader)[1]


def find_dataset(request: RunRequest) -> TaskFolders:
    """Find a dataset or Harbor tasks, for the commands that take no other kind of source."""
    from ageval.sources.folders import TaskFolders

    kind, source = find_source(request)
    if not isinstance(source, TaskFolders):
        cause = f"this command takes a dataset or Harbor tasks, and the {kind} loader reads this source"
        raise InputError.of(cause, fix="`ageval run --probe` checks any source", at=Location(source.path))
    return source


def _locate(request: RunRequest, *, runs_code: bool) -> tuple[Path, str | None]:
    """Return the source's path on this machine, and the archive or URL that it is a copy of, if it is one."""
    if request.dataset is None:
        return _nearest(request.tasks), None
    if _URL.match(request.dataset):
        return _from_url(request.dataset, request.allow_prepare, runs_code)
    path = Path(request.dataset)
    if path.name in (MANIFEST, layout.HARBOR_TASK, "yama.toml"):
        return path.parent, None
    if not path.exists():
        fix = "give a dataset's or a plugin's folder, an archive or a URL"
        raise InputError.of("there is no such file or folder", fix=fix, at=Location(path), code="invalid_package")
    if path.is_file() and not request.loader and (is_our_archive(path) or not _recognizing_loader(path)):
        from ageval.sources.fetch import from_archive

        return from_archive(path, str(Location(path))).root, str(path.absolute())
    if (path / "task.yaml").is_file() and (root := _enclosing_root(path.resolve())):
        fix = f"give its dataset, and pick the task: {Location(root)} --task {path.resolve().name}"
        raise InputError.of("this is one task, not a dataset", fix=fix, at=Location(path), code="invalid_package")
    return path, None


def _open(path: Path, origin: str | None, loader: str | None) -> tuple[str, TaskSource]:
    loader = loader or _recognizing_loader(path)
    if loader is None and origin:
        fix = "make an archive with `ageval pack`; for a folder in a repository, add #subdirectory=PATH"
        raise InputError.of(f"{origin} has no {MANIFEST} at its top", fix=fix, code="invalid_package")
    if loader is None:
        cause = f"there is no {MANIFEST} here, nor a Harbor task or a plugin"
        fix = "give the folder that holds it, or start a dataset with `ageval init DIR`"
        raise InputError.of(cause, fix=fix, at=Location(path), code="invalid_package")
    source = LOADERS.get(loader)(path, origin)
    add_import_folder(source.root)
    return loader, source


def _recognizing_loader(path: Path) -> str | None:
    if built_in := next((name for name in LOADERS.built_ins if LOADERS.get(name).recognizes(path)), None):
        return built_in
    for name in LOADERS.names():
        try:
            if LOADERS.get(name).recognizes(path):
                return name
        except InputError as error:  # One loader that cannot be used must not keep the others from being asked.
            reporter().warn(str(error))
    return None


def _from_url(url: str, allow_code: bool, runs_code: bool) -> tuple[Path, str]:
    from ageval.sources.fetch import fetch

    place = without_credentials(url)
    if url.startswith(("http:", "https:")) and not is_web_address(url):
        raise InputError.of(f"{place} is not an address", fix="check its host and port", code="invalid_package")
    # A dataset chooses its own id, so only its address can be on the trusted list.
    may_run = allow_code or trust.is_trusted(place)
    before = trust.consented_version(place)
    if runs_code and not may_run and before is None:
        cause = f"code from {place} would run on this machine with your rights"
        raise InputError.of(cause, fix=_ALLOW, code="prepare_not_allowed")
    fetched = fetch(url)
    if runs_code and not may_run and before != fetched.version:
        cause = f"{place} has changed since you allowed its code to run; its new files are in {fetched.root}"
        raise InputError.of(cause, fix=_ALLOW, code="prepare_not_allowed")
    if allow_code:
        trust.remember_consent(place, fetched.version)
    return fetched.root, place


def _enclosing_root(start: Path) -> Path | None:
    return next((folder for folder in (start, *start.parents) if (folder / MANIFEST).is_file()), None)


def _nearest(tasks: Sequence[str]) -> Path:
    if root := _enclosing_root(Path.cwd()):
        return root
    if layout.is_harbor(Path.cwd()):
        return Path.cwd()
    roots = sorted(manifest.parent for manifest in Path("datasets").glob(f"*/{MANIFEST}"))
    if not roots and LOADERS.get("plugin").recognizes(Path.cwd()):
        return Path.cwd()
    if not roots:
        fix = "name a dataset, go into one, or start one with `ageval init DIR`"
        raise InputError.of(f"there is no {MANIFEST} here or above", fix=fix, code="invalid_package")
    fitting = roots if len(roots) == 1 else [root for root in roots if _has_tasks(root, tasks)]
    if len(fitting) == 1:
        return fitting[0]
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
        tasks_root = root / read_manifest(root)[0].tasks.root
    except InputError:  # It is reported if this dataset is the one.
        tasks_root = root / "tasks"
    names = [child.name for child in layout.task_entries(tasks_root)]
    return all(pattern in names or fnmatch.filter(names, pattern) for pattern in patterns)
