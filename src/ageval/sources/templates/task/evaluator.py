"""Scores an attempt once the agent has stopped. The agent sees neither this file nor evaluation/."""

import json
from pathlib import Path
from typing import Any


def evaluate(inputs: dict[str, Any]) -> dict[str, Any]:
    totals = json.loads(Path(inputs["evaluation_dir"], "totals.json").read_text(encoding="utf-8"))
    expected = str(totals.get(inputs["parameters"]["product"], 0))
    # The agent may have written anything, and that must give FAIL and not an exception.
    answer = Path(inputs["artifacts"]["total"]).read_text(encoding="utf-8", errors="replace").strip()
    if answer == expected:
        return {"status": "PASS", "score": 1.0}
    return {"status": "FAIL", "score": 0.0, "reason": f"total.txt holds {answer[:40]!r}, not {expected}"}
