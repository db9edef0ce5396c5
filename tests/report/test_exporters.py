"""Formats from other packages."""

import subprocess
import sys

import pytest

from ageval.report.exports import EXPORTERS
from tests.support.commands import ageval
from tests.support.records import store_run

MODULE = """
import ageval
from ageval.report.exports import Exporter

def statuses(run):
    assert type(run) is ageval.Run
    yield f"{run.summary.passed} passed:"
    for result in run.results():
        yield f" {result.status}".encode()

def raises_late(first):
    def export(run):
        yield first
        raise OSError("out of ink")
    return export

LINE = Exporter(statuses, ".txt")
WHOLE = Exporter(lambda run: run.id.encode(), ".txt", "file")
FILES = Exporter(lambda run: [(f"{r.task_id}/{r.number}", r.status) for r in run.results()], "-files", "folder")
RAISES = Exporter(raises_late("half"), ".txt")
RAISES_IN_FOLDER = Exporter(raises_late(("kept", "half")), "-files", "folder")
NUMBERS = Exporter(lambda run: [1], ".txt")
LEAVES = Exporter(lambda run: [("kept", "half"), ("../left", "")], "-files", "folder")
"""


@pytest.fixture(autouse=True)
def store(tmp_path):
    (tmp_path / "formats.py").write_text(MODULE)
    return store_run(tmp_path, {"a": "PF"})


def export(name, *arguments, env=None):
    return ageval("export", "latest", "--format", name, *arguments, env=env)


def test_an_exporter_is_found_by_entry_point_or_by_reference(tmp_path):
    (info := tmp_path / "formats-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: formats\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[ageval.exporters]\nstatuses = formats:LINE\n")
    installed = {"PYTHONPATH": str(tmp_path)}
    assert export("statuses", env=installed).stdout == export("formats:LINE").stdout == "1 passed: PASS FAIL"
    assert "did you mean 'statuses'?" in export("statusses", env=installed).stderr
    assert "statuses" not in ageval("export", "--help", env=installed).stdout


def test_a_file_or_a_folder_is_named_after_the_run(tmp_path, store):
    assert export("formats:WHOLE").stdout == f"wrote {store.header.id}.txt\n"
    assert (tmp_path / f"{store.header.id}.txt").read_text() == store.header.id
    assert export("formats:FILES").stdout == f"wrote {store.header.id}-files (2 files)\n"
    assert (tmp_path / f"{store.header.id}-files/a/2").read_text() == "FAIL"


@pytest.mark.parametrize(
    ("name", "output", "cause"),
    [
        ("RAISES", "out/kept", "the exporter of the format 'formats:RAISES' failed: OSError: out of ink"),
        ("RAISES", "-", "failed: OSError: out of ink"),
        ("RAISES_IN_FOLDER", "out", "failed: OSError: out of ink"),
        ("RAISES_IN_FOLDER", "out/new", "failed: OSError: out of ink"),
        ("NUMBERS", "out/new", "expected text or bytes, but got int"),
        ("LEAVES", "out", "would lie outside out"),
        ("statuses", "out/new", "is a function, not"),
    ],
)
def test_a_broken_exporter_gives_a_clear_error_and_changes_no_file(tmp_path, name, output, cause):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/kept").write_text("earlier")
    done = export(f"formats:{name}", "-o", output)
    assert done.code == 2
    assert cause in done.stderr
    assert {path.name: path.read_text() for path in (tmp_path / "out").iterdir()} == {"kept": "earlier"}


def test_the_help_names_the_built_ins_without_importing_them():
    text = " ".join(ageval("export", "--help").stdout.split())
    printed = [name for name in EXPORTERS.built_ins if EXPORTERS.get(name).goes_to == "stdout"]
    assert f"One of: {', '.join(EXPORTERS.built_ins)}." in text
    assert f"stdout for {', '.join(printed)};" in text
    code = "import sys, ageval.cli.records; print({'ageval.registry', 'ageval.report', 'pydantic'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
