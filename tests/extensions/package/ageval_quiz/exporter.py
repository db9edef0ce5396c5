from collections.abc import Iterator

from ageval import Run
from ageval.extensions import Exporter


def marks(run: Run) -> Iterator[str]:
    for result in run.results():
        yield f"{result.task_id}\t{result.status}\n"


MARKS = Exporter(marks, suffix=".tsv")
