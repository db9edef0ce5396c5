import asyncio
import subprocess
import sys

import pytest

import ageval
from tests.support.attempts import answer_task, script_task


async def test_load_run_and_compare_work_inside_a_running_loop_as_in_a_notebook(tmp_path):
    dataset = ageval.load(answer_task(tmp_path / "d"))
    assert (dataset.id, [task.id for task in dataset.tasks]) == ("acme/demo", ["one"])
    idle = ageval.run(dataset, environment="local", agent="nop", attempts=6)
    solved = await ageval.run_async(dataset, tasks="one", environment="local", agent="oracle", attempts=6)
    assert repr(solved) == f"<Run {solved.id}: 6 of 6 passed, 0 errors>"
    assert {result.task_digest for result in solved.results()} == {dataset.tasks[0].digest}
    assert ageval.compare(idle, solved.folder).verdict == "better"
    solved.write_report(tmp_path / "report.html")
    assert solved.id in (tmp_path / "report.html").read_text()


def test_parameters_keep_their_types_and_mistakes_are_raised(tmp_path):
    task = "parameters: {text: a, deep: {n: 1}}\n"
    root = script_task(tmp_path / "d", "pass", 'return {"status": "PASS", "metrics": inputs["parameters"]}', task=task)
    (result,) = ageval.run(root, environment="local", parameters={"text": "007", "deep.n": 2}).results()
    assert result.metrics == {"text": "007", "deep": {"n": 2}}
    with pytest.raises(TypeError, match="atempts"):
        ageval.run(root, atempts=2)
    numbers = [{"attempts": 0}, {"attempts": 2.5}, {"concurrency": 0}, {"min_pass_rate": 80}]
    for mistake in (*numbers, {"parameters": {"deep.n": "x"}}):
        with pytest.raises(ageval.InputError):
            ageval.run(root, environment="local", **mistake)


async def test_a_cancelled_run_can_be_resumed(tmp_path, monkeypatch):
    root = script_task(
        tmp_path / "d", f"(gate := Path({str(tmp_path)!r}, 'gate')).exists() or gate.touch() or time.sleep(100)"
    )
    running = asyncio.create_task(ageval.run_async(root, environment="local"))
    while not (tmp_path / "gate").exists():  # noqa: ASYNC110
        await asyncio.sleep(0.02)
    running.cancel()
    with pytest.raises(asyncio.CancelledError):
        await running
    monkeypatch.chdir(root)
    assert repr(ageval.open_run()).endswith("0 of 1 passed, 0 errors, 1 unfinished>")
    assert (await ageval.run_async(root, resume="latest")).summary.passed == 1


def test_importing_the_package_and_building_the_help_loads_nothing_heavy():
    code = "import sys, ageval.cli.app as app; app.build_app(); print(*sys.modules)"
    loaded = set(
        subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    )
    assert "typer" in loaded
    assert not loaded & {"pydantic", "litellm", "docker", "rich", "jinja2", "httpx", "yaml", "asyncio"}
    assert all(hasattr(ageval, name) for name in ageval.__all__)


def test_a_run_that_cannot_begin_raises_input_error(tmp_path, monkeypatch):
    root = answer_task(tmp_path / "d")
    monkeypatch.setenv("AGEVAL_RUNS_DIR", str(root / "ageval.yaml" / "runs"))
    with pytest.raises(ageval.InputError, match="cannot write the record"):
        ageval.run(root, environment="local", agent="nop")
