"""Sets a task's workspace up before the agent starts, and takes its outputs once the agent has stopped."""

import asyncio
import difflib
import fnmatch
import posixpath
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from ageval.agents.builtin import apply_solution
from ageval.attempt.context import AttemptContext
from ageval.attempt.plan import WorkspaceSetup
from ageval.attempt.verdict import Outcome
from ageval.environments import commands
from ageval.environments.protocol import Command, Container, Environment
from ageval.errors import AttemptError
from ageval.files import Entry, copy_entries, fingerprint, walk
from ageval.formats.task_file import Artifact, Collect
from ageval.records.models import FileChange, RefusedOutput
from ageval.untar import stays_inside

CONTAINER_ROOT = "/attempt"
_MAX_REFUSALS_KEPT = 100
_MAX_CHANGES = 200
_MAX_DIFFED_BYTES = 200_000
_MAX_DIFFED_LINES = 2_000
"""Comparing is quadratic at worst, so a longer file gets no diff."""
_MAX_DIFF_LENGTH = 20_000


@dataclass(frozen=True)
class ArtifactCollector:
    artifacts: Sequence[Artifact] = ()
    rows: Sequence[Collect] = ()
    """What to take from running containers."""
    scores_workspace: bool = False
    """A scorer reads the whole workspace, so one that cannot be copied fails the attempt."""
    bare_names_first: bool = False
    """Look for an artifact under its file's name before its whole path, as datasets for ageval-cli expect."""

    @property
    def declared_paths(self) -> Iterator[tuple[str, bool]]:
        for artifact in self.artifacts:
            is_tree = artifact.kind == "tree"
            yield f"{artifact.path}/".removeprefix("workspace/") if is_tree else artifact.path, is_tree
        yield from ((row.path, True) for row in self.rows if row.path and row.service == "main")

    async def collect(self, context: AttemptContext, environment: Environment, before: Sequence[Entry]) -> Outcome:
        rows = sorted(self.rows, key=lambda row: row.service != "main")
        # These commands are how a task declares that it scores something alive, so they run before the stop.
        for row in rows:
            await _run_command(context, environment, row)
        await environment.stop_processes()
        snapshot = _Snapshot(context, environment)
        await snapshot.take()
        unusable = snapshot.unusable if self.scores_workspace else None
        failures = [f"the workspace {unusable.reason}" if unusable else None]
        failures += [await snapshot.keep(artifact, self.bare_names_first) for artifact in self.artifacts]
        failures += [await _copy_path(context, environment, row) for row in rows]
        outcome = await asyncio.to_thread(snapshot.finish, before)
        return replace(outcome, failure=next(filter(None, failures), None))


def artifacts_in(outputs: Path) -> dict[str, str]:
    """Return the name of each file or folder in `artifacts/`, by the name under which an evaluator finds it."""
    paths = sorted((outputs / "artifacts").iterdir())
    return {path.name if path.is_dir() else path.stem: path.name for path in paths}


def path_in(environment: Environment, path: str) -> PurePosixPath:
    """Return where a path that a task wrote for a container lies in this environment."""
    written = PurePosixPath(path)
    if written.is_relative_to(CONTAINER_ROOT):
        return environment.layout.root / written.relative_to(CONTAINER_ROOT)
    return written


def file_entry(name: str, path: Path) -> Entry:
    return Entry(name, "file", path, executable=bool(path.stat().st_mode & 0o100))


def tree_of(folder: Path, prefix: str, exclude: Sequence[str]) -> Iterator[Entry]:
    """Return the folder's contents below `prefix`, without what `exclude` matches."""

    def is_excluded(name: str) -> bool:
        return any(fnmatch.fnmatchcase(text, glob) for glob in exclude for text in (name, posixpath.basename(name)))

    # A link that stayed inside the workspace may still leave this part of it.
    for entry in walk(folder, skip=is_excluded):
        if entry.kind != "link" or stays_inside(entry.name, entry.target):
            yield entry.under(prefix)


