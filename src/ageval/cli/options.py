"""Arguments and options that mean the same in every command that has them."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Annotated

import typer

from ageval.version import __version__

Dataset = Annotated[
    str | None,
    typer.Argument(
        metavar="DATASET", help="A folder, an archive, a URL or git+URL@REVISION. Default: the nearest dataset."
    ),
]
Run = Annotated[str, typer.Argument(metavar="RUN", help="A run's id, a unique prefix of it, its folder, or `latest`.")]
Tasks = Annotated[list[str] | None, typer.Option("--task", metavar="ID", help="A task or a glob; may be repeated.")]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help="Override a parameter; may be repeated.")
]
Profiles = Annotated[
    Path | None, typer.Option("--profiles", metavar="FILE", help="Use this file in place of profiles.yaml.")
]
Network = Annotated[
    str | None, typer.Option("--network", metavar="NAME", help="none, or a Docker network such as bridge.")
]
RetryErrors = Annotated[bool, typer.Option("--retry-errors", help="With --resume, also redo each ERROR.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
AllowPrepare = Annotated[
    bool, typer.Option("--allow-prepare", help="Let the dataset's prepare script, or code from a URL, run here.")
]
AssetDir = Annotated[
    Path | None,
    typer.Option("--asset-dir", envvar="AGEVAL_ASSET_DIR", metavar="DIR", help="Find assets by hash in this folder."),
]
ModelName = Annotated[
    str | None, typer.Option("--model", metavar="NAME", help="A LiteLLM model id, such as openai/gpt-5.")
]
BaseUrl = Annotated[str | None, typer.Option("--base-url", metavar="URL", help="The model server's address.")]
ResponseScript = Annotated[
    Path | None, typer.Option("--response-script", metavar="FILE", help="Play these replies in place of a model.")
]
Concurrency = Annotated[
    int | None,
    typer.Option("-j", "--max-concurrent-tasks", min=1, metavar="N", help="Attempts at once. Default: 4."),
]
Environment = Annotated[
    str | None, typer.Option("--environment", metavar="KIND", help="docker, bubblewrap, local or auto.")
]
MinPassRate = Annotated[
    float | None,
    typer.Option("--min-pass-rate", min=0, max=1, metavar="RATE", help="Exit 0 if this share of attempts passes."),
]
Lift = Annotated[
    str | None, typer.Option("--lift", metavar="SKILL", help="Run without and with this skill, and compare.")
]
Budget = Annotated[
    float | None, typer.Option("--budget", min=0, metavar="USD", help="Start no model call once this is spent.")
]
Price = Annotated[
    str | None, typer.Option("--price", metavar="IN,OUT", help="USD for a million tokens, if the price is unknown.")
]
Junit = Annotated[Path | None, typer.Option("--junit", metavar="PATH", help="Write JUnit XML.")]
DEFAULT_REPORT = "<default>"
Report = Annotated[str | None, typer.Option("--report", metavar="[PATH]", help="Write a self-contained HTML report.")]
"""Its value is `DEFAULT_REPORT` when the flag stands alone."""
_RUN = re.compile(r"latest|[0-9a-f]{3,8}")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"ageval {__version__}")
        raise typer.Exit


Version = Annotated[bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")]


def with_bare_report_filled(arguments: list[str]) -> list[str]:
    """Typer has no option whose value may be left out, so a bare `--report` is given one before parsing.

    A dataset, a case file or a run after the flag stays an argument, and is never overwritten by a report.
    """
    filled = list(arguments)
    for index, (argument, following) in enumerate(zip(arguments, [*arguments[1:], "-"], strict=False)):
        names_input = following.endswith((".yaml", ".yml", ".tar.gz")) or Path(following).is_dir()
        if argument == "--report" and (following.startswith("-") or _RUN.fullmatch(following) or names_input):
            filled[index] = f"--report={DEFAULT_REPORT}"
    return filled
