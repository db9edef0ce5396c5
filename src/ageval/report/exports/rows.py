"""A run as a table, for the formats that notebooks read."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ageval.records.attempt import AttemptResult
from ageval.records.run import Slot
from ageval.records.store import RunStore
from ageval.report.phrases import reason_of

COLUMNS = (
    *("run_id", "task_id", "attempt", "status", "passed", "score", "reason", "error", "limit"),
    *("agent", "model", "scripted", "label", "environment", "started_at", "seconds"),
    *("model_calls", "input_tokens", "output_tokens", "cache_read_tokens", "cost_usd"),
    *("metrics", "attempt_id", "task_digest"),
)


def rows_of(store: RunStore) -> Iterator[tuple[dict[str, Any], AttemptResult | None]]:
    """Each planned attempt. One that never ended has the status UNFINISHED, and no result."""
    for task in store.header.tasks:
        planned = dict.fromkeys(COLUMNS) | task.setup.model_dump(include={"agent", "model", "scripted", "environment"})
        planned |= {"run_id": store.header.id, "task_id": task.id, "task_digest": task.digest}
        for number in range(1, task.attempts + 1):
            result = store.result(Slot(task.id, number))
            outcome = _outcome(result) if result else {"status": "UNFINISHED", "passed": False}
            yield planned | {"attempt": number} | outcome, result


def _outcome(result: AttemptResult) -> dict[str, Any]:
    copied = {"status", "score", "limit", "label", "started_at", "seconds", "metrics"}
    return {
        **result.model_dump(mode="json", include=copied),
        **result.usage.model_dump(include={"input_tokens", "output_tokens", "cache_read_tokens", "cost_usd"}),
        **({"environment": result.isolation.environment} if result.isolation else {}),
        "passed": result.status == "PASS",
        "reason": reason_of(result),
        "error": result.error.title if result.error else None,
        "model_calls": result.usage.calls,
        "attempt_id": result.id,
    }
