"""How slow work tells the user what it is doing, without knowing what the screen looks like."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Advance = Callable[[int], None]


class Reporter:
    """Shows nothing. The terminal display overrides these methods, which any thread may call."""

    def notice(self, text: str) -> None:
        """Something worth knowing, such as which environment `auto` chose."""

    def warn(self, text: str) -> None:
        """Something that may be a mistake."""

    def output(self, line: str) -> None:
        """A line that another program printed, such as the prepare script."""

    @contextmanager
    def activity(self, label: str, total_bytes: int | None = None) -> Iterator[Advance]:
        """Slow work such as a download or an image build. Call the result with each count of bytes done."""
        yield lambda _: None


_SILENT = Reporter()
_current: ContextVar[Reporter] = ContextVar("reporter", default=_SILENT)


def reporter() -> Reporter:
    return _current.get()


@contextmanager
def reporting_to(target: Reporter) -> Iterator[None]:
    token = _current.set(target)
    try:
        yield
    finally:
        _current.reset(token)
