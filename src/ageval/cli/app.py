"""The `ageval` and `yama` commands.

A command's module imports what is slow inside its function, so that `--help` and completion stay quick.
"""

from __future__ import annotations

import importlib
import inspect
import sys
from collections.abc import Callable

import typer

from ageval.cli.exits import run_to_exit
from ageval.cli.options import Version

COMMANDS = (
    *("init", "doctor", "tasks", "prepare", "lock", "pack"),
    *("run", "test", "audit"),
    *("runs", "show", "view", "export", "clean"),
    *("regrade", "replay", "compare"),
)
"""Each is the function of that name in the module of that name."""


def _root(_version: Version = False) -> None:
    """Test AI agents and agent skills, with scores that can be trusted, reproduced and compared.

    \b
    Example:
      ageval init demo && ageval run demo
    """


def _command(name: str) -> Callable[..., None]:
    command: Callable[..., None] = getattr(importlib.import_module(f"ageval.cli.{name}"), name)
    return command


def _typer() -> typer.Typer:
    settings = {"help_option_names": ["-h", "--help"], "max_content_width": 100}
    return typer.Typer(rich_markup_mode=None, pretty_exceptions_enable=False, context_settings=settings)


def build_app(names: tuple[str, ...] = COMMANDS) -> typer.Typer:
    app = _typer()
    app.callback(no_args_is_help=True)(_root)
    for name in names:
        command = _command(name)
        # The list of commands would cut a long first sentence short.
        summary = " ".join(inspect.cleandoc(command.__doc__ or "").partition(".\n")[0].partition(". ")[0].split())
        app.command(name, short_help=f"{summary}.")(command)
    return app


def build_yama() -> typer.Typer:
    app = _typer()
    app.command()(_command("test"))
    return app


def main() -> None:
    asked = sys.argv[1] if len(sys.argv) > 1 else None
    run_to_exit(build_app((asked,) if asked in COMMANDS else COMMANDS), "ageval")


def yama() -> None:
    run_to_exit(build_yama(), "yama")
