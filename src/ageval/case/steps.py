"""A conversation, seen step by step: in the shapes that checkers, the judge and `--json` are given."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ageval.checks.evidence import Call, answer_in, calls_in
from ageval.records.models import CheckResult
from ageval.transcript import Conversation, Message


@dataclass(frozen=True)
class PlayedStep:
    id: str
    conversation: Conversation
    start: int
    end: int
    earlier_calls: Counter[str]
    """How often each tool was called in the steps before."""

    @functools.cached_property
    def messages(self) -> list[Message]:
        return self.conversation.messages[self.start : self.end]

    @functools.cached_property
    def calls(self) -> list[Call]:
        return calls_in(self.messages)

    @functools.cached_property
    def answer(self) -> Message:
        return answer_in(self.messages)

    def seen_before(self, index: int) -> list[Message]:
        """What the model saw of the conversation's first `index` messages during this step."""
        dropped = set(self.conversation.dropped_steps) - {self.id}
        messages = self.conversation.messages[:index]
        return [message for message in messages if message.step not in dropped] if dropped else messages

    def call_counts(self) -> Counter[str]:
        return self.earlier_calls + Counter(call.name for call in self.calls)

    def facts(self) -> dict[str, Any]:
        user = next(message for message in self.messages if message.role == "user" and not message.given)
        return {
            "user_message": user.to_dict(),
            "assistant_message": self.answer.to_dict(),
            "tool_calls": list(self._call_records()),
        }

    def _call_records(self) -> Iterator[dict[str, Any]]:
        counts = dict(self.earlier_calls)
        for call in self.calls:
            counts[call.name] = counts.get(call.name, 0) + 1
            result = call.effect.result
            yield {
                "step_id": self.id,
                "request_index": call.round,
                "call_index": counts[call.name],
                "call": {"id": call.effect.call.id, "name": call.name, "arguments": call.arguments},
                "result": result and result.result,
                "is_error": bool(result and result.outcome and result.outcome.is_error),
            }


def played_steps(conversation: Conversation) -> Iterator[PlayedStep]:
    """Every step that began, finished or not."""
    starts: dict[str, int] = {}
    for index, message in enumerate(conversation.messages):
        if message.step is not None:
            starts.setdefault(message.step, index)
    counts: Counter[str] = Counter()
    ends = [*starts.values(), len(conversation.messages)][1:]
    for (step_id, start), end in zip(starts.items(), ends, strict=True):
        step = PlayedStep(step_id, conversation, start, end, counts)
        yield step
        counts = step.call_counts()


def check_json(check: CheckResult) -> dict[str, Any]:
    return {name: value for name, value in vars(check).items() if name != "skill"}
