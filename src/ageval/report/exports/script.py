"""Response scripts that play a run's replies again, with no model."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby

from ageval.errors import InputError
from ageval.models.script_writer import script_of
from ageval.report.exports import Exporter
from ageval.report.stored_run import Run
from ageval.report.turns import role_of
from ageval.transcript import Transcript

NAME = "recorded"
TASK_FOLDER = "evaluation"
"""Where a task may hold a script without the agent seeing it."""


def _export_scripts(run: Run) -> Iterator[tuple[str, str]]:
    scripts = _for_a_plugin(run) if run.header.source.kind == "plugin" else _for_tasks(run)
    first = next(scripts, None)
    if first is None:
        cause = f"run {run.id} holds no finished attempt in which a model replied"
        raise InputError.of(cause, fix="export a run that was made with a model")
    yield first
    yield from scripts


def _for_tasks(run: Run) -> Iterator[tuple[str, str]]:
    """Every attempt reads a task's script from its start, so one attempt is kept: one that passed, if any did."""
    setups = {task.id: task.setup for task in run.header.tasks}
    for task_id, results in groupby(run.results(), key=lambda result: result.task_id):
        result = min(results, key=lambda each: ("PASS", "FAIL", "ERROR").index(each.status))
        if result.status == "ERROR":
            continue
        files: dict[str, Transcript] = {}
        for conversation in run.details(result).transcript.conversations:
            if any(conversation.generations()):
                role = role_of(conversation)
                name = f"{NAME}.{role}.yaml" if role in setups[task_id].other_roles else f"{NAME}.yaml"
                files.setdefault(name, Transcript()).conversations.append(conversation)
        yield from ((f"{task_id}/{TASK_FOLDER}/{name}", script_of(each, template=True)) for name, each in files.items())


def _for_a_plugin(run: Run) -> Iterator[tuple[str, str]]:
    """`yama` reads one script through, case after case and repeat after repeat."""
    results = list(run.results())
    if len(results) < run.header.planned or any(result.status == "ERROR" for result in results):
        cause = f"run {run.id} has errors or unfinished attempts, so later cases would get the wrong replies"
        raise InputError.of(cause, fix=f"finish it first with `yama --resume {run.id} --retry-errors`")
    transcripts = (run.details(result).transcript for result in results)
    lists = [script_of(each).partition("\n")[2] for each in transcripts if each.usage().calls]
    if lists:
        yield f"{NAME}.yaml", "responses:\n" + "".join(lists)


SCRIPT = Exporter(_export_scripts, "-scripts", "folder")
