"""Runs the agent's code apart from the verdict.

The host starts it, under Docker as another user, who can neither read the reference answers nor reach the
evaluator's process. It sees a private copy of the files that it is given.
"""

from __future__ import annotations

import ast
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Union

from ageval_sdk import _apart, _channel
from ageval_sdk.errors import SubmissionError
from ageval_sdk.evaluation import ExecResult, evaluation_check

PathLike = Union[str, Path]
_PYTHON = "python3"
"""As the first word of a command, the host replaces it with the environment's Python."""


def run_submitted(
    argv: Sequence[str], *, files: PathLike | Mapping[str, PathLike], stdin: str = "", timeout: float = 60
) -> ExecResult:
    """Run a command in a copy of `files`: a file, a folder's contents, or a mapping of names to files and folders."""
    request = {"argv": list(argv), "folder": str(_copied(files)), "stdin": stdin, "timeout": timeout}
    return ExecResult(**_channel.call("run_apart", **request))


class SubmittedModule:
    """A Python file whose functions are called in another process. Use it with `with`.

    Only plain data crosses: None, numbers, text, bytes, and lists, tuples, sets and dicts of these. So the comparison
    with the expected value happens in the evaluator, out of the submission's reach. `timeout` is for each call.
    """

    def __init__(self, path: PathLike, *, timeout: float = 10) -> None:
        self._timeout = timeout
        self._process = _channel.call("start_apart", argv=_program("serve"), folder=str(_copied(path)))
        self._ask(f"importing {Path(path).name}", [Path(path).name])

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("__"):
            raise AttributeError(name)
        return lambda *args, **kwargs: self._ask(f"{name}()", [name, list(args), kwargs])

    def __enter__(self) -> SubmittedModule:
        return self

    def __exit__(self, *_: object) -> None:
        _channel.call("end_apart", process=self._process)

    def _ask(self, what: str, request: list[Any]) -> Any:
        line = json.dumps(_apart.encode(request))
        answer = _channel.call("ask_apart", process=self._process, line=line, timeout=self._timeout)
        if "failure" in answer:
            raise SubmissionError(f"{what} {answer['failure']}")
        try:
            raised, value = _apart.decode(json.loads(answer["line"]))
        except (ValueError, TypeError, LookupError, ArithmeticError, RecursionError):
            raise SubmissionError(f"{what} gave an answer that cannot be read") from None
        if raised:
            raise SubmissionError(f"{what} raised {raised}: {value}", str(raised))
        return value


@dataclass(frozen=True)
class TestReport:
    __test__ = False

    outcomes: Mapping[str, str]
    """For each expected test: `passed`, `failed`, `skipped`, or `missing` if it never reported."""
    output: str

    @property
    def passed(self) -> bool:
        return all(outcome == "passed" for outcome in self.outcomes.values())

    def verdict(self) -> dict[str, Any]:
        """What an evaluator returns. The score is the share of tests that passed."""
        unmet = [f"{test} {outcome}" for test, outcome in self.outcomes.items() if outcome != "passed"]
        total = len(self.outcomes)
        checks = [
            evaluation_check(test, title=f"{test} {outcome}", status="PASS" if outcome == "passed" else "FAIL")
            for test, outcome in self.outcomes.items()
        ]
        return {
            "status": "FAIL" if unmet else "PASS",
            "score": 1 - len(unmet) / total,
            "reason": f"{len(unmet)} of {total} tests did not pass: {', '.join(unmet[:3])}" if unmet else "",
            "checks": [*checks, evaluation_check("pytest", stdout=self.output)],
        }


def run_hidden_tests(tests: PathLike, *, files: PathLike | Mapping[str, PathLike], timeout: float = 120) -> TestReport:
    """Run pytest on `tests`, a file or folder, with `files` importable and as the current folder.

    No configuration or plugin among `files` is loaded, and every test in the source of `tests` must report a pass.
    The tests share a process with the code that they import, so code written to subvert pytest can still lie.
    """
    code, suite = _copied(files), _copied(tests)
    expected = list(_tests_in(suite))
    if not expected:
        raise ValueError(f"{tests} holds no tests")
    folder = _copied({"code": code, "tests": suite})
    ran = ExecResult(**_channel.call("run_apart", argv=_program("test"), folder=str(folder), stdin="", timeout=timeout))
    if ran.exit_code == _apart.NO_PYTEST and not ran.stdout:
        raise RuntimeError("pytest is not installed in the scoring environment")
    reported = dict(line.rpartition(" ")[::2] for line in ran.stdout.splitlines()[1:])
    ended = f"\npytest was stopped after {timeout:g} s" if ran.exit_code == 124 else ""
    return TestReport({test: reported.get(test, "missing") for test in expected}, ran.stderr + ended)


def _tests_in(folder: Path) -> Iterable[str]:
    """Read from the source, because collecting them would import the submission."""
    functions = (ast.FunctionDef, ast.AsyncFunctionDef)
    for path in sorted({*folder.rglob("test_*.py"), *folder.rglob("*_test.py")}):
        name = path.relative_to(folder).as_posix()
        for node in ast.parse(path.read_bytes()).body:
            scope, members = (f"{name}::{node.name}", node.body) if _is_test_class(node) else (name, [node])  # type: ignore[attr-defined]
            yield from (
                f"{scope}::{each.name}"
                for each in members
                if isinstance(each, functions) and each.name.startswith("test")
            )


def _is_test_class(node: ast.stmt) -> bool:
    if not isinstance(node, ast.ClassDef):
        return False
    return node.name.startswith("Test") or any("TestCase" in ast.dump(base) for base in node.bases)


def _program(mode: str) -> list[str]:
    # `-I` keeps the current folder, and so the submission's `json.py` or `pytest.py`, off the search path.
    return [_PYTHON, "-I", "-B", "-c", Path(_apart.__file__).read_text(encoding="utf-8"), mode]


def _copied(files: PathLike | Mapping[str, PathLike]) -> Path:
    folder = Path(tempfile.mkdtemp(dir=os.environ["AGEVAL_APART"]))
    if not isinstance(files, Mapping):
        files = {"." if Path(files).is_dir() else Path(files).name: files}
    for name, source in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if Path(source).is_dir():
            shutil.copytree(source, folder / name, symlinks=True, dirs_exist_ok=True)
            _repoint_links(folder / name, Path(source).absolute())
        else:
            shutil.copy(source, folder / name)
    for path in (folder, *folder.rglob("*")):
        if not path.is_symlink():
            path.chmod(0o777 if path.stat().st_mode & 0o100 else 0o666)
    return folder


def _repoint_links(copy: Path, source: Path) -> None:
    """Make each link that leads into `source` by its full path lead into the copy."""
    for link in [path for path in copy.rglob("*") if path.is_symlink()]:
        target = link.readlink()
        if target.is_relative_to(source):
            mode = link.parent.stat().st_mode
            link.parent.chmod(0o700)
            link.unlink()
            link.symlink_to(copy / target.relative_to(source))
            link.parent.chmod(mode)
