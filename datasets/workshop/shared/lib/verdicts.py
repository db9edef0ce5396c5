"""For the evaluators. The agent may have written any bytes, and they must give a verdict, not an exception."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ageval_sdk import evaluation_check


def text_of(path: str) -> str:
    return Path(path).read_text(encoding="utf-8-sig", errors="replace")


def object_in(path: str) -> dict[str, Any]:
    """Empty unless the file holds a JSON object."""
    try:
        found = json.loads(text_of(path))
    except (ValueError, RecursionError):
        return {}
    return found if isinstance(found, dict) else {}


def verdict(checks: Mapping[str, bool]) -> dict[str, Any]:
    """PASS if all of `checks` hold. The score is the share that do."""
    unmet = [name for name, holds in checks.items() if not holds]
    return {
        "status": "FAIL" if unmet else "PASS",
        "score": 1 - len(unmet) / len(checks),
        "reason": f"wrong: {', '.join(unmet)}" if unmet else "",
        "checks": [evaluation_check(name, status="PASS" if holds else "FAIL") for name, holds in checks.items()],
    }
