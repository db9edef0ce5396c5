import contextlib
import os

import pytest

from ageval.files import Entry, copy_entries, creating_folder, remove_tree, tree_digest, walk, write_atomically
from tests.support.files import write_files


def names(folder, **options):
    return [entry.name for entry in walk(folder, **options)]


def test_a_walk_is_depth_first_and_follows_no_link(tmp_path):
    write_files(tmp_path, {"a.txt": "", "a/b.txt": "", "a-b.txt": ""})
    (tmp_path / "link").symlink_to("a")
    os.mkfifo(tmp_path / "pipe")
    assert names(tmp_path) == ["a", "a/b.txt", "a-b.txt", "a.txt", "link"]
    assert names(tmp_path, prefix="top", skip=lambda name: name == "top/a") == ["top/a-b.txt", "top/a.txt", "top/link"]
    assert names(tmp_path / "missing") == []


def test_a_copy_has_the_digest_of_its_source(tmp_path):
    source = write_files(tmp_path / "source", {"bin/tool": b"\r\n\xff", ".hidden": "x"})
    (source / "bin/tool").chmod(0o700)
    (source / "empty").mkdir()
    (source / "link").symlink_to("./bin/")
    copy_entries(walk(source), tmp_path / "copy")
    assert tree_digest(walk(tmp_path / "copy")) == tree_digest(walk(source))
    assert os.access(tmp_path / "copy/bin/tool", os.X_OK)


@pytest.mark.parametrize("name", ["way", "way/file"])
def test_a_copy_replaces_a_link_in_its_way_and_does_not_write_through_it(tmp_path, name):
    write_files(tmp_path, {"outside/file": "kept", "into/other": ""})
    (tmp_path / "into/way").symlink_to("../outside")
    copy_entries([Entry(name, "file", b"new")], tmp_path / "into")
    assert (tmp_path / "outside/file").read_text() == "kept"
    assert (tmp_path / "into" / name).read_text() == "new"


def test_a_failed_atomic_write_leaves_nothing_behind(tmp_path):
    (tmp_path / "folder").mkdir()
    with pytest.raises(IsADirectoryError):
        write_atomically(tmp_path / "folder", b"x")
    write_atomically(tmp_path / ("n" * 250), b"x")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["folder", "n" * 250]


def test_a_read_only_tree_is_removed_and_what_it_links_to_is_not(tmp_path):
    write_files(tmp_path, {"tree/a/b/file": "", "outside/file": ""})
    (tmp_path / "tree/a/link").symlink_to("../../outside")
    for name in ("tree/a/b", "tree/a"):
        (tmp_path / name).chmod(0o500)
    remove_tree(tmp_path / "tree")
    assert names(tmp_path) == ["outside", "outside/file"]


def test_a_folder_is_created_complete_or_not_at_all(tmp_path):
    with contextlib.suppress(KeyboardInterrupt), creating_folder(tmp_path / "made") as partial:
        (partial / "half").touch()
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())
    with creating_folder(tmp_path / "made") as partial:
        (partial / "whole").touch()
    assert [entry.name for entry in walk(tmp_path, keep_junk=True)] == ["made", "made/whole"]


def test_a_folder_that_another_process_created_first_is_kept(tmp_path):
    (tmp_path / "made/theirs").mkdir(parents=True)
    with creating_folder(tmp_path / "made", exist_ok=True) as partial:
        (partial / "ours").touch()
    with pytest.raises(OSError, match="not empty"), creating_folder(tmp_path / "made") as partial:
        (partial / "ours").touch()
    assert [entry.name for entry in walk(tmp_path, keep_junk=True)] == ["made", "made/theirs"]
