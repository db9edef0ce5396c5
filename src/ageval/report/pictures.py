"""The images in a conversation. One that is only an address is never fetched."""

from __future__ import annotations

import base64
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from ageval.report.turns import _image_url

_MEDIA_TYPE = r"image/(?:png|jpeg|gif|webp)"
Attachments = Callable[[str], Path | None]
"""Finds an attached file by its SHA-256."""


class Picture(NamedTuple):
    media_type: str
    content: bytes

    @property
    def data_url(self) -> str:
        return f"data:{self.media_type};base64,{base64.b64encode(self.content).decode()}"


def picture_in(part: dict[str, Any], attachments: Attachments) -> Picture | None:
    """Return the image in a message's part, if it is inline or stored. An image that is only a URL is never fetched."""
    if inline := re.fullmatch(f"data:({_MEDIA_TYPE});base64,(.*)", _image_url(part), re.DOTALL):
        try:
            return Picture(inline[1], base64.b64decode(inline[2]))
        except ValueError:
            return None
    media_type = str(part.get("media_type"))
    if re.fullmatch(_MEDIA_TYPE, media_type) and (path := attachments(str(part.get("sha256")))):
        return Picture(media_type, path.read_bytes())
    return None
