"""A row for each planned attempt, so that a mean over the rows is the run's own rate."""

from __future__ import annotations

import csv
import io
import json
from collections.abc import Iterable, Iterator

from ageval.records.store import RunStore
from ageval.report.exports.rows import COLUMNS, rows_of
from ageval.report.words import one_line

_FORMULA_STARTS = ("=", "+", "-", "@", "＝", "＋", "－", "＠")


def export(store: RunStore) -> Iterator[str]:
    yield _line(COLUMNS)
    for row, _ in rows_of(store):
        yield _line(_cell(row[column]) for column in COLUMNS)


def _cell(value: object) -> object:
    if isinstance(value, bool):
        return int(value)
    if value is None or isinstance(value, int | float):
        return value
    if not isinstance(value, str):
        return json.dumps(value)
    text = one_line(value)
    # A spreadsheet would run such text as a formula. The apostrophe is its own mark for "this is text".
    return f"'{text}" if text.startswith(_FORMULA_STARTS) else text


def _line(cells: Iterable[object]) -> str:
    line = io.StringIO()
    # Text is quoted, so that it stays one cell where a spreadsheet splits at semicolons.
    csv.writer(line, quoting=csv.QUOTE_NONNUMERIC).writerow(cells)
    return line.getvalue()
