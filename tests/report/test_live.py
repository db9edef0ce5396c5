import fcntl
import os
import pty
import re
import struct
import sys
import termios
import threading
from contextlib import contextmanager

import pytest

from ageval.progress import reporter
from ageval.records.models import Slot
from ageval.report import live
from ageval.report.live import live_display
from ageval.report.terminal import print_summary
from tests.support.records import attempt, store_run

COLOUR = re.compile(r"\x1b\[(\d+;)*3\d")


@pytest.fixture
def terminal(monkeypatch):
    """Makes stderr a terminal of 80 columns for a while, and gives the list that its text ends up in."""
    monkeypatch.setenv("TERM", "xterm-256color")
    monkeypatch.delenv("NO_COLOR", raising=False)

    def read(screen, chunks):
        with os.fdopen(screen, "rb", buffering=0) as file:
            while not b"".join(chunks).endswith(b"\0"):
                chunks.append(file.read(65536))

    @contextmanager
    def attached():
        screen, device = pty.openpty()
        fcntl.ioctl(device, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
        chunks, text = [], []
        reader = threading.Thread(target=read, args=(screen, chunks), daemon=True)
        reader.start()
        with os.fdopen(device, "w", encoding="utf-8") as stream, monkeypatch.context() as patch:
            patch.setattr(sys, "stderr", stream)
            yield text
            print(end="\0", file=stream, flush=True)
            reader.join()
        text.append(b"".join(chunks).decode())

    return attached


def test_a_log_gets_plain_lines_on_stderr(tmp_path, capsys):
    store = store_run(tmp_path, {"a": "P.", "b": ".."})
    with live_display() as observer:
        reporter().warn("odd \x1b[0m")
        with reporter().activity("building the image") as advance:
            advance(1)
        observer.run_began(store.header, store.results())
        observer.attempt_ended(attempt("b", 1, "FAIL").result)
    out, log = capsys.readouterr()
    assert not out
    assert log.splitlines() == [
        r"warning: odd \x1b[0m",
        "building the image ...",
        f"run {store.header.id}: demo, 2 tasks, 4 attempts, 1 already done",
        "[2/4] FAIL  b #1 (1.5 s)",
    ]


def test_a_large_run_logs_totals_in_place_of_attempts(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(live, "SECONDS_BETWEEN_TOTALS", 0)
    with live_display() as observer:
        observer.run_began(store_run(tmp_path, {"a": "." * 300}).header, [])
        observer.attempt_ended(attempt("a", 1, "ERROR").result)
    _, totals = capsys.readouterr().err.splitlines()
    assert re.fullmatch(r"\[  1/300\] 0 passed, 0 failed, 1 error, \$0.010, about .* left", totals)


def test_a_terminal_gets_a_panel_that_gives_the_cursor_back(tmp_path, terminal):
    header = store_run(tmp_path, {"a": "...."}).header
    with terminal() as text, live_display() as observer:
        with reporter().activity("downloading [red]data", 2_000_000) as advance:
            advance(500_000)
            observer.run_began(header, [])
        observer.attempt_began(Slot("a", 1))
        observer.attempt_began(Slot("a", 2))
        observer.attempt_ended(attempt("a", 1, "FAIL", reason="bad \x1b[2J").result)
    shown = re.sub(r"\x1b\[[\d;]*m", "", text[0])
    assert "downloading [red]data" in shown
    assert "1 of 4 done" in shown
    assert "0 passed, 1 failed, 0 errors, $0.010, 1 running" in shown
    assert r"bad \x1b[2J" in shown
    assert shown.rfind("\x1b[?25h") > shown.rfind("\x1b[?25l")


@pytest.mark.parametrize("no_colour", ["", "1"])
def test_no_color_is_respected(tmp_path, terminal, monkeypatch, no_colour):
    monkeypatch.setenv("NO_COLOR", no_colour)
    store = store_run(tmp_path, {"a": "PF"})
    with terminal() as panel, live_display() as observer:
        observer.run_began(store.header, store.results())
    with terminal() as summary:
        print_summary(store, to_stderr=True)
    assert [bool(COLOUR.search(text)) for text in (*panel, *summary)] == [not no_colour] * 2


def test_a_log_keeps_a_warnings_fix_on_a_line_of_its_own(capsys):
    with live_display():
        reporter().warn("odd\n  fix: mend it\nPASS")
    assert capsys.readouterr().err == "warning: odd\n  fix: mend it\n  PASS\n"
