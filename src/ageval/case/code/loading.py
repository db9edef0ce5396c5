"""From a reference such as `py/mocks.py:reserve` to the function."""

from __future__ import annotations

import importlib
import itertools
import sys
import threading
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

_numbers = itertools.count(1)
_importing = threading.RLock()
_added: list[str] = []


class Function(NamedTuple):
    reference: str
    """As the case has it."""
    source: Path | str
    """A file, or a module's name."""
    name: str
    folders: tuple[Path, ...]
    """Where its imports are sought, after the installed packages."""

    @property
    def file(self) -> Path | None:
        """None for a module that is installed, and so is no part of the plugin or task."""
        if isinstance(self.source, Path):
            return self.source
        stem = self.source.replace(".", "/")
        places = (folder / name for folder in self.folders for name in (f"{stem}/__init__.py", f"{stem}.py"))
        return next(filter(Path.is_file, places), None)


def load(function: Function) -> Callable[..., Any]:
    """A file is executed anew each time, so that no run sees the globals of another."""
    with _importing:
        _search_first([str(folder) for folder in function.folders])
        source = function.source
        module = _execute(source) if isinstance(source, Path) else importlib.import_module(source)
    loaded: Callable[..., Any] = getattr(module, function.name)
    return loaded


def forget(function: Callable[..., Any]) -> None:
    """Let go of the module that `load` made for the function."""
    if (name := getattr(function, "__module__", None) or "").startswith("_case_code_"):
        sys.modules.pop(name, None)


def _execute(path: Path) -> types.ModuleType:
    module = types.ModuleType(f"_case_code_{next(_numbers)}")
    module.__file__ = str(path)
    # Dataclasses and pydantic look their own module up while a class is being defined.
    sys.modules[module.__name__] = module
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), module.__dict__)
    return module


def _search_first(folders: list[str]) -> None:
    """Two plugins may each have a `helpers.py`, and neither must be given the other's."""
    if _added == folders:
        return
    if gone := [folder for folder in _added if folder not in folders]:
        # Read from the namespace, since a lazy module would be set off by asking for an attribute.
        files = {
            name: str(getattr(module, "__dict__", {}).get("__file__")) for name, module in sys.modules.copy().items()
        }
        tops = {name: name.partition(".")[0] for name in files}
        stale = {tops[name] for name in files if any(files[name].startswith(f"{old}/{tops[name]}") for old in gone)}
        for name in (name for name in files if tops[name] in stale):
            sys.modules.pop(name, None)
    for folder in _added:
        if folder in sys.path:
            del sys.path[-1 - sys.path[::-1].index(folder)]
    _added[:] = folders
    sys.path.extend(folders)
    importlib.invalidate_caches()
