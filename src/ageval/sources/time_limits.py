"""Applies `--time-factor` to the plan of a task, whatever source it came from."""

import dataclasses
import math
from typing import Any

from pydantic import BaseModel

from ageval.agents.acp import AcpOptions
from ageval.attempt.case_driver import CaseDriver
from ageval.attempt.evaluator import EvaluatorScorer
from ageval.attempt.harbor import ContainerSpec, VerifierScorer
from ageval.attempt.plan import TaskPlan, WorkspaceSetup
from ageval.attempt.script_driver import ScriptDriver
from ageval.case.mocks import CliMocks, FsLimits
from ageval.case.root import CasePolicy
from ageval.case.schema import CaseModel, Execution
from ageval.documents import Document
from ageval.environments.protocol import Resources
from ageval.files import Entry
from ageval.formats.harbor import Healthcheck, Hook
from ageval.formats.task_file import Collect, Limits
from ageval.models.config import ModelConfig
from ageval.models.scripted import Script

TIME_LIMITS: dict[type, tuple[str, ...]] = {
    Limits: ("wall_time_seconds", "environment_seconds", "evaluate_seconds"),
    WorkspaceSetup: ("seconds",),
    CaseDriver: ("seconds",),
    ScriptDriver: ("seconds", "turn_seconds"),
    EvaluatorScorer: ("seconds", "turn_seconds"),
    Collect: ("timeout_sec",),
    ContainerSpec: ("start_seconds",),
    VerifierScorer: ("seconds",),
    Healthcheck: ("timeout_sec", "start_period_sec", "interval_sec"),
    Hook: ("timeout_sec",),
    Execution: ("timeout_seconds_per_step",),
    CasePolicy: ("bash_seconds", "code_seconds"),
    CliMocks: ("passthrough_timeout_seconds",),
    FsLimits: ("timeout_seconds", "cpu_seconds"),
    Resources: ("cpu_seconds",),
    AcpOptions: ("idle_timeout_seconds",),
    ModelConfig: ("timeout",),
    CaseModel: ("timeout",),
}
"""The fields of a plan's parts that limit a time. A limit that no plan can hold reads `TaskPlan.time_factor`."""
_WITHOUT_LIMITS = (Document, Entry, Script)
"""These are large, and not worth searching."""


def with_time_factor(plan: TaskPlan, factor: float) -> TaskPlan:
    """Return the plan with every time limit multiplied by `factor`. What has no limit still has none."""
    # By identity, so that a part that the plan holds in two places is still one part afterwards.
    done: dict[int, Any] = {}

    def scaled(part: Any) -> Any:
        if id(part) not in done:
            changes = {key: new for key, old in _members(part).items() if (new := scaled(old)) is not old}
            for name in (name for kind in type(part).__mro__ for name in TIME_LIMITS.get(kind, ())):
                if seconds := getattr(part, name):
                    # The kernel counts processor time in whole seconds.
                    changes[name] = math.ceil(seconds * factor) if isinstance(part, Resources) else seconds * factor
            done[id(part)] = _changed(part, changes) if changes else part
        return done[id(part)]

    scaled_plan: TaskPlan = scaled(plan)
    return dataclasses.replace(scaled_plan, time_factor=factor)


def _members(part: Any) -> dict[Any, Any]:
    if isinstance(part, (*_WITHOUT_LIMITS, type)):
        return {}
    if isinstance(part, BaseModel):
        return {name: getattr(part, name) for name in type(part).model_fields}
    if dataclasses.is_dataclass(part):
        names = (field.name for field in dataclasses.fields(part) if field.init)
        return {name: getattr(part, name) for name in names if not name.startswith("_")}
    if type(part) in (tuple, list):
        return dict(enumerate(part))
    return part if isinstance(part, dict) else {}


def _changed(part: Any, changes: dict[Any, Any]) -> Any:
    if isinstance(part, BaseModel):
        copy = part.model_copy(update=changes)
        for cached in vars(copy).keys() - type(copy).model_fields.keys():
            del vars(copy)[cached]
        return copy
    if isinstance(part, tuple | list):
        return type(part)(changes.get(index, item) for index, item in enumerate(part))
    return part | changes if isinstance(part, dict) else dataclasses.replace(part, **changes)
