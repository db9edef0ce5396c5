"""The host's copy of a sandboxed workspace, on which `run.py` works without meeting what an agent planted."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from pathlib import Path

from ageval.environments import commands
from ageval.environments.leftovers import scratch_folder
from ageval.environments.protocol import Command, Environment
from ageval.errors import AgentFailure
from ageval.files import Entry, copy_entries, fingerprint, remove_tree, walk
from ageval.records.models import RefusedOutput


class Mirror:
    """Each side is sent only what the other has changed since they last agreed, so neither undoes the other's work."""

    def __init__(self, environment: Environment, folder: Path, contents: Iterable[Entry]) -> None:
        self._environment = environment
        self._is_copy = environment.isolation.environment != "local"
        self.folder = folder if self._is_copy else Path(environment.layout.workspace)
        self.refused: list[RefusedOutput] = []
        self._agreed: dict[str, str] = {}
        self._one_at_a_time = asyncio.Lock()
        if self._is_copy:
            folder.mkdir()
            copy_entries(contents, folder)
            self._changes_in(folder)

    async def push(self) -> None:
        if not self._is_copy:
            return
        async with self._one_at_a_time:
            changed, removed = await asyncio.to_thread(self._changes_in, self.folder)
            if removed:
                names = b"\0".join(f"./{name}".encode(errors="surrogateescape") for name in removed)
                await commands.run(self._environment, Command(["xargs", "-0", "rm", "-rf"]), stdin=names)
            await self._environment.put(changed, self._environment.layout.workspace)

    async def pull(self) -> None:
        if not self._is_copy:
            return
        async with self._one_at_a_time:
            with scratch_folder() as scratch:
                self.refused = await self._environment.get(self._environment.layout.workspace, scratch / "copy")
                if whole := next((each for each in self.refused if not each.path), None):
                    raise AgentFailure(f"the workspace {whole.reason}")
                await asyncio.to_thread(self._take_from, scratch / "copy")

    def _take_from(self, copy: Path) -> None:
        changed, removed = self._changes_in(copy)
        # Deepest first, and before anything new arrives, so that no path is reached through a link.
        for path in (self.folder / name for name in sorted(removed, reverse=True)):
            if path.is_symlink() or path.is_file():
                path.unlink()
            remove_tree(path)
        copy_entries(changed, self.folder)

    def _changes_in(self, folder: Path) -> tuple[list[Entry], list[str]]:
        found = {entry.name: (entry, fingerprint(entry)) for entry in walk(folder)}
        changed = [entry for name, (entry, mark) in found.items() if self._agreed.get(name) != mark]
        removed = [name for name in self._agreed if name not in found]
        self._agreed = {name: mark for name, (_, mark) in found.items()}
        return changed, removed