class _Snapshot:
    """A copy of the workspace as the agent left it."""

    def __init__(self, context: AttemptContext, environment: Environment) -> None:
        self._context = context
        self._environment = environment
        self._folder = context.scratch / "after"
        self._refused: list[RefusedOutput] = []
        self._kept: list[str] = []
        self.unusable: RefusedOutput | None = None

    async def take(self) -> None:
        self._refused = await self._environment.get(self._environment.layout.workspace, self._folder)
        self.unusable = next((output for output in self._refused if not output.path), None)
        if self._folder.is_file():
            self._folder.unlink()
        self._folder.mkdir(exist_ok=True)

    async def keep(self, artifact: Artifact, bare_name_first: bool) -> str | None:
        """Copy the artifact to the outputs if it is there. Returns why it cannot be used, if it cannot."""
        if artifact.id in artifacts_in(self._context.outputs):
            return None
        for folder, path in self._places(artifact, bare_name_first):
            found, refused = await self._fetch(folder, path)
            if refused:
                return f"the artifact {artifact.id!r} ({path}) {refused}"
            if artifact.kind == "tree" and found.is_dir():
                entries = [Entry(artifact.id, "folder"), *tree_of(found, artifact.id, artifact.exclude)]
            elif artifact.kind == "file" and found.is_file():
                entries = [file_entry(artifact.id + (PurePosixPath(artifact.path).suffix or ".json"), found)]
            else:
                continue
            copy_entries(entries, self._context.outputs / "artifacts")
            self._kept.append(path)
            break
        return None

    def finish(self, before: Sequence[Entry]) -> Outcome:
        """List the changes, and move the copy to the outputs if the whole workspace is kept."""
        whole = self._context.plan.procedure.copies_workspace
        outcome = Outcome()
        if not self.unusable:
            outcome = _changes_between(before, walk(self._folder), ["."] if whole else self._kept)
        if whole:
            self._folder.rename(self._context.outputs / "workspace")
        return replace(outcome, refused=tuple(self._refused[:_MAX_REFUSALS_KEPT]))

    def _places(self, artifact: Artifact, bare_name_first: bool) -> list[tuple[str, str]]:
        layout, name = self._environment.layout, posixpath.basename(artifact.path)
        if artifact.kind == "tree":
            return [(layout.workspace, posixpath.normpath(f"{artifact.path}/".removeprefix("workspace/")))]
        paths = (name, artifact.path) if bare_name_first else (artifact.path, name)
        places = [(layout.workspace, path) for path in dict.fromkeys(paths)]
        return places if name == artifact.path else [*places, (layout.artifacts, name)]

    async def _fetch(self, folder: str, path: str) -> tuple[Path, str | None]:
        """Return where the copy of `path` would be, and why it cannot be used, if it cannot."""
        if self.unusable or folder != self._environment.layout.workspace:
            found = Path(tempfile.mkdtemp(dir=self._context.scratch), "copy")
            refused = await self._environment.get(f"{folder}/{path}", found)
            return found, next((output.reason for output in refused if not output.path), None)
        found = self._folder / path
        reasons = (output.reason for output in self._refused if PurePosixPath(path).is_relative_to(output.path))
        linked = any(part.is_symlink() for part in (found, *found.parents) if part.is_relative_to(self._folder))
        return found, next(reasons, "is reached through a link" if linked else None)


def _service(environment: Environment, name: str) -> Environment:
    return environment.service(name) if name != "main" and isinstance(environment, Container) else environment


async def _run_command(context: AttemptContext, environment: Environment, row: Collect) -> None:
    if not row.command:
        return
    service = _service(environment, row.service)
    ran = await commands.run(service, Command(["sh", "-c", row.command]), timeout=row.timeout_sec)
    context.log("collect", ran.output)
    if ran.exit_code:
        ending = f"took more than {row.timeout_sec:g} s" if ran.timed_out else f"ended with exit code {ran.exit_code}"
        raise AttemptError("environment_collect_failed", f"`{row.command}` {ending}\n{ran.output[-1000:]}".strip())


