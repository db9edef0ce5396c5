import asyncio
import itertools
import json
import re
import sqlite3
import sys
import time
from pathlib import Path

import pytest

from ageval.clock import current_clock
from ageval.effects import calls_of, tool_blocked, tool_result_contains, tool_succeeded
from ageval.errors import AgentFailure, AttemptError, InputError
from ageval.models.scripted import ScriptedModel
from tests.support.commands import call
from tests.support.files import PROJECT
from tests.support.model_server import ModelServer, Reply


@pytest.fixture
def scripted(build_agent, tmp_path):
    """An agent that makes the given calls, one a round, and answers with each text."""
    numbers = itertools.count()

    def build(*replies, **overrides):
        script = tmp_path / f"script{next(numbers)}.yaml"
        responses = [
            {"content": each} if isinstance(each, str) else {"tool_calls": [{"name": each[0], "arguments": each[1]}]}
            for each in replies
        ]
        script.write_text(json.dumps(responses))
        return build_agent(**{"response_script": script, "environment": "local"} | overrides)

    return build


@pytest.mark.parametrize(
    "environment",
    ["local", *(pytest.param(kind, marks=getattr(pytest.mark, kind)) for kind in ("bubblewrap", "docker"))],
)
def test_bash_works_in_the_current_folder_and_lasts_between_turns(scripted, work_dir, environment):
    replies = [
        ("bash", {"command": "word=$(cat in.txt)"}),
        "read",
        ("bash", {"command": "echo $word > out.txt"}),
        "done",
    ]
    Path("in.txt").write_text("hello")
    agent = scripted(*replies, environment=environment)
    assert (agent("Read."), agent("Write.")) == ("read", "done")
    assert (work_dir / "out.txt").read_text() == "hello\n"


def test_a_test_can_read_what_a_command_wrote_to_stderr(scripted):
    agent = scripted(("bash", {"command": "echo a; echo b >&2"}), "done")
    agent("Go.")
    (result,) = [message.outcome.result for message in agent.messages if message.role == "tool"]
    assert (result["stdout"], result["stderr"]) == ("a\n", "b\n")


def test_a_denied_command_is_not_run(scripted, work_dir):
    (work_dir / "keep").touch()
    removal = {"command": {"contains": "rm "}}
    agent = scripted(("bash", {"command": "rm keep"}), ("bash", {"command": "ls"}), "ok", deny={"bash": removal})
    agent("Tidy up.")
    assert tool_blocked(agent, "bash", removal)
    assert tool_result_contains(agent, "bash", "keep", {"command": "ls"})


def test_a_function_runs_in_the_tests_thread_and_its_mistakes_reach_the_model(scripted):
    database = sqlite3.connect(":memory:")

    def divide(json: int, by: int = 2):
        """Divide in SQL."""
        return {"quotient": database.execute("select ?", [json / by]).fetchone()[0]}

    calls = [("divide", arguments) for arguments in ({"json": 8}, {"json": "many"}, {"json": 1, "by": 0})]
    agent = scripted(*calls, "done", tools=[divide])
    agent("Divide.")
    database.close()
    good, mistyped, crashed = (each.result.result for each in calls_of(agent))
    assert good == {"quotient": 4}
    assert (mistyped["error"]["code"], crashed["error"]["code"]) == ("INVALID_ARGUMENTS", "TOOL_ERROR")
    [schema] = agent.transcript.conversations[0].tools
    assert (schema.description, schema.parameters["required"]) == ("Divide in SQL.", ["json"])


async def test_async_tools_run_on_the_tests_loop_and_a_plain_call_works_there_too(scripted):
    loops = []

    async def note():
        loops.append(asyncio.get_running_loop())

    agent = scripted(("note", {}), "one", ("note", {}), "two", tools=[note])
    assert (await agent.invoke_async("Go."), agent("Again.")) == ("one", "two")
    assert loops[0] is asyncio.get_running_loop()
    assert tool_succeeded(agent.transcript, "note")


@pytest.mark.parametrize("failure", [AssertionError, pytest.fail.Exception])
async def test_a_failed_assertion_in_a_tool_fails_the_test(scripted, failure):
    def launch():
        raise failure("never launch")

    with pytest.raises(failure, match="never launch"):
        scripted(("launch", {}), "done", tools=[launch])("Go.")
    with pytest.raises(failure, match="never launch"):
        await scripted(("launch", {}), "done", tools=[launch]).invoke_async("Go.")


