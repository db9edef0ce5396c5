"""A summary for a CI job's page or a pull request."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ageval.records.store import RunStore
from ageval.report.commands import resume_command
from ageval.report.overview import Overview
from ageval.report.phrases import interval_of, score_of
from ageval.report.words import one_line, percent

MOST_TASKS = 100
"""Keeps the text within the 65,536 characters of a comment on GitHub."""


def export(store: RunStore) -> Iterator[str]:
    return (f"{line}\n" for line in _lines(Overview(store)))


def _lines(overview: Overview) -> Iterator[str]:
    header, summary = overview.header, overview.summary
    yield f"## {overview.verdict}: {percent(summary.pass_rate.value)} passed, {score_of(summary)}\n"
    yield f"Run {_code(header.id)} of {_code(header.source.name)}."
    yield f"95% interval {interval_of(summary.pass_rate)}, {overview.scope}.\n"
    yield from (f"> {_prose(caution)}\n" for caution in overview.cautions())
    if header.status in ("stopped", "interrupted"):
        yield f"To go on: {_code(resume_command(header, header.id))}\n"
    yield from (f"- **{label}:** {_prose(text)}" for label, text in overview.facts().items())
    if rows := overview.k_rows():
        yield "\n| k | pass@k | pass^k | |\n|--:|---|---|---|"
        yield from (f"| {' | '.join(row)} |" for row in rows)
    yield f"\n| | {overview.noun.capitalize()} | Passed | Why not |\n|---|---|---|---|"
    tasks = overview.trouble_first()
    for task in tasks[:MOST_TASKS]:
        setback = overview.commonest_setback(task.id)
        cells = (task.status, _code(task.id), score_of(task), _code(setback.reason) if setback else "")
        yield "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"
    if len(tasks) > MOST_TASKS:
        yield f"\n{len(tasks) - MOST_TASKS:,} more are left out; those that did not pass come first."


def _code(text: str) -> str:
    """In a code span nothing is markup, a link or a mention."""
    text = one_line(text)
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence} {text} {fence}" if "`" in text or text.endswith("\\") else f"{fence}{text}{fence}"


def _prose(text: str) -> str:
    """Our own sentences quote names from users' files. One that holds any markup is set as code."""
    return _code(text) if re.search(r"[\\`*<>\[\]&@#~]|\b_|_\b|://|www\.", text) else one_line(text)
