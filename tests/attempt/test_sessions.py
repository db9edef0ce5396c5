import json

import pytest

import ageval
from tests.support.attempts import attempt, script_task
from tests.support.files import write_files
from tests.support.model_server import ModelServer, Reply

SHOW = 'return {"status": "PASS", "metrics": {"seen": json.loads(Path(inputs["artifacts"]["seen"]).read_text())}}'


def profiles(**bindings):
    return {"profiles.yaml": json.dumps({"agent_profiles": bindings})}


@pytest.mark.parametrize("executor", ["openai-http", "anthropic-http"])
def test_a_script_executes_the_tool_calls_of_an_http_executor(tmp_path, executor):
    run = """
        tools = [{"name": "add", "description": "Add.", "parameters": {"type": "object", "properties": {}}}]
        async with ctx.agent.session("solver") as session:
            first = await session.invoke("2 + 3?", tools=tools)
            call = first["tool_calls"][0]
            noted = await session.record_observation(call["id"], content="5")
            asked = {"id": call["id"], "type": "function", "function": {"name": "add", "arguments": json.dumps(call["arguments"])}}
            messages = [{"role": "user", "content": "2 + 3?"}, {"role": "assistant", "tool_calls": [asked]},
                        {"role": "tool", "tool_call_id": call["id"], "content": "5"}]
            second = await session.invoke("", tools=tools, messages=messages)
            third = await session.invoke("And again?")
        ctx.publish_json("seen", [call["arguments"], noted["ok"], second["structured"], second["turn"], third["error"]])
    """
    with ModelServer([Reply(calls=[("add", {"a": 2})]), '{"sum": 5}']) as server:
        address = server.url if executor == "openai-http" else server.origin
        dataset = profiles(**{"*": {"executor": executor, "model": "m", "base_url": address}})
        task = "agent_profiles: [{id: solver}]\nlimits: {agent_invocations: 2}\n"
        done = attempt(script_task(tmp_path / "d", run, SHOW, task=task, dataset=dataset))
    assert done.result.metrics == {"seen": [{"a": 2}, True, {"sum": 5}, 2, "agent_invocation_limit"]}, done.verdict
    assert (done.result.limit, done.result.agent_invocations, done.result.usage.input_tokens) == (
        "agent_invocations",
        2,
        200,
    )
    assert [message.role for message in done.details.transcript.messages] == ["user", "assistant", "tool", "assistant"]
    assert len(server.requests[1].body["messages"]) == 3


def test_an_evaluator_may_ask_a_judge_but_not_a_role_that_took_part(tmp_path):
    run = """
        session = ctx.agent.session("solver", max_turns=1)
        seen = [(await session.invoke("Hi"))["text"], (await ctx.agent.session("nobody").invoke("Hi"))["error"]]
        for mistake in ({}, {"temperature": 1}):
            try:
                await session.invoke("Hi", **mistake)
            except Exception as error:
                seen.append(type(error).__name__)
        ctx.publish_json("seen", seen)
    """
    evaluate = """
        replies = [await inputs["agent"].session(role).invoke("Grade it.") for role in ("grader", "solver")]
        seen = json.loads(Path(inputs["artifacts"]["seen"]).read_text())
        return {"status": "PASS", "metrics": {"seen": [*seen, replies[0]["text"], replies[1]["error"]]}}
    """
    dataset = profiles(
        **{role: {"executor": "openai-http", "response_script": f"{role}.yaml"} for role in ("solver", "grader")}
    )
    dataset |= {"solver.yaml": "[{content: hello}]", "grader.yaml": "[{content: fine}]"}
    done = attempt(
        script_task(
            tmp_path / "d", run, evaluate, task="agent_profiles: [{id: solver}, {id: grader}]\n", dataset=dataset
        )
    )
    seen = ["hello", "unknown_profile", "RuntimeError", "ValueError", "fine", "profile_used_in_run_phase"]
    assert (done.result.metrics, done.result.agent_invocations) == ({"seen": seen}, 1), done.verdict
    assert [each.kind for each in done.details.transcript.conversations] == ["agent", "judge"]


def test_offline_refuses_every_invocation(tmp_path, monkeypatch):
    monkeypatch.setenv("AGEVAL_OFFLINE_AGENT", "1")
    run = 'ctx.publish_json("seen", (await ctx.agent.session("solver").invoke("Hi"))["error"])'
    root = script_task(tmp_path / "d", run, SHOW, task="agent_profiles: [{id: solver}]\n")
    assert attempt(root, agent="nop").result.metrics == {"seen": "offline_forced"}


def test_two_tasks_run_at_once_each_get_their_own_lib_and_no_key(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-on-the-host")
    run = 'from lib.util import NAME; ctx.publish_json("seen", [NAME, ctx.task_root.name, os.environ.get("OPENAI_API_KEY")])'
    root = script_task(tmp_path / "d", run, SHOW, files={"lib/util.py": "NAME = 'one'"})
    for path in [path for path in (root / "tasks/one").rglob("*") if path.is_file()]:
        text = path.read_text().replace("'one'", "'two'").replace("task_id: one", "task_id: two")
        write_files(root / "tasks/two", {path.relative_to(root / "tasks/one"): text})
    results = ageval.run(root, environment="local", concurrency=2).results()
    assert [result.metrics["seen"] for result in results] == [["one", "one", None], ["two", "two", None]]
