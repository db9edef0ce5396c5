"""A case before it is run: what the model will be shown, and what will be checked."""

from __future__ import annotations

from typing import Any


class CasePreview:
    def __init__(self, preview: dict[str, Any]) -> None:
        self.case = preview