async def _copy_path(context: AttemptContext, environment: Environment, row: Collect) -> str | None:
    """Copy the row's path to the outputs. Returns why that could not be done, if it could not."""
    if not row.path:
        return None
    copy = Path(tempfile.mkdtemp(dir=context.scratch), "copy")
    refused = await _service(environment, row.service).get(str(path_in(environment, row.path)), copy)
    name = f"collected/{row.path.strip('/')}"
    if copy.is_dir():
        copy_entries([Entry(name, "folder"), *tree_of(copy, name, row.exclude)], context.outputs)
    elif copy.is_file():
        copy_entries([file_entry(name, copy)], context.outputs)
    else:
        return f"{row.path} {refused[0].reason if refused else 'is missing'}"
    return None


def _changes_between(before: Iterable[Entry], after: Iterable[Entry], kept: Sequence[str]) -> Outcome:
    """List what changed, for people to read. `kept` holds the paths that are copied to scoring."""
    old, new = ({entry.name: entry for entry in side if entry.kind != "folder"} for side in (before, after))

    def is_kept(name: str) -> bool:
        return any(path == "." or f"{name}/".startswith(f"{path}/") for path in kept)

    same = {name for name in old.keys() & new.keys() if fingerprint(old[name]) == fingerprint(new[name])}
    # What is nearest the top matters most; a virtual environment or a `.git` folder is what gets left out.
    names = sorted((old | new).keys() - same, key=lambda name: (name.count("/"), name))
    changes = []
    for name in sorted(names[:_MAX_CHANGES]):
        kind = "added" if name not in old else "changed" if name in new else "removed"
        diff = _diff(name, _lines(old.get(name)), _lines(new.get(name)))
        changes.append(FileChange(path=name, kind=kind, crossed=is_kept(name), diff=diff))
    return Outcome(changes=tuple(changes), changes_left_out=len(names) - len(changes))


def _lines(entry: Entry | None) -> list[str] | None:
    if entry is None:
        return []
    if entry.kind == "link":
        return [f"link to {entry.target}"]
    if isinstance(entry.source, bytes) or entry.source.stat().st_size > _MAX_DIFFED_BYTES:
        return None
    try:
        text = entry.source.read_bytes().decode()
    except UnicodeDecodeError:
        return None
    return None if "\0" in text or text.count("\n") > _MAX_DIFFED_LINES else text.splitlines()


def _diff(name: str, old: list[str] | None, new: list[str] | None) -> str | None:
    if old is None or new is None:
        return None
    diff = "\n".join(difflib.unified_diff(old, new, f"a/{name}", f"b/{name}", lineterm=""))
    cut = len(diff) - _MAX_DIFF_LENGTH
    return diff if cut <= 0 else f"{diff[:_MAX_DIFF_LENGTH]}\n[... {cut:,} characters cut ...]"


SETUP_SCRIPT = "setup.sh"


@dataclass(frozen=True)
class ScriptedSetup(WorkspaceSetup):
    solution: tuple[Entry, ...] | None = None
    """Applied at once, for a task in which the oracle gets no turn."""
    image_has_files: bool = False
    """The workspace is a folder of the image, so it holds more than `files`."""

    async def prepare(self, context: AttemptContext, environment: Environment) -> Sequence[Entry]:
        before = await super().prepare(context, environment)
        if self.script_files:
            await self._run_script(context, environment)
        if self.solution is not None:
            context.logs["solution"] = await apply_solution(environment, self.solution, context.parameter_variables)
        if self.script_files or self.solution is not None or self.image_has_files:
            await environment.get(environment.layout.workspace, context.scratch / "before")
            return list(walk(context.scratch / "before"))
        return before

    async def _run_script(self, context: AttemptContext, environment: Environment) -> None:
        folder = f"{environment.layout.root}/environment"
        await environment.put(self.script_files, folder)
        command = Command(["sh", SETUP_SCRIPT], cwd=folder, variables=context.parameter_variables)
        ran = await commands.run(environment, command)
        context.logs[SETUP_SCRIPT] = ran.output
        if ran.exit_code:
            script = next(entry.source for entry in self.script_files if entry.name == SETUP_SCRIPT)
            content = script if isinstance(script, bytes) else script.read_bytes()
            hint = "; it has Windows line endings" if b"\r\n" in content else ""
            message = f"{SETUP_SCRIPT} ended with exit code {ran.exit_code}{hint}\n{ran.output[-1000:]}"
            raise AttemptError("environment_setup_failed", message.strip())
