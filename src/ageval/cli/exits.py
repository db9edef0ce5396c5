"""Exit codes, and the one place where errors become messages."""

from __future__ import annotations

import gc
import io
import os
import sys

import typer

from ageval.cli.options import with_bare_report_filled
from ageval.errors import AttemptError, InputError, RunStopped

PASSED, FAILED, BROKEN, INTERRUPTED = 0, 1, 2, 130
MOST_PROBLEMS_SHOWN = 50


def run_to_exit(app: typer.Typer, name: str) -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    # Imports, cases and records are very many small objects that last, which the collector would go through again
    # and again: at its usual pace it takes a third of the time to open a large run.
    gc.set_threshold(100_000)
    try:
        app(with_bare_report_filled(sys.argv[1:]), prog_name=name)
    except InputError as error:
        for problem in error.problems[:MOST_PROBLEMS_SHOWN]:
            _complain(problem)
        if len(error.problems) > MOST_PROBLEMS_SHOWN:
            print(f"... and {len(error.problems) - MOST_PROBLEMS_SHOWN} more", file=sys.stderr)
        sys.exit(BROKEN)
    except BrokenPipeError:
        # The reader, such as `head`, has seen enough. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(BROKEN)
    except (RunStopped, AttemptError) as error:
        _complain(error)
        sys.exit(BROKEN)
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        _complain(f"{where}{error.strerror or error}\n  fix: check the path, its permissions and the free disk space")
        sys.exit(BROKEN)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    finally:
        gc.freeze()  # Spares them the last collection too.


def _complain(error: object) -> None:
    from ageval.report.formatting import printable

    print(f"error: {printable(str(error))}", file=sys.stderr)
