"""`ageval audit`."""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from ageval.cli import options
from ageval.cli.printing import BROKEN, FAILED, print_json
from ageval.request import RunRequest

if TYPE_CHECKING:
    from ageval.audit.findings import Audit, TaskAudit

_STYLES = {"SOUND": "bold green", "UNSOUND": "bold red", "UNPROVEN": "bold yellow"}


@options.takes_request(
    "tasks", "overrides", "profiles", "environment", "network", "concurrency", "allow_prepare", "asset_dir"
)
def audit(
    request: RunRequest,
    dataset: options.DatasetArgument = None,
    repeats: Annotated[
        int, typer.Option("-k", "--repeats", min=2, metavar="N", help="How often each solution must pass.")
    ] = 5,
    as_json: options.JsonOption = False,
) -> None:
    """Show that tasks are sound, with no model and no key.

    The solution must pass every time. Doing nothing, junk and stock shortcuts must fail. No answer may lie within the
    agent's reach. Exits 1 on any finding, and 2 if there is none but something could not be tried.

    \b
    Example:
      ageval audit datasets/workshop --task fix-date
    """
    from ageval.audit.audit import audit_dataset
    from ageval.cli.output import watch
    from ageval.progress import reporter

    request = replace(request, dataset=dataset, attempts=repeats)
    done = itertools.count(1)

    def show_progress(audited: TaskAudit, planned: int) -> None:
        reporter().notice(f"[{next(done):>{len(str(planned))}}/{planned}] {_status(audited):<8}  {audited.task_id}")

    result = watch(lambda _: audit_dataset(request, on_audited=show_progress))
    if as_json:
        print_json(result.to_json())
    _print_summary(result, to_stderr=as_json)
    if not result.sound:
        raise typer.Exit(FAILED if any(task.findings for task in result.tasks) else BROKEN)


def _status(task: TaskAudit) -> str:
    return "UNSOUND" if task.findings else "UNPROVEN" if task.unproven else "SOUND"


def _print_summary(result: Audit, *, to_stderr: bool) -> None:
    from ageval.report.formatting import count
    from ageval.report.screen import Screen, Styled

    screen, statuses = Screen(to_stderr=to_stderr), [_status(task) for task in result.tasks]
    for task, status in zip(result.tasks, statuses, strict=True):
        if task.sound and not task.warnings:
            continue
        screen.line()
        screen.line(Styled(status, _STYLES[status]), "  ", Styled(task.task_id, "bold"))
        for message, fix in (
            *((f"{finding.code}: {finding.message}", finding.fix) for finding in task.findings),
            *((f"{finding.code} not ruled out: {finding.message}", finding.fix) for finding in task.unproven),
            *((f"warning: {warning.message}", warning.fix) for warning in task.warnings),
        ):
            screen.paragraph(message, lead="  ")
            screen.paragraph(fix, lead="    fix: ", style="dim")
    worst = next(status for status in ("UNSOUND", "UNPROVEN", "SOUND") if status in statuses)
    others = "".join(f", {statuses.count(s)} {s.lower()}" for s in ("UNSOUND", "UNPROVEN") if s in statuses)
    attempts = count(sum(len(task.attempts) for task in result.tasks), "attempt")
    screen.line()
    screen.paragraph(
        f"{statuses.count('SOUND')} of {count(len(statuses), 'task')} sound{others} ({attempts}, {result.environment})",
        lead=Styled(f"{worst}  ", _STYLES[worst]),
    )
