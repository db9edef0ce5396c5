from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from ageval.cli import options
from ageval.cli.printing import wants_json

if TYPE_CHECKING:
    from ageval.api import RunOptions


def run(
    dataset: options.Dataset = None,
    tasks: options.Tasks = None,
    parameters: options.Overrides = None,
    attempts: Annotated[
        int | None, typer.Option("-k", "--n-attempts", min=1, metavar="N", help="Attempts at each task. Default: 1.")
    ] = None,
    concurrency: options.Concurrency = None,
    model: options.ModelName = None,
    base_url: options.BaseUrl = None,
    response_script: options.ResponseScript = None,
    agent: Annotated[
        str | None, typer.Option("--agent", metavar="NAME", help="An executor, such as yama, oracle or nop.")
    ] = None,
    profiles: options.Profiles = None,
    environment: options.Environment = None,
    network: options.Network = None,
    locked: Annotated[bool, typer.Option("--locked", help="Refuse a dataset that differs from its lock.")] = False,
    probe: Annotated[bool, typer.Option("--probe", help="Check that the run could start, and stop there.")] = False,
    resume: Annotated[
        str | None, typer.Option("--resume", "--resume-suite", metavar="RUN", help="Finish a run that was cut short.")
    ] = None,
    retry_errors: options.RetryErrors = False,
    budget: options.Budget = None,
    price: options.Price = None,
    min_pass_rate: options.MinPassRate = None,
    lift: options.Lift = None,
    scheduler: Annotated[
        str | None, typer.Option("--scheduler", metavar="ADDRESS", help="Spread attempts over this Dask cluster.")
    ] = None,
    # ageval-cli needs to be told. Here the files tell by themselves.
    _layout: Annotated[Literal["ageval", "harbor"] | None, typer.Option("--layout", hidden=True)] = None,
    allow_prepare: options.AllowPrepare = False,
    asset_dir: options.AssetDir = None,
    report: options.Report = None,
    junit: options.Junit = None,
    result_file: Annotated[
        Path | None, typer.Option("--result-file", metavar="PATH", help="Also write the JSON to this file.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Run a dataset's tasks, and score each attempt.

    \b
    Examples:
      ageval run datasets/hello --set k=Ada
      ageval run datasets/hello -k 5 --model openai/gpt-5 --report
    """
    asked: RunOptions = {
        "tasks": tasks,
        "parameters": parameters,
        "attempts": attempts,
        "concurrency": concurrency,
        "model": model,
        "base_url": base_url,
        "response_script": response_script,
        "agent": agent,
        "profiles": profiles,
        "environment": environment,
        "network": network,
        "locked": locked or None,
        "resume": resume,
        "retry_errors": retry_errors,
        "budget": budget,
        "price": price,
        "min_pass_rate": min_pass_rate,
        "scheduler": scheduler,
        "allow_prepare": allow_prepare,
        "asset_dir": asset_dir,
    }
    from ageval.cli import run_modes
    from ageval.cli.output import Output

    output = Output(wants_json(as_json), report, junit, result_file)
    if probe:
        raise typer.Exit(run_modes.probe(dataset, asked, output))
    raise typer.Exit(run_modes.lift(dataset, asked, lift, output) if lift else run_modes.once(dataset, asked, output))
