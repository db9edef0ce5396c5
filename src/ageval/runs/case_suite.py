"""A plugin's cases, as a suite."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ageval.case.case import Case
from ageval.case.outcome import skill_triggers, tag_fields
from ageval.case.play import regrade_case, run_case
from ageval.case.stage import CaseContext
from ageval.environments.protocol import EnvironmentSpec
from ageval.environments.start import start_environment
from ageval.errors import AttemptError, InputError, Location, Problem, Problems
from ageval.files import remove_tree, sha256_of, tree_digest, walk
from ageval.models.config import masked
from ageval.models.protocol import Model, ModelSettings
from ageval.models.recording import RecordedModel
from ageval.models.script import ScriptedModel, load_script
from ageval.records.models import (
    Attempt,
    AttemptDetails,
    AttemptResult,
    CaseResult,
    ErrorInfo,
    Isolation,
    PlannedTask,
    Setup,
    Slot,
    Source,
    now,
)
from ageval.runs.cases.pacing import Pacing
from ageval.runs.cases.sandbox import Sandboxes
from ageval.runs.cases.selection import CaseOptions, PluginCase, run_folder, select
from ageval.runs.suite import Assignment
from ageval.transcript import Transcript


class CaseSuite:
    def __init__(self, options: CaseOptions, *, cases_at_once: int | None = None) -> None:
        selection = select(options)
        if not selection.cases:
            where = " or ".join(selection.plugins[0].patterns)
            raise InputError.of("there are no cases to run", fix=f"write one as {where} below the plugin root")
        self.cases = {each.id: each for each in selection.cases}
        only = selection.plugins[0] if len(selection.plugins) == 1 else None
        self.root = only.home.root if only else selection.workspace.root
        self.source = Source(kind="plugin", name=only.name if only else self.root.name, path=str(self.root))
        self.options: Mapping[str, Any] = options.model_dump(mode="json", exclude_defaults=True)
        self.warnings: Sequence[str] = [str(warning) for each in selection.cases for warning in each.case.warnings]
        self.listeners: list[Callable[[PluginCase, Attempt], None]] = []
        """Each hears of every attempt that is made."""
        self._options = options
        self._live: Model | None = None
        self._any_cut_short = False
        self._first_failure = ""
        self._environments: dict[str, EnvironmentSpec | None] = {}
        self.shared_script: ScriptedModel | None = None
        """The one cursor of `--response-script`, which makes attempts take turns."""
        self._prepare(Sandboxes(selection.workspace.root, options.without_skill))
        self.pacing = Pacing(selection.cases, cases_at_once or len(self.cases))
        self.tasks: Sequence[PlannedTask] = [self._planned(each) for each in selection.cases]
        self._digests = {task.id: task.digest for task in self.tasks}

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> CaseSuite:
        return cls(CaseOptions.model_validate(options))

    def live_models(self) -> Sequence[ModelSettings]:
        return [settings for each in self.cases.values() for settings in self._live_models_of(each)]

    def unused_responses(self) -> Problem | None:
        """A run that ended early leaves responses over too, but its own cause is the one to show."""
        script = self.shared_script
        if not script or not script.remaining or self._any_cut_short or self._options.without_skill:
            return None
        fix = "remove them, or find the call that was not made: a judge is skipped after a failed check"
        cause = f"the cases ended with {script.remaining} of the script's responses unused"
        at = Location(self._options.folder / str(self._options.response_script))
        return Problem(f"{cause}; {self._first_failure}" if self._first_failure else cause, fix, at)

    async def attempt(self, assignment: Assignment) -> Attempt:
        each = self.cases[assignment.slot.task_id]
        async with self.pacing.turn(each.id):
            started_at, began, transcript = now(), time.perf_counter(), Transcript()
            result, isolation = await self._play(each, assignment, transcript)
            timing = {"started_at": started_at, "seconds": time.perf_counter() - began, "isolation": isolation}
        self._any_cut_short |= result.cut_short
        if result.status == "FAIL" and not self._first_failure:
            self._first_failure = f"{each.id} failed: {result.reason}"
        return self._attempt(each, assignment.slot, result, transcript, timing)

    async def regrade(self, assignment: Assignment, stored: Attempt) -> Attempt:
        each, earlier = self.cases[assignment.slot.task_id], stored.details
        transcript = Transcript(conversations=list(earlier.transcript.conversations))
        # A script's place cannot be found again, but what it said for the judge is on record.
        model = assignment.model_for(RecordedModel(transcript) if self._is_scripted(each) else self._live_model())
        stage = self._stage(each, assignment.slot, model, transcript)
        assert earlier.case is not None
        result = await regrade_case(each.case, earlier.case, stage, workspace=None)
        timing = {name: getattr(stored.result, name) for name in ("started_at", "seconds", "isolation")}
        return self._attempt(each, assignment.slot, result, transcript, timing)

    async def close(self) -> None:
        """Each attempt has already cleaned up after itself."""

    def _prepare(self, sandboxes: Sandboxes) -> None:
        options, problems = self._options, Problems()
        if options.response_script:
            with problems.gathering():
                self.shared_script = ScriptedModel(load_script(options.folder / options.response_script))
        for each in self.cases.values():
            with problems.gathering():
                self._environments[each.id] = sandboxes.spec_for(each, live=not self._is_scripted(each))
        problems.raise_if_any()

    def _script_of(self, each: PluginCase) -> Path | None:
        if shared := self._options.response_script:
            return self._options.folder / shared
        return each.script.path if each.script else None

    def _is_scripted(self, each: PluginCase) -> bool:
        return self._script_of(each) is not None

    def _live_models_of(self, each: PluginCase) -> list[ModelSettings]:
        if self._is_scripted(each):
            return []
        case = each.case
        agents = [run.model.resolve(needs_price=case.needs_price) for run in each.runs]
        return [*agents, *case.judge_settings(case.model)]

    def _live_model(self) -> Model:
        from ageval.models.live import LiveModel

        self._live = self._live or LiveModel()
        return self._live

    def _planned(self, each: PluginCase) -> PlannedTask:
        case, environment = each.case, self._environments[each.id]
        limits = {key: getattr(case.execution, key) for key in ("timeout_seconds_per_step", "max_tool_rounds_per_step")}
        script = self._script_of(each)
        live = [] if script else [run.model.resolve() for run in each.runs]
        judges = [] if script else case.judge_settings(case.model)
        script_hash = script and case.home.once(sha256_of, script)
        options = {"response_script": script_hash, "base_url": _joined(one.base_url for one in live)}
        setup = Setup(
            model=_joined(settings.name for settings in live),
            scripted=script is not None,
            sampling={} if script else masked(case.model.options),
            judge=_joined(settings.name for settings in judges),
            options={name: value for name, value in options.items() if value},
            environment=environment.kind if environment else None,
            network=("host" if environment.kind == "local" else environment.network) if environment else None,
            limits={key: value for key, value in limits.items() if value is not None},
            without_skills=(self._options.without_skill,) if self._options.without_skill else (),
        )
        return PlannedTask(
            id=each.id,
            digest=_digest(case),
            attempts=each.attempts,
            setup=setup,
            description=case.spec.description,
            min_pass_rate=case.min_pass_rate,
        )

    def _stage(self, each: PluginCase, slot: Slot, model: Model, transcript: Transcript) -> CaseContext:
        case, run = each.case, each.run(slot.number)
        has_code = any(tool.mock and tool.mock.handler for tool in case.tools)
        return CaseContext(
            model,
            run.model.resolve(needs_price=case.needs_price),
            transcript,
            run_index=slot.number,
            workspace=each.workspaces / run_folder(slot.number) if has_code or self._environments[each.id] else None,
        )

    async def _play(
        self, each: PluginCase, assignment: Assignment, transcript: Transcript
    ) -> tuple[CaseResult, Isolation | None]:
        own_script = ScriptedModel(each.script) if each.script else None
        unread = own_script.remaining if own_script else 0
        model = assignment.model_for(self.shared_script or own_script or self._live_model())
        stage, environment = self._stage(each, assignment.slot, model, transcript), None
        try:
            if stage.workspace:
                remove_tree(stage.workspace)
            if spec := self._environments[each.id]:
                environment = await start_environment(
                    replace(spec, host_workspace=stage.workspace, run_id=assignment.run_id)
                )
        except (AttemptError, OSError) as error:
            title, reason = getattr(error, "title", "environment_start_failed"), getattr(error, "message", str(error))
            return CaseResult(status="ERROR", reason=reason, error_title=title, cut_short=True), None
        try:
            result = await run_case(each.case, replace(stage, environment=environment) if environment else stage)
        finally:
            if environment:
                await environment.close()
        # A replay leaves the script untouched, and a baseline may well take another course.
        is_own_course = own_script and own_script.remaining < unread and not self._options.without_skill
        if own_script and is_own_course and own_script.remaining and result.status == "PASS":
            reason = f"the case ended with {own_script.remaining} of its script's responses unused"
            result = result.model_copy(update={"status": "ERROR", "reason": reason, "error_title": "script_too_long"})
        return result, environment.isolation if environment else None

    def _attempt(
        self, each: PluginCase, slot: Slot, result: CaseResult, transcript: Transcript, timing: Mapping[str, Any]
    ) -> Attempt:
        error = None
        if result.status == "ERROR":
            title = result.error_title or ""
            # An error in that phase is mended by grading again, which takes a transcript with every step.
            in_grading = result.cut_short and len(result.steps) == len(each.case.spec.steps)
            phase = "environment" if title.startswith("environment") else "evaluate" if in_grading else "run"
            error = ErrorInfo.model_validate({"phase": phase, "title": title, "message": result.reason})
        summary = AttemptResult(
            task_id=each.id,
            number=slot.number,
            task_digest=self._digests[each.id],
            status=result.status,
            score=None if error else float(result.status == "PASS"),
            reason=result.reason,
            error=error,
            limit=result.limit,
            label=each.run(slot.number).label,
            usage=transcript.usage(),
            skills=skill_triggers(result),
            **tag_fields(each.case, result),
            **timing,
        )
        attempt = Attempt(summary, AttemptDetails(transcript=transcript, case=result))
        for listener in self.listeners:
            listener(each, attempt)
        return attempt


def _joined(names: Iterable[str | None]) -> str | None:
    return ", ".join(dict.fromkeys(filter(None, names))) or None


def _digest(case: Case) -> str:
    """Of all that the case reads but its response script, which stands for the model. Both arms of a lift share it."""
    home = case.home
    parts = [case.document.text, *(home.once(_file_digest, path) for path in case.files)]
    parts += [home.once(_folder_digest, home.skill(entry.name).folder) for entry in case.spec.context.skills]
    return f"sha256:{hashlib.sha256(chr(0).join(parts).encode()).hexdigest()}"


def _file_digest(path: Path) -> str:
    """Python may import its neighbours."""
    return "".join(map(sha256_of, sorted(path.parent.glob("*.py")) if path.suffix == ".py" else [path]))


def _folder_digest(folder: Path) -> str:
    return tree_digest(walk(folder))
