"""What `regrade` and `replay` share: they print what `run` does, and then what differs from the stored run."""

from __future__ import annotations

from typing import Literal

from ageval.cli.exits import FAILED
from ageval.cli.output import Output
from ageval.cli.running import watch
from ageval.records.find import find_run
from ageval.report.formatting import count
from ageval.report.screen import Screen
from ageval.runs import again
from ageval.runs.divergence import Divergence, divergences

_MOST_SHOWN = 20


def derive(kind: Literal["regrade", "replay"], reference: str, concurrency: int | None, output: Output) -> int:
    source = find_run(reference)
    make = again.regrade if kind == "regrade" else again.replay
    store = watch(lambda observer: make(source, concurrency=concurrency, observer=observer))
    found = list(divergences(source, store))
    _print(found, kind, source.header.id, Screen(to_stderr=output.as_json))
    summary = output.conclude(store)
    code = max(summary.exit_code, FAILED) if kind == "replay" and found else summary.exit_code
    differences = [each.model_dump() for each in found]
    output.emit_run(store, summary, source_run_id=source.header.id, differences=differences, exit_code=code)
    return code


def _print(found: list[Divergence], kind: str, source_id: str, screen: Screen) -> None:
    if not found:
        screen.line(f"No verdict differs from run {source_id}." if kind == "regrade" else f"Same as run {source_id}.")
        return
    screen.line(f"Different from run {source_id} in {count(len(found), 'attempt')}:")
    for each in found[:_MOST_SHOWN]:
        place = f" at message {each.message} of {each.conversation}" if each.message else ""
        screen.line(f"  {each.task_id} #{each.number}: {each.kind.replace('_', ' ')}{place}")
        for label, text in (("was", each.before), ("now", each.after)):
            screen.line(f"    {label}: " + text.replace("\n", "\\n"))
    if len(found) > _MOST_SHOWN:
        screen.line(f"  and {len(found) - _MOST_SHOWN} more; --json lists them all")
