"""A case as JSON, with all that it inherits and names filled in: for `--preview` and the artifacts."""

from __future__ import annotations

import hashlib
from typing import Any

from ageval.case.case import Case
from ageval.models.config import DEFAULT_MODEL, ModelConfig, masked
from ageval.models.wire import tool_to_wire
from ageval.runs.cases.selection import PluginCase

Json = dict[str, Any]


def shown_model(model: ModelConfig) -> Json:
    price = {"price": model.price.model_dump()} if model.price else {}
    return {"name": DEFAULT_MODEL} | masked(model.as_dict() | price)


def resolved(case: Case) -> Json:
    """The case as written, with the settings that it inherits."""
    written = case.document.data
    steps = [_with_judge_masked(step) for step in written["steps"]]
    execution = case.execution.model_dump(exclude_none=True)
    if isinstance(execution["repeat"], list):
        execution["repeat"] = [{**run._asdict(), "model": shown_model(run.model)} for run in case.run_plan()]
    return {
        "case_key": case.key,
        "path": str(case.document.path),
        "plugin_root": str(case.home.root),
        "evals_root": str(case.home.base),
        "model": shown_model(case.model),
        "execution": execution,
        "context": written["context"],
        "mocks": written.get("mocks") or {},
        **({"deny": written["deny"]} if case.spec.deny else {}),
        "steps": steps,
        "outcome": written.get("outcome") or {},
    }


def _with_judge_masked(step: Json) -> Json:
    judge = step.get("assert", {}).get("judge")
    return step | {"assert": step["assert"] | {"judge": masked(judge)}} if judge else step


def skills_json(case: Case) -> list[Json]:
    return [
        {
            "requested_name": skill.name,
            "name": skill.name,
            "description": skill.description,
            "body": skill.body,
            "path": str(skill.folder / skill.entry),
            "content_hash": hashlib.sha256((skill.folder / skill.entry).read_bytes()).hexdigest(),
        }
        for skill in case.skills
    ]


def preview(each: PluginCase) -> Json:
    """Python builders are not run, so their messages are not among the initial ones."""
    case = each.case
    opening = case.opening([(one, [one.message.to_message()]) for one in case.builders if one.message])
    runs = {number: each.run(number) for number in range(1, each.attempts + 1)}
    return resolved(case) | {
        "description": case.spec.description,
        "run_plan": [{"run_index": n, "label": run.label, "model": shown_model(run.model)} for n, run in runs.items()],
        "system_prompt": opening[0].text,
        "skills": skills_json(case),
        "tools": [tool_to_wire(tool.schema) for tool in case.offered_tools()],
        "initial_messages": [message.to_dict() for message in opening],
        "fixtures": list({part["sha256"]: part for part in case.attachments()}.values()),
    }
