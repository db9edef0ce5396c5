"""Folders of files for tests to work on."""

import shutil
import textwrap
from pathlib import Path

import pytest

PROJECT = Path(__file__).parents[2]


def write_files(root, files):
    """Write `{relative path: text or bytes}` below `root`, and return `root`. Text is dedented."""
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).lstrip("\n").encode())
    return root


def copy_example(name, into):
    """A copy of one of the project's datasets, without the results of earlier runs."""
    generated = ("tasks", "downloads") if name == "humaneval" else ()
    ignore = shutil.ignore_patterns(".ageval*", ".yama", "__pycache__", *generated)
    return Path(shutil.copytree(PROJECT / "datasets" / name, into / name, ignore=ignore))


def public_data(name):
    """A public data file kept beside the checkout; skips the test where there is none."""
    path = PROJECT.parent / "shared" / "data" / name
    if not path.is_file():
        pytest.skip(f"{name} is not in ../shared/data")
    return path
