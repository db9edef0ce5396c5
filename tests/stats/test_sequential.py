import pytest

from ageval.records.models import ArmInfo, StoppingRule
from ageval.stats.boundary import Look
from ageval.stats.comparison import compare_runs
from ageval.stats.sequential import detectable_difference, stopping_outcome
from benchmarks.decisions import ROWS, false_ranks, fixed, measure
from tests.support.stored_runs import results_of, stored


def suite(marks, tasks=8):
    return {f"t{index}": marks for index in range(tasks)}


@pytest.mark.parametrize(
    ("arms", "expected"),
    [
        (["F", "P"], None),
        (["FF", "PP"], "decided"),
        (["PP", "FF"], "decided"),
        (["PFP", "PFP"], None),
        (["PFPF", "PFPF"], "hopeless"),
        (["PF" * 5, "PF" * 5], "exhausted"),
        (["EEEE", "PPPP"], None),
        (["FFF", "PPP", "FFF"], None),
        (["FFFF", "PPPP", "FFFF"], "decided"),
    ],
)
def test_arms_stop_once_every_comparison_is_clear_or_hopeless(arms, expected):
    assert stopping_outcome([results_of(suite(marks)) for marks in arms], len(arms[0]), 10) == expected


def test_a_task_that_may_be_broken_keeps_the_arms_going():
    def outcome(rounds):
        noisy = suite(("PF" * 5)[:rounds], 20)
        return stopping_outcome([results_of(noisy | {"x": mark * rounds}) for mark in "PF"], rounds, 10)

    assert [outcome(4), outcome(8)] == [None, "decided"]


def test_a_long_run_is_looked_at_twenty_times():
    assert [rounds for rounds in range(1, 101) if Look(rounds, 100).is_scheduled] == list(range(5, 101, 5))


def test_a_run_that_could_stop_gets_a_wider_interval_whatever_it_is_compared_with(tmp_path):
    rule, low, high = StoppingRule(max_attempts=10, outcome="decided"), suite("PFF"), suite("PPF")
    arm = ArmInfo(label="", run_ids=("0000000a", "0000000b"))
    a, b = (
        stored(tmp_path, s, id=name, stopping=rule, arm=arm) for s, name in zip((low, high), arm.run_ids, strict=True)
    )
    plain_a, plain_b, other = stored(tmp_path, low), stored(tmp_path, high), stored(tmp_path, low, stopping=rule)
    plain, *stopped = (compare_runs(*runs) for runs in ((plain_a, plain_b), (a, b), (plain_a, b), (other, b)))
    assert (plain.verdict, plain.these_tasks.verdict) == ("better", "better")
    assert {(found.verdict, found.these_tasks.verdict) for found in stopped} == {("inconclusive", "inconclusive")}
    together, mixed, apart = (found.these_tasks.ci95[0] for found in stopped)
    assert apart < mixed == together < 0


@pytest.mark.parametrize("name", [name for name in ROWS if name.startswith(("Equal", "The same"))])
def test_false_alarms_stay_within_5_percent(name):
    """The limit allows for the noise of so few trials. The full simulation is in the docs."""
    found = measure(name, ROWS[name], 120 if "stop" in name or "later" in name else 300)
    assert max(found["`verdict`"], found["`these_tasks`"], found["Gate fails"], 1 - found["Covered"]) <= 0.06
    assert found["Attempts used"] <= 0.6 or found["Attempts used"] == 1


def test_equal_runs_are_seldom_ranked():
    assert false_ranks(4, 10, 5, 200) <= 0.05


@pytest.mark.parametrize(
    ("name", "found_at_least", "used_at_most"),
    [
        ("Gain of 16 points, 5 x 10", 0.4, 1),
        ("Gain of 40 points, 4 x 10", 0.9, 1),
        ("Gain of 30 points, 20 x 10, stopping", 0.95, 0.4),
    ],
)
def test_real_gains_are_found(name, found_at_least, used_at_most):
    found = measure(name, ROWS[name], 300)
    assert found["`these_tasks`"] >= found_at_least
    assert found["Attempts used"] <= used_at_most


def test_the_detectable_difference_is_found_four_times_in_five():
    gain = detectable_difference(10, 5, [0.05 + 0.075 * task for task in range(10)])
    assert measure("detectable", fixed(10, 5, 5, gain), 300)["`these_tasks`"] == pytest.approx(0.8, abs=0.08)
    assert gain < detectable_difference(10, 5) < detectable_difference(10, 2)
    assert detectable_difference(2, 1) is None
