"""Reads what an evaluator returned, and refuses what cannot be a verdict."""

from __future__ import annotations

import math
from typing import Any

from ageval.errors import AttemptError
from ageval.records.models import Evaluation

_LONGEST_STREAM = 65_536


def evaluation_from(verdict: Any) -> Evaluation:
    if not isinstance(verdict, dict):
        message = f'the evaluator returned {_shown(verdict)}; it must return a dict such as {{"status": "PASS"}}'
        raise AttemptError("evaluator_invalid_status", message)
    status, score, metrics, rows = (verdict.get(key) for key in ("status", "score", "metrics", "checks"))
    if status not in ("PASS", "FAIL"):
        said = verdict.get("reason") or verdict.get("error")
        message = f"the evaluator's status is {_shown(status)}; it must be 'PASS' or 'FAIL'"
        raise AttemptError("evaluator_invalid_status", f"{message} (it said {_shown(said)})" if said else message)
    if score is not None and not (isinstance(score, int | float) and abs(score) < 1e308):
        message = f"the evaluator's score is {_shown(score)}; it must be a finite number or None"
        raise AttemptError("evaluator_invalid_score", message)
    checks = [_row(row) for row in rows if _is_row(row)] if isinstance(rows, list) else []
    failed = [str(row.get("title") or row["id"]) for row in checks if row.get("status") == "FAIL"]
    return Evaluation(
        status=status,
        score=None if score is None else float(score),
        reason=str(verdict.get("reason") or (f"failed: {', '.join(failed)}" if failed else "")),
        metrics=_finite(metrics) if isinstance(metrics, dict) else {},
        checks=tuple(checks),
    )


def _is_row(row: Any) -> bool:
    return isinstance(row, dict) and isinstance(row.get("id"), str)


def _row(row: dict[str, Any]) -> dict[str, Any]:
    return {key: value[:_LONGEST_STREAM] if isinstance(value, str) else _finite(value) for key, value in row.items()}


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _shown(value: Any) -> str:
    return repr(value)[:200]
