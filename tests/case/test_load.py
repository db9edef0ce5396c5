import contextlib
import copy

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from ageval.case.case import counts_in_lift, with_skill
from ageval.case.load import load_case
from ageval.case.plugins import YamaProject
from ageval.documents import Document
from ageval.errors import InputError
from tests.support.plugins import plugin

WHOLE = yaml.safe_load("""
description: Everything.
context:
  system_prompt: {default: true}
  skills: [refunds, {name: shipping}]
  tools: [{file: find.yaml}, {builtin: skill}, {builtin: bash}]
  messages: [{role: assistant, content: a, tool_calls: [{id: a, function: {name: find, arguments: {}}}]}]
  builders: [{position: after_system, use: python, callable: 'json:loads', with: {a: 1}}]
mocks:
  state: {a: 1}
  tools: {find: {match: {arguments: {a: {one_of: [1]}}}, respond: {sequence: [{result: 1}, {error: {code: A}}]}}}
  cli: {passthrough: true, git: {commands: {log: [{match: {argv: [a]}, stdout: a}]}, default: b}}
deny: [{name: bash, arguments: {command: {matches: a}}}]
steps:
  - id: a
    user: [{type: text, text: a}, {type: input_file, fixture: find.yaml, media_type: text/plain}]
    message_inject: [{position: after_tool_call, match: {name: find, call: 1}, message: {role: user, content: a}}]
    assert:
      hard:
        - {tool_arguments: {name: find, jsonpath: $.a, equals: 1}, tag: tolerant}
        - tool_call_order: {groups: [[find]]}
        - file_json: {path: a, jsonpath: '$..a', exists: false}
        - state: {jsonpath: $.a, contains: 1}
      judge: {model: {name: a}, dimensions: [{name: a, weight: 2}]}
outcome: {require: {hard_checks: {tags: {tolerant: 0.5}}, judge: {overall_gte: 0}}}
model: {name: a, price: {input: 1, output: 1}, seed: 1}
execution: {repeat: [a, {model: {name: b}, times: 2}]}
""")
ODD = [None, True, 0, -1, 1.5, "", " ", "a", "a\0", "x" * 300, "..", [], [None], [[]], [1], {}, {"a": None}, {"a": {}}]


def places(value, keys=()):
    yield keys
    children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, child in children:
        yield from places(child, (*keys, key))


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    root = plugin(tmp_path_factory.mktemp("plugin"))
    return YamaProject.around(root).plugin_at(root).home


def load(data, home):
    return load_case(Document.from_text(yaml.safe_dump(data), home.root / "case.yaml"), "case.yaml", home)


def test_a_case_that_uses_most_of_the_format_loads(home):
    assert [run.label for run in load(WHOLE, home).run_plan()] == ["a", "b"]


@settings(max_examples=150)
@given(st.sampled_from(list(places(WHOLE))), st.sampled_from(ODD))
def test_any_odd_value_is_either_usable_or_refused(home, keys, odd):
    holder = parent = {"case": copy.deepcopy(WHOLE)}
    *way, last = "case", *keys
    for key in way:
        parent = parent[key]
    parent[last] = odd
    with contextlib.suppress(InputError):
        case = load(holder["case"], home)
        assert case.prompts()
        assert case.model.resolve().name


def test_a_plugin_may_name_the_tools_of_an_outside_agent(home):
    steps = [{"id": "a", "user": "Go.", "assert": {"hard": [{"tool_called": "edit"}, {"file_exists": "a.txt"}]}}]
    assert len(load({"context": {"agent_tools": ["edit"]}, "steps": steps}, home).checks) == 2


@pytest.mark.parametrize(
    ("arguments", "counts"),
    [({"name": "refunds"}, False), ({"name": {"one_of": ["shipping"]}}, True), ({"shipping": "x"}, False)],
)
def test_a_lift_counts_a_check_on_the_skill_tool_only_if_it_names_another_skill(home, arguments, counts):
    context = {"skills": ["refunds", "shipping"], "tools": [{"builtin": "skill"}]}
    hard = [{"tool_succeeded": {"name": "skill", "arguments": arguments}}]
    case = load({"context": context, "steps": [{"id": "a", "user": "Go.", "assert": {"hard": hard}}]}, home)
    assert counts_in_lift(with_skill(case, "refunds"), case.checks[0]) == counts
