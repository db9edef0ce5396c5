"""Remembers the user's consent to run a dataset's code. It is stored outside the dataset, which cannot forge it."""

import hashlib
import os
from pathlib import Path

from ageval.files import state_folder, write_atomically

TRUST_VARIABLE = "AGEVAL_PREPARE_TRUST"


def is_trusted(*names: str) -> bool:
    listed = {item.strip().rstrip("/") for item in os.environ.get(TRUST_VARIABLE, "").split(",")} - {""}
    listed |= {os.path.realpath(item) for item in listed if item.startswith("/")}
    return not listed.isdisjoint(names)


def consented_version(place: str) -> str | None:
    """Return the hash or commit of the code at `place` that the user last allowed."""
    try:
        return _file(place).read_text(errors="replace").partition("\n")[0]
    except OSError:
        return None


def remember_consent(place: str, version: str) -> None:
    if consented_version(place) != version:
        path = _file(place)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, os.fsencode(f"{version}\n{place}\n"))


def _file(place: str) -> Path:
    return state_folder() / "consent" / hashlib.sha256(os.fsencode(place)).hexdigest()
