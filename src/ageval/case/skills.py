"""Skills: their files, their catalogue in the system prompt, and the tool that reads them."""

import html
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import ConfigDict

from ageval.agents.loop import CALL_REASON, error_result
from ageval.documents import Document, Spec, read_text
from ageval.documents.text import MAX_BYTES, decode
from ageval.errors import InputError, Location
from ageval.transcript import ToolSchema

_FRONT_MATTER = re.compile(r"---[ \t]*(\n(?:.*\n)*?)---[ \t]*(?:\n|\Z)")


class _FrontMatter(Spec):
    model_config = ConfigDict(extra="ignore")

    name: str
    description: str


@dataclass(frozen=True)
class Skill:
    name: str
    description: str
    body: str
    folder: Path
    entry: str

    @classmethod
    def read(cls, name: str, folder: Path, entry: str) -> Self:
        path = folder / entry
        text = read_text(path)
        if not (found := _FRONT_MATTER.match(text)):
            fix = "start the file with `name` and `description` between two lines of `---`"
            raise InputError.of("the skill has no front matter", fix=fix, at=Location(path, 1))
        document = Document.from_text(found[1], path)
        front = document.parse(_FrontMatter)
        if front.name != name:
            cause = f"the skill is named {front.name!r}, but its folder is {name!r}"
            raise InputError(document.problem(("name",), cause, fix="make the two the same"))
        if not front.description.strip():
            fix = "say what the skill is for: it is all that the model knows before loading it"
            raise InputError(document.problem(("description",), "the description is blank", fix=fix))
        return cls(name, front.description.strip(), text[found.end() :].strip(), folder.resolve(), entry)


def with_catalogue(prompt: str, skills: Sequence[Skill]) -> str:
    blocks = "\n".join(
        f"<skill>\n<name>\n{html.escape(skill.name)}\n</name>\n"
        f"<description>\n{html.escape(skill.description)}\n</description>\n</skill>"
        for skill in skills
    )
    return f"{prompt.rstrip()}\n<available_skills>\n{blocks}\n</available_skills>"


def skill_schema(skills: Sequence[Skill]) -> ToolSchema:
    properties = {
        "name": {"type": "string", "enum": [skill.name for skill in skills], "description": "The skill to read."},
        "file": {"type": "string", "description": "A file in the skill's folder. Leave out for its instructions."},
        "call_reason": CALL_REASON,
    }
    return ToolSchema(
        name="skill",
        description="Read the instructions of one of the available skills, or a file that they mention.",
        parameters={"type": "object", "properties": properties, "required": ["name"], "additionalProperties": False},
    )


def read_skill_file(skills: Sequence[Skill], arguments: Mapping[str, Any]) -> Any:
    """Return the result of a call to the `skill` tool: the file's text, or an error for the model."""
    skill = next((skill for skill in skills if skill.name == arguments.get("name")), None)
    if skill is None:
        return error_result("UNKNOWN_ERROR", "unknown error")
    name = arguments.get("file", skill.entry)
    invalid = error_result("INVALID_SKILL_FILE", "`file` must be a relative path inside the skill's folder")
    if not isinstance(name, str) or not name.strip() or Path(name).is_absolute():
        return invalid
    try:
        path = (skill.folder / name).resolve()
        if not path.is_relative_to(skill.folder) and name != skill.entry:
            return invalid
        if path.is_file():
            if path.stat().st_size > MAX_BYTES:
                return error_result("SKILL_FILE_NOT_TEXT", f"{name} is larger than {MAX_BYTES >> 20} MiB")
            return decode(path.read_bytes())
    except UnicodeDecodeError:
        return error_result("SKILL_FILE_NOT_TEXT", f"{name} is not UTF-8 text")
    except (OSError, ValueError, RuntimeError):  # A name that is too long, holds a NUL, or is a loop of links.
        return invalid
    return error_result("SKILL_FILE_NOT_FOUND", f"the skill {skill.name} has no file {name}")
