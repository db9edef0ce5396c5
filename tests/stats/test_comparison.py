import pytest

from ageval.errors import InputError
from ageval.records.models import Isolation, Setup
from ageval.stats.comparison import compare_runs
from ageval.transcript import Usage
from tests.support.commands import ageval
from tests.support.stored_runs import stored

GOOD = {f"t{index}": "PP" for index in range(8)}
BAD = dict.fromkeys(GOOD, "FF") | {"t0": "PP", "t1": "PF"}


def named(comparison):
    return {each.name: (each.a, each.b) for each in comparison.setup_differences}


def test_runs_are_paired_by_the_tasks_that_they_share(tmp_path):
    a = stored(tmp_path, {"old": "P"} | GOOD, each={"usage": Usage(cost_usd=1.0)})
    b = stored(tmp_path, dict(reversed(BAD.items())) | {"new": "P"})
    comparison = compare_runs(a, b)
    assert (comparison.verdict, comparison.difference) == ("worse", -13 / 16)
    assert [flip.task_id for flip in comparison.flipped] == ["t2", "t3", "t4", "t5", "t6", "t7", "t1"]
    assert (comparison.only_in_a, comparison.only_in_b, comparison.a.usage.cost_usd) == (("old",), ("new",), 16)
    assert comparison.setup_differences == ()


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"model": "m"}, {"model": (None, "m")}),
        ({"judge": "j"}, {"judge": (None, "j")}),
        ({"scripted": True}, {"scripted": (False, True)}),
        ({"limits": {"wall_time_seconds": 5}}, {"limits.wall_time_seconds": (None, 5)}),
        ({"resources": {"cpus": 2}}, {"resources.cpus": (None, 2)}),
        ({"overrides": {"style": "iso"}}, {"overrides.style": (None, "iso")}),
        ({"overrides": {"style": None}}, {"overrides.style": (None, "null")}),
        ({"without_skills": ("pdf",)}, {"without_skills": ([], ["pdf"])}),
    ],
)
def test_u17_each_change_of_setup_is_named(tmp_path, change, expected):
    a, b = stored(tmp_path, {"t": "P"}), stored(tmp_path, {"t": "P"}, setup=Setup(**change))
    assert named(compare_runs(a, b)) == expected


def test_u17_another_image_is_named(tmp_path):
    a, b = (
        stored(
            tmp_path, {"t": "P"}, each={"isolation": Isolation(environment="docker", network="none", image_id=image)}
        )
        for image in ("sha256:1", "sha256:2")
    )
    assert named(compare_runs(a, b)) == {"image_id": ("sha256:1", "sha256:2")}


def test_u17_a_changed_task_is_refused_unless_allowed_and_is_then_named(tmp_path):
    a, b = stored(tmp_path, GOOD), stored(tmp_path, GOOD, digests={"t3": "sha256:edited"})
    with pytest.raises(InputError, match=r"(?s)1 of 8 tasks: t3.*--allow-changed"):
        compare_runs(a, b)
    comparison = compare_runs(a, b, allow_changed=True)
    assert comparison.changed_tasks == comparison.setup_differences[0].tasks == ("t3",)


def test_u14_errors_and_unfinished_attempts_are_counted_and_noted(tmp_path):
    comparison = compare_runs(stored(tmp_path, GOOD), stored(tmp_path, GOOD | {"t0": "E."}))
    assert comparison.difference == -1 / 8
    assert [note.split(" attempts")[0] for note in comparison.notes] == ["In B, 1 of 16"] * 2


def test_the_command_gates_on_the_verdict(tmp_path):
    good, bad, other = (stored(tmp_path, sketch).header.id for sketch in (GOOD, BAD, {"x": "P"}))
    worse = ageval("compare", good, bad, "--json", "--fail-on", "worse", cwd=tmp_path)
    assert (worse.code, worse.json["verdict"], worse.json["n_tasks"]) == (1, "worse", 8)
    assert worse.json["ci95"][1] < 0 < worse.json["p_value"] < 0.05
    better = ageval("compare", bad, good, "--fail-on", "inconclusive", "--report", "out/c.html", cwd=tmp_path)
    assert better.code == 0
    assert "better" in better.stdout
    assert "better" in (tmp_path / "out/c.html").read_text()
    assert ageval("compare", good, good, "--json", "--fail-on", "inconclusive", cwd=tmp_path).code == 1
    refused = ageval("compare", good, other, "--json", cwd=tmp_path)
    assert (refused.code, refused.stdout) == (2, "")
    assert "no task in common" in refused.stderr
