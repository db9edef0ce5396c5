import pytest

# pytester forgets the modules that a run imports, and pydantic's compiled parts cannot be imported twice.
import ageval.pytest_plugin.repeats  # noqa: F401

FAILS_FIRST = """
    import itertools
    import pytest

    calls = itertools.count()

    @pytest.mark.flaky(reruns=3)
    def test_wobbly():
        assert next(calls) > 0

    def test_steady():
        pass
"""


@pytest.fixture
def run(pytester):
    def run(source, *arguments):
        pytester.makepyfile(test_it=source)
        return pytester.runpytest("-p", "no:asyncio", "-p", "no:hypothesispytest", *arguments)

    return run


def test_repeats_are_never_rerun_and_add_up_to_rates(run):
    done = run(FAILS_FIRST, "--ageval-repeat=4", "--reruns=2")
    assert done.parseoutcomes() == {"passed": 7, "failed": 1}
    done.stdout.fnmatch_lines(
        [
            "*ageval: 2 tests, 4 attempts each*",
            "test_it.py::test_wobbly: 3 of 4 passed, flaky",
            "pass rate 87.5% (95% interval *% to *%): 7 of 8 passed",
            "pass@2 *100% (*) *pass^2 *75% (*)",
            "pass@4 *100% (*) *pass^4 *50% (*)",
        ]
    )


def test_a_failure_that_a_rerun_hid_is_told(run):
    done = run(FAILS_FIRST)
    assert done.ret == 0
    done.stdout.fnmatch_lines(["*a rerun hid a failure in 1 test*", "test_it.py::test_wobbly failed, then passed*"])


def test_a_failure_that_outlasted_its_reruns_was_not_hidden(run):
    run("def test_broken(): assert False", "--reruns=1").stdout.no_fnmatch_line("*hid a failure*")


MIXED = """
    import unittest
    import pytest
    from ageval.errors import AttemptError

    @pytest.mark.parametrize("word", ["a", "attempt1", "b@c"])
    def test_word(word, work_dir):
        assert not list(work_dir.iterdir())
        (work_dir / "left").touch()
        assert word != "b@c"

    def test_outage():
        raise AttemptError("provider_error", "down")

    def test_no_model(build_agent):
        build_agent()

    class Old(unittest.TestCase):
        def test_style(self):
            assert not hasattr(self, "used")
            self.used = True
"""


@pytest.mark.parametrize("workers", ["0", "2"])
def test_u14_errors_count_and_skips_do_not_with_or_without_xdist(run, workers):
    done = run(MIXED, "--ageval-repeat=2", "-n", workers)
    done.assert_outcomes(passed=6, failed=4, skipped=2)
    done.stdout.fnmatch_lines(
        [
            "*ageval: 5 tests, 2 attempts each*",
            "test_it.py::test_outage: 0 of 2 passed, 2 errors",
            "test_it.py::test_word[[]b@c[]]: 0 of 2 passed",
            "pass rate 60% (*): 6 of 10 passed, 2 errors",
        ]
    )


def test_attempts_that_a_stop_cut_off_are_unfinished(run):
    run(FAILS_FIRST, "--ageval-repeat=3", "-x").stdout.fnmatch_lines(["pass rate 0% (*): 0 of 3 passed, 2 unfinished"])


@pytest.mark.parametrize("number", ["0", "many"])
def test_a_bad_number_is_a_usage_error(run, number):
    assert run(FAILS_FIRST, "--ageval-repeat", number).ret == pytest.ExitCode.USAGE_ERROR
