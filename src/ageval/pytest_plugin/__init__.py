"""The pytest plugin.

pytest loads this module in every project of the environment, so it imports nothing else until a feature is used.
"""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from _pytest.terminal import TerminalReporter

    from ageval.pytest_plugin.agent import BuiltAgent

pytest.register_assert_rewrite("ageval.testing")


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("ageval")
    group.addoption(
        "--ageval-repeat",
        type=_attempts,
        metavar="N",
        help="Run each test N times with no reruns, and print pass rate, pass@k and pass^k.",
    )
    group.addoption("--ageval-cases", action="store_true", help="Collect the case files in __evals__ as tests.")
    parser.addini("ageval_cases", "Always collect the case files in __evals__ as tests.", type="bool", default=False)


def _attempts(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1, but is {text!r}")
    return int(text)


def pytest_configure(config: pytest.Config) -> None:
    if attempts := config.getoption("ageval_repeat"):
        from ageval.pytest_plugin.repeats import Repeats

        config.pluginmanager.register(Repeats(config, attempts), "ageval-repeats")


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    if file_path.suffix not in (".yaml", ".yml") or "__evals__" not in file_path.parts:
        return None
    named = parent.session.isinitpath(file_path)
    if not (named or parent.config.getoption("ageval_cases") or parent.config.getini("ageval_cases")):
        return None
    from ageval.pytest_plugin.cases import collect_case

    return collect_case(file_path, parent, named=named)


def pytest_terminal_summary(terminalreporter: TerminalReporter) -> None:
    stats = terminalreporter.stats
    retried = {report.nodeid for outcome in ("rerun", "retried") for report in stats.get(outcome, ())}
    if hidden := retried and sorted(retried & {report.nodeid for report in stats.get("passed", ())}):
        tests = "1 test" if len(hidden) == 1 else f"{len(hidden)} tests"
        terminalreporter.section(f"ageval: a rerun hid a failure in {tests}", yellow=True)
        for nodeid in hidden:
            terminalreporter.line(f"{nodeid} failed, then passed on a rerun")
        terminalreporter.line("To measure how often a test passes, run it with --ageval-repeat N.")


@pytest.fixture
def work_dir(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Path:
    """Create an empty temporary folder, and make it the current folder during the test."""
    folder = tmp_path / "work"
    folder.mkdir()
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def build_agent(request: pytest.FixtureRequest, work_dir: Path) -> Iterator[Callable[..., BuiltAgent]]:
    """Make agents that work in `work_dir`, with the model in AGEVAL_INTEG_MODEL. Skip the test if there is none."""
    from ageval.model_names import EXAMPLE_MODEL
    from ageval.pytest_plugin.agent import AgentOptions, BuiltAgent

    def build(**overrides: Any) -> BuiltAgent:
        __tracebackhide__ = True
        for name in ("model", "base_url", "environment"):
            if value := os.environ.get(f"AGEVAL_INTEG_{name.upper()}"):
                overrides.setdefault(name, value)
        options = AgentOptions(**overrides)
        if not options.model and not options.response_script:
            pytest.skip(f"no model is configured: set AGEVAL_INTEG_MODEL, for example to {EXAMPLE_MODEL}")
        agent = BuiltAgent(options, work_dir, request.node)
        agents.callback(agent.close)
        return agent

    with ExitStack() as agents:
        yield build
