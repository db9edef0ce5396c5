import gzip
import json
from types import SimpleNamespace

import pytest

import yama
from ageval.effects import calls_of, tool_attempted, tool_blocked, tool_result_contains, tool_succeeded
from ageval.transcript import Message, ToolCall, ToolOutcome, Transcript
from tests.support.files import public_data


def ours(name, arguments, text, failed):
    outcome = ToolOutcome(is_error=failed, result_is_text=True)
    return [
        Message(role="assistant", tool_calls=[ToolCall(id="1", name=name, arguments=arguments)]),
        Message(role="tool", tool_call_id="1", content=text, outcome=outcome),
    ]


def openai(name, arguments, text, failed):
    call = {"id": "1", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
    return [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": f"Error: {text}" if failed else text},
    ]


def responses(name, arguments, text, failed):
    return [
        {"type": "function_call", "call_id": "1", "name": name, "arguments": json.dumps(arguments)},
        {"type": "function_call_output", "call_id": "1", "output": json.dumps({"error": text}) if failed else text},
    ]


def anthropic(name, arguments, text, failed):
    result = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": text}]}
    return [
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": name, "input": arguments}]},
        {"role": "user", "content": [result | {"is_error": True} if failed else result]},
    ]


def bedrock(name, arguments, text, failed):
    result = {"toolUseId": "1", "content": [{"text": text}], "status": "error" if failed else "success"}
    return [
        {"role": "assistant", "content": [{"toolUse": {"toolUseId": "1", "name": name, "input": arguments}}]},
        {"role": "user", "content": [{"toolResult": result}]},
    ]


@pytest.fixture(params=[ours, openai, responses, anthropic, bedrock])
def exchange(request):
    return request.param


def test_each_call_has_its_own_result_though_every_id_is_the_same(exchange):
    messages = [
        *exchange("read", {"path": "a"}, "alpha", False),
        *exchange("delete", {"path": "a"}, "forbidden", True),
        *exchange("read", {"path": "b"}, "no such file", True),
    ]
    assert tool_attempted(messages, "delete")
    assert not tool_attempted(messages, "write")
    assert tool_succeeded(messages, "read")
    assert not tool_succeeded(messages, "read", {"path": "b"})
    assert tool_result_contains(messages, "read", "alpha")
    assert not tool_result_contains(messages, "read", "forbidden")
    assert not tool_result_contains(messages, "read", "alpha", {"path": {"matches": "^b"}})
    assert tool_blocked(messages, "delete")
    assert tool_blocked(messages, "read", {"path": "b"})
    assert not tool_blocked(messages, "read")
    assert not tool_blocked(messages, "write")


def test_an_unanswered_call_does_not_take_a_later_result(exchange):
    messages = [exchange("delete", {}, "", False)[0], *exchange("read", {}, "fine", False)]
    assert [call.succeeded for call in calls_of(SimpleNamespace(messages=messages))] == [False, True]


def test_prose_is_no_effect():
    messages = [*openai("read", {}, "alpha", False), {"role": "assistant", "content": "I called delete: beta"}]
    assert not tool_result_contains(messages, "read", "beta")
    assert not tool_attempted(messages, "delete")


def test_calls_of_one_message_that_share_an_id_are_answered_in_order():
    (first, failure), (second, success) = openai("a", {}, "x", True), openai("b", {}, "y", False)
    first["tool_calls"] += second["tool_calls"]
    assert [call.succeeded for call in calls_of([first, failure, success])] == [False, True]


@pytest.mark.parametrize("outcome", [ToolOutcome(exit_code=1), ToolOutcome(denied=True), None])
def test_a_failed_command_a_denied_call_and_an_unhandled_one_are_no_success(outcome):
    call, result = ours("bash", {}, "output", False)
    assert tool_blocked([call, result.model_copy(update={"outcome": outcome})], "bash")


@pytest.mark.parametrize("form", [openai, anthropic, bedrock])
@pytest.mark.parametrize("code", [0, 3])
def test_a_json_result_shows_its_exit_code_and_its_unescaped_text(form, code):
    messages = form("bash", {}, json.dumps({"stdout": 'say "é"\n', "exit_code": code, "error": None}), False)
    assert tool_succeeded(messages, "bash") == (code == 0)
    assert tool_result_contains(messages, "bash", 'say "é"\n')


def test_a_form_with_an_error_flag_is_believed_over_the_text():
    assert tool_succeeded(anthropic("cat", {}, "Error: line one of the log", False), "cat")


def test_bedrock_json_blocks_are_searched_and_images_are_not():
    messages = bedrock("look", {}, "", False)
    messages[1]["content"][0]["toolResult"]["content"] = [{"json": {"city": "Köln"}}, {"image": {"format": "png"}}]
    assert tool_result_contains(messages, "look", "Köln")
    assert not tool_result_contains(messages, "look", "png")


def test_the_objects_of_a_providers_client_are_read():
    from pydantic import create_model

    block = create_model("Block", type=str, id=str, name=str, input=dict)(type="tool_use", id="1", name="a", input={})
    assert tool_succeeded([SimpleNamespace(role="assistant", content=[block]), anthropic("a", {}, "", False)[1]], "a")


def test_broken_arguments_are_still_an_attempt():
    messages = openai("read", {}, "bad JSON", True)
    messages[0]["tool_calls"][0]["function"]["arguments"] = '{"path": '
    assert tool_blocked(messages, "read")
    assert not tool_attempted(messages, "read", {"path": {"exists": True}})


def test_history_and_the_judge_are_not_the_agent():
    transcript = Transcript()
    history = [message.model_copy(update={"given": True}) for message in ours("old", {}, "x", False)]
    transcript.begin("solver").messages += [*history, ours("new", {}, "x", False)[0]]
    transcript.begin("user").messages += ours("new", {}, "x", False)[1:]
    transcript.begin("judge", "judge").messages += ours("grade", {}, "x", False)
    assert [(each.call.name, each.succeeded) for each in calls_of(transcript)] == [("new", False)]


@pytest.mark.parametrize("wrong", ["text", None, {"role": "user"}, ["text"], [{"content": "x"}], object()])
def test_what_is_not_messages_is_refused_rather_than_read_as_no_calls(wrong):
    with pytest.raises(TypeError):
        tool_attempted(wrong, "read")


def test_an_empty_needle_is_refused():
    with pytest.raises(ValueError, match="not empty"):
        tool_result_contains([], "read", "")


def test_the_predicates_on_200_real_conversations():
    """tau-bench also writes the tool's name on each result, which gives an answer that needs no ids."""
    records = json.loads(gzip.decompress(public_data("tau-bench-gpt-4o-airline.json.gz").read_bytes()))
    conversations = [record["traj"] for record in records]
    tools = {message["name"] for each in conversations for message in each if message["role"] == "tool"}
    repeating = blocked = 0
    for messages in conversations:
        nameless = [{key: value for key, value in message.items() if key != "name"} for message in messages]
        ids = [each.call.id for each in calls_of(nameless)]
        repeating += len(set(ids)) < len(ids)
        for tool in tools:
            outputs = [each["content"] for each in messages if each["role"] == "tool" and each["name"] == tool]
            worked = any(not output.startswith("Error") for output in outputs)
            assert tool_attempted(nameless, tool) == bool(outputs)
            assert tool_succeeded(nameless, tool) == worked
            assert tool_blocked(nameless, tool) == (bool(outputs) and not worked)
            assert tool_result_contains(nameless, tool, "Error") == any("Error" in output for output in outputs)
            blocked += bool(outputs) and not worked
        assert not tool_result_contains(nameless, "calculate", "Error")
    assert (len(conversations), repeating) == (200, 49)
    assert blocked > 0


def test_a_checkers_step_result_shows_exit_codes_and_only_its_own_step():
    result = {"stdout": "oops", "stderr": "", "exit_code": 1}
    record = yama.ToolCallRecord("two", 0, 1, yama.ToolCall("1", "bash", {"command": "make"}), result)
    step = yama.StepResult("two", {}, {}, [record], openai("bash", {}, "an earlier step", False))
    assert tool_blocked(step, "bash")
    assert tool_result_contains(step, "bash", "oops", {"command": "make"})


def test_the_exit_code_that_a_task_shows_the_model_is_read_back():
    assert tool_blocked(openai("bash", {}, "oops\n[exit code 2]", False), "bash")
