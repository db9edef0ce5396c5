"""Renders the HTML pages. A report is one self-contained file that works offline; the viewer serves the same pages."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ageval.records.store import RunStore
from ageval.report import pages
from ageval.report.exports import Exporter, write_file
from ageval.report.preview import CasePreview
from ageval.report.stored_run import store_behind
from ageval.stats.comparison import Comparison


def write_report(store: RunStore, path: Path) -> None:
    write_file(path, [pages.run_page(store)])


def write_comparison(comparison: Comparison, a: RunStore, b: RunStore, path: Path) -> None:
    write_file(path, [pages.comparison_page(comparison, a, b)])


def write_preview(previews: list[dict[str, Any]], path: Path) -> None:
    """Write a page of case previews, given the objects that `yama --preview --json` prints."""
    write_file(path, [pages.render("preview.html", cases=[CasePreview(preview) for preview in previews], served=False)])


HTML = Exporter(lambda run: [pages.run_page(store_behind(run))], ".html", "file")
