"""Checks a whole record before it is shown or handed on."""

from ageval.errors import Problems
from ageval.records.store import RunStore


def verify(store: RunStore) -> None:
    """Raises `InputError` naming every attempt whose details or outputs do not match their hashes."""
    problems = Problems()
    with problems.gathering():
        for result in store.results(superseded=True):
            with problems.gathering():
                store.load(result)
    problems.raise_if_any()
