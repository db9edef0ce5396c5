"""Checks which change went where. The wording of the bullets is the agent's own."""

import re
from typing import Any

from shared.lib.verdicts import object_in, text_of, verdict


def evaluate(inputs: dict[str, Any]) -> dict[str, Any]:
    expected = object_in(f"{inputs['evaluation_dir']}/entry.json")
    entries = re.split(r"^## ", text_of(inputs["artifacts"]["changelog"]), flags=re.MULTILINE)[1:]
    if len(entries) != 2:
        return verdict({"the number of entries": False})
    heading, *parts = re.split(r"^### ", entries[0], flags=re.MULTILINE)
    sections = {part.partition("\n")[0].strip(): sorted(re.findall(r"\(#(\d+)\)", part)) for part in parts}
    return verdict(
        {
            "the version and date": heading.strip() == expected["heading"],
            "the sections and their order": len(parts) == len(sections) and [*sections] == [*expected["sections"]],
            **{f"the changes under {name}": sections.get(name) == each for name, each in expected["sections"].items()},
            "the older entry": entries[1].split() == expected["older"].split(),
        }
    )
