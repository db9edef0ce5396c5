"""What runs in containers, run by the oldest Python that it supports."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from ageval.environments.local import LocalEnvironment
from tests.support.attempts import attempt, script_task
from tests.support.seats import scripted, talk_to


@pytest.fixture(autouse=True)
def oldest_python(monkeypatch):
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    for found in filter(None, [*pyenv.glob("versions/3.9*/bin/python"), shutil.which("python3.9")]):
        if subprocess.run([found, "-c", ""], capture_output=True).returncode == 0:  # A shim may lead nowhere.
            monkeypatch.setattr(LocalEnvironment, "python", str(found))
            return
    pytest.skip("Python 3.9 is not installed")


def test_run_py_an_evaluator_submitted_code_and_a_mocked_command(tmp_path):
    case = """
        context: {tools: [{builtin: bash}]}
        mocks: {cli: {git: mocked}}
        steps: [{id: work, user: Go.}]
    """
    run = """
        tools = ToolSet({"echo": Tool("echo", dict)})
        await first_success([ctx.run_case()])
        ctx.publish_json("calls", await bounded_gather([tools.call("echo")], limit=1))
        assert sys.version_info[:2] == (3, 9)
    """
    evaluate = """
        workspace = Path(inputs["workspace_dir"])
        with SubmittedModule(workspace / "version.py") as module:
            assert module.version() == sys.version_info[:2] == (3, 9)
        assert run_submitted(["cat", "said"], files=workspace).stdout.strip() == "mocked"
        assert (await inputs["scoring"].exec("main", ["true"])).ok
        return {"status": "PASS"}
    """
    files = {"case.yaml": case, "data/version.py": "import sys\ndef version():\n    return sys.version_info[:2]\n"}
    assert attempt(script_task(tmp_path / "d", run, evaluate, files=files), "git > said").verdict == "PASS"


async def test_the_gateway():
    asks = """curl -s -H "x-api-key: $OPENAI_API_KEY" "$OPENAI_BASE_URL/chat/completions" -d '%s'"""
    command = asks % '{"messages": [{"role": "user", "content": "Hi"}]}'
    async with talk_to("command", {"command": command}, scripted("Hello there")) as talk:
        assert "Hello there" in await talk.say("Go.")
