"""The work of `yama`, apart from `test.py` so that `--help` need not import it."""

from __future__ import annotations

import contextlib
import gc
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

from ageval.cli import options
from ageval.cli.exits import BROKEN, MOST_PROBLEMS_SHOWN
from ageval.cli.running import conclude, watch
from ageval.errors import InputError
from ageval.models.live import check_ready
from ageval.progress import reporter
from ageval.records.find import find_run
from ageval.records.store import RunStore
from ageval.report.live import live_display
from ageval.runs.case_suite import CaseSuite
from ageval.runs.cases import shapes
from ageval.runs.cases.artifacts import remove_old_runs, write_artifacts
from ageval.runs.cases.printout import Printout
from ageval.runs.cases.selection import CaseOptions, select
from ageval.runs.cases.unrecorded import run_unrecorded
from ageval.runs.lifecycle import require_models, resume_run, run_suite
from ageval.runs.scheduler import Observer
from ageval.stats.summary import RunSummary, summarize


@dataclass(frozen=True)
class Command:
    """The options that change how cases are run and shown, but not their verdicts."""

    cases_at_once: int
    runs_at_once: int
    min_pass_rate: float | None
    budget: float | None
    resume: str | None
    retry_errors: bool
    keep: bool
    report: str | None
    junit: Path | None
    as_json: bool

    @property
    def needs_record(self) -> bool:
        """Summaries and reports are made from one, even if it is not kept."""
        return bool(self.keep or self.report or self.junit or not self.as_json)


def carry_out(command: Command, chosen: CaseOptions, *, list_only: bool, preview: bool) -> int:
    """The exit code."""
    _refuse_clashes(command, chosen, list_only=list_only, preview=preview)
    if list_only or preview:
        _show(command, chosen, list_only=list_only)
        return 0
    with tempfile.TemporaryDirectory(prefix="yama-") as scratch:
        folder = None if command.keep else Path(scratch)
        return _lift(command, chosen, folder) if chosen.with_skill else _test(command, chosen, folder)


def _refuse_clashes(command: Command, chosen: CaseOptions, *, list_only: bool, preview: bool) -> None:
    modes = {"--list": list_only, "--preview": preview, "--resume": command.resume}
    if len(given := [flag for flag, value in modes.items() if value]) > 1:
        raise InputError.of(f"{' and '.join(given)} exclude each other", fix="give one of them")
    if command.retry_errors and not command.resume:
        raise InputError.of("--retry-errors needs a run to work on", fix="add --resume RUN")
    changes_run = chosen != CaseOptions(folder=chosen.folder) or command.min_pass_rate is not None or not command.keep
    if command.resume and changes_run:
        fix = "give only --budget, --retry-errors, and the options for concurrency and reports"
        raise InputError.of("a resumed run keeps the cases, the model and the settings that it began with", fix=fix)


def _show(command: Command, chosen: CaseOptions, *, list_only: bool) -> None:
    with live_display():
        selection = select(chosen)
        _warn([str(warning) for each in selection.cases for warning in each.case.warnings])
    if list_only:
        keys = [each.case.key for each in selection.cases]
        if command.as_json:
            options.print_json(keys, indent=True)
        else:
            sys.stdout.writelines(f"{key if key.isprintable() else repr(key)}\n" for key in keys)
        return
    if not selection.cases:
        raise InputError.of("there are no cases to preview", fix="write one below __evals__/cases")
    from ageval.report.html import write_preview

    previews = [shapes.preview(each) for each in selection.cases]
    is_default = command.report in (None, options.DEFAULT_REPORT)
    path = selection.cases[0].reports / "preview.html" if is_default else Path(str(command.report))
    if command.keep or command.report:
        write_preview(previews, path)
        print(f"preview: {path}", file=sys.stderr if command.as_json else sys.stdout)
    if command.as_json:
        options.print_json(previews, indent=True)


def _warn(warnings: Sequence[str]) -> None:
    for warning in warnings[:MOST_PROBLEMS_SHOWN]:
        reporter().warn(warning)
    if len(warnings) > MOST_PROBLEMS_SHOWN:
        reporter().warn(f"... and {len(warnings) - MOST_PROBLEMS_SHOWN} more")


def _test(command: Command, chosen: CaseOptions, folder: Path | None) -> int:
    earlier = _run_to_resume(command.resume) if command.resume else None
    suite = _load(command, CaseOptions.model_validate(earlier.header.options) if earlier else chosen)
    with tempfile.TemporaryFile() as spool:
        printout = Printout(spool, has_artifacts=command.keep)
        if command.as_json:
            suite.listeners.append(printout.add)
        if command.as_json and earlier:
            for result in (result for result in earlier.results() if result.task_id in suite.cases):
                printout.add(suite.cases[result.task_id], earlier.load(result))
        if not command.needs_record:
            summary = _run_without_record(command, suite)
        else:
            store = _run(command, suite, folder, earlier)
            report = _report_path(command, suite)
            conclude(store, to_stderr=command.as_json, report=report, junit=command.junit)
            _link_as_latest(command, report)
            summary = summarize(store.header, store.results(superseded=True))
        if command.as_json:
            printout.write(summary, sys.stdout.buffer)
    return summary.exit_code


