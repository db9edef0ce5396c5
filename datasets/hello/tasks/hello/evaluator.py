"""Scores the attempt, in a container that the agent never touched."""

import json
from pathlib import Path
from typing import Any

from shared.lib.text import lines_of, signature


def evaluate(inputs: dict[str, Any]) -> dict[str, Any]:
    first_line = Path(inputs["evaluation_dir"], "first-line.txt").read_text(encoding="utf-8").strip()
    wanted = [*first_line.format(name=inputs["parameters"]["k"]).splitlines(), signature()]
    written = lines_of(inputs["artifacts"]["greeting"])
    if written != wanted:
        return {"status": "FAIL", "score": 0.0, "reason": f"greeting.txt holds {written[:3]}, not {wanted}"}
    note = inputs["artifacts"].get("note")
    return {"status": "PASS", "score": 1.0, "metrics": json.loads(Path(note).read_bytes()) if note else {}}
