import gzip
import hashlib
import threading

import pytest

from ageval.files import cache_folder
from ageval.sources import download
from ageval.sources.native import Dataset
from ageval.sources.prepare import prepare_dataset
from tests.support.datasets import make_dataset, problems_of, refusal, task_files
from tests.support.file_server import FileServer
from tests.support.files import write_files

BODY = gzip.compress(bytes(range(256)) * 50, mtime=0)
HASH = hashlib.sha256(BODY).hexdigest()
PATH = "tasks/one/data/a.gz"


@pytest.fixture
def server():
    with FileServer({"/a": BODY}) as serving:
        yield serving


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    """The waits between tries, which are noted and not slept."""
    noted = []
    monkeypatch.setattr("tenacity.nap.time", type("Clock", (), {"sleep": noted.append}))
    return noted


def declaring(root, url, *, paths=(PATH,), sha256=HASH):
    rows = "".join(f"- path: {path}\n  url: {url}\n  sha256: '{sha256}'\n" for path in paths)
    return make_dataset(root, manifest=f"assets:\n{rows}")


def prepare(root, **options):
    return prepare_dataset(Dataset(root), **options)


def data_files(root):
    return list((root / "tasks/one").glob("data/*"))


def test_an_asset_is_fetched_once_for_all_datasets(tmp_path, server):
    first, second = (declaring(tmp_path / name, f"{server.url}/a") for name in "ab")
    assert (prepare(first).downloaded, prepare(first).skipped) == ((PATH,), (PATH,))
    (first / PATH).write_bytes(b"edited")
    prepare(second)
    prepare(first)
    assert ((first / PATH).read_bytes(), (second / PATH).read_bytes(), len(server.requests)) == (BODY, BODY, 1)


def test_assets_are_fetched_side_by_side(tmp_path, server):
    server.files = {f"/{n}": bytes([n]) for n in range(3)}
    server.barrier = threading.Barrier(3)
    rows = "".join(
        f"- {{path: d{name}, url: '{server.url}{name}', sha256: '{hashlib.sha256(body).hexdigest()}'}}\n"
        for name, body in server.files.items()
    )
    assert len(prepare(make_dataset(tmp_path, manifest=f"assets:\n{rows}")).downloaded) == 3


@pytest.mark.parametrize("fault", ["cut", "cut_chunked", "stall"])
def test_f12_a_broken_transfer_resumes_where_it_stopped(tmp_path, server, monkeypatch, fault):
    monkeypatch.setattr(download, "STALL_SECONDS", 0.5)
    server.faults = [fault]
    prepare(declaring(tmp_path, f"{server.url}/a"))
    assert (tmp_path / PATH).read_bytes() == BODY
    assert server.requests[-1]["Range"] == f"bytes={len(BODY) // 2}-"


@pytest.mark.parametrize("faults", [[429, 503], ["cut", "no_ranges"], ["cut", 416], ["labelled_gzip"]])
def test_f12_passing_faults_and_odd_servers_still_give_the_bytes(tmp_path, server, faults):
    server.faults = list(faults)
    prepare(declaring(tmp_path, f"{server.url}/a"))
    assert (tmp_path / PATH).read_bytes() == BODY


@pytest.mark.parametrize(
    ("fault", "waits"),
    [("cut", [0.5, 1, 2, 4]), ("cut_chunked", [0.5, 1, 2, 4]), (429, [7] * 4), (503, [7] * 4), (404, [])],
)
def test_f12_retries_are_bounded_and_end_in_a_transfer_fault(tmp_path, server, pauses, fault, waits):
    server.faults = [fault] * 20
    problem = refusal(prepare, declaring(tmp_path, f"{server.url}/a"))
    assert (problem.code, problem.at.line) == ("asset_download_failed", 6)
    assert (pauses, len(server.requests), data_files(tmp_path)) == (waits, len(waits) + 1, [])


def test_f13_a_redirect_is_followed_without_the_credentials_and_still_verified(tmp_path, server):
    with FileServer({"/b": BODY, "/wrong": b"x"}) as other:
        root = declaring(tmp_path, server.url.replace("//", "//me:hunter2@") + "/a")
        server.faults = [f"{other.url}/wrong", f"{other.url}/b"]
        assert refusal(prepare, root).code == "asset_digest_mismatch"
        prepare(root)
    assert (root / PATH).read_bytes() == BODY
    assert all("Authorization" in headers for headers in server.requests)
    assert [headers["Authorization"] for headers in other.requests] == [None, None]


def test_f13_redirects_are_bounded_and_the_error_shows_no_password(tmp_path, server):
    server.faults = ["/a"] * 50
    problem = refusal(prepare, declaring(tmp_path, server.url.replace("//", "//me:hunter2@") + "/a"))
    assert (len(server.requests), "redirects" in problem.cause, "hunter2" in str(problem)) == (11, True, False)


def test_f14_a_wrong_digest_shows_both_and_installs_nothing(tmp_path, server):
    problem = refusal(prepare, declaring(tmp_path, f"{server.url}/a", sha256="0" * 64))
    assert (problem.code, problem.at.line) == ("asset_digest_mismatch", 7)
    assert f"expected: {'0' * 64}\n  actual:   {HASH}" in problem.cause
    assert data_files(tmp_path) == []
    assert [path.suffix for path in (cache_folder() / "assets").iterdir()] in ([], [".lock"])


@pytest.mark.parametrize("name", [HASH, f"{HASH}.partial"])
def test_f14_a_damaged_cache_entry_is_fetched_again(tmp_path, server, name):
    write_files(cache_folder(), {f"assets/{name}": b"damaged"})
    prepare(declaring(tmp_path, f"{server.url}/a"))
    assert (tmp_path / PATH).read_bytes() == (cache_folder() / "assets" / HASH).read_bytes() == BODY


def test_a_local_folder_is_searched_by_hash_before_the_network(tmp_path, server):
    folder = write_files(tmp_path / "mirror", {"a.gz": b"a decoy", "deep/any name": BODY})
    root = declaring(tmp_path / "d", f"{server.url}/a")
    assert "no such folder" in refusal(prepare, root, asset_dir=tmp_path / "typo").cause
    prepare(root, asset_dir=folder)
    assert ((root / PATH).read_bytes(), server.requests) == (BODY, [])


def test_file_addresses_work_and_every_failure_is_reported(tmp_path):
    source = write_files(tmp_path, {"a b.gz": BODY}) / "a b.gz"
    root = declaring(tmp_path / "d", source.as_uri(), paths=("x", "y"))
    assert prepare(root).downloaded == ("x", "y")
    root = declaring(tmp_path / "e", source.as_uri() + "x", paths=("x", "y"))
    assert [problem.code for problem in problems_of(prepare, root)] == ["asset_download_failed"] * 2


def test_f9_an_asset_is_never_written_through_a_link_that_leaves(tmp_path, server):
    root = declaring(tmp_path / "d", f"{server.url}/a", paths=("downloads/a",))
    (tmp_path / "outside").mkdir()
    (root / "downloads").symlink_to("../outside")
    assert refusal(prepare, root).code == "path_outside_package"
    assert list((tmp_path / "outside").iterdir()) == []


def test_one_task_does_not_wait_for_anothers_assets(tmp_path, server):
    root = write_files(declaring(tmp_path, f"{server.url}/a", paths=(PATH, "tasks/two/data/a")), task_files("two"))
    assert prepare(root, tasks=["o*"]).downloaded == (PATH,)
