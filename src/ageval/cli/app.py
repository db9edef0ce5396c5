"""The `ageval` and `yama` commands.

A command's module imports what is slow inside its function, so that `--help` and completion stay quick.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from ageval.cli.exits import run_to_exit
from ageval.version import __version__

COMMANDS = (
    *("init", "doctor", "tasks", "prepare", "lock", "pack"),
    *("run", "test", "audit"),
    *("runs", "show", "view", "export", "clean"),
    *("regrade", "replay", "compare"),
)
"""Each is the function of that name in the module of that name."""


def _print_version(asked: bool) -> None:
    if asked:
        print(f"ageval {__version__}")
        raise typer.Exit


Version = Annotated[bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")]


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
        app.command(name)(_command(name))
    return app


def build_yama() -> typer.Typer:
    app = _typer()
    app.command()(_command("test"))
    return app


def main() -> None:
    asked = sys.argv[1] if len(sys.argv) > 1 else None
    run_to_exit(build_app((asked,) if asked in COMMANDS else COMMANDS), "ageval")


def yama() -> None:
    if sys.argv[1:] == ["--version"]:
        print(f"yama (ageval {__version__})")
    else:
        run_to_exit(build_yama(), "yama")
