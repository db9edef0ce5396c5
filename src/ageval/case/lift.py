"""The two arms of `--lift`: a case with one of its skills, and the same case without."""

from __future__ import annotations

from dataclasses import replace

from ageval.case.case import Case
from ageval.case.skills import skill_schema
from ageval.checks.base import Check
from ageval.checks.effects import SkillCheck
from ageval.errors import InputError, Location


def with_skill(case: Case, name: str) -> Case:
    """The arm of a comparison that keeps the skill."""
    return replace(case, lifted_skill=name) if name in case.skill_names else case


def without_skill(case: Case, name: str) -> Case:
    """The baseline: the skill is in no prompt, no tool and no workspace. Whoever starts `bash` hides its folder."""
    removed = next((skill for skill in case.skills if skill.name == name), None)
    if removed is None:
        return case
    kept = tuple(skill for skill in case.skills if skill is not removed)
    spec, copied = case.spec, set()
    if fs := spec.mocks.fs:
        copied = {each.file for each in (*fs.files.values(), *fs.bin.values()) if each.file}
        others = {
            key: {n: each for n, each in files.items() if not (each.file and each.file.is_relative_to(removed.folder))}
            for key, files in (("files", fs.files), ("bin", fs.bin))
        }
        spec = spec.model_copy(update={"mocks": spec.mocks.model_copy(update={"fs": fs.model_copy(update=others)})})
    named = [path for path in case.files if path.is_relative_to(removed.folder) and path not in copied]
    if named or any(skill.folder.is_relative_to(removed.folder) for skill in kept):
        cause = f"the case needs files in the folder of the skill {name!r}, so it cannot be run without the skill"
        raise InputError.of(cause, fix="move those files out of that folder", at=Location(case.document.path))
    own_schema = skill_schema(case.skills)
    tools = tuple(
        tool._replace(schema=skill_schema(kept)) if tool.schema == own_schema else tool for tool in case.tools
    )
    return replace(case, spec=spec, skills=kept, tools=tools, lifted_skill=name)


def counts(case: Case, check: Check) -> bool:
    """False for a check about loading the lifted skill, which only one of the two arms could pass."""
    if case.lifted_skill is None:
        return True
    if isinstance(check, SkillCheck):
        return check.name != case.lifted_skill
    if case.skill_tools.isdisjoint(check.tools):
        return True
    settings = check.model_dump_json(exclude={"name"})
    others = (name for name in case.skill_names if name != case.lifted_skill)
    return f'"{case.lifted_skill}"' not in settings and any(f'"{name}"' in settings for name in others)
