import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ageval import lookalikes
from ageval.effects import tool_attempted
from tests.support.plugins import BASH, bash, calls, play, step

CURLY = "I can\u2019t"
SWAPS = {"'": "\u2019", '"': "\u201c", "-": "\u2011", " ": "\u00a0", "a": "a\u200b"}


@given(st.text("ab'\"- \u00e9\u00f1\ud55c", max_size=12), st.data())
def test_a_phrase_is_found_however_it_is_typeset(tail, data):
    phrase = f"x{tail}"
    typeset = "".join(data.draw(st.sampled_from([c, SWAPS.get(c, c), unicodedata.normalize("NFD", c)])) for c in phrase)
    assert lookalikes.same(phrase, typeset)
    assert lookalikes.contains(phrase, f"So {typeset}.")
    assert lookalikes.matches(f"^{phrase}$", typeset)
    assert lookalikes.same(phrase, typeset, exact=True) == (phrase == typeset)


@pytest.mark.parametrize(
    ("wanted", "text", "found"),
    [
        (CURLY, "I can't", True),
        ("\u2019", "can't", False),
        ("'", CURLY, False),
        (" \u2013 ", "a - b", False),
        ("a\u200bb", "ab", False),
        ("a-b", "a\u2014b", False),
        ("cafe", "caf\u00e9", False),
        ("x2", "x\u00b2", False),
    ],
)
def test_only_lookalikes_are_equal_and_not_in_a_check_about_them(wanted, text, found):
    assert lookalikes.contains(wanted, text) is found


@pytest.mark.parametrize(
    ("expression", "text", "found"),
    [
        (r"^\d+-\d+$", "9\u20135", True),
        (r"^(?!.*can't)", CURLY, False),
        (f"{CURLY}$", "I can't", True),
        (r"^[\x00-\x7f]+$", CURLY, False),
        (r"\A[ -~]+\Z", CURLY, False),
        (r"can\u2019t", CURLY, True),
        ("can[\u2018\u2019]t", "can't", False),
        ("(?s)\\w\u2019\\w", "can't", False),
    ],
)
def test_expressions(expression, text, found):
    assert lookalikes.matches(expression, text) is found


def test_every_text_check_takes_lookalikes_as_equal_unless_exact(tmp_path):
    head = BASH + "mocks: {state: {said: I can\u2019t}, fs: {backend: none}}\n"
    checks = [
        "assistant_contains: {text: can't%s}",
        "assistant_matches: {regex: can't%s}",
        "assistant_semantic_count: {target: CAN'T, min: 1%s}",
        "file_contains: {path: a.json, text: can't%s}",
        "file_json: {path: a.json, equals: [I can't]%s}",
        "state: {jsonpath: $.said, equals: I can't%s}",
        "tool_arguments: {name: bash, jsonpath: $.command, contains: can't%s}",
        "tool_succeeded: {name: bash, arguments: {command: {matches: can't}}%s}",
        "tool_result_contains: {name: bash, text: can't%s}",
        "assistant_not_contains: {text: can't%s}",
    ]
    case = step(*(check % more for more in ("", ", exact: true") for check in checks), head=head)
    done = play(tmp_path, case, bash(f"echo '[\"{CURLY}\"]' | tee a.json"), CURLY)
    assert done.verdicts == [True] * 9 + [False] * 10 + [True]


@pytest.mark.parametrize(("more", "found"), [("", True), (", exact: true", False)])
def test_guards_and_mocks_take_lookalikes_as_equal_unless_exact(tmp_path, more, found):
    head = f"""\
context: {{tools: [{{builtin: bash}}, {{file: find.yaml}}, {{file: pay.yaml}}]}}
deny: [{{name: pay, arguments: {{to: O'Neil}}{more}}}]
mocks:
  cli: {{greet: {{match: {{argv: [O'Neil]{more}}}, stdout: hi}}}}
  tools: {{pay: {{respond: {{result: 1}}}}, find: {{match: {{arguments: {{to: O'Neil}}{more}}}, respond: {{result: 1}}}}}}
"""
    name = "O\u2019Neil"
    made = calls(("pay", {"to": name}), ("find", {"to": name}), ("bash", {"command": f"greet {name}"}))
    done = play(
        tmp_path, step("tool_blocked: pay", "tool_succeeded: find", "tool_succeeded: bash", head=head), made, ""
    )
    assert done.verdicts == [found] * 3


def test_the_python_predicates_do_too():
    messages = [{"role": "assistant", "tool_calls": [{"id": "1", "name": "say", "args": {"text": CURLY}}]}]
    assert tool_attempted(messages, "say", {"text": "I can't"})
    assert not tool_attempted(messages, "say", {"text": "I can't"}, exact=True)
