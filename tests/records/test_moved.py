import shutil

import pytest

from tests.support.commands import ageval, yama

CASE = "__evals__/cases/commit-message.yaml"


def make_stricter(plugin):
    case = plugin / CASE
    case.write_text(case.read_text().replace("hard:\n", "hard:\n        - assistant_contains: never said\n"))


@pytest.mark.parametrize(
    ("start", "arguments", "copied"),
    [
        ("repo/helper", [], "repo/helper"),
        ("repo/helper/skills", [f"../{CASE}"], "repo/helper"),
        ("repo", ["--plugin-root", "helper"], "repo/helper"),
        ("repo", [f"helper/{CASE}"], "repo"),
    ],
)
def test_a_copy_of_a_plugin_is_regraded_with_its_own_checks(tmp_path, start, arguments, copied):
    ageval("init", tmp_path / "repo/helper", "--plugin")
    assert yama(*arguments, cwd=tmp_path / start).code == 0
    copy = shutil.copytree(tmp_path / copied, tmp_path / "copy")
    make_stricter(copy / "helper" if copied == "repo" else copy)
    assert "never said" in ageval("regrade", "latest", cwd=copy).json["attempts"][0]["reason"]
    assert "files have changed" in yama("--resume", ageval("runs", "--json", cwd=copy).json[-1]["id"], cwd=copy).stderr


def test_profiles_move_with_their_dataset(tmp_path):
    ageval("init", root := tmp_path / "demo")
    shutil.copy(root / "profiles.yaml", root / "other.yaml")
    ageval("run", "--profiles", "other.yaml", "--environment", "local", cwd=root)
    assert ageval("replay", "latest", cwd=root.rename(tmp_path / "moved")).json["counts"]["pass"] == 1


def test_runs_that_are_kept_elsewhere_do_not_move_their_dataset(tmp_path):
    ageval("init", root := tmp_path / "demo")
    elsewhere = {"AGEVAL_RUNS_DIR": str(tmp_path / ".ageval/runs")}
    ageval("run", "--environment", "local", cwd=root, env=elsewhere)
    assert ageval("regrade", "latest", cwd=root, env=elsewhere).json["counts"]["pass"] == 1
