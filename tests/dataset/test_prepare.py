import contextlib
import hashlib
import os
import shutil
import signal
import subprocess
import threading
import time

import psutil
import pytest

from ageval.progress import Reporter, reporting_to
from ageval.sources import prepare as preparing
from tests.support.commands import BIN
from tests.support.datasets import MANIFEST, heard, load_task, make_dataset, names_in, open_dataset, refusal, task_files
from tests.support.file_server import FileServer
from tests.support.files import write_files

COUNT = "echo ran >> runs.txt\n"


@pytest.fixture
def server():
    with FileServer({"/a": b"asset"}) as serving:
        yield serving


@pytest.fixture
def scripted(tmp_path, server):
    def make(script):
        row = f"{{path: downloads/a, url: '{server.url}/a', sha256: {hashlib.sha256(b'asset').hexdigest()}}}"
        return make_dataset(tmp_path / "d", {"make.sh": script}, manifest=f"prepare: make.sh\nassets: [{row}]\n")

    return make


def runs(root):
    return (root / "runs.txt").read_text().count("ran")


def test_without_consent_nothing_is_downloaded_or_run(scripted, server):
    root = scripted(COUNT)
    problem = refusal(open_dataset, root)
    assert (problem.code, problem.at.line, "--allow-prepare" in problem.fix) == ("prepare_not_allowed", 4, True)
    assert (server.requests, names_in(root)) == ([], ["ageval.yaml", "make.sh", "tasks"])


def test_consent_is_remembered_for_that_place_and_that_script(scripted, tmp_path):
    root = scripted(COUNT)
    open_dataset(root, allow_prepare=True)
    open_dataset(root)
    assert runs(root) == 1
    assert refusal(open_dataset, shutil.copytree(root, tmp_path / "copy")).code == "prepare_not_allowed"
    (root / "make.sh").write_text(f"# See ../notes\n{COUNT}")
    assert "has changed since you allowed it" in refusal(open_dataset, root).cause
    open_dataset(root, allow_prepare=True)
    assert runs(root) == 2


@pytest.mark.parametrize("item", ["acme/demo", "{root}/"])
def test_the_trusted_list_stands_in_for_the_flag(scripted, monkeypatch, item):
    root = scripted(COUNT)
    monkeypatch.setenv("AGEVAL_PREPARE_TRUST", f"other, {item.format(root=root)}")
    open_dataset(root)
    monkeypatch.delenv("AGEVAL_PREPARE_TRUST")
    assert (runs(root), refusal(open_dataset, root).code) == (1, "prepare_not_allowed")


def test_a_script_saved_on_windows_runs_in_the_root_and_is_heard(scripted):
    root = scripted(b'\xef\xbb\xbfcat downloads/a\r\necho " $AGEVAL_DATASET_ROOT ${0##*/}" >&2\r\n')
    with heard() as lines:
        open_dataset(root, allow_prepare=True)
    assert lines == [f"asset {root} make.sh"]


def test_f10_a_generated_task_is_hashed_afresh_and_made_again_only_when_it_is_gone(tmp_path):
    files = {"ageval.yaml": f"{MANIFEST}prepare: make.sh\n", "make.sh": f"{COUNT}cp -R .seed tasks\n"}
    root = write_files(tmp_path, files | task_files("one", folder=".seed"))
    before = open_dataset(root, allow_prepare=True).load_tasks(["one"])[0].digest
    write_files(root, {"tasks/one/evaluation/answer": "edited"})
    assert (open_dataset(root).load_tasks(["one"])[0].digest != before, runs(root)) == (True, 1)
    shutil.rmtree(root / "tasks")
    open_dataset(root)
    assert (load_task(root).digest, runs(root)) == (before, 2)


def test_the_script_runs_again_when_the_python_beside_it_changes(scripted):
    root = scripted(COUNT)
    open_dataset(root, allow_prepare=True)
    open_dataset(write_files(root, {"generate.py": ""}))
    assert runs(root) == 2


@pytest.mark.parametrize(("ending", "words"), [("exit 3", "exited with 3"), ("kill -9 $$", "signal 9")])
def test_f11_a_failed_script_shows_its_output_and_runs_again(scripted, ending, words):
    root = scripted(f"{COUNT}echo no luck >&2\n[ -e mended ] || {ending}\n")
    problem = refusal(open_dataset, root, allow_prepare=True)
    assert (problem.code, words in problem.cause, "| no luck" in problem.cause) == ("prepare_failed", True, True)
    open_dataset(write_files(root, {"mended": ""}))
    open_dataset(root)
    assert runs(root) == 2


def test_f11_a_script_that_overruns_is_ended_with_its_children(scripted, monkeypatch):
    monkeypatch.setattr(preparing, "SCRIPT_SECONDS", 1)
    root = scripted("sleep 1000 &\necho $! > child\nwait\n")
    assert "did not finish" in refusal(open_dataset, root, allow_prepare=True).cause
    with contextlib.suppress(psutil.NoSuchProcess):
        child = psutil.Process(int((root / "child").read_text()))
        while child.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.01)


def test_a_script_that_spoils_an_asset_is_caught(scripted):
    root = scripted("echo more >> downloads/a\n")
    assert refusal(open_dataset, root, allow_prepare=True).code == "asset_digest_mismatch"
    assert refusal(open_dataset, root).code == "asset_digest_mismatch"


@contextlib.contextmanager
def held_in_its_script(root):
    """Another `ageval prepare`, whose script goes on once the file `go` is there."""
    command = [BIN / "ageval", "prepare", root, "--allow-prepare"]
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, start_new_session=True, **pipes) as holder:
        try:
            assert any("started" in line for line in holder.stderr)
            yield holder
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(holder.pid, signal.SIGKILL)


WAITS = f"{COUNT}echo started\nuntil [ -e go ]; do sleep 0.02; done\n"


def test_f15_of_two_at_once_one_waits_and_the_work_is_done_once(scripted, server):
    root = scripted(WAITS)
    waited = threading.Event()
    listener = Reporter()
    listener.notice = lambda _: (waited.set(), (root / "go").touch())
    with held_in_its_script(root) as holder, reporting_to(listener):
        open_dataset(root)
        assert holder.wait() == 0
    assert (waited.is_set(), runs(root), len(server.requests)) == (True, 1, 1)


@pytest.mark.parametrize(("sent", "code"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
def test_f11_f15_an_interrupted_holder_frees_the_lock_and_records_no_success(scripted, sent, code):
    root = scripted(WAITS)
    with held_in_its_script(root) as holder:
        os.killpg(holder.pid, sent)
        assert holder.wait() == code
    open_dataset(write_files(root, {"go": ""}))
    assert runs(root) == 2
