"""As much of a conversation as a page can hold, with a mark wherever something is left out."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ageval.report.pictures import Attachments, picture_in
from ageval.report.turns import Turn, turns_of
from ageval.transcript import Conversation

_DIFF_KINDS = {"+": "added", "-": "removed", "@": "hunk"}


@dataclass(frozen=True)
class ExcerptLimits:
    characters: int
    """The limit for each text."""
    turns: int
    picture_bytes: int


IN_A_FILE = ExcerptLimits(characters=20_000, turns=200, picture_bytes=2_000_000)
ON_DEMAND = ExcerptLimits(characters=1_000_000, turns=5_000, picture_bytes=20_000_000)


class Excerpts:
    """Shortens a conversation to what a page can hold, and marks each place where something is left out."""

    def __init__(self, limits: ExcerptLimits, attachments: Attachments) -> None:
        self._limits = limits
        self._attachments = attachments

    def clip(self, text: str) -> str:
        half = self._limits.characters // 2
        if len(text) <= self._limits.characters:
            return text
        return f"{text[:half]}\n[{len(text) - 2 * half:,} characters left out of this page]\n{text[-half:]}"

    def turns(self, conversation: Conversation) -> list[Turn | int]:
        """Return the turns to show. A number in the list stands for that many turns left out."""
        turns, half = turns_of(conversation.messages), self._limits.turns // 2
        return [*turns] if len(turns) <= self._limits.turns else [*turns[:half], len(turns) - 2 * half, *turns[-half:]]

    def diff_lines(self, diff: str) -> list[tuple[str, str]]:
        """Return each line of a diff with its kind, without the two lines that only repeat the file's name."""
        lines = self.clip(diff).removesuffix("\n").split("\n")
        named = [line[:4] for line in lines[:2]] == ["--- ", "+++ "]
        return [(_DIFF_KINDS.get(line[:1], ""), line.removesuffix("\r")) for line in lines[2 if named else 0 :]]

    def picture_url(self, part: dict[str, Any]) -> str | None:
        picture = picture_in(part, self._attachments)
        return picture.data_url if picture and len(picture.content) <= self._limits.picture_bytes else None
