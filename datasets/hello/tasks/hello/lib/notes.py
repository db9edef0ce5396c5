"""Code that only this task uses."""

from typing import Any


def note_on(name: str, played: dict[str, Any]) -> dict[str, Any]:
    return {"greeted": name, "words_in_answer": len(played["text"].split())}
