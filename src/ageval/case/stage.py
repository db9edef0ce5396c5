"""Who plays a case, and where."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from ageval.agents.protocol import Agent
from ageval.environments.protocol import Environment
from ageval.models.config import ModelConfig
from ageval.models.protocol import Model, ModelSettings
from ageval.transcript import Transcript


@dataclass(frozen=True)
class CaseContext:
    model: Model
    settings: ModelSettings
    transcript: Transcript
    role: str = "solver"
    environment: Environment | None = None
    """Needed for `bash` and for file checks."""
    agent: Agent | None = None
    """Takes the turns in place of the tool loop. The caller closes it."""
    judge_model: Model | None = None
    judge_config: ModelConfig | None = None
    """What a judge uses unless it names its own. They default to the agent's `model` and the case's settings."""
    run_index: int = 1
    deadline: float | None = None
    """For the agent's turns, in the event loop's time."""
    skip_conversation_checks: bool = False
    skip_judge: bool = False
    workspace: Path | None = None
    """What `workspace_dir` gives a handler when there is no environment."""

    @property
    def host_workspace(self) -> Path | None:
        return self.environment.host_workspace if self.environment else self.workspace
