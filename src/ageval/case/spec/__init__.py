"""The case file's models. They are validated with a `CaseScope`, so that a bad name or path is found on its line."""

from ageval.case.spec.case_file import CaseFile

__all__ = ["CaseFile"]
