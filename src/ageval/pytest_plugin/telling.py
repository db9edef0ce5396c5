"""What pytest shows of the agent when a test fails."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator

from ageval.records.models import Attempt
from ageval.report.attempt_view import check_rows_of
from ageval.report.formatting import printable
from ageval.transcript import Message

LONGEST_TEXT = 1000


def failure_text(attempt: Attempt) -> str:
    lines = [attempt.result.reason]
    for finding in (each for each in check_rows_of(attempt.details) if each.status in ("FAIL", "ERROR")):
        lines.append(f"  {finding.group}: {finding.title}")
        lines += [_shortened(f"    {label}: {note}") for label, note in finding.notes.items()]
    if attempt.details.case and attempt.details.case.traceback:
        lines.append(attempt.details.case.traceback)
    return "\n".join(lines)


def conversation_text(messages: Iterable[Message]) -> str:
    return "\n".join(_shortened(printable(line)) for message in messages for line in _lines(message))


def _lines(message: Message) -> Iterator[str]:
    if message.role == "tool":
        yield f"  {'result' if message.outcome and message.outcome.succeeded else 'failed'}: {message.text.rstrip()}"
    elif message.text and message.role != "system":
        yield f"{message.role}: {message.text}"
    for call in message.tool_calls:
        yield f"  call: {call.name} {call.malformed or json.dumps(call.arguments, ensure_ascii=False)}"


def _shortened(text: str) -> str:
    more = f"... ({len(text) - LONGEST_TEXT:,} more characters)" if len(text) > LONGEST_TEXT else ""
    return text[:LONGEST_TEXT].replace("\n", "\n    ") + more
