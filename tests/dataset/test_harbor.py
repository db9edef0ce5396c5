import json

from ageval.request import RunRequest
from ageval.sources.discovery import find_dataset
from tests.support.datasets import heard
from tests.support.files import write_files

TASK = {"task.toml": "", "instruction.md": "Do it.", "environment/Dockerfile": "FROM x", "tests/test.sh": "true\n"}


def loaded(root):
    with heard() as lines:
        dataset = find_dataset(RunRequest(dataset=str(root)))
        return dataset.load_tasks(dataset.task_ids), lines


def test_a_number_may_be_written_as_text_or_with_a_point(tmp_path):
    toml = '[agent]\ntimeout_sec = "60"\n[environment]\nmemory_mb = 512.0\n'
    (task,), _ = loaded(write_files(tmp_path, TASK | {"task.toml": toml}))
    assert (task.steps[0].driver.instruction.seconds, task.container.spec.resources.memory_mb) == (60, 512)


def test_a_trajectory_is_read_as_json(tmp_path):
    trajectory = json.dumps({"steps": [{"source": "user", "message": "hi 😀"}]}, indent="\t")
    (task,), _ = loaded(write_files(tmp_path, TASK | {"trajectory.json": trajectory}))
    assert task.case.history[-1].text == "hi 😀"


def test_tasks_a_level_too_deep_are_reported(tmp_path):
    files = {f"{folder}/{name}": text for folder in ("one", "group/two") for name, text in TASK.items()}
    tasks, (warning,) = loaded(write_files(tmp_path, files | {"notes/a.md": "x"}))
    assert ([task.id for task in tasks], "group: the tasks in this folder" in warning) == (["one"], True)


def test_a_compose_file_goes_by_harbors_name(tmp_path):
    assert loaded(write_files(tmp_path / "a", TASK | {"environment/docker-compose.yaml": "services: {}"}))[1] == []
    _, (warning,) = loaded(write_files(tmp_path / "b", TASK | {"environment/compose.yaml": "services: {}"}))
    assert "rename it to environment/docker-compose.yaml" in warning


def test_a_script_with_windows_line_endings_is_reported_before_it_runs(tmp_path):
    _, (warning,) = loaded(write_files(tmp_path, TASK | {"tests/test.sh": b"#!/bin/bash\r\ntrue\r\n"}))
    assert "tests/test.sh: a shell cannot run" in warning


def test_an_instruction_that_says_nothing_is_reported(tmp_path):
    _, (warning,) = loaded(write_files(tmp_path, TASK | {"instruction.md": "# canary 1\n\n"}))
    assert "instruction.md: the agent is told nothing" in warning
