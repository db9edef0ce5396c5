"""An attempt while it is under way, and the verdict that it adds up to."""

from __future__ import annotations

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from ageval.agents.executors import AgentContext
from ageval.attempt.plan import Plan
from ageval.attempt.venue import Venue
from ageval.case.outcome import skill_triggers, tag_fields
from ageval.environments.protocol import Environment
from ageval.errors import AttemptError
from ageval.models.limits import Metered
from ageval.models.protocol import Model
from ageval.models.recording import RecordedModel
from ageval.models.script import ScriptedModel
from ageval.records.models import (
    Attempt,
    AttemptDetails,
    AttemptResult,
    CaseResult,
    ErrorInfo,
    Evaluation,
    FileChange,
    Isolation,
    Phase,
    RefusedOutput,
    Status,
    new_attempt_id,
    now,
)
from ageval.transcript import Transcript

_LONGEST_REASON = 500


@dataclass
class Work:
    plan: Plan
    venue: Venue
    number: int
    scratch: Path
    model_for: Callable[[Model], Model]
    id: str = field(default_factory=new_attempt_id)
    started_at: datetime = field(default_factory=now)
    transcript: Transcript = field(default_factory=Transcript)
    logs: dict[str, str] = field(default_factory=dict)
    phases: dict[str, float] = field(default_factory=dict)
    phase: Phase = "environment"
    isolation: Isolation | None = None
    invocations: int = 0
    limit: str | None = None
    failure: str | None = None
    """Why the attempt fails whatever the evaluator would say."""
    error: ErrorInfo | None = None
    case: CaseResult | None = None
    evaluation: Evaluation | None = None
    changes: tuple[FileChange, ...] = ()
    changes_left_out: int = 0
    refused: list[RefusedOutput] = field(default_factory=list)
    outputs_digest: str | None = None
    """Set once the outputs are collected."""
    earlier: Transcript | None = None
    """The stored attempt's, when it is being scored again."""
    _models: dict[str, Model] = field(default_factory=dict)

    @property
    def outputs(self) -> Path:
        """Holds `artifacts/`, and if they cross to scoring, `workspace/` and `collected/`."""
        return self.scratch / "outputs"

    @contextlib.asynccontextmanager
    async def during(self, phase: Phase, seconds: float | None = None) -> AsyncIterator[None]:
        """Time a phase. Taking more than `seconds` is an ERROR."""
        self.phase, began = phase, time.monotonic()
        try:
            async with asyncio.timeout(seconds or None) as clock:
                yield
        except TimeoutError:
            if not clock.expired():
                raise
            self.limit = f"{phase}_seconds"
            raise AttemptError(f"{phase}_timeout", f"the limit of {seconds:g} s ({self.limit}) was reached") from None
        finally:
            self.phases[phase] = round(self.phases.get(phase, 0) + time.monotonic() - began, 4)

    def log(self, name: str, text: str) -> None:
        self.logs[name] = self.logs.get(name, "") + text

    def model_of(self, role: str) -> Model:
        """The same for all of a role's sessions, so that a script and the attempt's limits run through them."""
        if role not in self._models:
            player, limits = self.plan.cast[role], self.plan.task.spec.limits
            model: Model = ScriptedModel(player.script) if player.script else self.venue.live_model
            if player.script and player is self.plan.agent and self.earlier:
                # The judge's place among the agent's replies cannot be found again, but what it said is on record.
                model = RecordedModel(self.earlier)
            model = self.model_for(model)
            if player is self.plan.agent and (limits.max_tokens or limits.max_cost_usd):
                model = Metered(model, max_tokens=limits.max_tokens, max_cost_usd=limits.max_cost_usd)
            self._models[role] = model
        return self._models[role]

    def seat(self, role: str, environment: Environment) -> AgentContext:
        player = self.plan.cast[role]
        model = self.model_of(role)
        return AgentContext(
            role, environment, model, player.settings, self.transcript, player.solution, self.parameter_variables
        )

    @property
    def parameter_variables(self) -> dict[str, str]:
        return {"AGEVAL_PARAMETERS": json.dumps(dict(self.plan.task.parameters))}

    def finished(self) -> Attempt:
        status, score, reason = self._verdict()
        task = self.plan.task
        is_rejected = self.evaluation is not None and self.evaluation.status == "FAIL"
        result = AttemptResult(
            id=self.id,
            task_id=task.id,
            number=self.number,
            task_digest=task.digest,
            status=status,
            score=score,
            reason=" ".join(reason.split())[:_LONGEST_REASON],
            metrics=self.evaluation.metrics if self.evaluation else {},
            error=self.error,
            limit=self.limit,
            isolation=self.isolation,
            usage=self.transcript.usage(),
            agent_invocations=self.invocations,
            skills=skill_triggers(self.case) if self.case else (),
            started_at=self.started_at,
            seconds=round(sum(self.phases.values()), 4),
            phases=self.phases,
            outputs_digest=self.outputs_digest,
            **tag_fields(task.case, self.case, all_else_passed=not (self.failure or self.limit or is_rejected)),
        )
        details = AttemptDetails(
            transcript=self.transcript,
            case=self.case,
            evaluation=self.evaluation,
            logs={name: text for name, text in self.logs.items() if text},
            changes=self.changes,
            changes_left_out=self.changes_left_out,
            refused=tuple(self.refused),
            failure=self.failure,
        )
        return Attempt(result, details, self.outputs if self.outputs_digest else None)

    def _verdict(self) -> tuple[Status, float | None, str]:
        if self.error:
            return "ERROR", None, f"{self.error.title}: {self.error.message}"
        case_failure = self.case.reason if self.case and self.case.status != "PASS" else None
        said = self.evaluation
        if said and said.status == "FAIL":
            reasons, score = [case_failure, self.failure, said.reason or "the evaluator said FAIL"], said.score
        elif case_failure is None and self.failure is None and (said or (self.case and not self.limit)):
            return "PASS", said.score if said else 1.0, ""
        else:
            reasons, score = [case_failure, self.failure], 0.0
        if self.limit and not case_failure:
            reasons.insert(0, f"reached the limit {self.limit}")
        return "FAIL", score, "; ".join(filter(None, reasons)) or "run.py never played the case"
