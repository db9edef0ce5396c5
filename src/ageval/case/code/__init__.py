"""The Python that a case's author writes: handlers, builders and checkers."""
