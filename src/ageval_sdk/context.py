"""What `run(ctx)` is given."""

from __future__ import annotations

import copy
import json
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ageval_sdk import _channel
from ageval_sdk.agent import Agent

_ABSENT = object()


class RunParameterView:
    """The task's parameters, by dotted paths such as `scale.factor`."""

    def __init__(self, parameters: Mapping[str, Any]) -> None:
        self._parameters = dict(parameters)

    def get(self, path: str, default: Any = None) -> Any:
        value: Any = self._parameters
        for key in [path] if path in value else path.split("."):
            if not isinstance(value, dict) or key not in value:
                return default
            value = value[key]
        return copy.deepcopy(value)

    def __getitem__(self, path: str) -> Any:
        value = self.get(path, _ABSENT)
        if value is _ABSENT:
            raise KeyError(path)
        return value

    def __contains__(self, path: str) -> bool:
        return self.get(path, _ABSENT) is not _ABSENT

    def require_int(self, path: str) -> int:
        value = self[path]
        if type(value) is not int:
            raise KeyError(f"parameter {path} is not a whole number")
        return value

    def require_str(self, path: str) -> str:
        value = self[path]
        if not isinstance(value, str):
            raise KeyError(f"parameter {path} is not text")
        return value

    def as_mapping(self) -> dict[str, Any]:
        return copy.deepcopy(self._parameters)


@dataclass(frozen=True)
class RunScope:
    attempt_id: str
    trial_id: str
    run_id: str
    deadline_monotonic: float | None = None


@dataclass
class RunContext:
    params: RunParameterView
    scope: RunScope
    agent: Agent
    workspace_root: Path
    """In a sandbox this is a copy: changes go in before each of the agent's turns, and come back after it."""
    artifact_dir: Path
    task_root: Path
    dataset_root: Path
    published: dict[str, Path] = field(default_factory=dict)
    is_closed: bool = False

    @classmethod
    def from_job(cls, job: Mapping[str, Any]) -> RunContext:
        scope = RunScope(job["attempt_id"], job["trial_id"], job["run_id"])
        workspace, artifacts, task, dataset = map(Path, (job["workspace"], job["artifacts"], *job["path"]))
        return cls(
            RunParameterView(job["parameters"]), scope, Agent(scope.attempt_id), workspace, artifacts, task, dataset
        )

    async def run_case(self) -> dict[str, Any]:
        """Play `case.yaml`, once. Gives `passed`, `status`, `reason`, `steps` and the last answer, `text`."""
        return dict(await _channel.call_async("run_case"))

    def publish_json(self, artifact_id: str, data: Any) -> Path:
        text = json.dumps(data, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
        path = self._place(artifact_id, f"{artifact_id}.json")
        path.write_bytes(f"{text}\n".encode(errors="replace"))
        return self._register(artifact_id, path)

    def publish_file(self, artifact_id: str, source: str | Path) -> Path:
        """The evaluator finds the copy both under `artifact_id` and under the file's own stem."""
        source = Path(source)
        for name in dict.fromkeys((artifact_id + source.suffix, source.name)):
            path = self._place(artifact_id, name)
            if path.resolve() != source.resolve():
                shutil.copy(source, path)
        return self._register(artifact_id, path)

    def publish_tree(self, artifact_id: str, source: str | Path) -> Path:
        """Only registers it: what crosses to scoring is the tree that `task.yaml` declares."""
        self._place(artifact_id, artifact_id)
        return self._register(artifact_id, Path(source))

    def close(self) -> None:
        self.is_closed = True

    def _place(self, artifact_id: str, name: str) -> Path:
        if self.is_closed:
            raise RuntimeError("the context is closed")
        if "/" in artifact_id or artifact_id in ("", ".", ".."):
            raise ValueError(f"an artifact's id must be a plain name, not {artifact_id!r}")
        return self.artifact_dir / name

    def _register(self, artifact_id: str, path: Path) -> Path:
        self.published[artifact_id] = path
        return path
