from typing import Any

from shared.lib.verdicts import object_in, verdict


def evaluate(inputs: dict[str, Any]) -> dict[str, Any]:
    expected = object_in(f"{inputs['evaluation_dir']}/report.json")
    report = object_in(inputs["artifacts"]["report"])
    return verdict({key: str(report.get(key)).lower() == str(value).lower() for key, value in expected.items()})
