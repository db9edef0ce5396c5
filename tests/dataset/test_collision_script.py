import subprocess
import sys

import pytest

from ageval.sources.native import Dataset
from tests.support.datasets import MANIFEST, make_dataset
from tests.support.files import PROJECT


def check(*roots):
    # Without `site`, nothing that is installed can be imported.
    command = [sys.executable, "-S", PROJECT / "scripts/check_shared_lib_collisions.py", *roots]
    return subprocess.run(command, capture_output=True, text=True)


def test_each_collision_and_leak_is_named(tmp_path):
    bad = ("tasks/one/shared/a", "tasks/one/shared.py", "shared/evaluation/a", "shared/deep/.env")
    done = check(make_dataset(tmp_path / "good"), make_dataset(tmp_path / "bad", dict.fromkeys(bad, "")))
    assert done.returncode == 1
    assert all(f"bad/{name.removesuffix('/a')}: invalid_package" in done.stderr for name in bad)


def test_the_same_stem_in_both_libs_is_fine_and_bad_usage_exits_2(tmp_path):
    root = make_dataset(tmp_path, {"shared/lib/util.py": "", "tasks/one/lib/util.py": ""})
    assert [check(*roots).returncode for roots in ([root], [], [root / "tasks"])] == [0, 2, 2]


@pytest.mark.parametrize(
    "manifest",
    [
        f"{MANIFEST}tasks: # where\n  # they are\n  root: suite/v1 # here\n".encode(),
        f"{MANIFEST}tasks: {{root: '/suite\\v1/'}}\n".replace("\n", "\r\n").encode("utf-16"),
        b'{"format": "ageval.dataset/1", "dataset_id": "a", "version": "1", "tasks": {"root": "suite/v1"}}',
    ],
)
def test_the_tasks_are_sought_where_lock_seeks_them(tmp_path, manifest):
    root = make_dataset(tmp_path, {"ageval.yaml": manifest, "suite/v1/a/shared.py": "", "tasks/one/shared.py": ""})
    done = check(root)
    assert Dataset(root).task_ids == ["a"]
    assert ("suite/v1/a/shared.py" in done.stderr, "tasks/one" in done.stderr) == (True, False)
