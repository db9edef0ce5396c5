import pytest

from tests.case.test_task_case import load
from tests.support.plugins import BASH, step

CASE = step("python: {checker: 'checker.py:check'}", head=BASH)
MODULES = {
    "lib/__init__.py": "",
    "lib/rule.py": "from . import words\n",
    "lib/words.py": "from .rule import *\n",
    "lib/unused.py": "",
    "vendor/deep/extra.py": "this is not Python",
    "../shared/text.py": "",
}
SKIPPED = {".hidden/extra.py": "", "node_modules/extra.py": "", "env/pyvenv.cfg": "", "env/lib/extra.py": ""}
EVERY = sorted(name.removeprefix("../") for name in MODULES)


def imported(root, code, files=MODULES | SKIPPED):
    case = load(root, CASE, files | {"checker.py": f"def check(**_):\n    {code}\n"})
    assert list(case.imported_files) == sorted(case.imported_files)
    return sorted(str(path.relative_to(root.resolve())).removeprefix("task/") for path in case.imported_files)


@pytest.mark.parametrize(
    ("code", "names"),
    [
        ("import json", []),
        ("import lib", ["lib/__init__.py"]),
        ("from lib.rule import WORD", ["lib/__init__.py", "lib/rule.py", "lib/words.py"]),
        ("from lib import unused", ["lib/__init__.py", "lib/unused.py"]),
        ("from lib import *", ["lib/__init__.py", "lib/rule.py", "lib/unused.py", "lib/words.py"]),
        ("sys.path.insert(0, 'vendor/deep'); import extra", ["vendor/deep/extra.py"]),
        ("import shared.text", ["shared/text.py"]),
        ("import importlib.util", EVERY),
        ("from runpy import run_path", EVERY),
        ("__import__(name)", EVERY),
        ("exec(source)", EVERY),
    ],
)
def test_imports_are_followed_without_running_anything(tmp_path, code, names):
    assert imported(tmp_path, code) == names


def test_a_module_behind_a_link_is_found(tmp_path):
    (tmp_path / "task").mkdir()
    (tmp_path / "task/rules").symlink_to("vendor/deep")
    assert imported(tmp_path, "import rules.extra") == ["rules/extra.py"]


def test_a_case_without_python_walks_no_folder(tmp_path, monkeypatch):
    case = load(tmp_path, step("file_exists: a", head=BASH), MODULES)
    monkeypatch.delattr("os.walk")
    assert case.imported_files == ()
