"""Small datasets for tests to spoil."""

import contextlib

import pytest

from ageval.errors import InputError
from ageval.progress import Reporter, reporting_to
from ageval.request import RunRequest
from ageval.sources.discovery import find_dataset
from ageval.sources.native import Dataset
from ageval.sources.overrides import parse_overrides
from tests.support.files import write_files

MANIFEST = "format: ageval.dataset/1\ndataset_id: acme/demo\nversion: '1'\n"


def task_files(name, extra="", folder="tasks"):
    """`extra` starts on line 3 of task.yaml."""
    return {
        f"{folder}/{name}/task.yaml": f"format: ageval.task/1\ntask_id: {name}\n{extra}",
        f"{folder}/{name}/run.py": "def run(ctx):\n    pass\n",
        f"{folder}/{name}/evaluator.py": "def evaluate(inputs):\n    return {'status': 'PASS'}\n",
    }


def make_dataset(root, files=None, *, manifest="", task=""):
    """A dataset with the task `one`. `manifest` starts on line 4 of ageval.yaml; a file of None is left out."""
    every = {"ageval.yaml": MANIFEST + manifest, **task_files("one", task), **(files or {})}
    return write_files(root, {name: content for name, content in every.items() if content is not None})


def load_task(root, *assignments, name="one"):
    return Dataset(root).load_tasks([name], parse_overrides(assignments))[0]


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def problems_of(action, *arguments, **keywords):
    with pytest.raises(InputError) as raised:
        action(*arguments, **keywords)
    return raised.value.problems


def refusal(action, *arguments, **keywords):
    """The one problem that `action` raises."""
    (problem,) = problems_of(action, *arguments, **keywords)
    return problem


@contextlib.contextmanager
def heard():
    """Collects every line that would be shown to the user."""
    lines = []
    listener = Reporter()
    listener.notice = listener.warn = listener.output = lines.append
    with reporting_to(listener):
        yield lines


def open_dataset(source, *, tasks=(), **options):
    request = RunRequest(dataset=source and str(source), tasks=tuple(tasks), **options)
    return find_dataset(request).prepared(request)