def _lift(command: Command, chosen: CaseOptions, folder: Path | None) -> int:
    from ageval.report.html import write_comparison
    from ageval.report.terminal import print_comparison
    from ageval.stats.comparison import compare_runs

    without = _load(command, chosen.model_copy(update={"with_skill": None, "without_skill": chosen.with_skill}))
    suite = _load(command, chosen)
    baseline = _run(replace(command, keep=False, min_pass_rate=None), without, folder)
    if baseline.header.status != "finished":
        return conclude(baseline, to_stderr=True, report=None, junit=None)
    spent = sum(result.usage.cost_usd or 0 for result in baseline.results())
    store = _run(replace(command, budget=command.budget and max(command.budget - spent, 0)), suite, folder)
    code = conclude(store, to_stderr=command.as_json, report=None, junit=command.junit)
    if store.header.status == "finished":
        comparison = compare_runs(baseline, store)
        if report := _report_path(command, suite):
            write_comparison(comparison, baseline, store, report)
            _link_as_latest(command, report)
            print(f"report: {report}", file=sys.stderr)
        if command.as_json:
            options.print_json(comparison.to_json() | {"skill": chosen.with_skill})
        else:
            print_comparison(comparison)
    # The baseline is expected to fail, but its errors would pass for the skill's merit.
    return BROKEN if any(result.error for result in baseline.results()) else code


def _run_to_resume(reference: str) -> RunStore:
    store = find_run(reference)
    if store.header.source.kind != "plugin":
        raise InputError.of(f"run {store.header.id} is not of a plugin", fix=f"use `ageval run --resume {reference}`")
    if store.header.options.get("response_script"):
        cause = "a run with --response-script cannot be resumed, since all its cases read one script in turn"
        raise InputError.of(cause, fix="run it again; it calls no model")
    return store


def _load(command: Command, chosen: CaseOptions) -> CaseSuite:
    # Loading makes very many objects that all last, which the collector would go through again and again.
    gc.disable()
    try:
        with live_display():
            suite = CaseSuite(chosen, cases_at_once=command.cases_at_once)
            check_ready(suite.models_to_price(), need_price=True)
            # The summary has them too, but it comes after the model is paid for, and only with a record.
            if suite.live_models() or not command.needs_record:
                _warn(suite.warnings)
    finally:
        gc.freeze()
        gc.enable()
    return suite


def _run(command: Command, suite: CaseSuite, folder: Path | None, earlier: RunStore | None = None) -> RunStore:
    async def work(observer: Observer) -> RunStore:
        concurrency, budget = _concurrency(command, suite), command.budget
        if earlier:
            return await resume_run(
                earlier,
                suite,
                concurrency=concurrency,
                observer=observer,
                budget=budget,
                retry_errors=command.retry_errors,
            )
        _clear_earlier_runs(command, suite)
        return await run_suite(
            suite,
            concurrency=concurrency,
            observer=observer,
            budget=budget,
            min_pass_rate=command.min_pass_rate,
            slots=suite.pacing.slots(),
            folder=folder,
        )

    if command.keep:
        suite.listeners.append(write_artifacts)
    with _stdout_kept_clean():
        store = watch(work)
    if store.header.status == "finished" and (problem := suite.unused_responses()):
        store.update(status="stopped", stop_reason=problem.cause)
        raise InputError(problem)
    return store


def _run_without_record(command: Command, suite: CaseSuite) -> RunSummary:
    async def work(observer: Observer) -> RunSummary:
        _clear_earlier_runs(command, suite)
        limits = {"budget": command.budget, "min_pass_rate": command.min_pass_rate}
        return await run_unrecorded(suite, concurrency=_concurrency(command, suite), observer=observer, **limits)

    with _stdout_kept_clean():
        summary = watch(work)
    if problem := suite.unused_responses():
        raise InputError(problem)
    return summary


def _concurrency(command: Command, suite: CaseSuite) -> int:
    return 1 if suite.shared_script else command.runs_at_once


def _clear_earlier_runs(command: Command, suite: CaseSuite) -> None:
    # A run that is about to be refused must not cost the user the last one's artifacts.
    require_models(suite, command.budget)
    for each in suite.cases.values():
        if each.case.uses_bash:
            remove_old_runs(each.workspaces)
        if command.keep:
            remove_old_runs(each.artifacts)


def _report_path(command: Command, suite: CaseSuite) -> Path | None:
    if command.report != options.DEFAULT_REPORT:
        return Path(command.report) if command.report else None
    return next(iter(suite.cases.values())).reports / f"report-{datetime.now():%Y%m%d-%H%M%S}.html"


def _link_as_latest(command: Command, report: Path | None) -> None:
    if report and command.report == options.DEFAULT_REPORT:
        latest = report.with_name("latest.html")
        latest.unlink(missing_ok=True)
        latest.symlink_to(report.name)


@contextlib.contextmanager
def _stdout_kept_clean() -> Iterator[None]:
    """What handlers and checkers print, and the programs that they start, goes to stderr."""
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)
