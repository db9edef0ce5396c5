import io
import os
import tarfile
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from ageval.environments import archive
from ageval.environments.commands import Capture, UntilMarker

PARTS = st.lists(st.sampled_from(["a", "b", "..", ".", ""]), min_size=1, max_size=4).map("/".join)
KINDS = st.sampled_from([tarfile.REGTYPE, tarfile.DIRTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE])


def tar_of(members):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as tar:
        for name, kind, target in [("top", tarfile.DIRTYPE, ""), *members]:
            member = tarfile.TarInfo(name)
            member.type, member.linkname, member.mode = kind, target, 0o6777
            tar.addfile(member)
    return packed


@given(st.lists(st.tuples(PARTS.map("top/".__add__) | PARTS, KINDS, PARTS | PARTS.map("top/".__add__)), max_size=12))
def test_u9_no_archive_writes_or_points_outside_its_folder(tmp_path_factory, members):
    outside = tmp_path_factory.mktemp("outside")
    (outside / "a").write_text("secret")
    into = outside / "copy"
    archive.unpack(tar_of(members), into)
    assert {path.name for path in outside.iterdir()} <= {"a", "copy"}
    assert (outside / "a").read_text() == "secret"
    for folder, folders, files in os.walk(into):
        for path in (Path(folder, name) for name in folders + files):
            assert os.path.realpath(path).startswith(str(into))
            assert path.is_symlink() or not path.stat().st_mode & 0o7022


def test_u9_a_link_cannot_climb_out_through_another_link(tmp_path):
    links = [
        ("top/d", tarfile.DIRTYPE, ""),
        ("top/d/up", tarfile.SYMTYPE, ".."),
        ("top/out", tarfile.SYMTYPE, "d/up/.."),
    ]
    through = ("top/d/up/again", tarfile.SYMTYPE, "../..")
    refused = archive.unpack(tar_of([*links, through]), tmp_path / "copy")
    assert [each.path for each in refused] == ["out", "d/up/again"]


def test_u9_too_many_too_deep_or_torn(tmp_path, monkeypatch):
    deep = ("top/" + "d/" * 150 + "f", tarfile.REGTYPE, "")
    assert "deep" in archive.unpack(tar_of([deep]), tmp_path / "deep")[0].reason
    assert archive.unpack(io.BytesIO(b"not a tar file"), tmp_path / "torn")[0].reason == "could not be read"
    monkeypatch.setattr(archive, "MAX_ENTRIES", 3)
    many = [(f"top/{n}", tarfile.REGTYPE, "") for n in range(3)]
    assert [each.path for each in archive.unpack(tar_of(many), tmp_path / "many")] == [""]


@given(st.binary(), st.binary(), st.integers(0, 255), st.integers(1, 9))
def test_a_marker_is_found_however_the_stream_is_cut(before, after, code, size):
    before += b"\x1emar"
    stream = before + b"\x1emarker%03d" % code + after
    until, seen, position = UntilMarker("marker"), b"", 0
    while until.code is None:
        seen += until.feed(stream[position : position + size])
        position += size
    assert (seen, until.code, until.rest + stream[position:]) == (before, code, after)


@given(st.lists(st.text("abc", max_size=12)))
def test_a_capture_is_the_whole_stream_or_its_two_ends(chunks):
    capture, whole = Capture(10), "".join(chunks)
    for chunk in chunks:
        capture.add(chunk.encode())
    cut = len(whole) - 10
    assert capture.text == (whole if cut <= 0 else f"{whole[:5]}\n[... {cut} bytes cut ...]\n{whole[-5:]}")
