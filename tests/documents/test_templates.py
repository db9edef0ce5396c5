from pathlib import Path

import pytest

from ageval.documents.templates import render
from ageval.errors import Location
from tests.support.datasets import refusal


def at():
    return Location(Path("case.yaml"), 7)


@pytest.mark.parametrize(
    ("text", "filled"),
    [
        ("{{ params.word }}\n", "{{ params.items }}\n"),
        ("{{ params.items }}", "3"),
        ("echo ${#name} {{ params.word | quote }}", "echo ${#name} '{{ params.items }}'"),
        ("{% raw %}{{ as is }}{% endraw %}", "{{ as is }}"),
    ],
)
def test_values_are_inserted_once(text, filled):
    assert render(text, {"word": "{{ params.items }}", "items": 3}, at) == filled


@pytest.mark.parametrize(
    "text",
    [
        "{{ params.wrod }}",
        "{{ params.wrod | quote }}",
        "{{ params.values }}",
        "{{ word }}",
        "{{ 1 +",
        "{{ params.__class__.__mro__ }}",
    ],
)
def test_unknown_names_and_broken_templates_are_refused(text):
    problem = refusal(render, text, {"word": "x"}, at)
    assert problem.at == at()
    assert "params.word" in problem.fix
