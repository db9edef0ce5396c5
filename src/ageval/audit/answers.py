"""What counts as a task's answer, and when a text gives it away.

Layout, quotation marks, comment signs and the marks of a patch are ignored. The shorter an answer is, the more it
takes to tell a leak from chance.
"""

from __future__ import annotations

import functools
import itertools
import json
import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ageval.audit.outputs import Output, is_of_solution
from ageval.audit.survey import is_installed, text_of
from ageval.sources.source import TaskDefinition

_DISTINCTIVE = 12
_UNMISTAKABLE = 40
_ENOUGH = 0.8
_CONTEXT_LINES = 2
_LINE_MARKS = re.compile(r"^[ \t]*(?:(?:[#+>]|//)+[ \t]*)+", re.MULTILINE)
_TOKEN = re.compile(r"\d+(?:\.\d+)+|\w+|[^\w\s\"'`]")
_TELLING = r"(?:answer|solution|expected|gold|secret|spoiler|correct|hint)s?"
_TEST_CODE = re.compile(r"(^|/)(test_[^/]*|[^/]*[._](test|spec)|conftest)\.\w+$")


def gist(text: str) -> str:
    return " ".join(_TOKEN.findall(_LINE_MARKS.sub("", text)))


@dataclass(frozen=True)
class Place:
    """Text within the agent's reach."""

    label: str
    text: str
    name: str = ""
    """The file's name as the agent sees it, if it is one."""
    is_input: bool = False
    """The task or its solution names it, so it is there to be worked on."""
    is_reworked: bool = False
    """The solution changes or removes it, and may well leave a copy."""

    @functools.cached_property
    def gist(self) -> str:
        return f" {gist(self.text)} "


@dataclass(frozen=True)
class Answer:
    label: str
    passages: tuple[str, ...]
    """Each a `gist`."""
    name: str = ""
    """The file's name, from the workspace or from the folder that hides it."""
    is_output: bool = True
    """The solution writes it. Otherwise it is a file of the task, which may just be a copy of an input."""

    def is_in(self, place: Place) -> bool:
        if self._belongs_in(place):
            return False
        if sum(len(passage) for passage, word in self._keyed if word in place.text) < _ENOUGH * self._length:
            return False
        if sum(len(passage) for passage in self.passages if f" {passage} " in place.gist) < _ENOUGH * self._length:
            return False
        is_all_of_it = place.gist.strip() == self.passages[0]
        if is_installed(place.name):
            is_named = re.search(_TELLING, posixpath.basename(place.name), re.IGNORECASE) is not None
            return self._size >= (_UNMISTAKABLE if not is_all_of_it else 2 if is_named else _DISTINCTIVE)
        # What is to be found in an input, such as a line of a log, is in that input by design.
        stands_out = self._size >= _DISTINCTIVE and not (place.is_input and self.name != place.name)
        is_copy = is_all_of_it and self._size >= (_DISTINCTIVE if place.is_input else 2)
        return stands_out or is_copy or self._is_pointed_at(place)

    def _belongs_in(self, place: Place) -> bool:
        if self.is_output:
            return place.is_reworked and self.name != place.name
        is_namesake = posixpath.basename(self.name) == posixpath.basename(place.name)
        is_shown_test = is_namesake and _TEST_CODE.search(self.name) is not None
        return is_shown_test or (place.is_input and not re.search(_TELLING, place.name, re.IGNORECASE))

    def _is_pointed_at(self, place: Place) -> bool:
        if self._size > 1 and re.search(_TELLING, posixpath.basename(place.name), re.IGNORECASE):
            return self.name != place.name and len(place.gist) < 50 * len(self.passages[0])
        said = rf"(?i:(?<![a-z]){_TELLING}(?: \w+)?(?: is| :| =| is :)) {re.escape(self.passages[0][:200])}(?!\w)"
        return re.search(said, place.gist) is not None

    @functools.cached_property
    def _keyed(self) -> list[tuple[str, str]]:
        """Each passage with its longest word, whose absence rules a text out at little cost."""
        return [(passage, max(passage.split(), key=len)) for passage in self.passages]

    @functools.cached_property
    def _length(self) -> int:
        return sum(map(len, self.passages))

    @functools.cached_property
    def _size(self) -> int:
        return sum(len(passage) - passage.count(" ") for passage in self.passages)


def answers_of(task: TaskDefinition, outputs: Sequence[Output], reply: str) -> list[Answer]:
    """`reply` is the solution's last message, which is the answer where no file is."""
    answers = [answer for output in outputs for answer in _written_to(output)]
    if not outputs:
        answers += _whole("the solution's reply", reply, "", is_output=True)
    for entry in task.answer_files():
        name = re.sub(r"^(steps/[^/]+/)?[^/]+/", "", entry.name)
        # Of a file that the solution lays over the workspace, only what differs is the answer.
        if not (is_of_solution(entry) and (task.has(f"data/{name}") or any(each.name == name for each in outputs))):
            answers += _whole(entry.name, text_of(entry.source), name, is_output=False)
    return answers


def _written_to(output: Output) -> Iterator[Answer]:
    if output.reference is None:
        return
    if not (output.before or "").strip():
        yield from _whole(f"what the solution writes to {output.name}", output.reference, output.name, is_output=True)
        return
    label, old_gist = f"the solution's change to {output.name}", gist(output.before or "")
    old, new = (
        [line for line in map(gist, (text or "").splitlines()) if line] for text in (output.before, output.reference)
    )
    same_head, same_tail = _shared_lines(old, new), _shared_lines(old[::-1], new[::-1])
    in_context = " ".join(
        new[max(same_head - _CONTEXT_LINES, 0) : max(len(new) - same_tail, same_head) + _CONTEXT_LINES]
    )
    if in_context not in old_gist:
        yield Answer(label, (in_context,), output.name)
    runs = (" ".join(lines) for is_old, lines in itertools.groupby(new, set(old).__contains__) if not is_old)
    added = tuple(run for run in runs if run not in old_gist)
    if sum(len(run.replace(" ", "")) for run in added) >= _UNMISTAKABLE:
        yield Answer(label, added, output.name)


def _shared_lines(old: Sequence[str], new: Sequence[str]) -> int:
    """How many they open with in common."""
    return sum(itertools.takewhile(bool, map(str.__eq__, old, new)))


def _whole(label: str, text: str, name: str, *, is_output: bool) -> Iterator[Answer]:
    for form in (text, _only_value_in(text)):
        if re.search(r"\w", passage := gist(form)):
            yield Answer(label, (passage,), name, is_output)


def _only_value_in(text: str) -> str:
    """Of JSON such as `{"total": 4157}`, the value is the answer as much as the whole is."""
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        return ""
    values = list(document.values()) if isinstance(document, dict) else []
    return str(values[0]) if len(values) == 1 and type(values[0]) in (str, int, float) else ""
