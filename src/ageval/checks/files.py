"""Checks on the files that the step left in the workspace."""

import json
from pathlib import PurePosixPath
from typing import Annotated, ClassVar, Self

from pydantic import AfterValidator, model_validator

from ageval.checks.base import Check, Evidence, Found, Needle, ValueCheck, Verdict, shown
from ageval.documents import Invalid


def _inside_workspace(text: str) -> str:
    path = PurePosixPath(text)
    if not text or path.is_absolute() or ".." in path.parts or "\0" in text:
        fix = "write a path from the top of the workspace, without `..`, such as out/report.txt"
        raise Invalid(f"{text!r} is not a path inside the workspace", fix=fix)
    return str(path)


WorkspacePath = Annotated[str, AfterValidator(_inside_workspace)]


class FileCheck(Check):
    shorthand = "path"
    reads_conversation = False
    needs_text: ClassVar[bool] = False
    needs_before: ClassVar[bool] = False

    path: WorkspacePath

    @model_validator(mode="after")
    def _is_no_glob(self) -> Self:
        if "*" in self.path:
            cause = f"{self.path!r} is read as one file's name, not as a glob"
            raise Invalid(cause, fix="name each file in a check of its own", at=("path",))
        return self


def _describe(found: Found) -> str:
    return {"missing": "nothing there", "other": found.note}.get(found.kind, f"a {found.kind}")


class FileExists(FileCheck):
    """A file or folder is there."""

    type = "file_exists"

    def grade(self, evidence: Evidence) -> Verdict:
        found = evidence.files[self.path]
        return Verdict(found.kind in ("file", "folder"), "a file or folder", _describe(found))


class FileAbsent(FileCheck):
    """Nothing is there, not even a link."""

    type = "file_absent"

    def grade(self, evidence: Evidence) -> Verdict:
        found = evidence.files[self.path]
        return Verdict(found.kind == "missing", "nothing there", _describe(found))


class FileContains(FileCheck):
    """The file has `text`."""

    type = "file_contains"
    needs_text = True

    text: Needle

    def grade(self, evidence: Evidence) -> Verdict:
        found = evidence.files[self.path]
        actual = _describe(found) if found.text is None else shown(found.text)
        return Verdict(self.text in (found.text or ""), f"a file with {shown(self.text)}", actual)


class FileJson(FileCheck, ValueCheck):
    """The file is JSON, and its value at `jsonpath` satisfies the operator."""

    type = "file_json"
    needs_text = True

    def grade(self, evidence: Evidence) -> Verdict:
        found = evidence.files[self.path]
        if found.text is None:
            return Verdict(False, self.condition, _describe(found))
        try:
            document = json.loads(found.text.removeprefix("\ufeff"))
        except (ValueError, RecursionError) as error:
            return Verdict(False, self.condition, shown(found.text), f"the file is not JSON: {error}")
        return Verdict(self.holds_in(document), self.condition, self.found_in(document))


class FileUnchanged(FileCheck):
    """The file or folder was there when the step began, and is the same at its end."""

    type = "file_unchanged"
    needs_before = True

    def grade(self, evidence: Evidence) -> Verdict:
        found = evidence.files[self.path]
        if not found.digest_before:
            return Verdict(False, "unchanged", "not there when the step began")
        if found.digest == found.digest_before:
            return Verdict(True, "unchanged", "unchanged")
        return Verdict(False, "unchanged", "changed" if found.digest else _describe(found))

    def passes_idle(self, evidence: Evidence) -> bool:
        return True
