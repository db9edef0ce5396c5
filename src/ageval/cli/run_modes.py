"""The three things that `ageval run` can do. Each gives the exit code."""

from __future__ import annotations

from ageval.api import RunOptions, start_run, task_options_in
from ageval.cli.exits import BROKEN, PASSED
from ageval.cli.output import Output
from ageval.cli.running import budget_left, watch
from ageval.errors import InputError
from ageval.records.store import RunStore
from ageval.runs.scheduler import Observer


def once(dataset: str | None, asked: RunOptions, output: Output) -> int:
    store = watch(lambda observer: start_run(dataset, asked, observer))
    summary = output.conclude(store)
    output.emit_run(store, summary)
    return summary.exit_code


def lift(dataset: str | None, asked: RunOptions, skill: str, output: Output) -> int:
    if asked.get("resume"):
        raise InputError.of("--lift starts two new runs", fix="resume each by itself, and then `ageval compare` them")

    async def both_arms(observer: Observer) -> tuple[RunStore, RunStore]:
        arm: RunOptions = {**asked, "skill": skill}
        baseline = await start_run(dataset, {**arm, "without_skill": skill, "min_pass_rate": None}, observer)
        if baseline.header.status != "finished":
            return baseline, baseline
        return baseline, await start_run(dataset, {**arm, "budget": budget_left(baseline)}, observer)

    baseline, last = watch(both_arms)
    if last.header.status == "finished":
        return output.conclude_lift(baseline, last, skill)
    output.emit_run(last, output.conclude(last))
    return BROKEN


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
    output.emit(lambda: {"ok": True, **facts})
    return PASSED
