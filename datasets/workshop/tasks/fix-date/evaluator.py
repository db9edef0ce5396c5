"""Only billing.py crosses to scoring, so edited tests and planted pytest settings have no effect."""

from typing import Any

from ageval_sdk import run_hidden_tests


def evaluate(inputs: dict[str, Any]) -> dict[str, Any]:
    return run_hidden_tests(inputs["evaluation_dir"], files={"billing.py": inputs["artifacts"]["billing"]}).verdict()