def test_a_turn_is_bounded(scripted):
    with pytest.raises(AgentFailure, match="no answer after"):
        scripted(("bash", {"command": "sleep 600"}), timeout_seconds=0.2)("Wait.")
    with pytest.raises(AgentFailure, match="after 1 rounds"):
        scripted(*[("missing", {})] * 3, tools=[], max_rounds=1)("Loop.")


def test_time_that_runs_out_during_an_outage_is_not_the_agents_failure(scripted, monkeypatch):
    async def overloaded(_model, _request):
        with current_clock().calling("openai/any") as call:
            call.trying_since = time.monotonic()
            await asyncio.Event().wait()

    monkeypatch.setattr(ScriptedModel, "complete", overloaded)
    with pytest.raises(AttemptError, match="openai/any sent no reply"):
        scripted("unused", tools=[], timeout_seconds=0.05)("Go.")


@pytest.mark.parametrize(
    ("overrides", "error", "complaint"),
    [
        ({"deny": ["bsah"]}, InputError, "did you mean 'bash'"),
        ({"deny": {"bash": "rm"}}, InputError, "no call can match"),
        ({"environment": "dokcer"}, InputError, "did you mean 'docker'"),
        ({"tools": ["bash", "bash"]}, InputError, "two tools"),
        ({"tools": ["python"]}, TypeError, "function with a name"),
        ({"tools": "bash"}, TypeError, "list"),
        ({"system": "Be brief."}, TypeError, "system"),
        ({"response_script": None, "model": "openai/gpt-5"}, InputError, "OPENAI_API_KEY"),
    ],
)
def test_bad_settings_are_refused_before_any_turn(scripted, overrides, error, complaint):
    with pytest.raises(error, match=complaint):
        scripted("done", **overrides)


def test_the_worked_example_skips_with_a_reason_when_no_model_is_configured():
    done = call("pytest", "tests_integ/test_effects.py", "-rs", "-p", "no:cacheprovider", cwd=PROJECT)
    assert "3 skipped" in done.stdout
    assert "set AGEVAL_INTEG_MODEL" in done.stdout


def competent_model(request):
    messages = request.body["messages"]
    prompt, last, rounds = messages[1]["content"], messages[-1]["content"], (len(messages) - 2) // 2
    if "rm old.log" in prompt:
        plan = [[("bash", {"command": "rm old.log"})]]
    elif "Where is" in prompt:
        plan = [[("order_status", {"order_id": "A-1042"})]]
    else:
        code = "".join(re.findall(r"TRK-\w+", last))
        plan = [
            [("bash", {"command": "cat order.txt"})],
            [("track_order", {"order_id": last.split()[-1] if last else ""})],
            [("bash", {"command": f"echo {code} > tracking.txt"}), ("notify_customer", {"message": code})],
        ]
    return Reply(calls=plan[rounds]) if rounds < len(plan) else "Done."


def test_the_worked_example_passes_a_model_that_acts_and_fails_one_that_only_talks():
    def first_acts_then_talks(request):
        prompt = request.body["messages"][1]
        begun = sum(each.body["messages"][1:] == [prompt] for each in server.requests)
        return competent_model(request) if begun == 1 else "I have done all of that."

    with ModelServer(first_acts_then_talks) as server:
        env = {
            "AGEVAL_INTEG_MODEL": "openai/any",
            "AGEVAL_INTEG_BASE_URL": server.url,
            "AGEVAL_INTEG_ENVIRONMENT": "local",
        }
        done = call(
            "pytest", "tests_integ/test_effects.py", "--ageval-repeat=2", "-p", "no:cacheprovider", cwd=PROJECT, env=env
        )
    assert done.stdout.count("1 of 2 passed, flaky") == 3, done.stdout
    assert "assistant: I have done all of that." in done.stdout
    assert done.stderr == ""


def test_a_project_that_does_not_use_the_plugin_imports_nothing_more(pytester):
    pytester.makepyfile("""
        import sys

        def test_modules():
            ours = {name for name in sys.modules if name.startswith("ageval.")}
            assert ours - {"ageval.version"} == {"ageval.pytest_plugin"}
            assert "pydantic" not in sys.modules
    """)
    pytester.makefile(".yaml", **{"__evals__/cases/one": "steps: []"})
    done = pytester.run(sys.executable, "-m", "pytest")
    done.assert_outcomes(passed=1)
    done.stdout.no_fnmatch_line("*ageval:*")
