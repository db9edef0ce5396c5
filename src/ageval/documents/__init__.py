"""Reads the files that people write, once, into typed models, with errors that name the line."""

from ageval.documents.document import Document, Keys
from ageval.documents.spec import Invalid, Spec
from ageval.documents.text import read_text

__all__ = ["Document", "Invalid", "Keys", "Spec", "read_text"]
