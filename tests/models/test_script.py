import pytest
from hypothesis import given
from hypothesis import strategies as st

from ageval.errors import AgentFailure, InputError
from ageval.models.protocol import ModelSettings, Request
from ageval.models.scripted import RecordedModel, ScriptedModel, load_script, script_of
from ageval.transcript import Generation, Message, ToolCall, ToolSchema, Transcript, Usage
from tests.support.files import write_files


def request(text="Hello", *, tools=(), conversation="solver"):
    messages = [Message(role="user", content=text)]
    return Request(ModelSettings("any"), conversation, messages, [ToolSchema(name=name) for name in tools])


def scripted(folder, text, parameters=None):
    return ScriptedModel(load_script(write_files(folder, {"replies.yaml": text}) / "replies.yaml", parameters))


def reply(content="", *, at=0, calls=(), **generation):
    generation = Generation(model="m", started_at=at, **generation)
    return Message(role="assistant", content=content, tool_calls=calls, generation=generation, step="one")


async def test_replies_come_in_order_until_the_script_is_exhausted(tmp_path):
    model = scripted(
        tmp_path,
        """
        - {content: null, tool_calls: [{name: a}, {name: b, id: mine, arguments: {n: 1}}, {name: c, arguments: '{"n'}]}
        - {content: 1.10, finish_reason: length}
        """,
    )
    first = await model.complete(request())
    assert first.content == ""
    assert first.tool_calls == (
        ToolCall(id="script-call-1-1", name="a"),
        ToolCall(id="mine", name="b", arguments={"n": 1}),
        ToolCall(id="script-call-1-3", name="c", malformed='{"n'),
    )
    second = await model.complete(request())
    assert (second.content, second.generation.finish_reason, model.remaining) == ("1.10", "length", 0)
    with pytest.raises(AgentFailure, match="no response 3"):
        await model.complete(request())


async def test_a_bom_crlf_and_other_scripts_load(tmp_path):
    model = scripted(tmp_path, "responses:\r\n  - content: 你好 👋\r\n".encode("utf-8-sig"))
    assert (await model.complete(request())).text == "你好 👋"


@pytest.mark.parametrize(
    ("expect", "meets", "misses"),
    [
        ("{tools: []}", request(), request(tools=["a"])),
        ("{tools: [a, b]}", request(tools=["a", "b"]), request(tools=["b", "a"])),
        ("{last_role: user}", request(), Request(ModelSettings("any"), "solver", [Message(role="tool")])),
        ("""{last_user_contains: 'say "你好"'}""", request('Now say "你好".'), request("say 你好")),
        (r"{last_user_contains: 'one\ntwo'}", request("one\ntwo"), request("one two")),
    ],
)
async def test_an_unmet_expectation_fails_and_uses_up_its_response(tmp_path, expect, meets, misses):
    model = scripted(tmp_path, f"- expect: {expect}\n- {{expect: {expect}, content: met}}\n")
    with pytest.raises(AgentFailure, match="response 1 of the script"):
        await model.complete(misses)
    assert (await model.complete(meets)).text == "met"


def test_every_mistake_is_reported_with_its_line(tmp_path):
    with pytest.raises(InputError) as raised:
        scripted(tmp_path, "- contnet: hi\n- expect: {last_rol: user}\n- tool_calls: [{arguments: {}}]\n")
    assert [(problem.at.line, problem.fix) for problem in raised.value.problems] == [
        (1, "did you mean 'content'?"),
        (2, "did you mean 'last_role'?"),
        (3, "add `name`"),
    ]


async def test_it_is_a_template_only_with_parameters_and_values_stay_text(tmp_path):
    text = '- tool_calls: [{name: bash, arguments: {command: "echo {{ params.word }}"}}]'
    for parameters, command in ((None, "echo {{ params.word }}"), ({"word": '"}] {{ 1 }}'}, 'echo "}] {{ 1 }}')):
        message = await scripted(tmp_path, text, parameters).complete(request())
        assert message.tool_calls[0].arguments == {"command": command}
    with pytest.raises(InputError, match=r"replies.yaml:1: .*no parameter 'word'"):
        scripted(tmp_path, text, {})


AWKWARD = [
    "{{",
    "}}",
    "{%",
    "%}",
    "{% endraw %}",
    "{#",
    "{",
    "\r",
    "\n",
    " ",
    "\0",
    "\x85",
    "no",
    "1.10",
    "<<",
    "\\",
    '"',
]
TEXTS = st.lists(st.sampled_from(AWKWARD) | st.text(max_size=3), max_size=6).map("".join)


@given(content=TEXTS, key=TEXTS, value=TEXTS | st.integers() | st.floats(-1e30, 1e30), template=st.booleans())
def test_an_exported_script_gives_the_same_replies(tmp_path, content, key, value, template):
    transcript = Transcript()
    call = ToolCall(id="1", name="tool", arguments={key: [value]})
    transcript.begin("solver").messages.append(reply(content, calls=(call,)))
    (tmp_path / "s.yaml").write_text(script_of(transcript, template=template), encoding="utf-8")
    (response,) = load_script(tmp_path / "s.yaml", {} if template else None).responses
    assert (response.content, response.tool_calls[0].to_call("default")) == (content, call)


def recorded():
    transcript = Transcript()
    usage = Usage(calls=1, input_tokens=7, cost_usd=0.5)
    given_by_author = Message(role="assistant", content="history", given=True)
    transcript.begin("solver").messages += [given_by_author, reply("a", at=1, usage=usage), reply("c", at=3)]
    transcript.begin("judge", "judge").messages.append(reply("b", at=2, finish_reason="length"))
    return transcript


def test_an_export_interleaves_conversations_as_they_happened():
    assert script_of(recorded()) == "responses:\n- content: a\n- content: b\n  finish_reason: length\n- content: c\n"


async def test_a_recording_gives_each_conversation_its_own_replies_for_nothing():
    model = RecordedModel(recorded())
    replies = [await model.complete(request(conversation=name)) for name in ("judge", "solver", "solver")]
    assert [each.text for each in replies] == ["b", "a", "c"]
    assert replies[1].generation.usage == Usage(calls=1, input_tokens=7, cost_usd=0)
    for name in ("solver", "stranger"):
        with pytest.raises(AgentFailure, match=name):
            await model.complete(request(conversation=name))
