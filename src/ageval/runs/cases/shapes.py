"""A run in the JSON of the case format, made from an attempt's record."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ageval.case.outcome import tag_tallies
from ageval.case.steps import PlayedStep, check_json, played_steps
from ageval.models.config import masked
from ageval.models.wire import to_wire, tool_to_wire
from ageval.records.models import Attempt, CaseResult, JudgeResult, StepRecord, TagTally
from ageval.runs.cases.resolved import shown_model
from ageval.runs.cases.selection import PluginCase, run_folder
from ageval.transcript import Conversation, Generation, Message, Usage

Json = dict[str, Any]
_NO_ANSWER = {"role": "assistant", "content": ""}
_MODEL_FAULTS = ("provider_error", "judge_unreadable", "unknown_usage")


class RunShape:
    def __init__(self, each: PluginCase, attempt: Attempt) -> None:
        self._each = each
        self._attempt = attempt
        self._result = attempt.details.case or CaseResult(status="ERROR")
        self._conversations = {one.name: one for one in attempt.details.transcript.conversations}
        self._conversation = self._conversations.get(self._result.conversation) or Conversation(name="")
        self._played = {step.id: step for step in played_steps(self._conversation)}
        self._facts = {step.id: step.facts() for step in self._played.values()}
        self._model = each.run(attempt.result.number).model

    def run(self, *, whole_requests: bool, has_artifacts: bool) -> Json:
        summary, result = self._attempt.result, self._result
        title = result.error_title or "AgentFailure"
        is_llm = title in _MODEL_FAULTS
        return {
            "run_index": summary.number,
            "passed": summary.status == "PASS",
            "status": summary.status.lower(),
            "reason": summary.reason,
            "label": summary.label,
            "model": shown_model(self._model),
            "steps": list(self._steps()),
            "error": f"{title}: {result.reason}" if result.cut_short or summary.status == "ERROR" else None,
            "error_kind": "llm" if is_llm else "framework" if summary.status == "ERROR" else None,
            "tag_summary": _tag_summary(summary.tags),
            "usage": usage_json(summary.usage),
            "request_duration_ms": _milliseconds(self._conversation.generations()),
            "mock_events": list(self._mock_events()),
            "mock_state": result.state,
            "requests": list(self._requests(whole=whole_requests)),
            "artifact_dir": str(self._each.artifacts / run_folder(summary.number)) if has_artifacts else None,
        }

    def _steps(self) -> Iterator[Json]:
        messages = [message.to_dict() for message in self._conversation.context()]
        for record in self._result.steps:
            played = self._played[record.step_id]
            dropped = played.id in self._conversation.dropped_steps
            yield {
                "step_id": played.id,
                **self._facts[played.id],
                **({"assistant_message": _NO_ANSWER} if dropped else {}),
                "messages": [] if dropped else messages[: len(played.seen_before(played.end))],
                "hard_checks": list(map(check_json, record.checks)),
                "hard_pass": all(check.passed or check.skipped for check in record.checks),
                "tag_summary": _tag_summary(tag_tallies([record], self._each.case.spec.outcome.require)),
                "judge_result": record.judge and _judge_result(record.judge),
                "judge_execution": self._judge_execution(record),
            }

    def _judge_execution(self, record: StepRecord) -> Json | None:
        conversation = self._conversations.get(f"judge:{record.step_id}")
        if conversation is None or not (calls := list(conversation.generations())):
            return None
        usage = usage_json(Usage.total(call.usage for call in calls))
        retries = len(calls) - 1 + sum(len(call.retries) for call in calls)
        return {"model": calls[-1].model, "usage": usage, "duration_ms": _milliseconds(calls), "retry_count": retries}

    def _mock_events(self) -> Iterator[Json]:
        tools = {tool.schema.name: tool for tool in self._each.case.tools}
        for step in self._played.values():
            for call, record in zip(step.calls, self._facts[step.id]["tool_calls"], strict=True):
                if call.effect.result is None or (outcome := call.effect.result.outcome) is None:
                    continue
                tool, notes = tools.get(call.name), outcome.mock or {}
                handler = tool and tool.mock and tool.mock.handler
                reference = f"builtin:{tool.builtin}" if tool and tool.builtin else handler.python if handler else None
                yield {
                    "tool": call.name,
                    "tool_call_id": call.effect.call.id,
                    "step_id": step.id,
                    "request_index": call.round,
                    "call_index": record["call_index"],
                    "handler_kind": "python" if reference else "declarative",
                    "callable": reference,
                    "match_failed": notes.get("match_failed", False),
                    "denied": outcome.denied,
                    "arguments": call.arguments,
                    "result": record["result"],
                    "is_error": outcome.is_error,
                    "duration_ms": round(outcome.seconds * 1000, 3),
                    "state_diff": notes.get("state_diff", []),
                }

    def _requests(self, *, whole: bool) -> Iterator[Json]:
        """Unless `whole`, each holds only the messages after the `earlier_messages` that it shares with the last."""
        settings = self._model.resolve()
        fixed: Json = {"model": settings.name, **masked(settings.options)}
        fixed |= {"api_base": settings.base_url} if settings.base_url else {}
        fixed |= {"tools": list(map(tool_to_wire, self._conversation.tools))} if self._conversation.tools else {}
        provider = {"name": settings.name.partition("/")[0], "model": settings.name}
        wires = {id(message): to_wire(message) for message in self._conversation.messages}
        kept = 0
        for step in self._played.values():
            sent = [wires[id(message)] for message in step.seen_before(step.start)]
            kept, index = min(kept, len(sent)), 0
            for message in (*step.messages, None) if self._failed_in_a_request(step) else step.messages:
                if message is None or message.generation:
                    arguments = fixed | {"messages": sent[0 if whole else kept :]}
                    yield {
                        "step_id": step.id,
                        "request_index": index,
                        **({} if whole else {"earlier_messages": kept}),
                        "invocation": {"method": "litellm.acompletion", "arguments": arguments},
                        "resolved_provider": provider,
                        **(_response(message) if message else {"error": self._result.reason}),
                    }
                    kept, index = len(sent), index + 1
                if message:
                    sent.append(wires[id(message)])

    def _failed_in_a_request(self, step: PlayedStep) -> bool:
        is_unfinished = self._result.cut_short and all(record.step_id != step.id for record in self._result.steps)
        return is_unfinished and not step.messages[-1].generation and all(call.effect.result for call in step.calls)


def _response(reply: Message) -> Json:
    assert reply.generation
    return {
        "response": reply.to_dict() | {"finish_reason": reply.generation.finish_reason},
        "usage": usage_json(reply.generation.usage),
        "duration_ms": round(reply.generation.seconds * 1000, 3),
        "retry_count": len(reply.generation.retries),
    }


def _judge_result(judge: JudgeResult) -> Json:
    dimensions = [each.model_dump(include={"name", "score", "reason", "evidence"}) for each in judge.dimensions]
    return {"dimensions": dimensions, "overall": judge.overall, "passed": judge.passed}


def _tag_summary(tallies: Mapping[str, TagTally]) -> Json:
    return {tag: {**each._asdict(), "rate": each.passed / each.total, "ok": each.ok} for tag, each in tallies.items()}


def _milliseconds(generations: Iterable[Generation]) -> float:
    return round(sum(generation.seconds for generation in generations) * 1000, 3)


def usage_json(usage: Usage) -> Json:
    return {**vars(usage), "total_tokens": usage.total_tokens}
