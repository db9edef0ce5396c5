"""Looks for the answers in everything that the agent is given or can read."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator, Sequence

from ageval.audit import history
from ageval.audit.answers import Answer, Place, answers_of
from ageval.audit.findings import TaskAudit
from ageval.audit.junk import listed
from ageval.audit.outputs import Expected, Output, is_of_solution
from ageval.audit.survey import Snapshot, is_installed, text_of
from ageval.audit.outputs import Expected, Output, hidden_files, is_of_solution
from ageval.audit.survey import Survey, is_installed, text_of
from ageval.dataset.entries import without
from ageval.errors import abbreviated_list
from ageval.files import Entry, sha256_of

_MOST_FINDINGS = 10
_FIX = "remove it from there; answers belong only where the agent cannot read them"
_FIX_IMAGE = "keep it out of the image and of setup.sh, and copy it into the scoring environment alone"
_FIX_HISTORY = "give the agent a fresh repository: delete .git, then `git init` and commit the starting files"


class LeakSearch:
    def __init__(self, expected: Expected, solved: Snapshot | None, outputs: Sequence[Output], reply: str) -> None:
        self._task, self._start, self._prompts = expected.task, expected.start, expected.prompts
        self._script_files = expected.procedure.stages[0].setup.script_files
        self._answers = answers_of(self._task, outputs, reply)
        solution = [text_of(entry.source) for entry in self._task.answer_files() if is_of_solution(entry)]
        self._words = {word.rstrip(".") for word in re.findall(r"[\w.-]+", "\n".join([*self._prompts, *solution]))}
        self._reworked = {output.name for output in outputs if output.before is not None}
        self._reworked |= self._start.names - solved.names if solved else set()

    def report(self, audit: TaskAudit) -> None:
        repositories = history.repositories_in(self._start.files)
        leaks = ((place, self._first_in(place)) for place in self._places(tuple(repositories)))
        found = [(place, answer) for place, answer in leaks if answer]
        for place, answer in found[:_MOST_FINDINGS]:
            is_of_image = place.label.endswith("in the agent's environment")
            audit.found("answer_leak", f"{place.label} holds {answer.label}", _FIX_IMAGE if is_of_image else _FIX)
        for folder in repositories:
            try:
                self._search_history(folder, audit)
            except history.Unreadable as error:
                fix = "install git on this machine, and check the repository with `git fsck`"
                audit.left_open("history_leak", f"the repository {self._label(folder)} was not read: {error}", fix)

    def _first_in(self, place: Place) -> Answer | None:
        return next((answer for answer in self._answers if answer.is_in(place)), None)

    def _places(self, repositories: tuple[str, ...]) -> Iterator[Place]:
        task = self._task
        prompt_files = [entry for entry in task.entries if entry.name.startswith("prompts/")]
        texts = [text_of(entry.source).strip() for entry in prompt_files if entry.kind == "file"]
        yield from map(_place_of, (entry for entry in (*prompt_files, *task.shared) if entry.kind == "file"))
        if not self._start.listing:  # A set-up script's folder is left beside the workspace.
            yield from (_place_of(entry.under("environment")) for entry in self._script_files if entry.kind == "file")
        shown = "\n".join(self._prompts)
        for text in filter(None, texts):  # These have been looked at, under their own names.
            shown = shown.replace(text, "")
        yield Place("the prompt", shown)
        yield Place("a variable in the agent's environment", self._start.variables)
        inside = tuple(f"{folder}/" for folder in repositories)
        for name, copy in self._start.files.items():
            if not (name.startswith(inside) and re.search(r"/(objects|refs|logs|hooks)/", name)):
                yield self._file(self._label(name), name, text_of(copy))

    def _file(self, label: str, name: str, text: str) -> Place:
        parts = [posixpath.basename(name)] if name.startswith("/") else name.split("/")
        is_input = not self._words.isdisjoint(parts)
        return Place(label, text, name, is_input=is_input, is_reworked=name in self._reworked)

    def _label(self, name: str) -> str:
        return f"data/{name}" if self._task.has(f"data/{name}") else f"{name} in the agent's environment"

    def _search_history(self, folder: str, audit: TaskAudit) -> None:
        top = posixpath.dirname(folder) if posixpath.basename(folder) == ".git" else folder
        files = self._start.files
        checked_out = {sha256_of(copy) for name, copy in files.items() if name.startswith(top)}
        with history.opened(folder, files) as repository:
            beyond = repository.beyond_the_start()
            holding = None
            for kept in repository.contents({posixpath.basename(each.name) for each in self._answers}, checked_out):
                name = posixpath.join(top, kept.path) if kept.path else ""
                if answer := self._first_in(self._file("", name, text_of(kept.content))):
                    holding = f"{answer.label} (`git show {kept.id[:12]}`)"
                    break
        # A tool that was installed by cloning it has branches of its own, which say nothing about the task.
        is_a_tool = folder.startswith("/") and (is_installed(folder) or "/." in top or top.startswith("/opt/"))
        names = abbreviated_list(beyond, 3)
        told = [f"has {names} beyond its starting commit"] if beyond and (holding or not is_a_tool) else []
        told += [f"holds {holding}"] if holding else []
        if told:
            audit.found("history_leak", f"the repository {self._label(folder)} {', and '.join(told)}", _FIX_HISTORY)


def _place_of(entry: Entry) -> Place:
    return Place(entry.name, text_of(entry.source), entry.name)
