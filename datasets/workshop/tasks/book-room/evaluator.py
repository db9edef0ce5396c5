from typing import Any

from shared.lib.verdicts import object_in, verdict


def evaluate(inputs: dict[str, Any]) -> dict[str, Any]:
    expected = object_in(f"{inputs['evaluation_dir']}/booking.json")
    booking = object_in(inputs["artifacts"]["booking"])
    return verdict({key: booking.get(key) == value for key, value in expected.items()})
