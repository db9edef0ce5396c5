"""`first-release.tar.gz` holds a dataset and a plugin, each with a run. It is never regenerated."""

import json
import tarfile
from pathlib import Path

import pytest

import ageval
from ageval import Run
from ageval.records.store import find_run
from ageval.report.exports import EXPORTERS, export_to
from tests.support import commands


@pytest.fixture
def released(tmp_path):
    with tarfile.open(Path(__file__).with_name("first-release.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def assert_kept(stored, read):
    """What was read may have more fields than what was stored, but no fewer."""
    if isinstance(stored, dict):
        for key in stored.keys() - {"seal"}:
            assert_kept(stored[key], read[key])
    elif isinstance(stored, list):
        for pair in zip(stored, read, strict=True):
            assert_kept(*pair)
    else:
        assert read == stored


@pytest.mark.parametrize(("name", "tries"), [("dataset", 6), ("plugin", 1)])
def test_every_stored_field_is_read(released, name, tries):
    store = find_run("latest", released / name)
    records = {store.folder / "run.json": store.header}
    for result in store.results(superseded=True):
        folder = store.folder_of(result)
        records |= {folder / "result.json": result, folder / "details.json": store.load(result).details}
    assert len(records) == 1 + 2 * tries
    for path, record in records.items():
        assert_kept(json.loads(path.read_bytes()), record.model_dump(mode="json"))


def test_the_totals_are_as_they_were(released, monkeypatch):
    monkeypatch.chdir(released / "dataset")
    run = ageval.open_run()
    assert [result.status for result in run.results()] == ["PASS", "FAIL", "PASS", "ERROR"]
    assert (run.summary.pass_rate.value, run.summary.usage.cost_usd) == (0.5, pytest.approx(0.0018))


@pytest.mark.parametrize("name", ["dataset", "plugin"])
@pytest.mark.parametrize("format_name", EXPORTERS.built_ins)
def test_every_export_works(released, name, format_name):
    store = find_run("latest", released / name)
    written = export_to(released / "export", format_name, Run(store))
    assert any(Path(store.header.tasks[0].id).stem in f"{path} {path.read_text()}" for path in written)


def test_the_attached_image_is_in_the_report(released):
    [report] = export_to(released / "report.html", "html", Run(find_run("latest", released / "plugin")))
    assert "data:image/png;base64,iVBOR" in report.read_text()


@pytest.mark.parametrize("name", [pytest.param("dataset", marks=pytest.mark.docker), "plugin"])
@pytest.mark.parametrize("command", ["regrade", "replay"])
def test_a_run_that_moved_with_its_files_is_made_again_with_no_difference(released, name, command):
    printed = commands.ageval(command, "latest", cwd=released / name).json
    assert (printed["differences"], printed["counts"]["pass"]) == ([], 2 if name == "dataset" else 1)
