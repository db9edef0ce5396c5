# ruff: noqa: PT028 - `test` is a command, not a test
from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from ageval.cli import options
from ageval.errors import InputError

Paths = Annotated[
    list[Path] | None, typer.Argument(metavar="PATH", help="Case files or folders. Default: the plugin's cases.")
]
PluginRoot = Annotated[Path | None, typer.Option("--plugin-root", metavar="DIR", help="The plugin's folder.")]
Plugins = Annotated[
    list[str] | None, typer.Option("--plugin", metavar="NAME", help="A plugin in yama.toml; may be repeated.")
]
AllPlugins = Annotated[bool, typer.Option("--all-plugins", help="Every plugin in yama.toml.")]
Filters = Annotated[
    list[str] | None,
    typer.Option("-k", "--filter", metavar="PATTERN", help="Part of a case's key, or a glob; may be repeated."),
]
Repeat = Annotated[
    int | None, typer.Option("--repeat", min=1, max=100_000, metavar="N", help="Run each case this many times.")
]
Concurrency = Annotated[int, typer.Option("--concurrency", min=1, max=10_000, metavar="N", help="Cases at once.")]
RunConcurrency = Annotated[
    int | None,
    typer.Option(
        "--run-concurrency", min=1, max=10_000, metavar="N", help="Runs at once. Default: 3, or --concurrency if more."
    ),
]
Strict = Annotated[bool, typer.Option("--strict", help="Refuse a case that an idle model would pass.")]
List = Annotated[bool, typer.Option("--list", help="Check the cases and print their keys.")]
Preview = Annotated[bool, typer.Option("--preview", help="Show what the model would be given, and call none.")]
ResultDir = Annotated[Path | None, typer.Option("--result-dir", metavar="DIR", help="Where the artifacts go.")]
NoArtifacts = Annotated[bool, typer.Option("--no-artifacts", help="Keep no artifacts and no record.")]
Resume = Annotated[str | None, typer.Option("--resume", metavar="RUN", help="Finish a run that was cut short.")]


def test(
    paths: Paths = None,
    plugin_root: PluginRoot = None,
    plugins: Plugins = None,
    all_plugins: AllPlugins = False,
    filters: Filters = None,
    model: options.ModelName = None,
    base_url: options.BaseUrl = None,
    response_script: options.ResponseScript = None,
    repeat: Repeat = None,
    concurrency: Concurrency = 1,
    run_concurrency: RunConcurrency = None,
    strict: Strict = False,
    list_only: List = False,
    preview: Preview = False,
    lift: options.Lift = None,
    min_pass_rate: options.MinPassRate = None,
    budget: options.Budget = None,
    price: options.Price = None,
    resume: Resume = None,
    retry_errors: options.RetryErrors = False,
    result_dir: ResultDir = None,
    no_artifacts: NoArtifacts = False,
    report: options.Report = None,
    junit: options.Junit = None,
    as_json: options.Json = False,
    _version: options.Version = False,
) -> None:
    """Run a plugin's cases: conversations with mocked tools, and checks on what the model does.

    \b
    Examples:
      yama --plugin-root datasets/authoring-skill
      yama --repeat 5 --model openai/gpt-5 --report
    """
    from ageval.cli import case_modes
    from ageval.cli.case_running import CaseRunner
    from ageval.cli.output import Output
    from ageval.runs.cases.selection import CaseOptions

    modes = {"--list": list_only, "--preview": preview, "--resume": resume}
    if len(given := [flag for flag, value in modes.items() if value]) > 1:
        raise InputError.of(f"{' and '.join(given)} exclude each other", fix="give one of them")
    if retry_errors and not resume:
        raise InputError.of("--retry-errors needs a run whose errors to retry", fix="add --resume RUN")
    output = Output(as_json, report, junit)
    chosen = CaseOptions(
        folder=Path.cwd(),
        paths=tuple(paths or ()),
        plugin_root=plugin_root,
        plugins=tuple(plugins or ()),
        all_plugins=all_plugins,
        filters=tuple(filters or ()),
        response_script=response_script,
        model=model,
        base_url=base_url,
        price=price,
        repeat=repeat,
        strict=strict,
        result_dir=result_dir,
        with_skill=lift,
    )
    if list_only:
        raise typer.Exit(case_modes.list_cases(chosen, output))
    if preview:
        raise typer.Exit(case_modes.preview(chosen, output, keep=not no_artifacts))
    runner = CaseRunner(
        cases_at_once=concurrency,
        runs_at_once=run_concurrency or max(concurrency, 3),
        min_pass_rate=min_pass_rate,
        budget=budget,
        retry_errors=retry_errors,
        keep=not no_artifacts,
    )
    if lift and not resume:
        raise typer.Exit(case_modes.lift(chosen, runner, output, lift))
    raise typer.Exit(case_modes.once(chosen, runner, output, resume=resume))
