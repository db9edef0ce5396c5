"""Where a regrade or a replay first departs from the run that it was made from."""

from __future__ import annotations

import itertools
import json
import os
import re
from collections.abc import Iterator
from typing import Literal

from ageval.records.models import AttemptResult
from ageval.records.store import RunStore
from ageval.transcript import Conversation, Message, Record, Transcript

_SCRATCH = re.compile(r"ageval-[0-9a-f]{8}-\d+-\w{8}")
"""Outside Docker the workspace has a new path each time."""
_CONTEXT = 60
_Kind = Literal["prompt", "tools", "tool_result", "reply", "verdict"]


class Divergence(Record):
    task_id: str
    number: int
    kind: _Kind
    conversation: str | None = None
    message: int | None = None
    """From 1."""
    before: str
    after: str
    """Long texts are cut to the part around their first difference."""


def divergences(source: RunStore, derived: RunStore) -> Iterator[Divergence]:
    """At most one for each attempt. A regrade shares its conversations with its source, so only verdicts can differ."""
    acted_again = derived.header.origin is not None and derived.header.origin.kind == "replay"
    for after in derived.results():
        before = source.result(after.slot)
        assert before is not None
        found = None
        if acted_again:
            found = next(
                _in_transcripts(after, source.details(before).transcript, derived.details(after).transcript), None
            )
        if found is None and (before.status, before.score) != (after.status, after.score):
            verdicts = {"before": _verdict(before), "after": _verdict(after)}
            found = Divergence(task_id=after.task_id, number=after.number, kind="verdict", **verdicts)
        if found:
            yield found


def _in_transcripts(result: AttemptResult, before: Transcript, after: Transcript) -> Iterator[Divergence]:
    # A judge's prompt holds the agent's conversation again, and what it decides shows in the verdict.
    old, new = ({each.name: each for each in side.conversations if each.kind != "judge"} for side in (before, after))
    for name in old | new:
        pair = (old.get(name) or Conversation(name=name), new.get(name) or Conversation(name=name))
        for kind, index, was, is_now in _compared(*pair):
            if (was := _SCRATCH.sub("ageval-*", was)) != (is_now := _SCRATCH.sub("ageval-*", is_now)):
                start = max(len(os.path.commonprefix([was, is_now])) - _CONTEXT, 0)  # noqa: RUF071 - Texts, not paths.
                place = {"task_id": result.task_id, "number": result.number, "conversation": name, "message": index}
                yield Divergence.model_validate(
                    place | {"kind": kind, "before": _cut(was, start), "after": _cut(is_now, start)}
                )


def _compared(before: Conversation, after: Conversation) -> Iterator[tuple[_Kind, int | None, str, str]]:
    if before.messages and after.messages:
        yield "tools", None, _tools(before), _tools(after)
    for index, (was, is_now) in enumerate(itertools.zip_longest(before.messages, after.messages), 1):
        role = (was or is_now).role
        kind: _Kind = "tool_result" if role == "tool" else "reply" if role == "assistant" else "prompt"
        yield kind, index, _text(was), _text(is_now)


def _tools(conversation: Conversation) -> str:
    return json.dumps([tool.model_dump() for tool in conversation.tools], ensure_ascii=False)


def _text(message: Message | None) -> str:
    if message is None:
        return "(nothing)"
    calls = [f"{call.name}({json.dumps(call.arguments, ensure_ascii=False)})" for call in message.tool_calls]
    parts = message.content if isinstance(message.content, list) else []
    attached = [f"[{part.get('filename')} {part['sha256']}]" for part in parts if "sha256" in part]
    return " ".join(filter(None, [message.text, *attached, *calls]))


def _cut(text: str, start: int) -> str:
    end = start + 3 * _CONTEXT
    return ("..." if start else "") + text[start:end] + ("..." if len(text) > end else "")


def _verdict(result: AttemptResult) -> str:
    score = "" if result.score is None else f" ({result.score:g})"
    return f"{result.status}{score}" + (f": {result.reason}" if result.reason else "")
