"""Tags reach the record from every kind of source."""

import pytest

from ageval.formats.harbor import TaskToml
from ageval.request import RunRequest
from ageval.sources.planner import plan_run
from tests.support.datasets import load_task, make_dataset, refusal
from tests.support.files import copy_example, write_files


def tags_of(source, **options):
    return [task.tags for task in plan_run(RunRequest(dataset=str(source), **options)).recorded_tasks]


def test_a_task_has_its_own_tags_and_those_of_its_case(tmp_path):
    copy_example("workshop", tmp_path)
    for name, tags in {"task.yaml": "[' shop ', easy]", "case.yaml": "[easy, talk]"}.items():
        with (tmp_path / "workshop/tasks/refund" / name).open("a") as file:
            file.write(f"tags: {tags}\n")
    assert tags_of(tmp_path / "workshop", tasks=("refund",), environment="local") == [("shop", "easy", "talk")]


def test_a_plugins_case_has_tags(tmp_path):
    case = "tags: [talk]\ncontext: {system_prompt: {default: true}}\nsteps: [{id: a, user: Hi}]\n"
    assert tags_of(write_files(tmp_path, {"SYSTEM.md": "Answer.", "__evals__/cases/a.yaml": case}), agent="nop") == [
        ("talk",)
    ]


@pytest.mark.parametrize("written", ["easy", "[[a]]", "[' ']", "{a: b}"])
def test_tags_that_are_no_list_of_names_are_refused_with_their_line(tmp_path, written):
    assert refusal(load_task, make_dataset(tmp_path, task=f"tags: {written}\n")).at.line == 3


@pytest.mark.parametrize(
    ("metadata", "tags"),
    [
        ({"category": "games", "tags": ["chess", 3, " "]}, ("games", "chess")),
        ({"category": ["a", "b"], "tags": "c"}, ("a", "b", "c")),
        ({"tags": {"a": 1}}, ()),
        ("free text", ()),
    ],
)
def test_harbors_metadata_gives_tags_and_is_never_refused(metadata, tags):
    assert TaskToml(metadata=metadata).tags == tags
