"""Arguments and options that mean the same in every command that has them."""

import dataclasses
import functools
import inspect
import logging
import re
from collections.abc import Callable
from pathlib import Path
from types import GenericAlias
from typing import Annotated, Any, get_args, get_origin

import typer

from ageval.request import FLAGS, CommandName, RunRequest
from ageval.version import __version__

CommandFunction = Callable[..., None]


def option_for(name: str, command: CommandName = "run") -> Any:
    """Return the option or argument for a field of `RunRequest`."""
    flag = FLAGS[name]
    names, text = flag.names(command), (command == "yama" and flag.yama_help) or flag.help
    if not names[0].startswith("-"):
        return typer.Argument(metavar=names[0], help=text)
    return typer.Option(
        *names, metavar=flag.metavar, help=text, min=flag.minimum, max=flag.maximum, envvar=flag.variable
    )


def takes_request(command: CommandName) -> Callable[[CommandFunction], CommandFunction]:
    """Replace a command's first parameter, a `RunRequest`, with an option for each field that the command has."""

    def decorate(function: CommandFunction) -> CommandFunction:
        fields = [spec for spec in dataclasses.fields(RunRequest) if FLAGS[spec.name].names(command)]

        @functools.wraps(function)
        def with_options(**arguments: Any) -> None:
            given = {spec.name: arguments.pop(spec.name) for spec in fields}
            function(request_of(**given), **arguments)

        own = list(inspect.signature(function, eval_str=True).parameters.values())[1:]
        parameters = [*(_parameter_for(spec, command) for spec in fields), *own]
        vars(with_options)["__signature__"] = inspect.Signature(parameters)
        with_options.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return with_options

    return decorate


def request_of(**given: Any) -> RunRequest:
    """Make a request from the values of options, where None stands for an option that was left out."""
    values: dict[str, Any] = {name: tuple(value) if isinstance(value, list) else value for name, value in given.items()}
    return RunRequest(**{name: value for name, value in values.items() if value is not None})


def _parameter_for(spec: dataclasses.Field[Any], command: CommandName) -> inspect.Parameter:
    kind: Any = spec.type
    default = spec.default
    if get_origin(kind) is tuple:  # Typer repeats an option only for a list.
        kind, default = GenericAlias(list, get_args(kind)[:1]) | None, None
    annotation = Annotated[kind, option_for(spec.name, command)]
    return inspect.Parameter(spec.name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=default, annotation=annotation)


SourceArgument = Annotated[str | None, option_for("dataset")]
DatasetArgument = Annotated[
    str | None,
    typer.Argument(
        metavar="DATASET", help="A folder, an archive, a URL or git+URL@REVISION. Default: the nearest dataset."
    ),
]
RunArgument = Annotated[
    str, typer.Argument(metavar="RUN", help="A run's id, a unique prefix of it, its folder, or `latest`.")
]
TasksOption = Annotated[list[str] | None, option_for("tasks")]
LoaderOption = Annotated[str | None, option_for("loader")]
SetOption = Annotated[list[str] | None, option_for("overrides")]
ProfilesOption = Annotated[Path | None, option_for("profiles")]
EnvironmentOption = Annotated[str | None, option_for("environment")]
NetworkOption = Annotated[str | None, option_for("network")]
ConcurrencyOption = Annotated[int | None, option_for("concurrency")]
AllowPrepareOption = Annotated[bool, option_for("allow_prepare")]
AssetDirOption = Annotated[Path | None, option_for("asset_dir")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
JunitOption = Annotated[Path | None, typer.Option("--junit", metavar="PATH", help="Write JUnit XML.")]
DEFAULT_REPORT = "<default>"
ReportOption = Annotated[
    str | None, typer.Option("--report", metavar="[PATH]", help="Write a self-contained HTML report.")
]
"""Its value is `DEFAULT_REPORT` when the flag stands alone."""
_RUN = re.compile(r"latest|[0-9a-f]{3,8}")
_COMMANDS_ON_RUNS = ("regrade", "replay", "compare")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"ageval {__version__}")
        raise typer.Exit


VersionOption = Annotated[
    bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
]


def _log_to_stderr(asked: bool) -> None:
    if asked:
        from ageval import secrets

        class Masking(logging.Formatter):
            def format(self, record: logging.LogRecord) -> str:
                return secrets.redact(super().format(record))

        handler = logging.StreamHandler()
        handler.setFormatter(Masking("%(asctime)s.%(msecs)03d %(name)s: %(message)s", "%H:%M:%S"))
        logger = logging.getLogger("ageval")
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(logging.DEBUG)


def with_verbose(function: CommandFunction) -> CommandFunction:
    """Add `--verbose` to a command."""
    option = typer.Option("-v", "--verbose", callback=_log_to_stderr, is_eager=True, help="Log each step to stderr.")
    verbose = inspect.Parameter(
        "verbose", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=Annotated[bool, option]
    )

    @functools.wraps(function)
    def command(*, verbose: bool, **arguments: Any) -> None:
        function(**arguments)

    parameters = [*inspect.signature(function, eval_str=True).parameters.values(), verbose]
    vars(command)["__signature__"] = inspect.Signature(parameters)
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


def with_bare_report_filled(arguments: list[str]) -> list[str]:
    """Give a bare `--report` a value before parsing, since Typer has no option whose value may be left out.

    A source, a case file or a stored run after the flag stays an argument, and is never overwritten by a report.
    """
    filled = list(arguments)
    for index, (argument, following) in enumerate(zip(arguments, [*arguments[1:], "-"], strict=False)):
        if argument == "--report" and (following.startswith("-") or _names_input(following, arguments[0])):
            filled[index] = f"--report={DEFAULT_REPORT}"
    return filled


def _names_input(word: str, command: str) -> bool:
    if word.endswith((".yaml", ".yml", ".tar.gz")) or word == "latest" or Path(word).is_dir():
        return True
    if command not in _COMMANDS_ON_RUNS or not _RUN.fullmatch(word):
        return False
    from ageval.records.store import run_folders

    return any(folder.name.startswith(word) for folder in run_folders())
