"""Exceptions that task code raises and catches."""


class ScriptError(Exception):
    """Ends the attempt as ERROR, with this title and message in its result."""

    def __init__(self, title: str, message: str = "") -> None:
        super().__init__(f"{title}: {message}")
        self.title = title
        self.message = message


class SubmissionError(Exception):
    """Submitted code raised, exited, hung or answered nonsense. Left uncaught, it makes the attempt FAIL."""

    def __init__(self, message: str, raised: str = "") -> None:
        super().__init__(message)
        self.raised = raised
        """The name of the exception's class, if the submitted code raised one."""
