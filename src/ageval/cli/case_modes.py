"""The four things that `yama` can do. Each gives the exit code."""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from ageval.cli import options
from ageval.cli.case_running import CaseRunner, warn
from ageval.cli.exits import BROKEN, PASSED
from ageval.cli.output import Output
from ageval.cli.printing import print_json
from ageval.cli.running import budget_left
from ageval.errors import InputError, Location
from ageval.records.find import find_run
from ageval.records.moved import options_of
from ageval.records.store import RunStore
from ageval.report.live import live_display
from ageval.runs.case_suite import CaseSuite
from ageval.runs.cases import resolved
from ageval.runs.cases.printout import Printout
from ageval.runs.cases.selection import CaseOptions, PluginCase, select


def list_cases(chosen: CaseOptions, output: Output) -> int:
    keys = [each.case.key for each in _checked(chosen)]
    if output.as_json:
        print_json(keys, indent=True)
    else:
        sys.stdout.writelines(f"{key if key.isprintable() else repr(key)}\n" for key in keys)
    return PASSED


def preview(chosen: CaseOptions, output: Output, *, keep: bool) -> int:
    from ageval.report.html import write_preview

    if not (cases := _checked(chosen)):
        raise InputError.of("there are no cases to preview", fix="write one below __evals__/cases")
    previews = [resolved.preview(each) for each in cases]
    if keep or output.report:
        is_default = output.report in (None, options.DEFAULT_REPORT)
        path = cases[0].reports / "preview.html" if is_default else Path(str(output.report))
        write_preview(previews, path)
        print(f"preview: {Location(path)}", file=sys.stderr if output.as_json else sys.stdout)
    if output.as_json:
        print_json(previews, indent=True)
    return PASSED


def once(chosen: CaseOptions, runner: CaseRunner, output: Output, *, resume: str | None) -> int:
    earlier = _run_to_resume(resume, chosen, runner) if resume else None
    # Summaries and reports are made from a record, even if it is not kept.
    needs_record = bool(runner.keep or output.report or output.junit or not output.as_json)
    chosen = CaseOptions.model_validate(options_of(earlier)) if earlier else chosen
    suite = runner.load(chosen, has_summary=needs_record)
    with tempfile.TemporaryFile() as spool:
        printout = Printout(spool, has_artifacts=runner.keep)
        if output.as_json:
            suite.listeners.append(printout.add)
        if output.as_json and earlier:
            for result in (result for result in earlier.results() if result.task_id in suite.cases):
                printout.add(suite.cases[result.task_id], earlier.load(result))
        if needs_record:
            with _records_folder(runner) as folder, _dated_report(output, suite) as dated:
                summary = dated.conclude(runner.run(suite, folder, earlier))
        else:
            summary = runner.run_without_record(suite)
        if output.as_json:
            printout.write(summary, sys.stdout.buffer)
    return summary.exit_code


def lift(chosen: CaseOptions, runner: CaseRunner, output: Output, skill: str) -> int:
    without = runner.load(chosen.model_copy(update={"with_skill": None, "without_skill": skill}))
    suite = runner.load(chosen)
    with _records_folder(runner) as folder, _dated_report(output, suite) as dated:
        last = baseline = replace(runner, keep=False, min_pass_rate=None).run(without, folder)
        if baseline.header.status == "finished":
            last = replace(runner, budget=budget_left(baseline)).run(suite, folder)
        if last.header.status == "finished":
            return dated.conclude_lift(baseline, last, skill)
        dated.conclude(last)
    return BROKEN


def _checked(chosen: CaseOptions) -> list[PluginCase]:
    with live_display():
        cases = list(select(chosen).cases)
        warn([str(warning) for each in cases for warning in each.case.warnings])
    return cases


def _run_to_resume(reference: str, chosen: CaseOptions, runner: CaseRunner) -> RunStore:
    if chosen != CaseOptions(folder=chosen.folder) or runner.min_pass_rate is not None or not runner.keep:
        fix = "give only --budget, --retry-errors, and the options for concurrency and reports"
        raise InputError.of("a resumed run keeps the cases, the model and the settings that it began with", fix=fix)
    store = find_run(reference)
    if store.header.source.kind != "plugin":
        raise InputError.of(f"run {store.header.id} is not of a plugin", fix=f"use `ageval run --resume {reference}`")
    if store.header.options.get("response_script"):
        cause = "a run with --response-script cannot be resumed, since all its cases read one script in turn"
        raise InputError.of(cause, fix="run it again; it calls no model")
    return store


@contextmanager
def _records_folder(runner: CaseRunner) -> Iterator[Path | None]:
    """None stands for the usual place."""
    with tempfile.TemporaryDirectory(prefix="yama-") as scratch:
        yield None if runner.keep else Path(scratch)


@contextmanager
def _dated_report(output: Output, suite: CaseSuite) -> Iterator[Output]:
    """A bare `--report` writes among the plugin's reports, and links `latest.html` there to the new one."""
    if output.report != options.DEFAULT_REPORT:
        yield output
        return
    report = next(iter(suite.cases.values())).reports / f"report-{datetime.now():%Y%m%d-%H%M%S}.html"
    yield replace(output, report=str(report))
    latest = report.with_name("latest.html")
    latest.unlink(missing_ok=True)
    latest.symlink_to(report.name)
