"""The score is the share of countries that are right. The order of the rows is free."""

from typing import Any

from shared.lib.verdicts import text_of, verdict


def evaluate(inputs: dict[str, Any]) -> dict[str, Any]:
    header, *expected = _rows(f"{inputs['evaluation_dir']}/revenue.csv")
    written = _rows(inputs["artifacts"]["revenue"])
    if written[:1] != [header] or len(written) != len(expected) + 1:
        return verdict({"the header or the number of rows": False})
    return verdict({row[0]: row in written for row in expected})


def _rows(path: str) -> list[list[str]]:
    return [[cell.strip(' "') for cell in line.split(",")] for line in text_of(path).splitlines() if line.strip()]
