"""A line for each planned attempt: the columns of the CSV, and `details` with the conversation and the checks."""

from __future__ import annotations

import json
from collections.abc import Iterator

from ageval.records.store import RunStore
from ageval.report.exports.rows import rows_of


def export(store: RunStore) -> Iterator[str]:
    for row, result in rows_of(store):
        details = store.details(result).model_dump(mode="json") if result else None
        # In ASCII, so that no reader takes a character inside a string for the end of a line.
        yield json.dumps(row | {"details": details}, separators=(",", ":")) + "\n"
