"""What the author typed is what is tested, or the author is told."""

import contextlib
import json
from pathlib import Path
from typing import Any

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ageval.documents import Document, Spec, yaml_values
from ageval.documents.templates import render
from ageval.documents.warnings import collected_warnings
from ageval.errors import InputError, Location
from ageval.patterns import Pattern
from tests.support.attempts import answer_task
from tests.support.commands import ageval
from tests.support.plugins import calls, play, plugin, refusal, step, yama_in


class Sample(Spec):
    free: Any = None
    version: Any = None
    text: str = ""
    flag: bool = False
    count: int = 0
    pattern: Pattern | None = None


def warnings_of(text):
    with collected_warnings() as found:
        Document.from_text(text, Path("a.yaml")).parse(Sample)
    return [(problem.at.line, problem.cause) for problem in found]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("free: 12:30", "12:30 as 750"),
        ("free: [a, {b: 02134}]", "02134 as 1116"),
        ("free: NO", "NO as false"),
        ("free: +4930123", "as 4930123"),
        ("free: 2024_01", "as 202401"),
        ("version: 3.10", "as 3.1"),
        ("count: 010", "as 8"),
        ("pattern: {a: {exists: no}, b: on}", "on as true"),
        ("text: Where is order #1042 now?", "ends at 'Where is order'"),
        ("text: Caf\u00e9 \U0001f600 posts to #releases", "'#releases'"),
        ("text: Press the # key", "'# key'"),
        ("free: #ff0000", "the value is empty"),
        ("free: {say: Hello, world}", "'world' for a key"),
    ],
)
def test_a_changed_value_draws_one_warning_on_its_line(line, words):
    ((number, cause),) = warnings_of(f"flag: yes\n{line}\n")
    assert (number, words in cause) == (2, True)


@pytest.mark.parametrize(
    "text",
    [
        "text: 12:30\nflag: off",
        "free: ['12:30', \"NO\", !!str 02134, !!int 010, 19.90, 1_000, True, ~, 0, 0.5, 2024-01-02]",
        "text: Say hello # a comment\ncount: 3 #seconds\nfree: a  #set off",
        "text: 'order #1042'\nfree: |\n  order #1042\n",
        "text: C# and a#b\nfree: #settings\n  a: 1\n",
        "free: {a: , b: null}\nversion:\n# a comment\n",
    ],
)
def test_an_innocent_file_draws_none(text):
    assert warnings_of(text) == []


def test_an_alias_is_judged_where_it_is_used():
    assert warnings_of("text: &a NO\nfree: *a\n") == [(2, "YAML reads NO as false")]


@given(st.from_regex(r"[1-9][0-9]?(:[0-5][0-9]){1,2}|0[0-9]{1,6}|\+[0-9]{1,9}|(?i:yes|no|on|off)", fullmatch=True))
def test_a_code_is_kept_or_warned_of(typed):
    assert bool(warnings_of(f"free: {typed}")) == (yaml_values.plain(typed) != typed)


@given(st.text("a0:#,{}[]-&*!' \n\u00e9", max_size=30))
def test_any_text_is_read_or_refused(text):
    with contextlib.suppress(InputError):
        assert all(1 <= line <= text.count("\n") + 2 for line, _ in warnings_of(f"free: {text}"))


def test_every_file_of_a_dataset_is_warned_of_once_and_the_run_stores_it(tmp_path):
    files = {
        "case.yaml": "context: {tools: [{file: prompts/t.yaml}]}\nmocks: {tools: {t: {respond: {result: NO}}}}\n"
        "steps:\n  - id: a\n    user: Explain {{7}}\n",
        "prompts/t.yaml": "name: t\ndescription: Finds order #1042\nparameters: {type: object}\n",
        "prompts/system.md": "Help.\n{{ params.zip }} <p>{{ 1 + 1 }}</p>\n",
        "evaluator.py": "def evaluate(inputs):\n    return {'status': 'PASS'}\n",
        "solution/s.yaml": "- content: Sent to #general\n",
    }
    profiles = {
        "profiles.yaml": "format: ageval.profiles/1\nagent_profiles:\n  solver:\n    executor: yama\n    model: a #1\n"
    }
    root = answer_task(tmp_path / "d", files, task="parameters: {zip: 02134}\n", dataset=profiles)
    done = ageval("run", "--environment", "local", "--response-script", "tasks/one/solution/s.yaml", cwd=root)
    assert done.code == 0, done.stderr
    (header,) = root.glob(".ageval/runs/*/run.json")
    stored = "".join(json.loads(header.read_text())["warnings"])
    places = ["task.yaml:3", "case.yaml:2", "case.yaml:5", "t.yaml:2", "system.md:2", "s.yaml:1", "profiles.yaml:5"]
    assert [(done.stderr.count(place), stored.count(place)) for place in places] == [(1, 1)] * len(places)


