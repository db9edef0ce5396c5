"""The request is the one description of a run's options, so everything that lists them must agree with it."""

import inspect
from dataclasses import fields, replace
from pathlib import Path

import pytest
from typer.main import get_command

from ageval.api import RunOptions, run_matrix
from ageval.cli.app import build_app
from ageval.request import FLAGS, RunRequest
from tests.support.commands import ageval
from tests.support.datasets import refusal
from tests.support.model_server import ModelServer
from tests.support.plugins import plugin, step


@pytest.mark.parametrize(("command", "name"), [("run", "run"), ("yama", "test")])
def test_a_command_has_the_flags_of_the_request(command, name):
    offered = {flag for parameter in get_command(build_app()).commands[name].params for flag in parameter.opts}
    assert {word for flag in FLAGS.values() for word in flag.names(command) if word.startswith("-")} <= offered


def test_the_python_interface_has_every_option_of_run():
    of_run = {name for name, flag in FLAGS.items() if flag.run} - {"dataset", "lift", "overrides"}
    of_matrix = {"matrix", "until_decided"}
    assert of_matrix <= inspect.signature(run_matrix).parameters.keys()
    assert RunOptions.__optional_keys__ == (of_run - of_matrix) | {"parameters", "skill", "without_skill"}


@pytest.mark.parametrize("folder", [None, Path("/plugin")])
def test_stored_options_give_the_same_request(folder):
    request = RunRequest(
        folder=folder, paths=(Path("a.yaml"),), tasks=("a",), attempts=2, profiles=Path("/p.yaml"), skill="s", budget=1
    )
    assert RunRequest.from_options(request.to_options()) == replace(request, budget=None)
    assert ("repeat" in request.to_options(), "with_skill" in request.to_options()) == (bool(folder),) * 2


@pytest.mark.parametrize("name", [spec.name for spec in fields(RunRequest) if spec.type == str | None][1:])
def test_no_blank_value_is_taken_for_none(name):
    assert "is blank" in refusal(RunRequest(**{name: " "}).check).cause


@pytest.mark.parametrize("given", [{"attempts": 0}, {"budget": -1}, {"min_pass_rate": 1.5}, {"budget": float("nan")}])
def test_a_number_out_of_range_is_refused(given):
    assert "cannot be" in refusal(RunRequest(**given).check).cause


def test_verbose_logs_each_phase_to_stderr_and_no_key(tmp_path):
    key = "sk-made-up-0123456789"
    plugin(tmp_path, step("assistant_contains: Hi", head="context: {}\n"))
    with ModelServer(["Hi", "Hi"], key=key) as server:
        flags = ("run", tmp_path, "--model", "openai/m", "--base-url", server.url)
        verbose, quiet = (ageval(*flags, *more, env={"OPENAI_API_KEY": key}) for more in (["--verbose"], []))
    assert (verbose.json["status"], key in verbose.stderr) == ("PASS", False)
    assert ["case.yaml #1: run" in done.stderr for done in (verbose, quiet)] == [True, False]
