from __future__ import annotations

import contextlib
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from ageval.cli import options
from ageval.cli.printing import print_json


def view(
    run: Annotated[str | None, typer.Argument(metavar="RUN", help="The run to open. Default: the list.")] = None,
    port: Annotated[
        int | None,
        typer.Option("--port", min=0, max=65535, metavar="N", help="Default: 7373, or any free port if it is taken."),
    ] = None,
    no_open: Annotated[bool, typer.Option("--no-open", help="Print the address, and start no browser.")] = False,
    as_json: options.JsonOption = False,
) -> None:
    """Browse and compare the stored runs, and watch one that is going on. Only this machine can connect.

    \b
    Example:
      ageval view latest
    """
    import threading
    import webbrowser

    from ageval.records.find import find_run
    from ageval.report.viewer import Viewer

    with Viewer(Path.cwd(), also=find_run(run).folder if run else None, port=port) as viewer:
        if as_json:
            print_json({"url": viewer.url})
        else:
            print(f"{viewer.url}  (Ctrl-C stops the viewer)", flush=True)
        if not no_open and sys.stdout.isatty() and _has_desktop():
            threading.Thread(target=webbrowser.open, args=(viewer.url,), daemon=True).start()
        with contextlib.suppress(KeyboardInterrupt):
            viewer.serve_forever()


def _has_desktop() -> bool:
    """Without one, Python would start a text browser over the terminal."""
    return sys.platform == "darwin" or any(map(os.environ.get, ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY")))
