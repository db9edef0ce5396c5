"""Shared by `run.py` and the evaluator."""

from pathlib import Path

ASSETS = Path(__file__).parents[1] / "assets"


def signature() -> str:
    return (ASSETS / "signature.txt").read_text(encoding="utf-8").strip()


def lines_of(path: str) -> list[str]:
    """The agent may have written any bytes, and they must give a verdict, not an exception."""
    return Path(path).read_text(encoding="utf-8", errors="replace").strip().splitlines()
