"""Line numbers for TOML, which `tomllib` does not keep."""

from __future__ import annotations

import re
from collections.abc import Sequence


def of_error(error: Exception) -> int | None:
    found = re.search(r"at line (\d+)", str(error))
    return int(found[1]) if found else None


def of_key(text: str, keys: Sequence[str | int]) -> int:
    """The line on which the last of `keys` is written, found by looking for each key after the one before."""
    position = 0
    for key, following in zip(keys, [*keys[1:], None], strict=False):
        if isinstance(key, int):
            continue
        name = re.compile(rf"""^[^#\n]*?(?<![\w-])["']?{re.escape(key)}["']?\s*(?:[=.]|(\]\])|\])""", re.MULTILINE)
        matches = list(name.finditer(text, position))
        tables = [match for match in matches if match[1]]
        if isinstance(following, int) and following < len(tables):
            position = tables[following].start()
        elif matches:
            position = matches[0].start()
    return text.count("\n", 0, position) + 1
