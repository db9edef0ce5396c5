"""The simulated user. She follows rules, so every agent meets the same caller, and she costs nothing."""

from __future__ import annotations

import re

OPENING = "Hello, I need a meeting room on Thursday."
_FACTS = {
    r"\b(when|times?|start|long|hours?|duration)\b": "We start at two in the afternoon and need an hour and a half.",
    r"\b(many|people|attend\w*|seats?|size|headcount)\b": "There are six of us.",
    r"\b(equipment|video|whiteboard|facilities|requirements?|anything else)\b": "A client joins us by video.",
}
_SECOND_THOUGHT = "Oh, wait. Three more colleagues are coming in person. Please change the room if you have to."


class Caller:
    def __init__(self) -> None:
        self._has_changed_her_mind = False

    def reply(self, heard: str, *, is_booked: bool) -> str | None:
        """None when she hangs up."""
        if is_booked and not self._has_changed_her_mind:
            self._has_changed_her_mind = True
            return _SECOND_THOUGHT
        if is_booked and "?" not in heard:
            return None
        if is_booked:
            return "Yes, do whatever fits. That is all from me."
        facts = [fact for topic, fact in _FACTS.items() if re.search(topic, heard, re.IGNORECASE)]
        return " ".join(facts) or "Go ahead and book it, or tell me what you need to know."
