import sys
import threading

import pytest

from ageval.cli.app import main
from ageval.report.viewer import Viewer
from tests.support.commands import Done


@pytest.fixture(autouse=True)
def in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cli(monkeypatch, capsys):
    """`ageval`, in this process."""

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["ageval", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return Done(ended.value.code, *capsys.readouterr())

    return call


@pytest.fixture
def viewer(tmp_path):
    with Viewer(tmp_path, port=0) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
