"""Runs a problem's tests in the evaluator, and the submitted function in another process.

The submission sees arguments and gives back plain data. It cannot end the tests early, read them, or return an object
that claims to equal everything.
"""

import random
import traceback
from pathlib import Path
from typing import Any

from ageval_sdk import SubmissionError, SubmittedModule


def evaluate(inputs: dict[str, Any]) -> dict[str, Any]:
    function = inputs["parameters"]["function"]
    path = Path(inputs["evaluation_dir"], "checks.py")
    checks: dict[str, Any] = {}
    exec(compile(path.read_bytes(), path, "exec"), checks)
    random.seed(0)  # A few of the tests draw their inputs.
    try:
        with SubmittedModule(inputs["artifacts"]["solution"]) as submission:
            checks[function] = getattr(submission, function)
            checks["check"](checks[function])
    except SubmissionError as error:
        return _failed(str(error))
    except Exception as error:  # A result of the wrong type can make a test raise anything.
        line = traceback.extract_tb(error.__traceback__)[-1].line
        return _failed(f"{type(error).__name__} at `{line}`")
    return {"status": "PASS", "score": 1.0}


def _failed(reason: str) -> dict[str, Any]:
    return {"status": "FAIL", "score": 0.0, "reason": reason}
