"""The three things that `ageval run` can do. Each gives the exit code."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import typer

from ageval.api import RunOptions, start_run, task_options_in
from ageval.cli import options
from ageval.cli.exits import BROKEN, PASSED
from ageval.cli.running import conclude, report_path, require_writable, run_document, watch
from ageval.errors import InputError
from ageval.records.store import RunStore
from ageval.report.output import write_file
from ageval.runs.scheduler import Observer


@dataclass(frozen=True)
class Output:
    as_json: bool
    report: str | None = None
    junit: Path | None = None
    result_file: Path | None = None

    def __post_init__(self) -> None:
        require_writable(self.report, self.junit, self.result_file)

    @property
    def wants_document(self) -> bool:
        return self.as_json or self.result_file is not None

    def emit(self, document: object) -> None:
        if self.result_file:
            write_file(self.result_file, [options.json_bytes(document)])
        if self.as_json:
            options.print_json(document)


def once(dataset: str | None, asked: RunOptions, output: Output) -> int:
    store = watch(lambda observer: start_run(dataset, asked, observer))
    code = conclude(store, to_stderr=output.as_json, report=output.report, junit=output.junit)
    if output.wants_document:
        output.emit(run_document(store))
    return code


def lift(dataset: str | None, asked: RunOptions, skill: str, output: Output) -> int:
    from ageval.report.terminal import print_comparison
    from ageval.stats.comparison import compare_runs
    from ageval.stats.summary import summarize

    if asked.get("resume"):
        raise InputError.of("--lift starts two new runs", fix="resume each by itself, and then `ageval compare` them")

    async def both_arms(observer: Observer) -> list[RunStore]:
        arm: RunOptions = {**asked, "skill": skill}
        baseline = await start_run(dataset, {**arm, "without_skill": skill, "min_pass_rate": None}, observer)
        if baseline.header.status != "finished":
            return [baseline]
        if (budget := asked.get("budget")) is not None:
            arm["budget"] = max(budget - sum(each.usage.cost_usd or 0 for each in baseline.results()), 0)
        return [baseline, await start_run(dataset, arm, observer)]

    arms = watch(both_arms)
    code = conclude(arms[-1], to_stderr=output.as_json, junit=output.junit)
    if arms[-1].header.status != "finished":
        output.emit(run_document(arms[-1]))
        return BROKEN
    baseline, skilled = arms
    comparison = compare_runs(baseline, skilled)
    print_comparison(comparison, to_stderr=output.as_json)
    if output.report is not None:
        from ageval.report.html import write_comparison

        write_comparison(comparison, baseline, skilled, path := report_path(skilled, output.report))
        typer.echo(f"report: {path}", err=True)
    output.emit(comparison.to_json() | {"skill": skill})
    # The baseline is expected to fail, but its errors would pass for the skill's merit.
    return BROKEN if summarize(baseline.header, baseline.results()).errors else code


def probe(dataset: str | None, asked: RunOptions, output: Output) -> int:
    from ageval.report.screen import Screen
    from ageval.report.terminal import print_facts
    from ageval.runs.probe import probe_suite
    from ageval.runs.task_options import TaskOptions
    from ageval.runs.task_suite import TaskSuite

    async def check(_: Observer) -> dict[str, object]:
        suite = TaskSuite(TaskOptions.model_validate(task_options_in(dataset, asked)))
        if address := asked.get("scheduler"):
            from ageval.runs.cluster import connect

            cluster = await connect(suite, address)
            await cluster.close()
            return {"dataset": suite.source.name, "tasks": len(suite.tasks), "attempts_at_once": cluster.capacity}
        return await probe_suite(suite, budget=asked.get("budget"))

    facts = watch(check)
    screen = Screen(to_stderr=output.as_json)
    screen.line("Ready to run. No model was called.")
    print_facts(
        screen,
        {name: ", ".join(value) if isinstance(value, list) else str(value) for name, value in facts.items() if value},
    )
    output.emit({"ok": True, **facts})
    return PASSED
