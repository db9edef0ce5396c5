"""The case that drives a task."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ageval.agents.loop import MAX_TASK_ROUNDS
from ageval.case.case import Case
from ageval.case.home import CaseRoot
from ageval.case.load import TASK_PROMPT, load_case
from ageval.documents import Document


def load_task_case(task_folder: Path, dataset_root: Path, parameters: Mapping[str, Any]) -> Case:
    home = _home(task_folder, dataset_root, parameters)
    return load_case(Document.read(task_folder / "case.yaml", code="invalid_schema"), "case.yaml", home)


def instruction_case(text: str, folder: Path, *, step_id: str) -> Case:
    """One step in which the agent, with `bash`, is told `text` just as it is."""
    context = {"tools": [{"builtin": "bash"}], "messages": [{"role": "system", "content": TASK_PROMPT}]}
    document = Document(folder / "case.yaml", "{}", {"context": context, "steps": [{"id": step_id, "user": ""}]})
    return replace(load_case(document, step_id, _home(folder, folder, {})), users=(text,), warnings=())


def _home(task_folder: Path, dataset_root: Path, parameters: Mapping[str, Any]) -> CaseRoot:
    folder, shared = task_folder.resolve(), dataset_root.resolve() / "shared"
    return CaseRoot(
        root=folder,
        base=folder,
        system_prompt=folder / "prompts" / "system.md",
        skill_folders=(folder / "prompts" / "skills", shared / "skills"),
        own_folders=(folder, shared),
        execution={"timeout_seconds_per_step": None, "max_tool_rounds_per_step": MAX_TASK_ROUNDS},
        parameters=parameters,
    )
