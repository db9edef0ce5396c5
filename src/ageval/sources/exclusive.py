"""Keeps two commands from doing the same work at once."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ageval.progress import reporter


@contextmanager
def exclusively(lock_file: Path, work: str) -> Iterator[None]:
    """Waits for whoever holds the lock. The system frees it when its holder dies."""
    import filelock

    lock_file.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(lock_file)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        reporter().notice(f"waiting for another command that is {work}")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
