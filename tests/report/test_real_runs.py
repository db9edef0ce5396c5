"""Reports of runs that were really made, and the commands that they offer."""

import shlex

import pytest

from ageval.records.store import find_run
from ageval.report.commands import rerun_command
from tests.support.files import copy_example, write_files
from tests.support.records import PNG, edit, store_run

CASE = """
    description: Greets <b>politely</b>.
    context: {}
    response_script: replies.yaml
    steps:
      - id: greet
        user: [{type: text, text: Who is this?}, {type: input_image, fixture: dot.png}]
        assert: {hard: [{assistant_contains: WANTED}]}
"""


@pytest.fixture
def plugin(tmp_path):
    files = {
        "SYSTEM.md": "Be kind.",
        "yama.toml": "",
        "__evals__/dot.png": PNG,
        "__evals__/replies.yaml": "responses: [{content: 'Hello {{ you }}'}]",
        "__evals__/cases/good.yaml": CASE.replace("WANTED", "Hello"),
        "__evals__/cases/bad [1].yaml": CASE.replace("WANTED", "Goodbye"),
    }
    return write_files(tmp_path, files)


def test_an_exported_script_gives_a_plugin_the_same_verdicts(plugin, cli):
    first = cli("test", "--repeat", 2, "--json").json
    assert cli("export", "latest", "--format", "script", "-o", "out").code == 0
    (plugin / "__evals__/replies.yaml").write_text("responses: [{content: Goodbye}]")
    again = cli("test", "--repeat", 2, "--response-script", "out/recorded.yaml", "--json").json
    assert [case["passed"] for case in again] == [case["passed"] for case in first] == [False, True]


def test_the_command_to_reproduce_a_case_runs_just_that_case(plugin, cli):
    cli("test")
    program, *arguments = shlex.split(cli("show", "latest", "bad").stdout.splitlines()[-1].removeprefix("Again: "))
    assert (program, cli("test", *arguments).code) == ("yama", 1)
    assert [task.id for task in find_run("latest").header.tasks] == ["__evals__/cases/bad [1].yaml"]


def test_a_run_that_keeps_no_record_does_not_point_to_one(plugin, cli):
    last = cli("test", "--no-artifacts").stdout.splitlines()[-1]
    assert last == "Next: yama -k '__evals__/cases/bad [[]1].yaml' --report"


def test_the_preview_shows_prompts_images_and_checks_as_text(plugin, cli):
    assert cli("test", "--preview", "--report", "preview.html").code == 0
    page = (plugin / "preview.html").read_text()
    for shown in ("Greets &lt;b&gt;politely", "Be kind.", "assistant_contains: Goodbye", '<img src="data:image/png'):
        assert shown in page


def test_the_command_to_reproduce_a_task_keeps_the_set_up(tmp_path):
    options = {
        "dataset": str(tmp_path / "data set"),
        "tasks": ["*"],
        "attempts": 5,
        "overrides": ["style=day first", "n=2"],
        "base_url": "http://localhost:8000/v1",
        "response_script": str(tmp_path / "replies.yaml"),
        "environment": "docker",
    }
    header = store_run(tmp_path, {"a": "F"}, options=options).header
    assert rerun_command(header, header.tasks[0]) == (
        "ageval run 'data set' --task a --set 'style=day first' --set n=2 --base-url http://localhost:8000/v1 "
        "--response-script replies.yaml --environment docker"
    )


def test_exported_scripts_drop_into_a_dataset_and_pass_it_again(tmp_path, cli):
    dataset = copy_example("workshop", tmp_path)
    run = ("run", dataset, "--task", "refund", "--environment", "local")
    assert cli(*run).code == 0
    assert cli("export", "latest", "--format", "script", "-o", dataset / "tasks").code == 0
    (dataset / "tasks/refund/solution/responses.yaml").unlink()
    edit(dataset / "profiles.yaml", "solution/responses.yaml", "evaluation/recorded.yaml")
    assert cli(*run).code == 0
