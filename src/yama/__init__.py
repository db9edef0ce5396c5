"""The names that a case's handlers and checkers import."""

from ageval.case.interface import (
    CheckerResult,
    StepResult,
    ToolCall,
    ToolCallRecord,
    ToolMockContext,
    ToolMockError,
    workspace_dir,
)

__all__ = [
    "CheckerResult",
    "StepResult",
    "ToolCall",
    "ToolCallRecord",
    "ToolMockContext",
    "ToolMockError",
    "workspace_dir",
]
