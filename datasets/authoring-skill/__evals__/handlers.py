"""Mocks that need code."""

import json
from typing import Any

from yama import ToolMockContext, ToolMockError


def read_file(arguments: dict[str, Any], context: ToolMockContext, config: dict[str, Any]) -> str:
    files = json.loads((context.plugin_root / "__evals__" / config["files"]).read_bytes())
    path = str(arguments.get("path")).removeprefix("./")
    if path not in files:
        raise ToolMockError("NOT_FOUND", f"the task has no file {path}")
    return files[path]
