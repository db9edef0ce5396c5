"""Implements `--ageval-repeat`. Each attempt is a separate test item with fresh fixtures, so xdist can spread them."""

import re
from collections import Counter, defaultdict
from collections.abc import Generator, Iterator

import pytest
from _pytest.terminal import TerminalReporter

from ageval.errors import AttemptError, InputError, RunStopped
from ageval.report.formatting import count, interval_of, percent
from ageval.stats import intervals
from ageval.stats.intervals import Estimate, Tally

ATTEMPT = pytest.StashKey[int]()
_FIXTURE = "_ageval_attempt"
_ATTEMPT_IN_ID = re.compile(r"\[attempt\d+\](?=(@.*)?$)|-attempt\d+(?=\](@.*)?$)")
"""xdist may add `@group` after the id."""
_MILDEST_FIRST = ("passed", "skipped", "error", "failed")


class Repeats:
    def __init__(self, config: pytest.Config, attempts: int) -> None:
        self._attempts = attempts
        self._outcomes: defaultdict[str, dict[int, str]] = defaultdict(dict)
        # pytest-rerunfailures gives this precedence over its other settings and its markers.
        config.option.force_reruns = 0

    @pytest.fixture(name=_FIXTURE, autouse=True)
    def attempt(self) -> None:
        """Give every test a parameter to be repeated over."""

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> Generator[None]:
        yield
        metafunc.parametrize(_FIXTURE, range(1, self._attempts + 1), indirect=True, ids="attempt{}".format)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = [attempt for item in items for attempt in self._attempts_at(item)]

    def _attempts_at(self, item: pytest.Item) -> Iterator[pytest.Item]:
        if ATTEMPT in item.stash or not isinstance(item, pytest.Function):
            yield item
        elif hasattr(item, "callspec"):
            item.stash[ATTEMPT] = int(str(item.callspec.params.get(_FIXTURE, 1)))
            yield item
        else:  # A unittest method, which pytest cannot parametrize.
            for number in range(1, self._attempts + 1):
                copy = type(item).from_parent(item.parent, name=item.name)
                copy.stash[ATTEMPT] = number
                yield copy

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if ATTEMPT in item.stash and (call.when == "call" or not report.passed):
            broke = call.excinfo and call.excinfo.errisinstance((AttemptError, InputError, RunStopped))
            outcome = "error" if report.failed and (broke or call.when != "call") else report.outcome
            # An attribute of the report, because reports are all that xdist's workers send back.
            vars(report)["ageval_attempt"] = [item.stash[ATTEMPT], outcome]
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if marked := getattr(report, "ageval_attempt", None):
            number, outcome = marked
            outcomes = self._outcomes[_ATTEMPT_IN_ID.sub("", report.nodeid)]
            # The worst report counts, so an attempt that some plugin runs again still counts as it first ended.
            outcomes[number] = max(outcome, outcomes.get(number, outcome), key=_MILDEST_FIRST.index)

    def pytest_terminal_summary(self, terminalreporter: TerminalReporter) -> None:
        tests = {test: Counter(outcomes.values()) for test, outcomes in sorted(self._outcomes.items())}
        if tests := {test: counts for test, counts in tests.items() if counts["skipped"] < counts.total()}:
            terminalreporter.section(f"ageval: {count(len(tests), 'test')}, {count(self._attempts, 'attempt')} each")
            for line in self._summary(tests):
                terminalreporter.line(line)

    def _summary(self, tests: dict[str, Counter[str]]) -> Iterator[str]:
        tallies = [Tally(counts["passed"], self._attempts - counts["skipped"]) for counts in tests.values()]
        for (test, counts), tally in zip(tests.items(), tallies, strict=True):
            if tally.passed < tally.planned:
                flaky = ", flaky" if counts["passed"] and counts["failed"] else ""
                yield f"{test}: {_score(counts, tally.planned)}{flaky}"
        total, planned = sum(tests.values(), Counter[str]()), sum(tally.planned for tally in tallies)
        rate = intervals.pass_rate(tallies)
        yield f"pass rate {percent(rate.value)} (95% interval {interval_of(rate)}): {_score(total, planned)}"
        every = intervals.pass_power_each_k(tallies)
        for k, at_least_one in intervals.pass_at_each_k(tallies).items():
            yield f"{f'pass@{k}':<9} {_figure(at_least_one):<26} {f'pass^{k}':<9} {_figure(every[k])}"


def _score(counts: Counter[str], planned: int) -> str:
    unfinished = planned - counts["passed"] - counts["failed"] - counts["error"]
    errors = f", {count(counts['error'], 'error')}" if counts["error"] else ""
    return f"{counts['passed']} of {planned} passed{errors}" + (f", {unfinished} unfinished" if unfinished else "")


def _figure(estimate: Estimate) -> str:
    return f"{percent(estimate.value)} ({interval_of(estimate)})"