@pytest.mark.parametrize(
    ("text", "warns"),
    [
        ("int a[1][2] = {{1, 2}};", True),
        ('char *a[1][1] = {{"a"}};', True),
        ("{{ params.n }} and {{ true }}", True),
        ("{% if 1 %}x{% endif %}", True),
        ("{% raw %}{{7}}{% endraw %} {{ '{{' }}", False),
        ("{% for i in range(params.n) %}{{ i + 1 }} {{ loop.index }}{% endfor %}", False),
        ("{% set m = params.n %}{{ m }}", False),
    ],
)
def test_braces_that_use_no_parameter_draw_a_warning(text, warns):
    with collected_warnings() as found:
        render(text, {"n": 2}, lambda: Location(Path("case.yaml"), 7))
    assert [problem.at.line for problem in found] == [7] * warns


def tool(schema):
    parameters = {"type": "object", "properties": {"v": schema}, "$defs": {"N": {"type": "integer"}}}
    context = {"tools": [{"inline": {"name": "book", "description": "Book.", "parameters": parameters}}]}
    return f"context: {json.dumps(context)}\nmocks: {{tools: {{book: {{respond: {{result: done}}}}}}}}\n"


@pytest.mark.parametrize(
    ("schema", "pattern", "warns"),
    [
        ({"type": "string"}, "{equals: 1042}", True),
        ({"type": "string"}, "{contains: true}", True),
        ({"enum": ["1", "2"]}, "{equals: 1}", True),
        ({"$ref": "#/$defs/N"}, "{equals: '7'}", True),
        ({"type": "integer"}, "{matches: '7'}", True),
        ({"type": "integer"}, "{is_instance: string}", True),
        ({"type": "array", "items": {"type": "string"}}, "{contains: 7}", True),
        ({"type": "object", "properties": {"a": {"type": "boolean"}}}, "{equals: {a: 'true'}}", True),
        ({"type": "string"}, "{contains: 1042}", False),
        ({"type": "integer"}, "{equals: 7.0}", False),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "{equals: null}", False),
        ({"type": ["string", "number"]}, "{equals: 7}", False),
        ({}, "{equals: [7]}", False),
    ],
)
def test_a_pattern_whose_type_cannot_fit_the_schema_draws_a_warning(tmp_path, schema, pattern, warns):
    checks = (
        f"tool_attempted: {{name: book, arguments: {{v: {pattern}}}}}",
        f"tool_arguments: {{name: book, jsonpath: $.v, {pattern[1:]}",
    )
    done = yama_in(plugin(tmp_path, step(*checks, head=tool(schema))), "--list")
    assert (done.code, " ".join(done.stderr.split()).count("the tool's schema gives")) == (0, 2 * warns)


@pytest.mark.parametrize(
    ("typed", "sent", "is_denied"),
    [
        ("12:30", "12:30", True),
        ("12:30", "12:31", False),
        ("02134", "02134", True),
        ("02134", 2134, True),
        ("NO", "NO", True),
        ("1.10", "1.10", True),
        ("'7'", 7, True),
        ("'true'", True, True),
        ("1", True, False),
        ("#general", "#general", True),
        ("order #1042", "order #1042", True),
        ("{contains: 12:30}", "at 12:30", True),
        ("{one_of: [SE, NO]}", "NO", True),
        ("{matches: '^9'}", 900, True),
        ("[a, 010]", ["a", "010"], True),
    ],
)
def test_a_guard_holds_for_the_value_as_typed(tmp_path, typed, sent, is_denied):
    head = f"{tool({})}deny:\n  - name: book\n    arguments:\n      v: {typed}\n"
    assert play(tmp_path, step("tool_blocked: book", head=head), calls(("book", {"v": sent})), "").verdicts == [
        is_denied
    ]


@pytest.mark.parametrize(("kind", "typed"), [("array", "a"), ("string", "[a, b]"), ("string", "Hello, world")])
def test_a_guard_that_cannot_hold_is_refused(tmp_path, kind, typed):
    head = f"{tool({'type': kind})}deny: [{{name: book, arguments: {{v: {typed}}}}}]\n"
    assert "would deny nothing" in refusal(tmp_path, step(head=head))
